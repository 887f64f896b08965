"""The heads of HMR 2.0 and ProHMR at their full sizes, with the discriminator."""

from pathlib import Path
from typing import Any

import numpy as np

from harness.case import Case
from harness.cases.hmr import create_step_case
from harness.programs import Baton

MOCAP_ROW_COUNT = 1000

# The model and the batch of configs/hmr2.yaml.
HMR2 = {
    "TRAIN.BATCH_SIZE": 48,
    "TRAIN.LR": 1e-5,
    "MODEL.IMAGE_SIZE": 256,
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.VARIANT": "huge",
    "MODEL.BACKBONE.DROP_PATH_RATE": 0.55,
    "MODEL.SMPL_HEAD.TYPE": "transformer_decoder",
}


def write_mocap(directory: Path) -> dict[str, Any]:
    """Writes random poses and shapes. Returns the settings that train a discriminator on them."""
    rng, path = np.random.default_rng(0), directory / "mocap.npz"
    pose, betas = (rng.normal(0, 0.3, (MOCAP_ROW_COUNT, width)) for width in (72, 10))
    np.savez(path, body_pose=pose, betas=betas)
    return {"DATASETS.MOCAP": path, "LOSS_WEIGHTS.ADVERSARIAL": 0.0005}


def create_adversarial_case(summary: str, settings: dict[str, Any]) -> Case:
    """A step case with a discriminator, whose real poses are random numbers."""

    def write_case(baton: Baton, directory: Path) -> Path:
        return create_step_case(summary, write_mocap(directory) | settings).write(baton, directory)

    return Case(summary, "step", write_case)


CASES = {
    "decoder": create_adversarial_case(
        "full steps of ResNet-50 with HMR 2.0's decoder and discriminator, 224 px, batch 32",
        {"MODEL.SMPL_HEAD.TYPE": "transformer_decoder"},
    ),
    "hmr2": create_adversarial_case(
        "HMR 2.0 as shipped: ViT-H, decoder, discriminator, 256 px, batch 48, drop path 0.55", HMR2
    ),
    "prohmr": create_adversarial_case(
        "full steps of ProHMR with its discriminator: ResNet-50, 224 px, batch 32",
        {"MODEL.FLOW.DIM": 144},
    ),
}
