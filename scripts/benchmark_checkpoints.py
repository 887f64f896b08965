#!/usr/bin/env python3
"""Times the load and the save of a large checkpoint, and measures each rank's peak memory.

    python scripts/benchmark_checkpoints.py --baseline old/baton --ranks 1,4

The model is HMR 2.0, whose checkpoint is 8 GB, unless overrides change it. Each measurement has
two launches that stop before their first step. One initializes the weights and saves. The other
loads that checkpoint from a cold page cache, and saves it as a new run. The disk's rate is that
of direct I/O.

On the CPU backend a rank's shard is in host memory too, so the table also subtracts it.
"""

import argparse
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.programs import BUILD_DIRECTORY, Command, ProgramError, write_config

SETTINGS = {
    "GENERAL.TIME_TO_RUN": 0.001,
    "GENERAL.TOTAL_STEPS": 10,
    "GENERAL.NUM_WORKERS": 1,
    "TRAIN.BATCH_SIZE": 1,
    "MODEL.IMAGE_SIZE": 256,
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.SMPL_HEAD.TYPE": "transformer_decoder",
    "DATASETS.TRAIN.SYNTH.TYPE": "Synthetic",
    "DATASETS.TRAIN.SYNTH.NUM_SAMPLES": 64,
}
STOPPED_STATUS = 75
BLOCK_BYTES = 8 << 20
MAX_PROBE_BYTES = 2 << 30


@dataclass(frozen=True)
class Launch:
    startup_seconds: float
    save_seconds: float
    # That of the rank with the highest peak.
    peak_memory_bytes: int


def read_peak_memory_bytes(pid: int) -> int:
    """Returns the highest peak resident size among the process and its children."""
    peaks = [0]
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        peaks += [read_peak_memory_bytes(int(child)) for child in children]
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        peaks += [int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")]
    return max(peaks)


def measure_launch(command: Command, directory: Path) -> Launch:
    """The startup ends with the run's overview, and the save with the exit message."""
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True)
    timed_lines: list[tuple[float, str]] = []

    def read_lines() -> None:
        timed_lines.extend((time.perf_counter() - start, line) for line in process.stderr or ())

    reader = threading.Thread(target=read_lines)
    reader.start()
    peak_memory_bytes = 0
    while process.poll() is None:
        peak_memory_bytes = max(peak_memory_bytes, read_peak_memory_bytes(process.pid))
        time.sleep(0.02)
    reader.join()
    if process.returncode != STOPPED_STATUS:
        raise ProgramError(command, process.returncode, "".join(line for _, line in timed_lines))
    startup_end, save_end = (
        next(seconds for seconds, line in timed_lines if line.startswith(prefix))
        for prefix in ("logs ", "Stopped by")
    )
    return Launch(startup_end, save_end - startup_end, peak_memory_bytes)


def evict_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_disk_rates(directory: Path, byte_count: int) -> tuple[float, float]:
    """Returns the bytes per second of a durable write, and of a read."""
    offsets = range(0, min(byte_count, MAX_PROBE_BYTES), BLOCK_BYTES)
    # A memory map has the alignment that direct I/O requires.
    block = mmap.mmap(-1, BLOCK_BYTES)
    block.write(os.urandom(BLOCK_BYTES))
    descriptor = os.open(directory / "probe", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    start = time.perf_counter()
    written_bytes = sum(os.pwrite(descriptor, block, offset) for offset in offsets)
    os.fsync(descriptor)
    write_end = time.perf_counter()
    read_bytes = sum(os.preadv(descriptor, [block], offset) for offset in offsets)
    read_end = time.perf_counter()
    os.close(descriptor)
    return written_bytes / (write_end - start), read_bytes / (read_end - write_end)


def measure_row(binary: Path, rank_count: int, overrides: list[str], directory: Path) -> str:
    config = write_config(directory / "first.toml", SETTINGS)
    command: Command = [
        binary.resolve(),
        "--config",
        config,
        f"GENERAL.NUM_GPUS={rank_count}",
        *overrides,
    ]
    first = measure_launch(command, directory)
    files = list(directory.glob("checkpoints/first/step-*/*.safetensors"))
    byte_count = sum(path.stat().st_size for path in files)
    for path in files:
        evict_from_page_cache(path)
    resume_overrides = ["GENERAL.RUN_NAME=second", "GENERAL.RESUME_FROM=checkpoints/first"]
    second = measure_launch([*command, *resume_overrides], directory)
    write_rate, read_rate = measure_disk_rates(directory, byte_count)
    shard_bytes = byte_count / rank_count
    peak_bytes = max(first.peak_memory_bytes, second.peak_memory_bytes)
    seconds = (
        first.startup_seconds,
        second.startup_seconds,
        byte_count / read_rate,
        second.save_seconds,
        byte_count / write_rate,
    )
    sizes = (byte_count, peak_bytes, peak_bytes - shard_bytes, 2 * shard_bytes + 1e9)
    return " | ".join(
        [f"{value:.2f} s" for value in seconds] + [f"{value / 1e9:.2f} GB" for value in sizes]
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton", help="the binary")
    add_argument("--baseline", type=Path, help="another binary to compare with")
    add_argument("--ranks", default="1", help="comma-separated world sizes")
    add_argument("--directory", type=Path, help="a directory on the file system to measure")
    arguments = parser.parse_intermixed_args()
    binaries = {"baton": arguments.baton, "baseline": arguments.baseline}

    print(
        "| Binary | Ranks | Initialize | Load | Disk read | Save | Disk write | Checkpoint "
        "| Peak memory | Less the shard | 2 shards + 1 GB |"
    )
    print("|---" * 11 + "|")
    has_failed = False
    for rank_count in map(int, arguments.ranks.split(",")):
        for label, binary in binaries.items():
            if binary is None:
                continue
            with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                try:
                    row = measure_row(binary, rank_count, arguments.overrides, Path(directory))
                except ProgramError as error:
                    print(error, file=sys.stderr)
                    row, has_failed = "failed", has_failed or label == "baton"
            print(f"| {label} | {rank_count} | {row} |", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
