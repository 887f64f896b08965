#!/usr/bin/env python3
"""Trains configs/hmr.yaml with each MODEL.CAMERA on off-center people, and prints their errors.

    python scripts/compare_cameras.py [KEY=VALUE...]

Both models get the same samples and initial backbone. The crop model has two translations: one
converted with each sample's true intrinsics, and one with a focal length near the dataset's median.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness.programs import BUILD_DIRECTORY, run_command

METRICS = {
    "translation_error": "Translation (mm)",
    "fixed_focal_translation_error": "With its fixed focal length (mm)",
    "orientation_error": "Orientation (degrees)",
    "mpjpe": "MPJPE (mm)",
    "pa_mpjpe": "PA-MPJPE (mm)",
}
CAMERA_OVERRIDES = {"crop": ["EXTRA.FOCAL_LENGTH=105"], "full_image": []}
OVERRIDES = (
    "GENERAL.TOTAL_STEPS=1200",
    "GENERAL.VAL_STEPS=0",
    "GENERAL.CHECKPOINT_STEPS=0",
    "DATASETS.VAL.SYNTH.NUM_SAMPLES=1024",
    # So that a short run learns the orientation and the scale.
    "LOSS_WEIGHTS.GLOBAL_ORIENT=0.3",
    "LOSS_WEIGHTS.KEYPOINTS_2D=0.05",
    "DATASETS.CONFIG.ROT_AUG_RATE=0",
    "DATASETS.CONFIG.EXTREME_CROP_AUG_RATE=0",
    "DATASETS.TRAIN.SYNTH.FIELD_OF_VIEW=[60,110]",
    "DATASETS.VAL.SYNTH.FIELD_OF_VIEW=[60,110]",
)


def train_and_validate(baton: Path, overrides: list[str]) -> list[str]:
    """Returns the last value of each of METRICS, or an empty cell."""
    with tempfile.TemporaryDirectory(prefix="baton-cameras-") as name:
        directory = Path(name)
        result = run_command([baton, "--config", "hmr.yaml", *OVERRIDES, *overrides], directory)
        print(f"{overrides[-1]}: {result.seconds:.0f} s", file=sys.stderr)
        (log,) = directory.rglob("metrics.jsonl")
        values = {}
        for line in log.read_text().splitlines():
            values.update(json.loads(line))
    tags = (f"val/{metric}" for metric in METRICS)
    return [f"{values[tag]:.1f}" if tag in values else "" for tag in tags]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both models")
    parser.add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton", help="the binary")
    arguments = parser.parse_intermixed_args()
    print(f"| MODEL.CAMERA | {' | '.join(METRICS.values())} |\n|{'---|' * (1 + len(METRICS))}")
    for camera, camera_overrides in CAMERA_OVERRIDES.items():
        overrides = [*camera_overrides, *arguments.overrides, f"MODEL.CAMERA={camera}"]
        values = train_and_validate(arguments.baton.resolve(), overrides)
        print(f"| {camera} | {' | '.join(values)} |", flush=True)


if __name__ == "__main__":
    main()
