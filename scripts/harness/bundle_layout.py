"""Paths inside the archive that `scripts/gpu-bundle` writes and `scripts/gpu-check` reads."""

from pathlib import Path

BUNDLE_NAME = "baton-gpu"

# Relative to the directory that holds scripts/ and configs/.
PROGRAM_DIRECTORY = Path("bin")
DATASET_DIRECTORY = Path("dataset")
