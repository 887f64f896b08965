"""ProHMR's crop augmentation: samples a view of a person, and transforms the labels to it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from reference.camera import compute_crop_camera
from reference.sources import Labels

# fmt: off
KEYPOINT_FLIP_PERMUTATION = [
    0, 1, 5, 6, 7, 2, 3, 4, 8, 12, 13, 14, 9, 10, 11, 16, 15, 18, 17, 22, 23, 24, 19, 20, 21,
    30, 29, 28, 27, 26, 25, 36, 35, 34, 33, 32, 31, 37, 38, 39, 40, 41, 42, 43,
]
JOINT_FLIP_PERMUTATION = [
    0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20, 23, 22,
]
# The two keypoint indices of each limb joint.
LIMB_JOINTS = np.array([
    (2, 33), (3, 32), (4, 31), (5, 34), (6, 35), (7, 36), (10, 26), (11, 25), (13, 29), (14, 30),
])
# fmt: on
KNEES_AND_ANKLES = [10, 11, 13, 14, 25, 26, 29, 30]
FACE_AND_NECK = [0, 1, 15, 16, 17, 18, 37, 38, 42, 43]

# For each extreme crop: the keypoints that it contains, its margin, and for each level its
# probability when the full body is labeled and when only the upper body is.
EXTREME_CROPS: list[tuple[list[int], float, list[tuple[float, float]]]] = [
    ([*range(10), 12, *range(15, 19), 27, 28, *range(31, 44)], 1.1, [(0.7, 0), (0.2, 0)]),
    ([*FACE_AND_NECK, 2, 5, 33, 34], 1.2, [(0.2, 0.9), (0.1, 0.2)]),
    ([*FACE_AND_NECK, 2, 5], 1.3, [(0.1, 0.1), (0.1, 0.2)]),
    ([1, 2, 5, 8, 9, 12, 27, 28, 33, 34, 37, 39, 40, 41], 1.1, [(0, 0), (0.1, 0.2)]),
    ([2, 3, 4, 31, 32, 33], 1.1, [(0, 0), (0.1, 0.2)]),
    ([5, 6, 7, 34, 35, 36], 1.1, [(0, 0), (0.1, 0.2)]),
    ([*range(8, 15), *range(19, 31), 39], 1.1, [(0, 0), (0.1, 0)]),
    ([9, 10, 11, *range(22, 28)], 1.1, [(0, 0), (0.1, 0)]),
    ([12, 13, 14, 19, 20, 21, 28, 29, 30], 1.1, [(0, 0), (0.1, 0)]),
]
MIN_SIDE_LENGTH_PIXELS = 4


@dataclass(frozen=True)
class View:
    """A square image region with its rotation, horizontal flip and per-channel color gains."""

    center: np.ndarray  # pixels
    side_length: float  # pixels
    radians: float = 0.0  # counter-clockwise on screen
    flip: bool = False
    gains: tuple[float, ...] = (1.0, 1.0, 1.0)

    def get_linear_transform(self) -> np.ndarray:
        """Returns the `[2, 2]` matrix of the flip followed by the rotation."""
        cos, sin = math.cos(self.radians), math.sin(self.radians)
        flip_sign = -1 if self.flip else 1
        return np.array([[flip_sign * cos, sin], [-flip_sign * sin, cos]])

    def get_affine_matrix(self, size: int) -> np.ndarray:
        """Returns the `[2, 3]` matrix from image pixels to the pixels of a `size` x `size` crop."""
        linear = self.get_linear_transform() * size / self.side_length
        return np.column_stack([linear, size / 2 - linear @ self.center])


def sample_view(
    box: View, keypoints: np.ndarray, settings: dict[str, Any], rng: np.random.Generator
) -> View:
    """Samples a random view around `box`. `settings` is `DATASETS.CONFIG`."""
    if rng.random() < settings["EXTREME_CROP_AUG_RATE"]:
        box = sample_extreme_crop(box, keypoints, settings["EXTREME_CROP_AUG_LEVEL"], rng)
    shift_sample, rotation_sample, flip_sample = rng.random(3)
    normal = rng.standard_normal(4)
    shift = normal[:2].clip(-1, 1) * settings["TRANS_FACTOR"]
    degrees = min(max(normal[2], -2), 2) * settings["ROT_FACTOR"]
    return View(
        center=box.center + box.side_length * shift * (shift_sample < settings["TRANS_AUG_RATE"]),
        side_length=box.side_length * (1 + min(max(normal[3], -1), 1) * settings["SCALE_FACTOR"]),
        radians=math.radians(degrees) if rotation_sample < settings["ROT_AUG_RATE"] else 0.0,
        flip=bool(settings["DO_FLIP"] and flip_sample < settings["FLIP_AUG_RATE"]),
        gains=tuple(1 + settings["COLOR_SCALE"] * rng.uniform(-1, 1, 3)),
    )


def sample_extreme_crop(
    box: View, keypoints: np.ndarray, level: int, rng: np.random.Generator
) -> View:
    """Returns a box around one body part, or `box` if too few keypoints are labeled."""
    visible = keypoints[:, 2] > 0
    if visible[LIMB_JOINTS].any(axis=1).all():
        column = 0
    elif not visible[KNEES_AND_ANKLES].any() and visible[[*FACE_AND_NECK, 33, 34]].sum() >= 2:
        column = 1
    else:
        return box
    probabilities = [crop[2][level][column] for crop in EXTREME_CROPS]
    keypoint_indices, margin, _ = EXTREME_CROPS[rng.choice(len(probabilities), p=probabilities)]
    if keypoints[keypoint_indices, 2].sum() <= 1:
        return box
    points = keypoints[keypoint_indices][visible[keypoint_indices], :2]
    low, high = points.min(axis=0), points.max(axis=0)
    side_length = 1.2 * margin * float((high - low).max())
    return View((low + high) / 2, side_length) if side_length >= MIN_SIDE_LENGTH_PIXELS else box


def transform_labels(labels: Labels, view: View) -> Labels:
    """Transforms one person's labels to `view`, whose 2D coordinates span -0.5 to 0.5."""
    permutation = KEYPOINT_FLIP_PERMUTATION if view.flip else slice(None)
    linear = view.get_linear_transform()
    points_2d = labels["keypoints_2d"][permutation].copy()
    points_3d = labels["keypoints_3d"][permutation].copy()
    points_2d[:, :2] = (points_2d[:, :2] - view.center) @ linear.T / view.side_length
    points_3d[:, :2] = points_3d[:, :2] @ linear.T
    pose = labels["pose"].copy()
    if view.flip:
        pose = pose[JOINT_FLIP_PERMUTATION]
        pose[:, 1:] *= -1
    if view.radians:
        pose[0] = _rotate_about_z(pose[0], -view.radians)
    if "intrinsics" in labels:
        intrinsics = labels["intrinsics"].astype(np.float64)
        labels = labels | compute_crop_camera(intrinsics, view.center, view.side_length, linear)
    return labels | {"keypoints_2d": points_2d, "keypoints_3d": points_3d, "pose": pose}


def _rotate_about_z(axis_angle: np.ndarray, radians: float) -> np.ndarray:
    """Multiplies quaternions, which unlike matrices stay accurate near a rotation by pi."""
    angle = math.hypot(*axis_angle)
    w = math.cos(angle / 2)
    x, y, z = axis_angle * (math.sin(angle / 2) / max(angle, 1e-12))
    cos, sin = math.cos(radians / 2), math.sin(radians / 2)
    vector = np.array([cos * x - sin * y, cos * y + sin * x, cos * z + sin * w])
    norm = math.hypot(*vector)
    return vector * 2 * math.atan2(norm, cos * w - sin * z) / max(norm, 1e-12)
