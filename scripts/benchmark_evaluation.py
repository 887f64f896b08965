#!/usr/bin/env python3
"""Times `baton eval` with 3DPW's protocol against the same metrics in PyTorch and `smplx`.

Baton's time is that of the entire command with a tiny network. PyTorch's is that of posing both
meshes and computing the metrics, without a network or images. The body models are random.
"""

import argparse
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import smplx
import torch
from PIL import Image

from harness.programs import BUILD_DIRECTORY, run_command, write_config
from harness.stand_in_models import SMPL_PARENTS, TINY_MODEL, create_model, create_regressor
from reference.metrics import align_procrustes

BATCH_SIZE, VERTEX_COUNT = 64, 6890
GENDERS = ("neutral", "male", "female")


def write_inputs(directory: Path, sample_count: int) -> Path:
    """Writes the models and labels as in SPIN's `3dpw_test.npz`, and returns their config."""
    rng = np.random.default_rng(0)
    for seed, gender in enumerate(GENDERS):
        model = create_model(seed, SMPL_PARENTS, VERTEX_COUNT)
        (directory / f"SMPL_{gender.upper()}.pkl").write_bytes(pickle.dumps(model))
    for name, row_count in (("extra", 19), ("h36m", 17)):
        np.save(directory / f"{name}.npy", create_regressor(rng, row_count, VERTEX_COUNT))
    Image.new("RGB", (32, 32)).save(directory / "image.png")
    np.savez(
        directory / "labels.npz",
        imgname=["image.png"] * sample_count,
        center=np.full((sample_count, 2), 16),
        scale=np.full(sample_count, 32 / 200),
        pose=rng.normal(0, 0.4, (sample_count, 72)),
        shape=rng.normal(0, 1, (sample_count, 10)),
        # 3DPW's rows are in sequences of one person.
        gender=np.where(np.arange(sample_count) // 1000 % 2, "f", "m"),
    )
    entry = {"TYPE": "ImageDataset", "DATASET_FILE": "labels.npz", "IMG_DIR": "."}
    settings = TINY_MODEL | {
        "TRAIN.BATCH_SIZE": BATCH_SIZE,
        "SMPL.MODEL_PATH": ".",
        "SMPL.JOINT_REGRESSOR_EXTRA": "extra.npy",
        "SMPL.JOINT_REGRESSOR_H36M": "h36m.npy",
        "DATASETS.VAL.TEST.PROTOCOL": "3dpw",
        **{f"DATASETS.VAL.TEST.{key}": value for key, value in entry.items()},
        **{f"DATASETS.TRAIN.TEST.{key}": value for key, value in entry.items()},
    }
    return write_config(directory / "run.toml", settings)


@torch.inference_mode()
def time_pytorch(directory: Path) -> float:
    neutral, male = (smplx.SMPL(str(directory), gender=gender) for gender in GENDERS[:2])
    regressor = torch.tensor(np.load(directory / "h36m.npy"))
    with np.load(directory / "labels.npz") as file:
        poses, shapes = (torch.tensor(file[name]).float() for name in ("pose", "shape"))
    start = time.perf_counter()
    for pose, betas in zip(poses.split(BATCH_SIZE), shapes.split(BATCH_SIZE), strict=True):
        meshes = torch.stack(
            [model(betas, pose[:, 3:], pose[:, :3]).vertices for model in (neutral, male)]
        )
        joints = regressor @ meshes
        for points, targets in (joints - joints[:, :, :1], meshes - joints[:, :, :1]):
            for estimate in (points, align_procrustes(points, targets)):
                (estimate - targets).norm(dim=2).mean().item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton")
    parser.add_argument("--samples", type=int, default=35515, help="3DPW's test set by default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory, baton = Path(name), arguments.baton.resolve()
        config = write_inputs(directory, arguments.samples)
        run_command([baton, "--config", config, "DATASETS.VAL.TEST.NUM_SAMPLES=1"], directory)
        result = run_command([baton, "eval", "--config", config], directory)
        pytorch_seconds = time_pytorch(directory)
    print(
        f"{arguments.samples} samples: Baton {result.seconds:.1f} s, "
        f"PyTorch {pytorch_seconds:.1f} s, "
        f"ratio {pytorch_seconds / result.seconds:.1f}"
    )


if __name__ == "__main__":
    main()
