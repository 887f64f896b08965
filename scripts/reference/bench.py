"""The equivalent of `baton bench`: times the loader, steps on one fixed batch, or both."""

import time
from collections.abc import Iterator
from itertools import repeat

from reference.captured_step import EAGER_STEP_COUNT
from reference.group import broadcast_flag
from reference.trainer import Batch
from reference.training_context import TrainingContext

# The eager steps compile or tune, and the next one captures and replays a CUDA graph.
WARMUP_STEP_COUNT = EAGER_STEP_COUNT + 1


class Benchmark:
    """Warms up once, and can then be timed any number of times."""

    def __init__(self, context: TrainingContext, mode: str) -> None:
        self.context = context
        self.batches: Iterator[Batch]
        if mode in ("step", "infer"):
            self.batches = repeat(_create_fixed_batch(context))
            self.prefetched_batch_count = 0
        else:
            self.batches = context.task.create_train_batches(context)
            worker_count = context.config["GENERAL.NUM_WORKERS"]
            self.prefetched_batch_count = worker_count * context.config["GENERAL.PREFETCH_FACTOR"]
        self.trainer = None if mode == "loader" else context.create_trainer()
        self.infer = None
        if self.trainer and mode == "infer":
            # Imported here, so that the other modes start without the compiler.
            from reference.inference import create_inference_function

            self.infer = create_inference_function(self.trainer)
        for _ in range(WARMUP_STEP_COUNT):
            self._run_iteration()
        context.synchronize_device()

    def measure_images_per_second(self, seconds: float) -> float:
        # Discard the batches that the workers prefetched outside the timed interval.
        for _ in range(self.prefetched_batch_count):
            next(self.batches)
        self._run_iteration()
        self.context.synchronize_device()

        step_count, start = 0, time.perf_counter()
        while step_count == 0 or broadcast_flag(time.perf_counter() - start < seconds):
            self._run_iteration()
            step_count += 1
        self.context.synchronize_device()
        return step_count * self.context.config.global_batch_size / (time.perf_counter() - start)

    def _run_iteration(self) -> None:
        if self.infer:
            self.infer(next(self.batches)["image"])
        elif self.trainer:
            self.trainer.train_step(self.batches, self.context.config["TRAIN.LR"])
        else:
            for _ in range(self.context.config["TRAIN.ACCUMULATE"]):
                next(self.batches)


def _create_fixed_batch(context: TrainingContext) -> Batch:
    batch = context.task.create_fixed_batch(context)
    if context.execution_mode.tuned and context.device.type == "cuda":
        return {name: value.pin_memory() for name, value in batch.items()}
    return batch
