"""Runners, which time Baton or one execution mode of the reference on a benchmark case."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from harness.case import PreparedCase
from harness.programs import (
    Command,
    ProcessResult,
    ProgramError,
    get_python_environment,
    run_command,
)

Measurements = dict[str, Any]

# Long enough for a loader's workers to refill their queues, before the next runner starts.
COOLDOWN_SECONDS = 1.0

START_UP_MODES = ("launch", "resume")
SECOND_START_SECONDS = "seconds_again"


class BatonRunner:
    def __init__(self, case: PreparedCase, seconds: float) -> None:
        self.case = case
        self.seconds = seconds

    def measure_round(self) -> Measurements:
        case = self.case
        if case.arguments is not None:
            result = _run_case_command(
                case,
                case.baton.create_command(case.config, *case.arguments, subcommand=[case.mode]),
            )
            return {"seconds": result.seconds, "peak_memory_mb": result.peak_memory_mb}
        if case.mode in START_UP_MODES:
            if case.mode == "resume" and not (case.directory / "runs" / "CHECKPOINT").exists():
                case.baton.train(case.config, "GENERAL.TOTAL_STEPS=1")
            return _time_starts(case, case.baton.create_command(case.config))
        if case.mode != "fit":
            arguments = ("--json", "--seconds", str(self.seconds))
            return run_command(
                case.baton.create_command(case.config, *arguments, subcommand=["bench", case.mode])
            ).parse_measurements()
        _delete_runs(case)
        result = case.baton.train(case.config)
        (log,) = (case.directory / "runs").rglob("metrics.jsonl")
        last = {k: v for line in log.read_text().splitlines() for k, v in json.loads(line).items()}
        metrics = {tag: value for tag, value in last.items() if tag.startswith("val/")}
        return {**metrics, "seconds": result.seconds, "peak_memory_mb": result.peak_memory_mb}

    def close(self) -> None:
        _delete_runs(self.case)


def create_reference_command(
    case: PreparedCase, seconds: float, execution_mode: str, device: str
) -> Command:
    return [
        *(sys.executable, "-m", "reference", case.mode),
        *("--form", execution_mode, "--device", device),
        *("--config", case.reference_config, "--exported", case.export_directory),
        *("--seconds", str(seconds)),
    ]


class ReferenceRunner:
    """Stays alive and idle between rounds, so that it compiles once.

    A complete training run needs a new process each time, which reads the on-disk compiler cache.
    """

    def __init__(
        self, case: PreparedCase, seconds: float, execution_mode: str, device: str
    ) -> None:
        self.case = case
        self.command = create_reference_command(case, seconds, execution_mode, device)
        self.is_warmed_up = False
        self.process: subprocess.Popen[str] | None = None
        self.error_output = tempfile.TemporaryFile("w+")  # noqa: SIM115  (closed by `close`)

    def measure_round(self) -> Measurements:
        if self.case.arguments is not None:
            result = _run_case_command(self.case, [*self.command, *self.case.arguments])
            return {**result.parse_measurements(), "seconds": result.seconds}
        if self.case.mode in START_UP_MODES:
            # The first call fills the disk's and the compiler's caches, and leaves a checkpoint.
            if not self.is_warmed_up:
                self.is_warmed_up = bool(_time_first_step(self.command))
            return _time_starts(self.case, self.command)
        if self.case.mode == "fit":
            _delete_runs(self.case)
            result = run_command(self.command)
            return {**result.parse_measurements(), "seconds": result.seconds}
        process = self.process = self.process or self._start_server()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith(('{"images_per_second"', '{"seconds"')):
                time.sleep(COOLDOWN_SECONDS if self.case.mode in ("loader", "train") else 0)
                return json.loads(line)
        status = process.wait()
        self.error_output.seek(0)
        raise ProgramError(self.command, status, self.error_output.read())

    def close(self) -> None:
        if self.process:
            try:
                # The process exits at EOF on stdin.
                self.process.communicate(timeout=20)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
        self.error_output.close()

    def _start_server(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.command, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.error_output,
            env=get_python_environment(),
            text=True,
        )


def _run_case_command(case: PreparedCase, command: Command) -> ProcessResult:
    shutil.rmtree(case.directory / "out", ignore_errors=True)
    # Otherwise a command's fsync would also wait for earlier writes.
    os.sync()
    return run_command(command, case.directory)


def _time_starts(case: PreparedCase, command: Command) -> Measurements:
    """Times two consecutive starts. The second reuses the memory that the first has freed.

    A virtual machine may return idle memory to its host, and is then slow to touch it again.
    """

    def time_start() -> Measurements:
        if case.mode == "launch":
            _delete_runs(case)
        return _time_first_step(command)

    return time_start() | {SECOND_START_SECONDS: time_start()["seconds"]}


def _time_first_step(command: Command) -> Measurements:
    """Starts `command`, and kills it as soon as it logs a step."""
    start, error_output = time.perf_counter(), ""
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=get_python_environment(),
        start_new_session=True,
    ) as process:
        for line in process.stderr or ():
            if line.startswith("step "):
                seconds = time.perf_counter() - start
                os.killpg(process.pid, signal.SIGKILL)
                return {
                    "seconds": seconds,
                    "peak_memory_mb": os.wait4(process.pid, 0)[2].ru_maxrss / 1024,
                }
            error_output += line
    raise ProgramError(command, process.returncode, error_output)


def _delete_runs(case: PreparedCase) -> None:
    """Without this, the next run would resume from a finished checkpoint."""
    shutil.rmtree(case.directory / "runs", ignore_errors=True)
