"""Checks, the parts that group them, and the programs that they test."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.gpu_checks.processes import run_program
from harness.programs import Baton, Command

CUDA_OVERRIDES = ("GENERAL.BACKEND=libtorch", "GENERAL.ALLOW_CUDA=true")


class SkippedError(Exception):
    """A check lacks an optional input."""


@dataclass(frozen=True)
class Context:
    baton: Baton
    kernel_tests: Path | None
    # Holds train.json, val.json and images/.
    dataset_directory: Path | None
    execution_modes: str
    benchmark_round_count: int

    def create_command(
        self, config: Path | str, *arguments: str, subcommand: Command = ()
    ) -> Command:
        """A `baton` command on CUDA, unless `arguments` select another backend."""
        return self.baton.create_command(config, *CUDA_OVERRIDES, *arguments, subcommand=subcommand)

    def run_bench(self, mode: str, seconds: float, *overrides: str) -> dict[str, Any]:
        arguments = ("--json", "--seconds", str(seconds), *overrides)
        output = run_program(
            self.create_command("hmr.yaml", *arguments, subcommand=["bench", mode])
        )
        return parse_json_output(output)


@dataclass(frozen=True)
class Check:
    name: str
    # Is given an empty temporary directory. Returns its measurements, or raises if the check fails.
    run: Callable[[Context, Path], str]
    # An estimate of the peak, CUDA contexts included, which limits what runs concurrently.
    device_memory_gb: int = 3


@dataclass(frozen=True)
class CheckSuite:
    summary: str
    list_checks: Callable[[], list[Check]]
    # Each check of a timed part runs while nothing else does.
    is_timed: bool = False


def parse_json_output(output: str) -> dict[str, Any]:
    """The last JSON object that starts a line of `output`. It may span several lines."""
    start = f"\n{output}".rindex("\n{")
    return json.JSONDecoder().raw_decode(output, start)[0]
