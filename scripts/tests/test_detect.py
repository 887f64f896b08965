"""The detector's loss and gradients against the reference, and its benchmarks."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from harness.cases.detect import write_voc
from harness.programs import SCRIPTS_DIRECTORY, run_command, write_config
from parity import read_run
from reference.config import Config
from reference.detect import create_fixed_batch
from reference.execution_modes import EXECUTION_MODES
from reference.ssd import Ssd
from reference.training_context import TrainingContext
from under_test import find_program

# One step without augmentation, after which the momentum buffers are the gradients.
ONE_STEP = {
    "GENERAL.TOTAL_STEPS": 1,
    "GENERAL.LOG_STEPS": 1,
    "GENERAL.MIXED_PRECISION": False,
    "TRAIN.OPTIMIZER": "sgd",
    "TRAIN.MOMENTUM": 0.9,
    "TRAIN.WEIGHT_DECAY": 0.0,
    "TRAIN.BATCH_SIZE": 6,
    "MODEL.BACKBONE.NUM_LAYERS": 18,
    "DATASETS.CONFIG.DO_FLIP": False,
    "DETECT.AUGMENT.MAX_ZOOM_OUT": 1,
    "DETECT.AUGMENT.MIN_CROP": 1,
    **{f"DETECT.AUGMENT.{key}": 0 for key in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE")},
}
# The input's width and height, and the DETECT keys.
CASES = {
    "default": ((96, 96), {}),
    # With equal logits everywhere, mining has only ties to choose from.
    "ties": ((64, 64), {"NEG_POS_RATIO": 2.5, "CODE_TYPE": "CORNER", "BACKGROUND_LABEL_ID": 2}),
    "box-per-label": (
        (140, 60),
        {
            "SHARE_LOCATION": False,
            "BACKGROUND_LABEL_ID": -1,
            "CODE_TYPE": "CORNER_SIZE",
            "VARIANCE_ENCODED_IN_TARGET": True,
            "OVERLAP_THRESHOLD": 0.37,
            "NEG_POS_RATIO": 25,
            "LOC_WEIGHT": 2,
        },
    ),
}


def write_weights(config, path, has_ties):
    torch.manual_seed(0)
    tensors = Ssd(config).get_checkpoint_tensors()
    for name, tensor in tensors.items():
        if ".bn2.weight" in name:
            tensor.uniform_(0.1, 0.4)
        elif ".conf." in name:
            tensor.mul_(0 if has_ties else 5)
    save_file(tensors, path)


def assert_detector_parity(baton, tmp_path, size, options, has_ties=False):
    width, height = size
    settings = ONE_STEP | write_voc(tmp_path, 6, (width, height), 3, "png")
    settings |= {f"DETECT.{key}": value for key, value in options.items()} | {
        "MODEL.RESIZE_HEIGHT": height,
        "MODEL.RESIZE_WIDTH": width,
        "GENERAL.CHECKPOINT_DIR": tmp_path / "checkpoints",
        "GENERAL.SUMMARY_DIR": tmp_path / "summaries",
    }
    file, weights = write_config(tmp_path / "run.toml", settings), tmp_path / "start.safetensors"
    write_weights(Config(baton.resolve_config(file)), weights, has_ties)
    baton.train(write_config(file, settings | {"MODEL.WEIGHTS": weights}))
    actual = read_run(tmp_path)

    context = TrainingContext(
        Config(baton.resolve_config(file)), EXECUTION_MODES["tuned"], torch.device("cpu")
    )
    reference = context.create_trainer(torch.float64)
    batches = iter([create_fixed_batch(context)])
    for tag, value in reference.train_step(batches, context.config["TRAIN.LR"], log=True).items():
        tolerance = 1e-3 if tag == "train/grad_norm" else 1e-5
        assert float(actual["step 1"][tag]) == pytest.approx(value, rel=tolerance), tag
    gradients = reference.get_optimizer_tensors()
    assert gradients.keys() == actual["optimizer"].keys()
    for name, expected in gradients.items():
        # Below the heads, a ReLU whose input is within rounding error of zero can flip.
        tolerance = 1e-4 if name.startswith("heads.") else 2e-2
        error = (actual["optimizer"][name] - expected).norm()
        assert error <= tolerance * expected.norm() + 1e-7, name


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_the_reference(baton, tmp_path, case):
    assert_detector_parity(baton, tmp_path, *CASES[case], has_ties=case == "ties")


def test_the_training_benchmark_runs(baton):
    options = ["--baton", baton.binary, "--export", baton.exporter, "--forms", "tuned"]
    options += ["--rounds", "1", "--seconds", "0.1", "ssd-jpeg", "GENERAL.NUM_WORKERS=0"]
    arguments = ["MODEL.IMAGE_SIZE=64", "TRAIN.BATCH_SIZE=4"]
    output = run_command(
        [sys.executable, SCRIPTS_DIRECTORY / "benchmark.py", *options, *arguments]
    ).output
    assert output.splitlines()[2].endswith("), tuned |"), output


def test_detection_output_matches_torchvision_at_ssd300_size():
    example = find_program("BATON_DETECTION_OUTPUT", "examples/detection_output")
    options = ["--example", example, "--rounds", "1", "--seconds", "0"]
    # The script fails if the rows differ.
    output = run_command(
        [sys.executable, SCRIPTS_DIRECTORY / "benchmark_detection_output.py", *options]
    ).output
    assert output.count("x (") == 4, output
