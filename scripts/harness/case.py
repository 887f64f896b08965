"""Benchmark cases, and the preparation of their files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.programs import Baton


@dataclass(frozen=True)
class Case:
    summary: str
    mode: str  # one of `baton bench`'s, fit, launch, resume, or a command such as eval
    # Writes the case's data into a directory, and returns its config file. The reference reads
    # Baton's built-in body and dataset from the subdirectory exported/.
    write: Callable[[Baton, Path], Path]
    # Environment variables for all runners.
    environment: dict[str, str] = field(default_factory=dict)
    # Command-line arguments for all runners, if `mode` is a command. Paths are relative to the
    # case's directory.
    arguments: tuple[str, ...] | None = None


@dataclass(frozen=True)
class PreparedCase:
    mode: str
    baton: Baton
    config: Path
    directory: Path
    arguments: tuple[str, ...] | None = None

    @property
    def reference_config(self) -> Path:
        return self.directory / "resolved.json"

    @property
    def export_directory(self) -> Path:
        return self.directory / "exported"


def prepare_case(case: Case, baton: Baton, directory: Path) -> PreparedCase:
    """Writes the case's config and data into `directory`. None of this is timed."""
    directory_overrides = (
        f"GENERAL.{key}_DIR={directory / 'runs' / key}" for key in ("CHECKPOINT", "SUMMARY")
    )
    # These come last, so that no override can redirect a run to a user's directory.
    baton = replace(baton, overrides=(*baton.overrides, *directory_overrides))
    prepared = PreparedCase(
        case.mode, baton, case.write(baton, directory), directory, case.arguments
    )
    prepared.reference_config.write_text(json.dumps(baton.resolve_config(prepared.config)))
    return prepared
