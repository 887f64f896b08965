"""Times the two operations that block PyTorch training: an all-reduce and a checkpoint save."""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import distributed

from reference.trainer import Trainer

# As in the collective crate's `all_reduce` example.
REDUCED_BYTES = 100_000_000
REPETITION_COUNT = 21


def time_all_reduce() -> float:
    """Collective. Returns the median time in seconds."""
    values = torch.empty(REDUCED_BYTES // torch.float32.itemsize)
    seconds = []
    for _ in range(REPETITION_COUNT):
        values.fill_(1)
        distributed.barrier()
        start = time.perf_counter()
        distributed.all_reduce(values)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def time_checkpoint_save(trainer: Trainer) -> float:
    """Returns the seconds that `torch.save` takes for the training state, without fsync."""
    with tempfile.TemporaryDirectory(prefix="baton-reference-") as directory:
        start = time.perf_counter()
        state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        torch.save(state, Path(directory) / "checkpoint.pt")
        return time.perf_counter() - start
