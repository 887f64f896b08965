"""Full-size HMR 2.0 trains, stops at its time limit, resumes, evaluates and predicts."""

import json
import math
from pathlib import Path
from typing import Any

from harness.cases.heads import HMR2, write_mocap
from harness.gpu_checks.check import Check, Context, parse_json_output
from harness.gpu_checks.processes import run_program
from harness.gpu_checks.training import EXIT_STOPPED, list_directory_overrides, read_metrics
from harness.programs import write_config

# Until it has timed a save, Baton reserves two saves of 8.07 GB at 100 MB/s, and 1% for exiting.
# The run stops when only this reserve is left, so the reserve costs no wall time.
RESERVED_SECONDS = 164
# For start-up, kernel compilation, the first validation and the first steps.
TRAINING_SECONDS = 45
RESUMED_STEP_COUNT = 30
PREDICTED_IMAGE_COUNT = 3


def _prepare_datasets(context: Context, directory: Path) -> tuple[dict[str, Any], Path]:
    """Returns the DATASETS settings and the image directory."""
    if root := context.dataset_directory:
        dataset_type, extension = "CocoKeypoints", "json"
    else:
        root = context.baton.export_dataset(
            directory / "data", train=192, val=48, size=256, format="jpg"
        )
        dataset_type, extension = "ImageDataset", "npz"
    settings: dict[str, Any] = {}
    for split in ("TRAIN", "VAL"):
        settings |= {
            f"DATASETS.{split}.CHECK.TYPE": dataset_type,
            f"DATASETS.{split}.CHECK.DATASET_FILE": root / f"{split.lower()}.{extension}",
            f"DATASETS.{split}.CHECK.IMG_DIR": root / "images",
        }
    return settings, root / "images"


def check_hmr2(context: Context, directory: Path) -> str:
    datasets, image_directory = _prepare_datasets(context, directory)
    schedule = {
        "GENERAL.TOTAL_STEPS": 500_000,
        "GENERAL.LOG_STEPS": 1,
        "GENERAL.VAL_STEPS": 0,
        "GENERAL.CHECKPOINT_STEPS": 0,
    }
    settings = HMR2 | write_mocap(directory) | datasets | schedule
    config = write_config(directory / "hmr2-check.toml", settings)

    def run_baton(
        *arguments: str, subcommand: tuple[str, ...] = (), expected_status: int = 0
    ) -> str:
        overrides = list_directory_overrides(directory)
        command = context.create_command(config, *overrides, *arguments, subcommand=subcommand)
        return run_program(command, expected_status=expected_status)

    time_limit = f"GENERAL.TIME_TO_RUN={RESERVED_SECONDS + TRAINING_SECONDS}"
    run_baton(time_limit, expected_status=EXIT_STOPPED)
    first_metrics = read_metrics(directory)
    stop_step = max((step for step, _ in first_metrics), default=0)

    last_step = stop_step + RESUMED_STEP_COUNT
    run_baton(f"GENERAL.TOTAL_STEPS={last_step}")
    metrics = read_metrics(directory)
    assert first_metrics.items() <= metrics.items(), "the resumed run changed earlier metrics"
    initial_loss, final_loss = metrics[0, "val/loss"], metrics[last_step, "val/loss"]
    assert final_loss < initial_loss, f"val/loss went from {initial_loss} to {final_loss}"

    evaluation = parse_json_output(run_baton("--json", subcommand=("eval",)))
    evaluated_loss = evaluation["all"]["loss"]
    assert math.isclose(evaluated_loss, final_loss, rel_tol=1e-2), (
        f"eval gives a loss of {evaluated_loss}, expected the last val/loss of {final_loss}"
    )

    images = sorted(image_directory.rglob("*.jpg"))[:PREDICTED_IMAGE_COUNT]
    run_baton("--out", str(directory / "predictions"), *map(str, images), subcommand=("predict",))
    lines = (directory / "predictions" / "predictions.jsonl").read_text().splitlines()
    people = [person for line in lines for person in json.loads(line)["people"]]
    assert len(people) == len(images) > 0, f"{len(people)} predictions for {len(images)} images"
    values = [value for person in people for point in person["keypoints_3d"] for value in point]
    assert all(value is not None and math.isfinite(value) for value in values), (
        "predict gives non-finite keypoints_3d"
    )
    measurements = (
        f"{'real images' if context.dataset_directory else 'synthetic images'}: "
        f"stopped at step {stop_step}, resumed to {last_step}, "
        f"val/loss {initial_loss:.4g} to {final_loss:.4g}, eval {evaluated_loss:.4g}"
    )
    # Asserted last, so that a slow start-up does not hide the other results.
    assert stop_step > 0, f"no step fitted in the first {TRAINING_SECONDS} s; {measurements}"
    return measurements


def list_checks() -> list[Check]:
    return [Check("train, stop, resume, eval, predict", check_hmr2, device_memory_gb=27)]
