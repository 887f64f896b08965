"""Runs each check in a forked process group, within limits on time, processes and GPU memory."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from harness.gpu_checks.check import Check, Context, SkippedError
from harness.gpu_checks.results import Result, ResultWriter, Status

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Limits:
    # A part's time counts only while at least one of its checks is running.
    part_timeout_seconds: float
    concurrent_check_count: int
    device_memory_gb: float


@dataclass(frozen=True)
class RunningCheck:
    part: str
    check: Check
    process_id: int
    directory: Path
    start_time: float

    def has_exited(self) -> bool:
        # WNOWAIT leaves a zombie, so the group's id cannot be reused before `stop` signals it.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self.process_id, flags) is not None

    def stop(self, failure_reason: str) -> tuple[Result, str]:
        """Kills the process group, and returns the result and the output.

        `failure_reason` is used if the check wrote no outcome.
        """
        with suppress(ProcessLookupError):
            os.killpg(self.process_id, signal.SIGKILL)
        os.waitpid(self.process_id, 0)
        seconds = round(time.monotonic() - self.start_time, 1)
        status: Status
        try:
            status, details = json.loads((self.directory / "outcome.json").read_text())
        except (OSError, ValueError):
            status, details = "failed", failure_reason
        output = (self.directory / "output.log").read_text(errors="replace")
        shutil.rmtree(self.directory, ignore_errors=True)
        return Result(self.part, self.check.name, status, seconds, details), output


def run_checks(
    checks: list[tuple[str, Check]], context: Context, limits: Limits, writer: ResultWriter
) -> None:
    """Starts `checks`, which are pairs of a part's name and a check, in order as they fit."""
    pending = list(checks)
    running: list[RunningCheck] = []
    part_seconds: dict[str, float] = defaultdict(float)
    timeout_message = f"the part exceeded its timeout of {limits.part_timeout_seconds:g} s"
    try:
        while pending or running:
            for part, check in list(pending):
                if part_seconds[part] >= limits.part_timeout_seconds:
                    details = f"not started: {timeout_message}"
                    writer.write_result(Result(part, check.name, "failed", 0, details))
                elif _can_start(check, running, limits):
                    running.append(_start_check(part, check, context))
                else:
                    continue
                pending.remove((part, check))

            poll_start = time.monotonic()
            time.sleep(POLL_SECONDS)
            for part in {entry.part for entry in running}:
                part_seconds[part] += time.monotonic() - poll_start

            for entry in list(running):
                timed_out = part_seconds[entry.part] >= limits.part_timeout_seconds
                if timed_out or entry.has_exited():
                    running.remove(entry)
                    reason = timeout_message if timed_out else "the check's process crashed"
                    writer.write_result(*entry.stop(reason))
    finally:
        for entry in running:
            writer.write_result(*entry.stop("interrupted"))


def _can_start(check: Check, running: list[RunningCheck], limits: Limits) -> bool:
    memory_gb = check.device_memory_gb + sum(entry.check.device_memory_gb for entry in running)
    fits = len(running) < limits.concurrent_check_count and memory_gb <= limits.device_memory_gb
    return fits or not running


def _start_check(part: str, check: Check, context: Context) -> RunningCheck:
    directory = Path(tempfile.mkdtemp(prefix="baton-gpu-"))
    with (directory / "output.log").open("w") as log:
        process_id = os.fork()
        if process_id == 0:
            _run_in_child(check, context, directory, log.fileno())
    # Both processes set the group, so that it exists whichever of them runs first.
    with suppress(ProcessLookupError):
        os.setpgid(process_id, process_id)
    return RunningCheck(part, check, process_id, directory, time.monotonic())


def _run_in_child(check: Check, context: Context, directory: Path, log_descriptor: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_descriptor, stream.fileno())
        # With TMPDIR here, the temporary files of a killed program are removed too.
        os.environ["TMPDIR"] = str(directory)
        work_directory = directory / "work"
        work_directory.mkdir()
        try:
            outcome = "passed", check.run(context, work_directory)
        except SkippedError as error:
            outcome = "skipped", str(error)
        except Exception as error:
            traceback.print_exc()
            outcome = "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        (directory / "outcome.json").write_text(json.dumps(outcome))
        sys.stdout.flush()
    finally:
        os._exit(0)
