"""Test data that is not in the repository. BATON_DATA is its directory."""

import os
from pathlib import Path

import pytest


def require_external_data(relative_path: str) -> Path:
    """Returns the absolute path of `relative_path` in BATON_DATA, or skips the test."""
    data_directory = os.environ.get("BATON_DATA")
    if not data_directory:
        pytest.skip(f"needs {relative_path} in BATON_DATA, which is unset")
    path = Path(data_directory, relative_path).resolve()
    if not path.exists():
        pytest.skip(f"needs {relative_path} in BATON_DATA, but {path} does not exist")
    return path
