"""Exported models pass the ONNX checker, and ONNX Runtime gives the CPU backend's outputs."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import get_attribute_value, make_tensor_value_info
from onnx.numpy_helper import to_array
from PIL import Image
from safetensors.numpy import load_file, save_file

from harness.programs import Baton, ProgramError, run_command, write_config
from under_test import find_program
from upstream_files import write_project

TOLERANCE = 1e-4

TINY = {
    "GENERAL.TOTAL_STEPS": 4,
    "GENERAL.VAL_BATCHES": 1,
    "GENERAL.NUM_WORKERS": 1,
    "GENERAL.MIXED_PRECISION": False,
    "TRAIN.BATCH_SIZE": 4,
    "TRAIN.LR": 2e-3,
    "MODEL.IMAGE_SIZE": 64,
    "EXTRA.NUM_LOG_IMAGES": 0,
}
SYNTHETIC = {"DATASETS.TRAIN.SYNTH.TYPE": "Synthetic", "DATASETS.TRAIN.SYNTH.NUM_SAMPLES": 64}


def prefix_keys(section, options):
    return {f"{section}.{key}": value for key, value in options.items()}


RESNET = {"MODEL.BACKBONE.NUM_LAYERS": 18}
VIT = prefix_keys("MODEL.BACKBONE", {"TYPE": "vit", "DEPTH": 2, "EMBED_DIM": 48, "NUM_HEADS": 3})
DECODER = {"DIM": 32, "DEPTH": 2, "HEADS": 2, "DIM_HEAD": 8, "MLP_DIM": 48}
FLOW = {"NUM_LAYERS": 2, "LAYER_HIDDEN_FEATURES": 32, "LAYER_DEPTH": 1}
# `baton predict` takes an image of the input's size as it is.
CLASSIFY = {"MODEL.TASK": "classify", "CLASSIFY.CROP_MODE": "mnn", "MODEL.RESIZE_WIDTH": 48}
DETECT = {"MODEL.TASK": "detect"}
# A non-default value for each of DetectionOutput's configurable parameters.
NON_DEFAULT_DETECT = {
    "SHARE_LOCATION": False,
    "BACKGROUND_LABEL_ID": 1,
    "NMS_THRESHOLD": 0.625,
    "TOP_K": -1,
    "ETA": 0.75,
    "CODE_TYPE": "CORNER_SIZE",
    "VARIANCE_ENCODED_IN_TARGET": True,
    "KEEP_TOP_K": 17,
    "CONFIDENCE_THRESHOLD": 0.125,
    "VISUALIZE": True,
    "VISUALIZE_THRESHOLD": 0.25,
    "SAVE_FILE": "/seen.png",
}

MODELS = {
    "classify-resnet": RESNET
    | CLASSIFY
    | {
        "MODEL.COLOR_FORMAT": "bgr",
        "MODEL.PIXEL_MEAN": [104, 117, 123],
        "MODEL.PIXEL_SCALE": 0.017,
    },
    "classify-vit": VIT | CLASSIFY | {"TRAIN.NORMALIZE_PER_IMAGE": True},
    "classify-dinov2": VIT
    | CLASSIFY
    | prefix_keys("MODEL.BACKBONE", {"LAYER_SCALE": True, "NUM_REGISTERS": 2, "PATCH_SIZE": 14})
    | {"MODEL.IMAGE_SIZE": 56, "MODEL.RESIZE_WIDTH": 42, "TRAIN.LR": 0.05},
    "detect": RESNET | DETECT,
    "detect-non-default": VIT | DETECT | prefix_keys("DETECT", NON_DEFAULT_DETECT),
    "regressor": RESNET | {"MODEL.HEAD.HIDDEN_FEATURES": 32, "LOSS_WEIGHTS.ADVERSARIAL": 0.01},
    "hmr2": VIT
    | prefix_keys("MODEL.SMPL_HEAD.TRANSFORMER_DECODER", DECODER)
    | {"MODEL.SMPL_HEAD.COORDINATE_SCALE": 1},
    "hamer": VIT
    | prefix_keys("MODEL.MANO_HEAD.TRANSFORMER_DECODER", DECODER)
    | prefix_keys("MODEL.MANO_HEAD", {"TRANSFORMER_INPUT": "mean_shape", "IEF_ITERS": 2}),
    "prohmr": RESNET | prefix_keys("MODEL.FLOW", FLOW) | {"MODEL.FC_HEAD.NUM_FEATURES": 256},
}


@dataclass(frozen=True)
class TrainedModel:
    baton: Baton
    config: Path
    overrides: list[str]

    def run_subcommand(self, subcommand, *arguments):
        return run_command(
            self.baton.create_command(
                self.config, *self.overrides, *arguments, subcommand=[subcommand]
            )
        )

    def export_onnx(self, name, *arguments):
        path = self.config.with_name(name)
        self.run_subcommand("export", *arguments, "--out", path)
        return path

    def load_checkpoint(self):
        return load_file(max(self.config.parent.glob("*/step-*/model.safetensors")))


@pytest.fixture(scope="module")
def project(baton, tmp_path_factory):
    return write_project(baton, tmp_path_factory.mktemp("project"), train=16, val=4)


@pytest.fixture(scope="module")
def train_model(baton, project, tmp_path_factory):
    """A function that trains one of `MODELS` briefly, so its statistics and zero tensors change."""

    @cache
    def train(name):
        directory = tmp_path_factory.mktemp(name)
        directories = {
            "GENERAL.CHECKPOINT_DIR": directory,
            "GENERAL.SUMMARY_DIR": directory / "logs",
        }
        data, overrides = SYNTHETIC, []
        if name == "hamer":
            # Without a discriminator, Baton rejects an override of DATASETS.MOCAP.
            data = {}
            overrides = [item for item in project.list_hamer_overrides() if "MOCAP=" not in item]
        if "LOSS_WEIGHTS.ADVERSARIAL" in MODELS[name]:
            overrides = [f"DATASETS.MOCAP={project.directory}/data/cmu_mocap.npz"]
        config = write_config(directory / "tiny.toml", TINY | directories | data | MODELS[name])
        baton.train(config, *overrides)
        return TrainedModel(baton, config, overrides)

    return train


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": images}), strict=True))


def compute_expected_outputs(directory, *arguments):
    """Planar images and the CPU backend's outputs for them, at batch sizes 1 and 3."""
    run_command(
        [find_program("BATON_ONNX_REFERENCE", "examples/onnx_reference"), directory, *arguments]
    )

    def convert_array(entry):
        return np.array(entry["values"], np.float32).reshape(entry["shape"])

    return [
        (
            convert_array(case["images"]).transpose(0, 3, 1, 2),
            {name: convert_array(entry) for name, entry in case["outputs"].items()},
        )
        for case in json.loads((directory / "expected.json").read_text())
    ]


def assert_outputs_match(path, cases):
    onnx.checker.check_model(path, full_check=True)
    assert [len(images) for images, _ in cases] == [1, 3]
    for images, expected in cases:
        actual = run_onnx(path, images)
        assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
        errors = {name: float(np.abs(actual[name] - expected[name]).max()) for name in expected}
        print(f"\nbatch {len(images)}: largest difference {max(errors.values()):.1e}")
        assert {name: error for name, error in errors.items() if not error <= TOLERANCE} == {}


def get_shapes(values):
    dims = {value.name: value.type.tensor_type.shape.dim for value in values}
    return {name: [dim.dim_param or dim.dim_value for dim in dims[name]] for name in dims}


def test_every_translated_operation_with_embedded_and_external_weights(tmp_path):
    cases = compute_expected_outputs(tmp_path)
    assert_outputs_match(tmp_path / "inline.onnx", cases)
    assert (tmp_path / "external.onnx.data").stat().st_size > 0
    assert_outputs_match(tmp_path / "external.onnx", cases)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_matches_baton(train_model, name):
    trained_model = train_model(name)
    path = trained_model.export_onnx("model.onnx")
    cases = compute_expected_outputs(
        trained_model.config.parent, trained_model.config, *trained_model.overrides
    )
    assert_outputs_match(path, cases)
    images, outputs = cases[1]
    for output, values in outputs.items():
        assert np.ptp(values, axis=0).max() > 10 * TOLERANCE, f"{output} ignores the image"

    model = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    assert get_shapes(model.graph.input) == {"images": ["batch", *images.shape[1:]]}
    assert get_shapes(model.graph.output) == {
        k: ["batch", *v.shape[1:]] for k, v in outputs.items()
    }

    # Weights are stored in PyTorch's layout, without duplicates.
    stored = {item.name: to_array(item) for item in model.graph.initializer}
    saved = trained_model.load_checkpoint()
    for key in saved:
        if key in stored or (key.startswith("backbone.") and key.endswith(".weight")):
            assert np.array_equal(stored[key], saved[key].reshape(stored[key].shape)), key
    large = [values.tobytes() for values in stored.values() if values.size > 1000]
    assert len(set(large)) == len(large)
    assert sum(item.size for item in stored.values()) < 1.1 * sum(
        item.size for item in saved.values()
    )


@pytest.mark.parametrize("name", ["classify-resnet", "classify-vit"])
def test_preprocessing_from_the_metadata_reproduces_predict(train_model, name, tmp_path):
    trained_model = train_model(name)
    image_paths = [tmp_path / f"{index}.png" for index in range(3)]
    pixels = np.random.default_rng(0).integers(0, [250, 90, 170], (3, 64, 48, 3), np.uint8)
    for image_path, image in zip(image_paths, pixels, strict=True):
        Image.fromarray(image).save(image_path)
    trained_model.run_subcommand("predict", *image_paths, "--out", tmp_path)

    path = trained_model.export_onnx("model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert metadata["task"] == "classify"
    images = {"rgb": pixels, "bgr": pixels[..., ::-1]}[metadata["color_format"]] / 255
    if json.loads(metadata["normalize_per_image"]):
        mean, std = images.mean((1, 2), keepdims=True), images.std((1, 2), keepdims=True) + 1e-6
    else:
        mean, std = json.loads(metadata["mean"]), json.loads(metadata["std"])
    outputs = run_onnx(path, ((images - mean) / std).transpose(0, 3, 1, 2).astype(np.float32))

    lines = (tmp_path / "predictions.jsonl").read_text().splitlines()
    for line, probabilities in zip(lines, outputs["probabilities"], strict=True):
        actual = dict(zip(json.loads(metadata["classes"]), probabilities, strict=True))
        expected = {entry["label"]: entry["probability"] for entry in json.loads(line)["top"]}
        assert len(expected) > 1
        assert {label: actual[label] for label in expected} == pytest.approx(
            expected, abs=TOLERANCE
        )


def test_detection_output_has_its_thirteen_attributes(train_model):
    model = onnx.load(
        train_model("detect-non-default").export_onnx("node.onnx", "--detection-output")
    )
    node = model.graph.node[-1]
    assert (node.op_type, node.domain) == ("DetectionOutput", "")
    assert (node.input, node.output) == (["loc", "conf", "priors"], ["detection_out"])
    assert get_shapes(model.graph.output) == {"detection_out": [1, 1, 1, 7]}

    attribute_types = onnx.AttributeProto
    type_codes = {
        bool: attribute_types.INT,
        int: attribute_types.INT,
        float: attribute_types.FLOAT,
        bytes: attribute_types.STRING,
    }
    values = NON_DEFAULT_DETECT | {"NUM_CLASSES": 2, "CODE_TYPE": 3, "SAVE_FILE": b"/seen.png"}
    assert len(node.attribute) == 13
    assert {item.name: (item.type, get_attribute_value(item)) for item in node.attribute} == {
        key.lower(): (type_codes[type(value)], value) for key, value in values.items()
    }


def test_detection_output_inputs_decode_to_the_standard_outputs(train_model, tmp_path):
    trained_model = train_model("detect")
    model = onnx.load(trained_model.export_onnx("node.onnx", "--detection-output"))
    (priors,) = (to_array(item) for item in model.graph.initializer if item.name == "priors")
    del model.graph.node[-1], model.graph.output[:]
    for name in ("loc", "conf"):
        model.graph.output.append(
            make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None])
        )
    onnx.checker.check_model(model, full_check=True)

    images, expected = compute_expected_outputs(tmp_path, trained_model.config)[1]
    actual, prior_count = run_onnx(model.SerializeToString(), images), expected["boxes"].shape[1]
    assert priors.shape == (1, 2, 4 * prior_count)
    corners, variances = priors.reshape(2, prior_count, 4)
    low, high = corners[:, :2], corners[:, 2:]
    deltas = actual["loc"].reshape(3, prior_count, 4) * variances
    centers = (low + high) / 2 + deltas[..., :2] * (high - low)
    half_sizes = (high - low) * np.exp(deltas[..., 2:]) / 2
    boxes = np.concatenate([centers - half_sizes, centers + half_sizes], axis=2)
    np.testing.assert_allclose(boxes, expected["boxes"], atol=TOLERANCE)
    np.testing.assert_allclose(actual["conf"], expected["scores"].reshape(3, -1), atol=TOLERANCE)


def test_neither_the_body_model_nor_the_discriminator_is_in_the_file(
    train_model, project, tmp_path
):
    trained_model = train_model("regressor")
    weights = trained_model.load_checkpoint()
    discriminator_weights = {
        key: value + 1 for key, value in weights.items() if key.startswith("discriminator.")
    }
    assert discriminator_weights
    save_file(weights | discriminator_weights, tmp_path / "other.safetensors")
    other = trained_model.export_onnx(
        "other.onnx", *project.list_smpl_overrides(), "--weights", tmp_path / "other.safetensors"
    )
    assert other.read_bytes() == trained_model.export_onnx("model.onnx").read_bytes()
    assert b"discriminator" not in other.read_bytes()


def test_only_a_detector_ends_in_detection_output(train_model):
    trained_model = train_model("regressor")
    with pytest.raises(ProgramError, match=r"(?s)exited with 2.*for detectors only"):
        trained_model.export_onnx("rejected.onnx", "--detection-output")
    assert not trained_model.config.with_name("rejected.onnx").exists()
