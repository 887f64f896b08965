"""Runs Baton's binaries as subprocesses."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS_DIRECTORY = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = SCRIPTS_DIRECTORY.parent / "target" / "debug"

Command = Sequence[str | Path]


class ProgramError(Exception):
    def __init__(self, command: Command, status: int, error_output: str) -> None:
        line = " ".join(map(str, command))
        super().__init__(f"`{line}` exited with {status}:\n{error_output[-3000:].strip()}")


@dataclass(frozen=True)
class ProcessResult:
    output: str
    seconds: float
    peak_memory_mb: float
    error_output: str

    def parse_measurements(self) -> dict[str, Any]:
        """Parses the last line of the output as JSON."""
        return json.loads(self.output.splitlines()[-1])


def get_python_environment() -> dict[str, str]:
    """Returns an environment with `reference` on PYTHONPATH and bytecode caching enabled."""
    paths = [str(SCRIPTS_DIRECTORY), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONDONTWRITEBYTECODE": "",
    }


def run_command(command: Command, directory: Path | None = None) -> ProcessResult:
    """Runs `command` to completion, and raises ProgramError unless its exit status is 0."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as error_output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=error_output, cwd=directory, env=get_python_environment()
        )
        # Unlike Popen.wait, this gives the peak memory of this one child.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        error_output.seek(0)
        if process.returncode != 0:
            raise ProgramError(command, process.returncode, error_output.read())
        return ProcessResult(output.read(), seconds, usage.ru_maxrss / 1024, error_output.read())


def write_config(path: Path, settings: dict[str, Any]) -> Path:
    """Writes values by dotted key as TOML, whose scalar and list syntax is JSON's."""
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())
    path.write_text("".join(lines))
    return path


@dataclass(frozen=True)
class Baton:
    binary: Path
    exporter: Path
    # KEY=VALUE arguments that are appended to every command.
    overrides: tuple[str, ...] = ()

    def create_command(
        self, config: Path | str, *arguments: str, subcommand: Command = ()
    ) -> Command:
        return [self.binary, *subcommand, "--config", config, *arguments, *self.overrides]

    def resolve_config(self, config: Path | str) -> dict[str, Any]:
        return json.loads(
            run_command(self.create_command(config, "--json", subcommand=["config"])).output
        )

    def train(self, config: Path | str, *overrides: str) -> ProcessResult:
        return run_command(self.create_command(config, *overrides))

    def export_dataset(self, directory: Path, **options: int | float | str) -> Path:
        """Writes the built-in body and samples of the built-in dataset for the reference."""
        flags = [(f"--{name.replace('_', '-')}", str(value)) for name, value in options.items()]
        run_command([self.exporter, directory, *(argument for flag in flags for argument in flag)])
        return directory
