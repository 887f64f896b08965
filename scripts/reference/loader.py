"""Sample order and batching."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from reference.crops import CropDataset, SampleRequest


class WeightedSampler:
    """An infinite sampler: selects a source by its weight, then that source's next row."""

    def __init__(self, dataset: CropDataset) -> None:
        self.sources = dataset.sources
        self.seed = dataset.config["GENERAL.SEED"]
        self.shuffle = dataset.config["TRAIN.SHUFFLE"]

    def __iter__(self) -> Iterator[SampleRequest]:
        rng = np.random.default_rng([self.seed, 0])
        row_iterators = [self._iterate_rows(len(source), rng) for source in self.sources]
        cumulative_weights = np.cumsum([source.weight for source in self.sources])
        for position in count():
            source = int(
                cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1], side="right")
            )
            yield SampleRequest(source, next(row_iterators[source]), position)

    def _iterate_rows(self, row_count: int, rng: np.random.Generator) -> Iterator[int]:
        while True:
            yield from rng.permutation(row_count).tolist() if self.shuffle else range(row_count)


def list_sample_requests(dataset: CropDataset) -> list[SampleRequest]:
    """Returns one request for each sample, in order and without augmentation."""
    return [
        SampleRequest(i, row)
        for i, source in enumerate(dataset.sources)
        for row in range(len(source))
    ]


def create_data_loader(dataset: Any, requests: Iterable[Any], device: torch.device) -> DataLoader:
    """`dataset` is any task's dataset, with the attributes `config` and `execution_mode`."""
    worker_count = dataset.config["GENERAL.NUM_WORKERS"]
    return DataLoader(
        dataset,
        batch_size=dataset.config["TRAIN.BATCH_SIZE"],
        sampler=requests,
        num_workers=worker_count,
        prefetch_factor=dataset.config["GENERAL.PREFETCH_FACTOR"] if worker_count else None,
        persistent_workers=dataset.execution_mode.tuned and worker_count > 0,
        pin_memory=dataset.execution_mode.tuned and device.type == "cuda",
    )
