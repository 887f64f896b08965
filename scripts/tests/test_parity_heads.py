"""The decoder, the flow and the discriminator against the reference. `-s` shows the errors."""

import json
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

from harness.programs import run_command, write_config
from parity import (
    TRAINING_SETTINGS,
    check_parity,
    create_file_batches,
    format_summary,
    write_run_config,
)
from parity_drop_path import DROP_PATH_VIT, add_drop_path_masks
from parity_inputs import IMAGE_SIZE, MOCAP_ROW_COUNT, SAMPLE_COUNTS
from parity_random import Rng
from reference.augment import View
from reference.config import Config
from reference.crops import CropDataset
from reference.execution_modes import EXECUTION_MODES
from reference.training_context import TrainingContext
from upstream_hand import create_hand_model

# The number of values that a sample's crop consumes from its RNG before the real poses.
CROP_DRAW_COUNT = 16
# The flow's batch norms see as few as six rows, which amplifies rounding error unpredictably: with
# other seeds, PyTorch's own fp32 gradients are between 2e-5 and 1.1e-4 from its fp64 ones.
FLOW_MIN_TOLERANCE = 3e-4


def create_decoder_settings(name, **options):
    sizes = {"DIM": 24, "DEPTH": 2, "HEADS": 3, "DIM_HEAD": 4, "MLP_DIM": 20, **options}
    return {f"MODEL.{name}.TRANSFORMER_DECODER.{key}": value for key, value in sizes.items()}


RESNET18 = {"MODEL.BACKBONE.NUM_LAYERS": 18}
EVERY_OPTION = {
    **create_decoder_settings("SMPL_HEAD", DROPOUT=0.2, EMB_DROPOUT=0.3, EMB_DROPOUT_TYPE="zero"),
    "MODEL.SMPL_HEAD.TRANSFORMER_INPUT": "mean_shape",
    "MODEL.SMPL_HEAD.IEF_ITERS": 2,
}
HAND = create_decoder_settings("MANO_HEAD", EMB_DROPOUT=0.2, EMB_DROPOUT_TYPE="normal")
FLOW = {
    "MODEL.FLOW.NUM_LAYERS": 3,
    "MODEL.FLOW.LAYER_HIDDEN_FEATURES": 16,
    "MODEL.FC_HEAD.NUM_FEATURES": 16,
    "TRAIN.BATCH_SIZE": 8,
    "TRAIN.NUM_TRAIN_SAMPLES": 3,
    # More than one evaluation chunk.
    "TRAIN.NUM_TEST_SAMPLES": 270,
    "TRAIN.SMPL_PARAM_NOISE_RATIO": 0.05,
    "LOSS_WEIGHTS.NLL": 0.004,
    "LOSS_WEIGHTS.ORTHOGONAL": 0.02,
    **{
        f"LOSS_WEIGHTS.{term}_EXP": 0.01 * rank
        for rank, term in enumerate(
            ["KEYPOINTS_2D", "KEYPOINTS_3D", "GLOBAL_ORIENT", "BODY_POSE", "BETAS"], 1
        )
    },
}
GRADIENTS = TRAINING_SETTINGS["gradients"]
# Without the backbone's ReLUs, several steps can be checked at the tolerance of one.
UPDATES = TRAINING_SETTINGS["adamw"] | {
    "GENERAL.TOTAL_STEPS": 3,
    "MODEL.BACKBONE.FREEZE": True,
    "TRAIN.EMA": 0.28,
    "TRAIN.NUM_TEST_SAMPLES": 4,
}
CASES = {
    "decoder-gradients": EVERY_OPTION | GRADIENTS,
    "decoder-adamw": create_decoder_settings("SMPL_HEAD") | UPDATES | {"TRAIN.ACCUMULATE": 2},
    # No attention dropout: Baton reserves noise for more tokens than HMR 2.0's ViT produces.
    "vit-decoder-gradients": DROP_PATH_VIT
    | create_decoder_settings("SMPL_HEAD", EMB_DROPOUT=0.2, EMB_DROPOUT_TYPE="normal")
    | {"MODEL.SMPL_HEAD.COORDINATE_SCALE": 1.5, "LOSS_WEIGHTS.JOINT_LIMITS": 0.3}
    | GRADIENTS,
    "hand-gradients": HAND | GRADIENTS,
    "flow-gradients": FLOW | GRADIENTS,
    "flow-adamw": FLOW | UPDATES,
}


@pytest.fixture(scope="module")
def hands(inputs, tmp_path_factory):
    """The same images, labeled as hands. HaMeR's crop is twice as wide as the box."""
    rng, directory = np.random.default_rng(2), tmp_path_factory.mktemp("hands")
    model = create_hand_model()
    posedirs = rng.normal(0, 0.005, (len(model["weights"]), 3, 135))
    np.savez(directory / "hand.npz", **model, posedirs=posedirs)
    settings = {"MANO.MODEL_PATH": directory / "hand.npz"}
    for split in SAMPLE_COUNTS:
        key = f"DATASETS.{split}.PARITY.DATASET_FILE"
        body, settings[key] = np.load(inputs[key]), directory / f"{split}.npz"
        np.savez(
            settings[key],
            **{name: body[name] for name in ("imgname", "center", "betas", "has_betas")},
            **{f"hand_keypoints_{n}d": body[f"body_keypoints_{n}d"][:, :21] for n in (2, 3)},
            scale=body["scale"] / 2,
            hand_pose=body["body_pose"][:, :48],
            has_hand_pose=body["has_body_pose"],
        )
    return settings


def iterate_hand_batches(context, split):
    entry = context.config[f"DATASETS.{split}.PARITY"]
    batch_size = context.config["TRAIN.BATCH_SIZE"]
    file, view = np.load(entry["DATASET_FILE"]), View(np.zeros(2), IMAGE_SIZE)
    convert_crop = CropDataset([], context.config, context.execution_mode).convert_crop
    images = [np.array(Image.open(f"{entry['IMG_DIR']}/{name}")) for name in file["imgname"]]
    columns = {
        "image": np.stack([convert_crop(image, view) for image in images]),
        "keypoints_2d": file["hand_keypoints_2d"] / [IMAGE_SIZE, IMAGE_SIZE, 1] - [0.5, 0.5, 0],
        "keypoints_3d": file["hand_keypoints_3d"],
        "pose": file["hand_pose"].reshape(-1, 16, 3),
        "has_pose": file["has_hand_pose"],
        "betas": file["betas"],
        "has_betas": file["has_betas"],
        "evaluated_keypoints": np.ones((len(images), 21), bool),
        "expansion": np.full((len(images), 1), 2.0),
    }
    for start in range(0, len(images), batch_size):
        yield {
            name: torch.tensor(values[start : start + batch_size])
            for name, values in columns.items()
        }


def create_seeded_batches(context):
    """Returns the batches with the noise, real poses and latents that Baton samples for them."""
    config, is_hand = context.config, context.config.get("MODEL.MANO_HEAD")
    train, val = (
        (iterate_hand_batches(context, split) for split in SAMPLE_COUNTS)
        if is_hand
        else create_file_batches(context)
    )
    seed, batch_size = config["GENERAL.SEED"], config["TRAIN.BATCH_SIZE"]
    real = np.load(config["DATASETS.MOCAP"])
    pose = real["hand_pose" if is_hand else "body_pose"].reshape(MOCAP_ROW_COUNT, -1, 3)

    def sample_mocap_rows(position):
        rng = Rng(seed, "augment", *position)
        draw_count = CROP_DRAW_COUNT + config["TRAIN.NUM_TRAIN_SAMPLES"]
        return [rng.sample_index(MOCAP_ROW_COUNT) for _ in range(draw_count)][CROP_DRAW_COUNT:]

    def add_training_noise(batch, first):
        positions = [
            divmod(index, config.global_batch_size) for index in range(first, first + batch_size)
        ]
        rows = np.array([sample_mocap_rows(position) for position in positions])
        uniform = np.stack(
            [Rng(seed, "noise", *position).sample_uniform_block(2000) for position in positions]
        )
        random_inputs = {
            "uniform": uniform,
            "real_pose": pose[rows],
            "real_betas": real["betas"][rows],
        }
        return batch | {name: torch.tensor(values) for name, values in random_inputs.items()}

    def iterate_validation_batches():
        rng, sample_count = Rng(seed, "latents", 0, 0), config["TRAIN.NUM_TEST_SAMPLES"] - 1
        latents = torch.tensor([rng.sample_normal() for _ in range(sample_count * 144)]).view(
            1, sample_count, 144
        )
        for batch in val:
            yield batch | {"latents": latents.repeat(len(batch["image"]), 1, 1)}

    return map(add_training_noise, train, count(0, batch_size)), iterate_validation_batches()


def check_head_parity(baton, settings, *overrides):
    create_batches = add_drop_path_masks(create_seeded_batches)
    comparisons = check_parity(
        baton, RESNET18 | settings, *overrides, create_batches=create_batches
    )
    if "MODEL.FLOW.NUM_LAYERS" in settings:
        comparisons = [
            replace(c, tolerance=max(c.tolerance, FLOW_MIN_TOLERANCE)) for c in comparisons
        ]
    # A batch norm follows these biases, so their gradient is only rounding error.
    return [c for c in comparisons if "linear_layers.0.bias" not in c.name]


@pytest.mark.parametrize("case", CASES)
def test_a_head_and_its_discriminator_match_the_reference(baton, inputs, mocap, hands, case):
    comparisons = check_head_parity(
        baton, inputs | mocap | (hands if "hand" in case else {}) | CASES[case]
    )
    print(f"\n{case}\n{format_summary(comparisons)}")
    assert any(c.name.startswith("discriminator.") for c in comparisons if c.group == "optimizer")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


def test_tolerances_detect_a_small_change_in_the_adversarial_weight(baton, inputs, mocap):
    comparisons = check_head_parity(
        baton, inputs | mocap | CASES["decoder-adamw"], "LOSS_WEIGHTS.ADVERSARIAL=0.303"
    )
    failed = {c.name.split(".")[0] for c in comparisons if not c.passed and c.group == "optimizer"}
    assert failed == {"smpl_head", "discriminator"}


@pytest.mark.parametrize(("case", "padding"), [("flow-adamw", 1.2), ("hand-gradients", 2.0)])
def test_predict_matches_the_mode_of_the_reference(
    baton, inputs, mocap, hands, tmp_path, case, padding
):
    is_hand = "hand" in case
    settings = RESNET18 | inputs | mocap | (hands if is_hand else {}) | CASES[case]
    file = write_run_config(baton, settings, tmp_path, create_seeded_batches)
    context = TrainingContext(
        Config(baton.resolve_config(file)), EXECUTION_MODES["tuned"], torch.device("cpu")
    )
    trainer, batch = context.create_trainer(torch.float64), next(create_seeded_batches(context)[1])
    trainer.model.eval()
    with torch.no_grad():
        (mode, *_), _ = trainer.predict(
            {k: v.double() if v.is_floating_point() else v for k, v in batch.items()}
        )

    # The box whose crop is the image, pixel for pixel.
    center, radius = IMAGE_SIZE / 2, IMAGE_SIZE / 2 / padding
    box = ",".join(str(center + sign * radius) for sign in (-1, -1, 1, 1))
    image_path = inputs["DATASETS.VAL.PARITY.IMG_DIR"] / "VAL-0.png"
    arguments = ("--weights", context.config["MODEL.WEIGHTS"], "--box", box, "--out", tmp_path)
    run_command(baton.create_command(file, *arguments, image_path, subcommand=["predict"]))
    prediction = json.loads((tmp_path / "predictions.jsonl").read_text())
    (actual,) = prediction["hands" if is_hand else "people"]

    pose = [actual["global_orient"], *actual["hand_pose" if is_hand else "body_pose"]]
    assert np.allclose(Rotation.from_rotvec(pose).as_matrix(), mode.rotations[0], atol=1e-4)
    assert np.allclose(actual["betas"], mode.betas[0], atol=1e-4)
    assert np.allclose(actual["keypoints_3d"], mode.keypoints_3d[0], atol=1e-4)
    assert np.allclose(
        actual["crop_camera_keypoints_2d"], mode.keypoints_2d[0] * IMAGE_SIZE + center, atol=0.02
    )


def test_only_the_root_of_hamers_mean_pose_is_converted(baton, inputs, hands, tmp_path):
    fingers = Rotation.random(15, 0).as_matrix()[..., :2].transpose(0, 2, 1).ravel()
    np.savez(
        tmp_path / "mean.npz",
        pose=[1, 0, 0, -1, 0, 0, *fingers],
        shape=np.zeros(10),
        cam=[4.0, 0, 0],
    )
    overrides = {f"GENERAL.{key}_DIR": tmp_path / key for key in ("CHECKPOINT", "SUMMARY")}
    overrides |= {"MANO.MEAN_PARAMS": tmp_path / "mean.npz", "GENERAL.TOTAL_STEPS": 1}
    baton.train(write_config(tmp_path / "hand.toml", RESNET18 | inputs | hands | HAND | overrides))
    tensors = load_file(max(tmp_path.glob("CHECKPOINT/*/step-*/model.safetensors")))
    assert np.allclose(tensors["mano_head.init_hand_pose"], [1, 0, 0, 0, -1, 0, *fingers])
