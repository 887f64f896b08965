"""The equivalent of `baton check`, for HMR: loads each sample, and counts its labels."""

from argparse import Namespace

import numpy as np

from reference.commands import create_thread_pool
from reference.loader import list_sample_requests
from reference.training_context import TrainingContext


def run_subcommand(context: TrainingContext, _: Namespace) -> dict[str, list[int]]:
    dataset = context.create_crop_dataset("TRAIN")
    with create_thread_pool() as pool:
        labeled = pool.map(
            lambda request: dataset[request]["keypoints_2d"][:, 2] > 0,
            list_sample_requests(dataset),
        )
        return {"keypoints": np.sum(list(labeled), axis=0).tolist()}
