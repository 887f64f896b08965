"""The full-image camera against the reference, and CameraHMR's files. `-s` shows the errors."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation

from harness.programs import run_command
from parity import (
    TRAINING_SETTINGS,
    check_parity,
    create_file_batches,
    format_summary,
    write_run_config,
)
from parity_inputs import IMAGE_SIZE, SAMPLE_COUNTS
from reference.camera import compute_translation
from reference.config import Config
from reference.execution_modes import EXECUTION_MODES
from reference.training_context import TrainingContext

SIZES = {"DIM": 24, "DEPTH": 1, "HEADS": 3, "DIM_HEAD": 4, "MLP_DIM": 20}
DECODER = {
    "MODEL.SMPL_HEAD.TRANSFORMER_INPUT": "mean_shape",
    **{f"MODEL.SMPL_HEAD.TRANSFORMER_DECODER.{key}": size for key, size in SIZES.items()},
}
MODEL = {
    "MODEL.CAMERA": "full_image",
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.DEPTH": 1,
    "MODEL.BACKBONE.EMBED_DIM": 24,
    "MODEL.BACKBONE.NUM_HEADS": 2,
    "MODEL.BACKBONE.DROP_PATH_RATE": 0,
    "LOSS_WEIGHTS.VERTICES": 0.002,
    **TRAINING_SETTINGS["gradients"],
}


@pytest.fixture(scope="module")
def settings(inputs, tmp_path_factory):
    """The parity inputs with a camera each: in ProHMR's layout, and to validate in BEDLAM's."""
    rng, directory = np.random.default_rng(3), tmp_path_factory.mktemp("camera")
    settings = inputs | MODEL
    for split, count in SAMPLE_COUNTS.items():
        key = f"DATASETS.{split}.PARITY.DATASET_FILE"
        arrays, settings[key] = dict(np.load(inputs[key])), directory / f"{split}.npz"
        intrinsics = np.tile(np.eye(3), (count, 1, 1))
        intrinsics[:, 0, 0] = intrinsics[:, 1, 1] = rng.uniform(90, 300, count)
        intrinsics[:, :2, 2] = rng.uniform(-40, 100, (count, 2))
        if split == "VAL":
            arrays = {
                **{name: arrays[name] for name in ("imgname", "center")},
                "scale": arrays["scale"] / 200,
                "gtkps": np.hstack([arrays["body_keypoints_2d"], arrays["extra_keypoints_2d"]]),
                "pose_cam": arrays["body_pose"],
                "shape": np.hstack([arrays["betas"], np.ones((count, 1))]),
                "trans_cam": rng.normal(0, 1, (count, 3)),
                "cam_ext": np.eye(4)
                + np.outer([0.1, 0.2, 5, 0], [0, 0, 0, 1]) * np.ones((count, 1, 1)),
            }
        np.savez(settings[key], **arrays, cam_int=intrinsics.astype(np.float32))
    return settings


@pytest.mark.parametrize("head", [DECODER, {"EXTRA.POSED_KEYPOINTS_3D": False}])
def test_losses_and_gradients_match_the_reference(baton, settings, head):
    comparisons = check_parity(baton, settings | head)
    print(f"\n{format_summary(comparisons)}")
    assert {"train/vertices", "val/loss"} <= {c.name for c in comparisons}
    assert all(c.passed for c in comparisons), format_summary(comparisons)


@pytest.fixture(scope="module", params=[DECODER, {}])
def model(baton, settings, tmp_path_factory, request):
    """A config, its weights in a CameraHMR-format checkpoint, and the reference."""
    directory = tmp_path_factory.mktemp("model")
    file = write_run_config(baton, settings | request.param | {"MODEL.BBOX_PADDING": 1}, directory)
    config = Config(baton.resolve_config(file))
    extra_names = ("smpl_head.deckp.weight", "cam_model.head.bias", "smpl_gt_male.shapedirs")
    tensors = load_file(config["MODEL.WEIGHTS"]) | dict.fromkeys(extra_names, torch.zeros(2))
    torch.save({"state_dict": tensors}, directory / "camerahmr.ckpt")
    context = TrainingContext(config, EXECUTION_MODES["plain"], torch.device("cpu"))
    return file, ("--weights", directory / "camerahmr.ckpt"), context


def run_reference(context, batch):
    trainer = context.create_trainer()
    trainer.model.eval()
    batch = {k: v.float() if v.is_floating_point() else v for k, v in batch.items()}
    with torch.no_grad():
        (prediction,), _ = trainer.predict(batch)
        camera = trainer.model(batch["image"], batch)[2]
    return prediction, compute_translation(camera, batch["box_conditioning"]), trainer.body


def test_validation_and_export_match_the_reference(baton, model, tmp_path):
    file, weights, context = model
    batches = list(create_file_batches(context)[1])
    batch = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    prediction, translation, body = run_reference(context, batch)

    result = run_command(baton.create_command(file, *weights, "--json", subcommand=["eval"]))
    assert "deckp" not in result.error_output
    metrics = json.loads(result.output)["all"]
    labels = np.load(context.config["DATASETS.VAL.PARITY.DATASET_FILE"])
    # OpenPose's mid-hip is the root joint, which no rotation moves.
    roots = body(prediction.rotations, batch["betas"])[:, 8].numpy()
    roots = roots + labels["trans_cam"] + labels["cam_ext"][:, :3, 3]
    distances = np.linalg.norm(
        (prediction.keypoints_3d[:, 8] + translation).numpy() - roots, axis=1
    )
    rotations = Rotation.from_matrix(prediction.rotations[:, 0].numpy())
    angles = (rotations * Rotation.from_rotvec(labels["pose_cam"][:, :3]).inv()).magnitude()
    assert metrics["translation_error"] == pytest.approx(1000 * distances.mean(), rel=1e-4)
    assert metrics["orientation_error"] == pytest.approx(np.degrees(angles.mean()), rel=1e-4)

    onnx_path = tmp_path / "model.onnx"
    run_command(baton.create_command(file, *weights, "--out", onnx_path, subcommand=["export"]))
    inputs = {"images": batch["image"], "box_conditioning": batch["box_conditioning"]}
    actual = onnxruntime.InferenceSession(onnx_path).run(
        ["rotations", "betas"], {name: values.float().numpy() for name, values in inputs.items()}
    )
    assert np.allclose(actual[0], prediction.rotations, atol=1e-4)
    assert np.allclose(actual[1], prediction.betas, atol=1e-4)


def test_predict_reads_exif_and_matches_the_reference(baton, model, settings, tmp_path):
    file, weights, context = model
    image = Image.new("RGB", (200, 150))
    image.paste(Image.open(settings["DATASETS.VAL.PARITY.IMG_DIR"] / "VAL-0.png"), (120, 10))
    tag = ExifTags.Base
    sensor = {tag.FocalLength: 9.0, tag.FocalPlaneXResolution: 1270.0}
    # The tags, and the focal length in pixels. The diagonal is 250 pixels, or 43.267 mm.
    cases = {
        "a.png": ({tag.FocalLengthIn35mmFilm: 26}, 150.23),
        "b.jpg": (sensor | {tag.ExifImageWidth: 400, tag.ExifImageHeight: 300}, 225),
        "c.jpg": (sensor | {tag.ExifImageWidth: 400, tag.ExifImageHeight: 400}, 250),
        "d.jpg": ({tag.FocalLength: 9.0, tag.FocalLengthIn35mmFilm: 0}, 250),
    }
    for name, (tags, _) in cases.items():
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = tags
        image.save(tmp_path / name, exif=exif)
    arguments = ("--box", "120,10,184,74", "--out", tmp_path / "out", "MODEL.BBOX_SHAPE=[1,1]")
    paths = (tmp_path / name for name in cases)
    run_command(baton.create_command(file, *weights, *arguments, *paths, subcommand=["predict"]))
    lines = (tmp_path / "out" / "predictions.jsonl").read_text().splitlines()
    people = [json.loads(line)["people"][0] for line in lines]
    focal_lengths = [person["focal_length"] for person in people]
    assert focal_lengths == pytest.approx([pixels for _, pixels in cases.values()], abs=0.01)

    batch = {name: values[:1] for name, values in next(create_file_batches(context)[1]).items()}
    focal_length = focal_lengths[0]
    batch["box_conditioning"] = torch.tensor([[52, -33, IMAGE_SIZE]]) / focal_length
    prediction, translation, _ = run_reference(context, batch)
    points = (prediction.keypoints_3d[0] + translation).numpy()
    assert np.allclose(people[0]["translation"], translation[0], atol=1e-4)
    assert np.allclose(people[0]["keypoints_3d"], prediction.keypoints_3d[0], atol=1e-4)
    pixels = focal_length * points[:, :2] / points[:, 2:] + [100, 75]
    assert np.allclose(people[0]["keypoints_2d"], pixels, atol=0.02)
