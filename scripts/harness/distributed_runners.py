"""Baton's runners for the cases with several ranks."""

import json
from pathlib import Path
from statistics import median

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.case import PreparedCase
from harness.programs import run_command
from harness.runners import BatonRunner, Measurements

REDUCED_BYTES = 100_000_000
# A run has one periodic save, so its copy goes to fresh memory, as when saves are hours apart.
SAVED_STEP = 5
LAST_STEP = 8
STEADY_STEPS = range(3, SAVED_STEP + 1)


class AllReduceRunner:
    def __init__(self, example: Path, world_size: int) -> None:
        self.command = [str(example), str(world_size)]

    def measure_round(self) -> Measurements:
        rows = map(json.loads, run_command(self.command).output.splitlines())
        (row,) = (r for r in rows if (r["bytes"], r["wire"]) == (REDUCED_BYTES, "f32"))
        return {"seconds": row["seconds"]}

    def close(self) -> None:
        pass


class CheckpointRunner(BatonRunner):
    """Times a save from the event file of a real run, whose entries have wall-clock timestamps."""

    def __init__(self, case: PreparedCase) -> None:
        super().__init__(case, seconds=0)

    def measure_round(self) -> Measurements:
        self.close()
        self.case.baton.train(
            self.case.config,
            *(f"GENERAL.CHECKPOINT_STEPS={SAVED_STEP}", f"GENERAL.TOTAL_STEPS={LAST_STEP}"),
            # A loader that prefetches would make the last steps look fast.
            *("GENERAL.LOG_STEPS=1", "GENERAL.NUM_WORKERS=0", "EXTRA.NUM_LOG_IMAGES=0"),
        )
        (file,) = (self.case.directory / "runs").rglob("events.out.tfevents.*")
        events = EventAccumulator(str(file)).Reload()
        data, compute, sync = (
            {event.step: event.value for event in events.Scalars(f"time/{part}_seconds")}
            for part in ("data", "compute", "sync")
        )
        end_times = {event.step: event.wall_time for event in events.Scalars("train/loss")}
        step_seconds = median(end_times[step] - end_times[step - 1] for step in STEADY_STEPS)
        next_step = SAVED_STEP + 1
        # All the time between the two steps, whatever it was spent on.
        interval = end_times[next_step] - end_times[SAVED_STEP]
        # The writer runs on rank 0's cores, and so slows the next steps.
        remaining_seconds = end_times[LAST_STEP] - end_times[SAVED_STEP]
        return {
            "seconds": interval - data[next_step] - compute[next_step] - sync[next_step],
            "lost_seconds": remaining_seconds - (LAST_STEP - SAVED_STEP) * step_seconds,
            "step_seconds": step_seconds,
            "sync_seconds": median(sync[step] for step in STEADY_STEPS),
        }
