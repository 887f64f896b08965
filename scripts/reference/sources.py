"""Annotation files, read into tables with one row per person."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reference.config import Config

KEYPOINT_COUNT = 44
LSP_KEYPOINTS = list(range(25, 39))
KEYPOINT_INDICES = {
    "nose": 0,
    "right_eye": 15,
    "left_eye": 16,
    "right_ear": 17,
    "left_ear": 18,
    "right_ankle": 25,
    "right_knee": 26,
    "right_hip": 27,
    "left_hip": 28,
    "left_knee": 29,
    "left_ankle": 30,
    "right_wrist": 31,
    "right_elbow": 32,
    "right_shoulder": 33,
    "left_shoulder": 34,
    "left_elbow": 35,
    "left_wrist": 36,
    "neck": 37,
    "head_top": 38,
}
# The labels of one person. The last keypoint column is a confidence.
LABEL_SHAPES = {
    "keypoints_2d": (KEYPOINT_COUNT, 3),  # image pixels
    "keypoints_3d": (KEYPOINT_COUNT, 4),  # meters
    "pose": (24, 3),  # axis-angle, the root first
    "has_pose": (),
    "betas": (10,),
    "has_betas": (),
}

Labels = dict[str, np.ndarray]


@dataclass
class SampleSource:
    image_dir: Path
    image_names: np.ndarray
    centers: np.ndarray  # [rows, 2], pixels
    side_lengths: np.ndarray  # [rows], pixels
    labels: Labels  # each [rows, *LABEL_SHAPES[name]]
    weight: float
    evaluated_keypoints: np.ndarray  # [44], true for the keypoints that MPJPE covers

    def __len__(self) -> int:
        return len(self.image_names)


def read_sources(config: Config, split: str, export_directory: Path | None) -> list[SampleSource]:
    """Reads the entries of `DATASETS.{split}`. `export_directory` replaces Synthetic entries."""
    sources = []
    for name, entry in (config.get(f"DATASETS.{split}") or {}).items():
        dataset_type = entry["TYPE"]
        if dataset_type == "ImageDataset":
            source = _read_npz(Path(entry["DATASET_FILE"]), Path(entry["IMG_DIR"]), entry)
            # As upstream: the extra keypoints label these joints a second time.
            source.labels["keypoints_3d"][:, 1:15, 3] = 0
        elif dataset_type == "CocoKeypoints":
            source = _read_coco(Path(entry["DATASET_FILE"]), Path(entry["IMG_DIR"]), entry)
        elif dataset_type == "Synthetic" and export_directory:
            file = export_directory / f"{split.lower()}.npz"
            source = _read_npz(file, export_directory / "images", entry)
            if len(source) < (entry.get("NUM_SAMPLES") or 0):
                raise ValueError(f"{file} has fewer samples than DATASETS.{split}.{name}")
        elif dataset_type == "Synthetic":
            raise ValueError(f"DATASETS.{split}.{name} is Synthetic, which needs --exported")
        else:
            raise ValueError(
                f"DATASETS.{split}.{name}: the reference does not support TYPE {dataset_type}"
            )
        sources.append(source)
    return sources


def _create_unlabeled_source(
    image_dir: Path,
    names: np.ndarray,
    centers: np.ndarray,
    side_lengths: np.ndarray,
    entry: dict[str, Any],
) -> SampleSource:
    labels = {k: np.zeros((len(names), *shape), np.float32) for k, shape in LABEL_SHAPES.items()}
    evaluated_keypoints = np.isin(
        np.arange(KEYPOINT_COUNT), entry.get("KEYPOINT_LIST") or LSP_KEYPOINTS
    )
    # Either all entries have a WEIGHT or none does. The default is the sample count.
    weight = len(names) if entry.get("WEIGHT") is None else entry["WEIGHT"]
    return SampleSource(
        image_dir, names, centers, side_lengths, labels, weight, evaluated_keypoints
    )


def _read_npz(path: Path, image_dir: Path, entry: dict[str, Any]) -> SampleSource:
    """Reads a file in ProHMR's or BEDLAM's layout."""
    row_limit = entry.get("NUM_SAMPLES")
    with np.load(path) as file:
        array_names = set(file.files) - {"extra_info", "betas_of_builtin_body"}
        arrays = {name: file[name][:row_limit] for name in array_names}
    names = arrays["imgname"].astype(str)
    if "pose_cam" in arrays:
        arrays |= {
            "scale": 200 * arrays["scale"],
            "body_keypoints_2d": arrays["gtkps"][:, :25],
            "extra_keypoints_2d": arrays["gtkps"][:, 25:KEYPOINT_COUNT],
            "body_pose": arrays["pose_cam"],
            "betas": arrays["shape"][:, :10],
        }
    if entry.get("SCALE_UNIT") == "spin" or {"part", "S", "pose"} & arrays.keys():
        raise ValueError(f"{path} is in SPIN's layout, expected ProHMR's")
    side_lengths = arrays["scale"].reshape(len(names), -1).max(axis=1)
    source = _create_unlabeled_source(image_dir, names, arrays["center"], side_lengths, entry)

    labels = source.labels
    for key in ("keypoints_2d", "keypoints_3d"):
        labels[key][:, :25] = arrays.get(f"body_{key}", 0)
        labels[key][:, 25:] = arrays.get(f"extra_{key}", 0)
    for label_name, array_name in (("pose", "body_pose"), ("betas", "betas")):
        if array_name in arrays:
            # The file determines the number of joints and of betas.
            shape = (len(names), -1, *LABEL_SHAPES[label_name][1:])
            labels[label_name] = arrays[array_name].reshape(shape).astype(np.float32)
            labels[f"has_{label_name}"][:] = arrays.get(f"has_{array_name}", 1)
    if "cam_int" in arrays:
        labels["intrinsics"] = arrays["cam_int"]
    return source


def _read_coco(path: Path, image_dir: Path, entry: dict[str, Any]) -> SampleSource:
    coco = json.loads(path.read_text())
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    keypoint_names = {
        category["id"]: category.get("keypoints", []) for category in coco["categories"]
    }
    people = [
        person
        for person in coco["annotations"]
        if not person.get("iscrowd") and any(person.get("keypoints", [])[2::3])
    ][: entry.get("NUM_SAMPLES")]
    names = np.array([files[person["image_id"]] for person in people])
    boxes = np.array([person["bbox"] for person in people], dtype=np.float64)
    centers, side_lengths = boxes[:, :2] + boxes[:, 2:] / 2, 1.2 * boxes[:, 2:].max(axis=1)
    source = _create_unlabeled_source(image_dir, names, centers, side_lengths, entry)

    for row, person in zip(source.labels["keypoints_2d"], people, strict=True):
        points = np.reshape(person["keypoints"], (-1, 3))
        for name, (x, y, visibility) in zip(
            keypoint_names[person["category_id"]], points, strict=True
        ):
            if visibility > 0 and name in KEYPOINT_INDICES:
                row[KEYPOINT_INDICES[name]] = x, y, 1
    return source
