"""Host memory of this process and its workers (Linux)."""

import os
import resource
from contextlib import suppress
from multiprocessing import active_children
from pathlib import Path


def _read_smaps_kilobytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(field))


def measure_peak_memory_mb() -> float:
    """Returns the peak memory of this process and its workers, counting shared pages once.

    The kernel keeps a peak of the resident size only, and polling the proportional size (PSS)
    would slow the run that is being timed. So this is the PSS of all the processes now, plus what
    this one has released since its own peak.
    """
    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    total = (
        process_peak
        - _read_smaps_kilobytes(os.getpid(), "Rss:")
        + _read_smaps_kilobytes(os.getpid(), "Pss:")
    )
    for worker in active_children():
        # A worker may exit between being listed and being read.
        with suppress(FileNotFoundError, ProcessLookupError):
            total += _read_smaps_kilobytes(worker.pid or 0, "Pss:")
    return max(total, process_peak) / 1024
