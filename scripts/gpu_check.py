"""Checks a prebuilt Baton on this machine's GPU, and times it against the PyTorch reference.

The selected untimed parts run concurrently. Each check of a timed part then runs alone. Results are
printed and appended to results.jsonl and report.txt as they arrive, and the complete output of a
failed check goes to failures.log. The exit status is 1 if a check failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from harness.bundle_layout import DATASET_DIRECTORY, PROGRAM_DIRECTORY
from harness.gpu_checks.check import Check, CheckSuite, Context
from harness.gpu_checks.parts import create_parts
from harness.gpu_checks.processes import get_first_visible_device
from harness.gpu_checks.results import Result, ResultWriter
from harness.gpu_checks.scheduler import Limits, run_checks
from harness.programs import BUILD_DIRECTORY, SCRIPTS_DIRECTORY, Baton

PART_TIMEOUT_SECONDS = 295


def find_bundled(path: Path) -> Path | None:
    path = SCRIPTS_DIRECTORY.parent / path
    return path if path.exists() else None


def parse_path(text: str) -> Path:
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add_argument = parser.add_argument
    add_argument("parts", nargs="*", metavar="PART", help="default: all except wgpu")
    add_argument("--list", action="store_true", help="describe the parts and exit")
    add_argument(
        "--out", type=parse_path, default=BUILD_DIRECTORY.parent / "gpu-check", metavar="DIRECTORY"
    )
    add_argument(
        "--match", default="", metavar="TEXT", help="run only checks whose name contains TEXT"
    )
    add_argument(
        "--timeout", type=float, default=PART_TIMEOUT_SECONDS, help="seconds for each part"
    )
    add_argument("--forms", dest="execution_modes", default="graphs", help="as in benchmark.py")
    add_argument("--rounds", type=int, default=3, help="the rounds of each benchmark")
    add_argument(
        "--baton", type=parse_path, help="default: the bundle's binary, or that of target/debug"
    )
    add_argument("--export", type=parse_path, help="the export example, with the same default")
    add_argument(
        "--kernel-tests", type=parse_path, help="baton-kernels' test binary; default: the bundle's"
    )
    add_argument(
        "--photos",
        dest="dataset_directory",
        type=parse_path,
        help="train.json, val.json and images/; default: the bundle's",
    )
    parser.set_defaults(
        baton=find_bundled(PROGRAM_DIRECTORY / "baton") or BUILD_DIRECTORY / "baton",
        export=find_bundled(PROGRAM_DIRECTORY / "export")
        or BUILD_DIRECTORY / "examples" / "export",
        kernel_tests=find_bundled(PROGRAM_DIRECTORY / "baton_kernels"),
        dataset_directory=find_bundled(DATASET_DIRECTORY),
    )
    arguments = parser.parse_intermixed_args()

    known_parts = create_parts([])
    if arguments.list:
        for name, part in known_parts.items():
            print(f"{name:18}{'timed' if part.is_timed else '':7}{part.summary}")
        parser.exit()
    if unknown_parts := [name for name in arguments.parts if name not in known_parts]:
        parser.error(f"unknown part {unknown_parts[0]}: choose from {', '.join(known_parts)}")
    arguments.parts = arguments.parts or [name for name in known_parts if name != "wgpu"]
    if arguments.timeout <= 0 or arguments.rounds < 1:
        parser.error("--timeout and --rounds must be positive")
    for path in (
        arguments.baton,
        arguments.export,
        arguments.kernel_tests,
        arguments.dataset_directory,
    ):
        if path and not path.exists():
            parser.error(f"{path} does not exist; scripts/gpu-bundle builds the programs")
    return arguments


def query_device() -> tuple[str, float]:
    """Returns a description of the GPU, and its free memory in GiB."""
    if os.environ.get("BATON_HOST_EXECUTOR") == "1":
        return "the host executor", float("inf")
    command = ["nvidia-smi", f"--id={get_first_visible_device()}", "--format=csv,noheader,nounits"]
    command.append("--query-gpu=name,driver_version,memory.free")
    try:
        output = subprocess.check_output(command, text=True, timeout=60)
        name, driver_version, free_mb = output.strip().split(", ")
        return f"{name}, driver {driver_version}", float(free_mb) / 1024
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"gpu-check: cannot query the GPU with nvidia-smi: {error}")


def add_libtorch_to_library_path() -> None:
    """The programs' run path points to the libtorch of the machine that built them."""
    torch = find_spec("torch")
    if not torch or not torch.origin:
        sys.exit(f"gpu-check: {sys.executable} has no torch package")
    directories = [str(Path(torch.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, directories))


def collect_checks(
    parts: dict[str, CheckSuite], name_filter: str, writer: ResultWriter
) -> list[tuple[str, Check]]:
    checks = []
    for name, part in parts.items():
        try:
            checks += [(name, check) for check in part.list_checks() if name_filter in check.name]
        except Exception as error:
            result = Result(name, "listing the checks", "failed", 0, str(error)[-600:])
            writer.write_result(result, traceback.format_exc())
    return checks


def main() -> int:
    start_time, arguments = time.monotonic(), parse_arguments()
    # As an exception, so that the scheduler kills the running checks.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    add_libtorch_to_library_path()
    device, free_memory_gb = query_device()
    core_count = len(os.sched_getaffinity(0))
    writer = ResultWriter(arguments.out)
    writer.print_line(f"{device}, {core_count} cores: {' '.join(arguments.parts)}")

    context = Context(
        Baton(arguments.baton, arguments.export),
        arguments.kernel_tests,
        arguments.dataset_directory,
        arguments.execution_modes,
        arguments.rounds,
    )
    parts = {n: p for n, p in create_parts(arguments.parts).items() if n in arguments.parts}
    checks = collect_checks(parts, arguments.match, writer)
    limits = Limits(arguments.timeout, max(1, core_count * 3 // 4), free_memory_gb)
    run_checks([entry for entry in checks if not parts[entry[0]].is_timed], context, limits, writer)
    limits = replace(limits, concurrent_check_count=1)
    run_checks([entry for entry in checks if parts[entry[0]].is_timed], context, limits, writer)
    if not writer.results:
        sys.exit(f"gpu-check: no check's name contains {arguments.match!r}")

    counts = Counter(result.status for result in writer.results)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    writer.print_line(f"{totals} in {time.monotonic() - start_time:.0f} s; see {arguments.out}")
    for result in writer.results:
        if result.status == "failed":
            writer.print_line(f"  failed: {result.part}: {result.check}")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
