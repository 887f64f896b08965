"""The sample code of docs/export.md gives the results of `baton predict`, with upstream's crop."""

import json
import re

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from harness.programs import SCRIPTS_DIRECTORY, run_command, write_config
from tiny_vit import BASE, DECODER

CLASSIFY = {"MODEL.TASK": "classify", "MODEL.RESIZE_WIDTH": 48}
BICUBIC = {"CLASSIFY.RESIZE_FILTER": "bicubic", "MODEL.COLOR_FORMAT": "bgr"}
MNN = {"CLASSIFY.CROP_MODE": "mnn", "CLASSIFY.CROP_FRACTION": [0.9, 0.7]}
REPLICATE = {"DATASETS.BORDER_MODE": "replicate", "MODEL.BBOX_SHAPE": [192, 256]}
# Settings, and the box.
CASES = {
    "center": (CLASSIFY, None),
    "center-bicubic": (CLASSIFY | BICUBIC, None),
    "mnn": (CLASSIFY | MNN | {"TRAIN.NORMALIZE_PER_IMAGE": True}, None),
    "stretch": ({"MODEL.TASK": "detect", "MODEL.COLOR_FORMAT": "gray"}, None),
    "no-box": (DECODER, None),
    "small-box": (DECODER, [40.5, 30, 61, 58]),
    "box-over-the-border": (DECODER | REPLICATE, [70, 20, 140, 110]),
}
# The error may be this fraction of what shifting the image by one pixel changes.
MAX_ERROR_FRACTION = 0.2


@pytest.fixture(scope="module")
def sample():
    """The names that the sample code defines."""
    text = (SCRIPTS_DIRECTORY.parent / "docs" / "export.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    namespace = {}
    exec(code, namespace)
    return namespace


def train_model(baton, directory, settings):
    """Returns the function that runs a command on the model, and the pixels of `image.png`."""
    config = write_config(directory / "tiny.toml", BASE | settings)
    blocks = np.random.default_rng(0).integers(0, 256, (21, 27, 3), np.uint8)
    pixels = blocks.repeat(5, 0).repeat(5, 1)[:101, :131]
    Image.fromarray(pixels).save(directory / "image.png")
    run_command(baton.create_command(config), directory)

    def run_subcommand(subcommand, *arguments):
        run_command(baton.create_command(config, *arguments, subcommand=[subcommand]), directory)

    return run_subcommand, pixels


def read_prediction(directory):
    return json.loads((directory / "predictions" / "predictions.jsonl").read_text())


def measure_error(prediction, outputs):
    if "people" in prediction:
        return np.abs(outputs["betas"] - prediction["people"][0]["betas"]).mean()
    if "top" in prediction:
        entries = prediction["top"]
        return np.mean(
            [abs(outputs["probabilities"][e["class"]] - e["probability"]) for e in entries]
        )
    scores = [detection["score"] for detection in prediction["detections"]]
    return np.abs(np.sort(outputs["scores"][:, 1])[::-1][: len(scores)] - scores).mean()


@pytest.mark.parametrize("name", CASES)
def test_the_sample_gives_the_results_of_predict(baton, sample, tmp_path, name):
    settings, box = CASES[name]
    run_subcommand, pixels = train_model(baton, tmp_path, settings)
    arguments = ["--box", ",".join(map(str, box))] if box else []
    if name == "stretch":
        arguments.append("DETECT.NMS_THRESHOLD=1")
    run_subcommand("predict", "image.png", *arguments)
    run_subcommand("export")
    Image.fromarray(np.roll(pixels, 1, axis=1)).save(tmp_path / "shifted.png")
    error, shifted_error = (
        measure_error(
            read_prediction(tmp_path),
            sample["run_model"](tmp_path / "tiny.onnx", tmp_path / image_name, box),
        )
        for image_name in ("image.png", "shifted.png")
    )
    print(f"\n{name}: error {error:.1e}, with a shift of one pixel {shifted_error:.1e}")
    assert error < MAX_ERROR_FRACTION * shifted_error


def test_a_torch_checkpoint_gets_the_crop_of_upstreams_demo(baton, sample, tmp_path):
    run_subcommand, pixels = train_model(baton, tmp_path, DECODER)
    weights = load_file(next(tmp_path.glob("checkpoints/tiny/step-*2/model.safetensors")))
    torch.save({"state_dict": weights}, tmp_path / "hmr2.ckpt")
    run_subcommand("predict", "--weights", "hmr2.ckpt", "image.png", "--box", "40,30,70,50")
    run_subcommand("export", "--weights", "hmr2.ckpt")

    # HMR 2.0 widens the unpadded box of 30 x 20 to 192:256, and maps three points to the crop.
    errors = []
    for center in ([55, 40], [56, 40]):
        points = np.array([[0, 0], [0, 1], [1, 0]])
        matrix = cv2.getAffineTransform(
            np.float32(center + 20 * points), np.float32(16 + 16 * points)
        )
        Image.fromarray(cv2.warpAffine(pixels, matrix, (32, 32))).save(tmp_path / "crop.png")
        # This box makes the sample take all pixels unchanged.
        outputs = sample["run_model"](tmp_path / "tiny.onnx", tmp_path / "crop.png", [4, 0, 28, 32])
        errors.append(measure_error(read_prediction(tmp_path), outputs))
    assert errors[0] < MAX_ERROR_FRACTION * errors[1]
