"""The reference's data pipeline, which must be correct for comparisons with it to be valid."""

import json
import math
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from reference.augment import JOINT_FLIP_PERMUTATION, View, sample_extreme_crop, transform_labels
from reference.config import Config
from reference.crops import CropDataset, SampleRequest
from reference.execution_modes import EXECUTION_MODES
from reference.geometry import convert_axis_angle_to_matrix
from reference.loader import WeightedSampler
from reference.sources import LABEL_SHAPES, read_sources

SIZE = 64
RIGHT_WRIST, LEFT_WRIST = 31, 36


@pytest.fixture
def config(tmp_path):
    """Two COCO files of one person, whose left wrist is the only bright spot."""
    pixels = np.zeros((90, 120, 3), np.uint8)
    pixels[33:38, 68:73] = 200, 100, 50
    Image.fromarray(pixels).save(tmp_path / "a.png")
    person = {"image_id": 7, "category_id": 1, "bbox": [30, 20, 60, 50]}
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "categories": [{"id": 1, "keypoints": ["nose", "left_wrist"]}],
        "annotations": [person | {"keypoints": k} for k in ([0] * 6, [0, 0, 0, 70, 35, 2])],
    }
    (tmp_path / "a.json").write_text(json.dumps(coco))
    entry = {"TYPE": "CocoKeypoints", "DATASET_FILE": tmp_path / "a.json", "IMG_DIR": tmp_path}
    rates = {f"{kind}_AUG_RATE": 0.5 for kind in ("ROT", "TRANS", "FLIP", "EXTREME_CROP")}
    factors = {"SCALE_FACTOR": 0.3, "ROT_FACTOR": 30, "TRANS_FACTOR": 0.1, "COLOR_SCALE": 0.4}
    rates["USE_ALB"] = False
    return Config(
        {
            "GENERAL": {"SEED": 0},
            "TRAIN": {"SHUFFLE": True, "NORMALIZE_PER_IMAGE": False},
            "MODEL": {"IMAGE_SIZE": SIZE, "IMAGE_MEAN": [0] * 3, "IMAGE_STD": [1] * 3},
            "DATASETS": {
                "TRAIN": {"A": entry | {"WEIGHT": 3}, "B": entry | {"WEIGHT": 1}},
                "CONFIG": rates | factors | {"DO_FLIP": True, "EXTREME_CROP_AUG_LEVEL": 0},
            },
        }
    )


def create_dataset(config, execution_mode):
    return CropDataset(read_sources(config, "TRAIN", None), config, EXECUTION_MODES[execution_mode])


def test_coco_annotations_give_boxes_and_keypoint_indices(config):
    source = create_dataset(config, "plain").sources[0]
    assert source.centers.tolist() == [[60, 45]]
    assert source.side_lengths.tolist() == [72]
    assert source.labels["keypoints_2d"][0, :, 2].nonzero()[0].tolist() == [LEFT_WRIST]


def test_keypoints_follow_the_pixels_and_both_modes_give_the_same_crop(config):
    plain = create_dataset(config, "plain")
    tuned = create_dataset(config, "tuned")
    keypoint_indices = set()
    for request in (SampleRequest(0, 0, position) for position in range(30)):
        sample = tuned[request]
        (keypoint_index,) = sample["keypoints_2d"][:, 2].nonzero()[0]
        keypoint_indices.add(keypoint_index)
        red = sample["image"][..., 0].astype(float)
        centroid = (np.indices(red.shape)[::-1] * red).sum((1, 2)) / red.sum()
        assert centroid == pytest.approx(
            (sample["keypoints_2d"][keypoint_index, :2] + 0.5) * SIZE, abs=0.15
        )
        assert red.sum() > sample["image"][..., 2].sum()
        floats = 255 * plain[request]["image"].transpose(1, 2, 0)
        assert floats == pytest.approx(sample["image"], abs=0.51)
    assert keypoint_indices == {LEFT_WRIST, RIGHT_WRIST}


def test_sources_are_mixed_by_weight(config):
    requests = islice(WeightedSampler(create_dataset(config, "tuned")), 4000)
    assert np.mean([request.source == 0 for request in requests]) == pytest.approx(0.75, abs=0.03)


def test_a_positive_angle_rotates_counter_clockwise():
    affine = View(np.array([100, 150]), 200, math.radians(90)).get_affine_matrix(256)
    assert affine @ [100, 200, 1] == pytest.approx([192, 128])


def test_3d_labels_follow_the_view():
    rng = np.random.default_rng(0)
    labels = {name: rng.normal(size=shape) for name, shape in LABEL_SHAPES.items()}
    labels["pose"][0] = math.pi, 0.01, -0.02
    transformed = transform_labels(labels, View(np.zeros(2), 1, math.pi / 2, flip=True))

    reflection, rotation = np.diag([-1, 1, 1]), np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    wrist = labels["keypoints_3d"][LEFT_WRIST, :3]
    assert transformed["keypoints_3d"][RIGHT_WRIST, :3] == pytest.approx(
        rotation @ reflection @ wrist
    )
    before, after = (
        convert_axis_angle_to_matrix(torch.tensor(x["pose"])) for x in (labels, transformed)
    )
    expected = reflection @ before.numpy()[JOINT_FLIP_PERMUTATION] @ reflection
    expected[0] = rotation @ expected[0]
    assert after.numpy() == pytest.approx(expected, abs=1e-6)


def test_extreme_crops_have_the_expected_frequencies():
    rng = np.random.default_rng(0)
    keypoints = np.tile([0.0, 0.0, 1.0], (44, 1))
    # The lowest point of the head, shoulder and hip crops, and an ankle that is in none.
    keypoints[[37, 33, 27, 25], 1] = 10, 20, 50, 100
    box = View(np.zeros(2), 120)
    side_lengths = np.array(
        [sample_extreme_crop(box, keypoints, 0, rng).side_length for _ in range(1000)]
    )
    for extent, rate in ((1.3 * 10, 0.1), (1.2 * 20, 0.2), (1.1 * 50, 0.7)):
        assert np.isclose(side_lengths, 1.2 * extent).mean() == pytest.approx(rate, abs=0.04)
    keypoints[[10, 26], 2] = 0
    assert sample_extreme_crop(box, keypoints, 0, rng) is box
