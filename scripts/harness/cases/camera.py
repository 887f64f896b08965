"""CameraHMR's losses on a body with SMPL's 6,890 vertices."""

from pathlib import Path
from typing import Any

import numpy as np

from harness.case import Case
from harness.cases.hmr import RESNET50
from harness.programs import Baton, write_config

VERTEX_COUNT = 6890
SAMPLE_COUNT = 128
IMAGE_SIZE = 64


def write_smpl_sized_body(source: Path, path: Path) -> None:
    """Repeats the built-in body's vertices, and adds dense pose correctives as SMPL has."""
    with np.load(source) as file:
        arrays = dict(file)
    source_count = len(arrays["v_template"])
    for name in ("v_template", "shapedirs", "weights"):
        arrays[name] = arrays[name][np.arange(VERTEX_COUNT) % source_count]
    for name in ("J_regressor", "joint_regressor_extra"):
        arrays[name] = np.pad(arrays[name], ((0, 0), (0, VERTEX_COUNT - source_count)))
    rng = np.random.default_rng(0)
    arrays["posedirs"] = rng.normal(0, 0.001, (VERTEX_COUNT, 3, 207)).astype(np.float32)
    np.savez(path, **arrays)


def create_vertex_case(summary: str, settings: dict[str, Any]) -> Case:
    def write_case(baton: Baton, directory: Path) -> Path:
        exported = directory / "exported"
        baton.export_dataset(exported, train=SAMPLE_COUNT, val=1, size=IMAGE_SIZE)
        write_smpl_sized_body(exported / "body.npz", directory / "body.npz")
        with np.load(exported / "train.npz") as file:
            labels = {name: file[name] for name in file.files if "keypoints_3d" not in name}
        intrinsics = [[2 * IMAGE_SIZE, 0, 0], [0, 2 * IMAGE_SIZE, 0], [0, 0, 1]]
        np.savez(
            directory / "train.npz", **labels, cam_int=np.tile(intrinsics, (SAMPLE_COUNT, 1, 1))
        )
        case = {
            "MODEL.CAMERA": "full_image",
            "LOSS_WEIGHTS.VERTICES": 0.0005,
            "SMPL.MODEL_PATH": directory / "body.npz",
            "DATASETS.TRAIN.BENCH.TYPE": "ImageDataset",
            "DATASETS.TRAIN.BENCH.DATASET_FILE": directory / "train.npz",
            "DATASETS.TRAIN.BENCH.IMG_DIR": exported / "images",
            "DATASETS.TRAIN.BENCH.USE_BETAS": True,
        }
        return write_config(directory / "case.toml", RESNET50 | case | settings)

    return Case(summary, "step", write_case)


CASES = {
    "vertices": create_vertex_case(
        "the resnet50 case with the full-image camera and a loss on 6,890 vertices", {}
    ),
    "vertices-small": create_vertex_case(
        "the same on ResNet-18, 64 px, batch 64, where the mesh is a large part of the step",
        {"MODEL.BACKBONE.NUM_LAYERS": 18, "MODEL.IMAGE_SIZE": 64, "TRAIN.BATCH_SIZE": 64},
    ),
}
