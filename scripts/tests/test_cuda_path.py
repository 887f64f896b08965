"""Small models trained on Baton's CUDA code path, against the PyTorch reference.

    pytest -m cuda_path                          # on a GPU
    BATON_HOST_EXECUTOR=1 pytest -m cuda_path    # a binary with the feature host-executor

The test that trains on real images needs BATON_DATA, a directory that contains `lspet/`.
"""

import json

import pytest

import parity
import test_parity_heads as heads
from external_data import require_external_data
from harness.programs import Baton, write_config
from parity_drop_path import DROP_PATH_DINOV2, DROP_PATH_VIT
from test_classify import assert_classifier_parity
from test_detect import assert_detector_parity

pytestmark = pytest.mark.cuda_path

CUDA_OVERRIDES = ("GENERAL.BACKEND=libtorch", "GENERAL.ALLOW_CUDA=true")
HEAD_CASES = {
    "vit-decoder-gradients": heads.CASES["vit-decoder-gradients"],
    # Three steps of two micro-batches, so that the masks vary with the step and the position.
    "vit-decoder-sgd": DROP_PATH_VIT
    | heads.create_decoder_settings("SMPL_HEAD")
    | parity.TRAINING_SETTINGS["sgd"]
    | {"GENERAL.TOTAL_STEPS": 3},
    "dinov2-decoder-gradients": DROP_PATH_DINOV2
    | heads.create_decoder_settings("SMPL_HEAD")
    | parity.TRAINING_SETTINGS["gradients"],
    "prohmr-gradients": heads.CASES["flow-gradients"] | {"TRAIN.NUM_TEST_SAMPLES": 4},
    "prohmr-adamw": heads.CASES["flow-adamw"],
}
# A model this small cannot generalize in seconds, so it is validated on the images that it
# trains on. The mean pose has a PCK of 0.12 there, and only the images can raise that.
IMAGE_COUNT = 32
LEARNING_SETTINGS = {
    **DROP_PATH_VIT,
    **heads.create_decoder_settings("SMPL_HEAD", DIM=64, DEPTH=1, HEADS=2, DIM_HEAD=32, MLP_DIM=64),
    "MODEL.SMPL_HEAD.INIT_DECODER_XAVIER": True,
    "MODEL.IMAGE_SIZE": 64,
    "GENERAL.TOTAL_STEPS": 150,
    "GENERAL.VAL_STEPS": 0,
    "GENERAL.NUM_WORKERS": 1,
    "TRAIN.BATCH_SIZE": 16,
    "TRAIN.LR": 3e-3,
    "TRAIN.WARMUP": True,
    "TRAIN.WARMUP_STEPS": 10,
    "TRAIN.SCHEDULE": "cosine",
    "TRAIN.CLIP_GRAD": True,
    "LOSS_WEIGHTS.KEYPOINTS_2D": 0.1,
    "LOSS_WEIGHTS.ADVERSARIAL": 0.0005,
    "DATASETS.CONFIG.DO_FLIP": False,
    **{
        f"DATASETS.CONFIG.{key}": 0
        for key in ("SCALE_FACTOR", "ROT_FACTOR", "TRANS_FACTOR", "EXTREME_CROP_AUG_RATE")
    },
}


class CudaBaton(Baton):
    """Fails if a training run reports any device but CUDA or the host executor."""

    def train(self, config, *overrides):
        result = super().train(config, *overrides)
        assert "libtorch (CUDA" in result.error_output + result.output, result.error_output
        return result


@pytest.fixture(scope="module")
def cuda_baton(baton):
    return CudaBaton(baton.binary, baton.exporter, (*baton.overrides, *CUDA_OVERRIDES))


def assert_all_passed(comparisons):
    print(f"\n{parity.format_summary(comparisons)}")
    assert all(c.passed for c in comparisons), parity.format_summary(comparisons)


@pytest.mark.parametrize("case", ["gradients-18", "gradients-50", "adamw-18", "sgd-18"])
def test_resnet_matches_the_reference(cuda_baton, inputs, case):
    assert_all_passed(parity.check_parity(cuda_baton, inputs | parity.CASES[case]))


@pytest.mark.parametrize("case", HEAD_CASES)
def test_head_and_discriminator_match_the_reference(cuda_baton, inputs, mocap, case):
    comparisons = heads.check_head_parity(cuda_baton, inputs | mocap | HEAD_CASES[case])
    assert any(c.name.startswith("discriminator.") for c in comparisons if c.group == "optimizer")
    assert_all_passed(comparisons)


def test_classifier_matches_the_reference(cuda_baton, tmp_path):
    assert_classifier_parity(cuda_baton, max_label_count=1, smoothing=0.2, tmp_path=tmp_path)


def test_detector_matches_the_reference(cuda_baton, tmp_path):
    assert_detector_parity(cuda_baton, tmp_path, size=(64, 64), options={})


def test_vit_learns_on_real_images(cuda_baton, mocap, tmp_path):
    dataset_directory = require_external_data("lspet")
    settings = mocap | LEARNING_SETTINGS
    settings["GENERAL.CHECKPOINT_DIR"] = tmp_path / "checkpoints"
    settings["GENERAL.SUMMARY_DIR"] = tmp_path / "summaries"
    labels = json.loads((dataset_directory / "train.json").read_text())
    labels["annotations"] = labels["annotations"][:IMAGE_COUNT]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    for split in ("TRAIN", "VAL"):
        settings |= {
            f"DATASETS.{split}.LSPET.TYPE": "CocoKeypoints",
            f"DATASETS.{split}.LSPET.DATASET_FILE": tmp_path / "labels.json",
            f"DATASETS.{split}.LSPET.IMG_DIR": dataset_directory / "images",
        }
    cuda_baton.train(write_config(tmp_path / "lspet.toml", settings))

    run = parity.read_run(tmp_path)
    initial, final = (
        {tag: run[f"step {step}"][tag].item() for tag in ("val/loss", "val/pck_0.1")}
        for step in (0, settings["GENERAL.TOTAL_STEPS"])
    )
    print(f"\ninitial {initial}, final {final}")
    assert final["val/loss"] < 0.4 * initial["val/loss"]
    assert initial["val/pck_0.1"] < 0.2 and final["val/pck_0.1"] > 0.5
