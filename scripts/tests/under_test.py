"""Locates the programs under test. Environment variables override their paths."""

import os
import shlex
from pathlib import Path

from harness.programs import BUILD_DIRECTORY, Baton


def find_program(variable: str, default: str) -> Path:
    path = Path(os.environ.get(variable) or BUILD_DIRECTORY / default).resolve()
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing: run `cargo build --workspace --bins --examples`, or set {variable}"
        )
    return path


def find_baton() -> Baton:
    return Baton(
        find_program("BATON", "baton"),
        find_program("BATON_EXPORT", "examples/export"),
        tuple(shlex.split(os.environ.get("BATON_OVERRIDES", ""))),
    )
