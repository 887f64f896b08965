"""Files of `torch.save` as initial weights, and for evaluation."""

import argparse
import json
import subprocess

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

from harness.programs import write_config
from reference.model import Regressor, create_mean_parameters
from upstream_runs import UPSTREAM_CONFIG_NAMES, Run

EXIT_STOPPED, EXIT_INVALID_INPUT = 75, 2
REGRESSOR = ("MODEL.FLOW=null", "LOSS_WEIGHTS.ADVERSARIAL=0")


@pytest.fixture
def load_initial_weights(baton, project, tmp_path):
    """A function that returns a run's initial weights and its stderr."""

    def load_initial_weights(model_name, *overrides):
        run = Run(baton, project, model_name, tmp_path / f"run{len(list(tmp_path.iterdir()))}")
        stopped = run.run_baton("GENERAL.TIME_TO_RUN=0.001", *overrides)
        assert stopped.returncode == EXIT_STOPPED, stopped.stderr
        return run.load_tensors(0), stopped.stderr

    return load_initial_weights


def perturb_tensor(name, tensor):
    """Returns non-initial values, in PyTorch's dtypes and not always row-major."""
    if name.endswith("_features"):
        return tensor.long()
    if name.endswith("initialized"):
        return torch.tensor(True)
    tensor = tensor + 0.01 * torch.rand_like(tensor)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@pytest.mark.parametrize("model_name", UPSTREAM_CONFIG_NAMES)
def test_a_lightning_checkpoint_loads_for_training_and_evaluation(
    baton, project, load_initial_weights, model_name, tmp_path
):
    state = {
        name: perturb_tensor(name, tensor)
        for name, tensor in load_initial_weights(model_name)[0].items()
    }
    body = {f"{'mano' if model_name == 'hamer' else 'smpl'}.v_template": torch.ones(9, 3)}
    body["flow.flow._transform.dummy_buffer"] = torch.tensor(1.0)
    body["backbone.layer1.total_ops"] = body["backbone.layer1.total_params"] = torch.zeros(1)
    extras = {"hyper_parameters": {"cfg": argparse.Namespace(LR=1)}, "global_step": 7}
    # The length of the released file's name can mislead a zip reader.
    file = tmp_path / "epoch=35-step=1000000.ckpt"
    torch.save({"state_dict": {"initialized": torch.tensor(False)} | state | body, **extras}, file)

    loaded, error_output = load_initial_weights(model_name, f"MODEL.WEIGHTS={file}")
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name], tensor.float()) for name, tensor in state.items())
    assert "discriminator (" in error_output
    assert "unused in" not in error_output and "not loaded" not in error_output

    # The discriminator is the only module that evaluation does not require.
    def run_eval(omitted_name):
        torch.save(
            {name: tensor for name, tensor in state.items() if omitted_name not in name}, file
        )
        return Run(baton, project, model_name, tmp_path).run_baton(
            "--json", "--weights", str(file), subcommand=("eval",)
        )

    assert json.loads(run_eval("discriminator").stdout)
    rejected = run_eval("init_cam")
    assert rejected.returncode == EXIT_INVALID_INPUT and "init_cam" in rejected.stderr


def test_a_spin_regressor_gives_the_same_rotations(load_initial_weights, tmp_path):
    spin, converted = (
        Regressor(512, create_mean_parameters(is_hand=False), 1024, 3, 0).double() for _ in range(2)
    )
    torch.nn.init.normal_(spin.decpose.weight, std=0.01)
    backbone = torchvision.models.resnet18()
    backbone.fc = torch.nn.Identity()
    state = {f"module.{k}": v for k, v in (backbone.state_dict() | spin.state_dict()).items()}
    file = tmp_path / "model_checkpoint.pt"
    torch.save({"model": state, "epoch": 1}, file, _use_new_zipfile_serialization=False)

    loaded, _ = load_initial_weights("prohmr", *REGRESSOR, f"MODEL.WEIGHTS={file}")
    assert torch.equal(loaded["backbone.conv1.weight"], backbone.conv1.weight)
    converted.load_state_dict({k[5:]: v for k, v in loaded.items() if k.startswith("head.")})
    features = torch.randn(2, 512).double()
    (pose, *rest), (expected, *others) = converted(features), spin(features)
    # SPIN reads a joint's six numbers as a 3 x 2 matrix, and Baton as its two columns.
    torch.testing.assert_close(pose.view(-1, 2, 3), expected.view(-1, 3, 2).mT, atol=1e-5, rtol=0)
    torch.testing.assert_close(rest, others, atol=1e-5, rtol=0)


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_a_vitpose_checkpoint_loads_into_the_backbone(
    baton, project, load_initial_weights, prefix, tmp_path
):
    initial, _ = load_initial_weights("hamer")
    backbone = {
        k: torch.rand_like(v).half() for k, v in initial.items() if k.startswith("backbone.")
    }
    state = {k.replace("backbone.", prefix): v for k, v in backbone.items()}
    file = tmp_path / "vitpose_backbone.pth"
    torch.save({"state_dict": state | {"keypoint_head.weight": torch.ones(1)}}, file)
    key = f"MODEL.BACKBONE.PRETRAINED_WEIGHTS={file}"
    loaded, error_output = load_initial_weights("hamer", key)
    assert all(torch.equal(loaded[k], v.float()) for k, v in (initial | backbone).items())
    assert "unused in the file: keypoint_head (1)" in error_output

    for invalid_state, expected_message in [
        ({k: v for k, v in state.items() if "blocks.1." not in k}, "backbone.blocks.1."),
        (state | {f"{prefix}blocks.2.norm1.bias": torch.ones(64)}, "deeper"),
        (state | {f"{prefix}last_norm.bias": torch.ones(65)}, "shape [65]"),
        ({"encoder.weight": torch.ones(1)}, "none of its 1 tensors"),
        (torch.nn.Linear(1, 1), "state_dict()"),
    ]:
        torch.save(invalid_state, file)
        rejected = Run(baton, project, "hamer", tmp_path / "rejected").run_baton(key)
        assert rejected.returncode == EXIT_INVALID_INPUT and expected_message in rejected.stderr, (
            rejected.stderr
        )


def test_a_head_with_mismatched_shapes_keeps_its_initialization(load_initial_weights, tmp_path):
    narrow, _ = load_initial_weights("prohmr", *REGRESSOR, "MODEL.HEAD.HIDDEN_FEATURES=8")
    narrow = {name: tensor + 1 for name, tensor in narrow.items()}
    torch.save(narrow, file := tmp_path / "narrow.pt")
    loaded, error_output = load_initial_weights("prohmr", *REGRESSOR, f"MODEL.WEIGHTS={file}")
    assert "head.deccam.weight is [3, 8] in the file and [3, 1024] in the model" in error_output
    assert torch.equal(loaded["backbone.bn1.bias"], narrow["backbone.bn1.bias"])
    assert loaded["head.deccam.bias"].abs().max() < 0.5


def test_a_classifier_head_loads_if_the_class_count_matches(baton, tmp_path):
    state = torchvision.models.resnet18(num_classes=2).state_dict()
    torch.save(state, file := tmp_path / "resnet18.pth")
    for classes in ("ab", "abc"):
        directory = tmp_path / classes
        for name in classes:
            (directory / "images" / name).mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(directory / "images" / name / "0.png")
        settings = {
            "MODEL.TASK": "classify",
            "MODEL.WEIGHTS": file,
            "MODEL.BACKBONE.NUM_LAYERS": 18,
            "TRAIN.BATCH_SIZE": 2,
            "DATASETS.TRAIN.A.TYPE": "ImageFolder",
            "DATASETS.TRAIN.A.IMG_DIR": "images",
            "GENERAL.TIME_TO_RUN": 0.001,
        }
        command = baton.create_command(write_config(directory / "run.toml", settings))
        assert subprocess.run(command, cwd=directory).returncode == EXIT_STOPPED
        loaded = load_file(directory / "checkpoints/run/step-00000000/model.safetensors")
        assert torch.equal(loaded["backbone.conv1.weight"], state["conv1.weight"])
        assert torch.equal(loaded["fc.weight"][:2], state["fc.weight"]) == (classes == "ab")
