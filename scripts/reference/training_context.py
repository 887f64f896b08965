"""The config, execution mode and device of one process, and its process-wide settings."""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reference.config import Config
from reference.crops import CropDataset
from reference.execution_modes import ExecutionMode
from reference.memory import measure_peak_memory_mb
from reference.sources import read_sources
from reference.trainer import Trainer

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4

# Each attention call uses the first backend that supports its shapes and dtype.
ATTENTION_PRIORITY = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class TrainingContext:
    config: Config
    execution_mode: ExecutionMode
    device: torch.device
    # The `export` example's output, which replaces Baton's built-in body and dataset.
    export_directory: Path | None = None

    def __post_init__(self) -> None:
        if self.config["GENERAL.WORLD_SIZE"] > 1:
            raise ValueError("the reference does not support GENERAL.WORLD_SIZE > 1")
        if self.config["GENERAL.NUM_GPUS"] > 1 and (
            self.device.type != "cpu"
            or self.config["GENERAL.USE_SYNCBN"]
            or self.config["TRAIN.REDUCE_BF16"]
            or self.config["TRAIN.ACCUMULATE"] > 1
        ):
            raise ValueError(
                "NUM_GPUS > 1 requires --device cpu, and no USE_SYNCBN, REDUCE_BF16 or ACCUMULATE"
            )

    def apply_process_settings(self) -> None:
        """Applies the process-wide settings of a tuned execution mode."""
        if not self.execution_mode.tuned:
            return
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        elif platform.libc_ver()[0] == "glibc":
            # PyTorch keeps no freed CPU memory, so every step would fault all its activations in
            # again. This has the effect of the caching allocators that its tuning guide advises.
            libc = ctypes.CDLL(None)
            libc.mallopt(M_MMAP_MAX, 0)
            libc.mallopt(M_TRIM_THRESHOLD, -1)

    def select_attention_backends(self) -> AbstractContextManager[object]:
        """Returns a context manager in which a tuned mode on CUDA prefers cuDNN's attention."""
        if self.execution_mode.tuned and self.device.type == "cuda":
            return sdpa_kernel(ATTENTION_PRIORITY, set_priority=True)
        return nullcontext()

    def create_crop_dataset(self, split: str) -> CropDataset:
        sources = read_sources(self.config, split, self.export_directory)
        if split == "TRAIN" and not sources:
            raise ValueError("DATASETS.TRAIN is empty")
        return CropDataset(sources, self.config, self.execution_mode)

    @property
    def task(self) -> Any:
        """The task's module: `create_trainer`, `create_train_batches` and `create_fixed_batch`."""
        return import_module(f"reference.{self.config['MODEL.TASK']}")

    def create_trainer(self, dtype: torch.dtype = torch.float32) -> Trainer:
        return self.task.create_trainer(self, dtype)

    def synchronize_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def get_resource_usage(self) -> dict[str, float | str | None]:
        """Returns the memory and device fields of `baton bench --json`."""
        cuda = self.device.type == "cuda"
        return {
            "peak_memory_mb": measure_peak_memory_mb(),
            "peak_device_memory_mb": torch.cuda.max_memory_reserved() / 2**20 if cuda else None,
            "device": torch.cuda.get_device_name() if cuda else "cpu",
        }
