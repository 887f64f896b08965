"""Baton's stochastic depth masks, as inputs of the PyTorch reference."""

import math
from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from parity import BatchFactory
from parity_random import Rng
from reference.config import Config
from reference.trainer import Batch
from reference.training_context import TrainingContext

DROP_PATH_VIT = {
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.DEPTH": 3,
    "MODEL.BACKBONE.EMBED_DIM": 48,
    "MODEL.BACKBONE.NUM_HEADS": 3,
    "MODEL.BACKBONE.DROP_PATH_RATE": 0.5,
}
DROP_PATH_DINOV2 = DROP_PATH_VIT | {
    "MODEL.BACKBONE.LAYER_SCALE": True,
    "MODEL.BACKBONE.NUM_REGISTERS": 2,
    "MODEL.BACKBONE.PATCH_SIZE": 8,
}


def sample_drop_path_mask(config: Config, step: int) -> Tensor:
    """`[global_batch, depth, 2]`: whether a position keeps each block's attention and MLP branch.

    This is systematic sampling, with one uniform offset for each step and branch. Only branches
    with a drop rate above 0 have an index.
    """
    depth, branch_indices = config["MODEL.BACKBONE.DEPTH"], count()
    mask = torch.ones(config.global_batch_size, depth, 2, dtype=torch.bool)
    for block_index in range(depth):
        rate = config["MODEL.BACKBONE.DROP_PATH_RATE"] * block_index / max(depth - 1, 1)
        for column in range(2 if rate > 0 else 0):
            rng = Rng(config["GENERAL.SEED"], "drop path", step, next(branch_indices))
            offset, keep_rate = (rng.next_u64() >> 40) / 2**24, 1 - rate
            kept_counts = [math.floor(i * keep_rate + offset) for i in range(len(mask) + 1)]
            mask[:, block_index, column] = torch.tensor(kept_counts).diff() > 0
    return mask


def add_drop_path_masks(create_batches: BatchFactory) -> BatchFactory:
    """Adds a `drop_path_mask` to each training batch, if DROP_PATH_RATE is above 0."""

    def create_masked_batches(context: TrainingContext) -> tuple[Iterator[Batch], Iterator[Batch]]:
        config, (training, validation) = context.config, create_batches(context)
        if not config.get("MODEL.BACKBONE.DROP_PATH_RATE"):
            return training, validation
        masks = (
            mask
            for step in count()
            for mask in sample_drop_path_mask(config, step).split(config["TRAIN.BATCH_SIZE"])
        )
        return (batch | {"drop_path_mask": next(masks)} for batch in training), validation

    return create_masked_batches
