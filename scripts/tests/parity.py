#!/usr/bin/env python3
"""Checks that Baton computes what PyTorch does, to rounding error. Needs no pytest.

    python scripts/tests/parity.py [CASE...]

BATON and BATON_EXPORT name the programs, and BATON_OVERRIDES adds KEY=VALUE arguments to every run.

Expected values come from the reference in fp64, and rounding error from the reference in fp32.
Each scalar's and tensor's tolerance is ERROR_MULTIPLE times that error, or a minimum tolerance.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import default_collate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.programs import Baton, write_config
from parity_inputs import write_inputs, write_weights
from reference.config import Config
from reference.crops import CropDataset, SampleRequest
from reference.execution_modes import EXECUTION_MODES
from reference.loader import WeightedSampler, list_sample_requests
from reference.trainer import Batch, compute_learning_rate
from reference.training_context import TrainingContext
from under_test import find_baton

ERROR_MULTIPLE = 4
# The reference's fp32 error can be near zero, and another summation order rounds differently.
MIN_TOLERANCE = 2e-5
# After the first step, some ReLU inputs are within rounding error of zero (see
# `_shift_relu_inputs`), so their gradient masks may differ. These are the resulting tolerances for
# the backbone's updates and for everything else. The head uses the same optimizer, so the update
# rules are checked at the tighter one.
BACKBONE_MULTI_STEP_TOLERANCE = 5e-2
MULTI_STEP_TOLERANCE = 2e-3

TRAINING_SETTINGS: dict[str, dict[str, Any]] = {
    # After one such step the momentum buffers are the gradients.
    "gradients": {
        "GENERAL.TOTAL_STEPS": 1,
        "TRAIN.OPTIMIZER": "sgd",
        "TRAIN.MOMENTUM": 0.9,
        "TRAIN.WEIGHT_DECAY": 0.0,
    },
    "adamw": {
        "TRAIN.LR": 2e-5,
        "TRAIN.WEIGHT_DECAY": 0.5,
        "TRAIN.CLIP_GRAD": True,
        "TRAIN.CLIP_GRAD_VALUE": 0.5,
        "TRAIN.WARMUP": True,
        "TRAIN.WARMUP_STEPS": 2,
        "TRAIN.SCHEDULE": "cosine",
    },
    "sgd": {
        "TRAIN.OPTIMIZER": "sgd",
        "TRAIN.MOMENTUM": 0.8,
        "TRAIN.NESTEROV": True,
        "TRAIN.WEIGHT_DECAY": 0.05,
        "TRAIN.ACCUMULATE": 2,
        "TRAIN.EMA": 0.28,
        "TRAIN.SCHEDULE": "step",
        "TRAIN.LR_STEPS": [2],
        "TRAIN.LR_GAMMA": 0.5,
    },
    "freeze": {"MODEL.BACKBONE.FREEZE": True, "TRAIN.WEIGHT_DECAY": 0.5},
    "per-image": {"TRAIN.NORMALIZE_PER_IMAGE": True, "TRAIN.OPTIMIZER": "sgd"},
}
CASES = {
    f"{name}-{depth}": {
        "GENERAL.TOTAL_STEPS": 3,
        "TRAIN.LR": 1e-4,
        "MODEL.BACKBONE.NUM_LAYERS": depth,
        **settings,
    }
    for name, settings in TRAINING_SETTINGS.items()
    for depth in (18, 50)
}

# Values by group ("step 1", "model", "optimizer", "ema"), then by tag or tensor name.
RunResults = dict[str, dict[str, Tensor]]
BatchFactory = Callable[[TrainingContext], tuple[Iterator[Batch], Iterator[Batch]]]


@dataclass(frozen=True)
class Comparison:
    """Relative errors against the fp64 reference."""

    group: str
    name: str
    error: float
    reference_error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def iterate_batches(dataset: CropDataset, requests: Iterable[SampleRequest]) -> Iterator[Batch]:
    """Yields the loader's batches without OpenCV: each crop is its entire image."""

    def load_sample(request: SampleRequest) -> dict[str, np.ndarray]:
        view, labels = dataset.get_view_and_labels(request)
        source = dataset.sources[request.source]
        pixels = np.array(Image.open(source.image_dir / source.image_names[request.row]))
        return labels | {"image": dataset.convert_crop(pixels, view)}

    remaining = iter(requests)
    while chunk := list(islice(remaining, dataset.config["TRAIN.BATCH_SIZE"])):
        yield default_collate([load_sample(request) for request in chunk])


def _convert_scalars(values: dict[str, float]) -> dict[str, Tensor]:
    return {tag: torch.tensor(value, dtype=torch.float64) for tag, value in values.items()}


def create_file_batches(context: TrainingContext) -> tuple[Iterator[Batch], Iterator[Batch]]:
    """Returns the training batches and the validation batches."""
    train, val = context.create_crop_dataset("TRAIN"), context.create_crop_dataset("VAL")
    train_batches = iterate_batches(train, WeightedSampler(train))
    return train_batches, iterate_batches(val, list_sample_requests(val))


def run_reference(
    config: Config,
    execution_mode: str,
    dtype: torch.dtype,
    create_batches: BatchFactory = create_file_batches,
) -> RunResults:
    context = TrainingContext(config, EXECUTION_MODES[execution_mode], torch.device("cpu"))
    trainer, (train_batches, val) = context.create_trainer(dtype), create_batches(context)
    results = {"step 0": _convert_scalars(trainer.validate(val))}
    total_steps = config["GENERAL.TOTAL_STEPS"]
    for step in range(total_steps):
        learning_rate = compute_learning_rate(config, step, total_steps)
        results[f"step {step + 1}"] = _convert_scalars(
            trainer.train_step(train_batches, learning_rate, log=True)
        )
    files = {
        "model": trainer.model.get_checkpoint_tensors(),
        "optimizer": trainer.get_optimizer_tensors(),
    }
    return results | files | ({"ema": trainer.ema_state} if trainer.ema_state else {})


def read_run(directory: Path) -> RunResults:
    """Reads Baton's logged scalars and its last checkpoint."""
    results: RunResults = {}
    (log,) = directory.rglob("metrics.jsonl")
    for row in map(json.loads, log.read_text().splitlines()):
        numbers = {tag: value for tag, value in row.items() if isinstance(value, int | float)}
        results.setdefault(f"step {row['step']}", {}).update(_convert_scalars(numbers))
    checkpoint = max(directory.glob("checkpoints/*/step-*"))
    return results | {file.stem: load_file(file) for file in checkpoint.glob("*.safetensors")}


def _compute_relative_error(
    value: Tensor | None, expected: Tensor, initial_value: Tensor | None
) -> float:
    """Relative to the change from `initial_value`, since any update is small against a weight."""
    if value is None or value.shape != expected.shape:
        return torch.inf
    # Upstream's flags and indices are not floats.
    expected = expected.double()
    change = expected if initial_value is None else expected - initial_value.double()
    scale = change.norm() or expected.norm() or 1.0
    return float(((value.double() - expected).norm() / scale).nan_to_num(torch.inf, torch.inf))


def _get_min_tolerance(config: Config, group: str, name: str) -> float:
    has_relu_flips = config["GENERAL.TOTAL_STEPS"] > 1 and not config["MODEL.BACKBONE.FREEZE"]
    first_pass = group == "step 0" or (group == "step 1" and name != "train/grad_norm")
    if not has_relu_flips or first_pass or name == "train/lr":
        return MIN_TOLERANCE
    is_backbone_parameter = name.startswith("backbone.") and ".running_" not in name
    return (
        BACKBONE_MULTI_STEP_TOLERANCE
        if is_backbone_parameter or name == "train/grad_norm"
        else MULTI_STEP_TOLERANCE
    )


def compare_with_reference(
    config: Config, actual: RunResults, create_batches: BatchFactory = create_file_batches
) -> list[Comparison]:
    """Returns one comparison for every value that the reference produces."""
    # The tuned mode normalizes in the model's dtype, whereas the plain mode's workers use fp32.
    expected = run_reference(config, "tuned", torch.float64, create_batches)
    fp32_results = [
        run_reference(config, execution_mode, torch.float32, create_batches)
        for execution_mode in ("plain", "tuned")
    ]
    initial = load_file(config["MODEL.WEIGHTS"])
    comparisons = []
    for group, values in expected.items():
        for name, expected_value in values.items():
            initial_value = initial.get(name)
            error = _compute_relative_error(
                actual.get(group, {}).get(name), expected_value, initial_value
            )
            reference_error = max(
                _compute_relative_error(reference[group][name], expected_value, initial_value)
                for reference in fp32_results
            )
            tolerance = max(
                ERROR_MULTIPLE * reference_error, _get_min_tolerance(config, group, name)
            )
            comparisons.append(Comparison(group, name, error, reference_error, tolerance))
    return comparisons


def write_run_config(
    baton: Baton,
    settings: dict[str, Any],
    directory: Path,
    create_batches: BatchFactory = create_file_batches,
) -> Path:
    """Writes the initial weights, and returns a config that trains from them in `directory`."""
    settings = settings | {
        "GENERAL.CHECKPOINT_DIR": directory / "checkpoints",
        "GENERAL.SUMMARY_DIR": directory / "summaries",
    }
    config_path, weights = directory / "parity.toml", directory / "start.safetensors"
    config = Config(baton.resolve_config(write_config(config_path, settings)))
    train, _ = create_batches(
        TrainingContext(config, EXECUTION_MODES["plain"], torch.device("cpu"))
    )
    write_weights(config, next(train)["image"], weights)
    return write_config(config_path, settings | {"MODEL.WEIGHTS": weights})


def check_parity(
    baton: Baton,
    settings: dict[str, Any],
    *overrides: str,
    create_batches: BatchFactory = create_file_batches,
) -> list[Comparison]:
    """Trains with Baton and with the reference, and compares. Only Baton gets `overrides`."""
    with tempfile.TemporaryDirectory(prefix="baton-parity-") as directory:
        config_path = write_run_config(baton, settings, Path(directory), create_batches)
        baton.train(config_path, *overrides)
        return compare_with_reference(
            Config(baton.resolve_config(config_path)), read_run(Path(directory)), create_batches
        )


def format_summary(comparisons: list[Comparison]) -> str:
    """Reports, for each group, the value with the largest ratio of error to tolerance."""
    lines = []
    for group in dict.fromkeys(c.group for c in comparisons):
        members = [c for c in comparisons if c.group == group]
        worst = max(members, key=lambda c: c.error / c.tolerance)
        lines.append(
            f"  {group:9} {sum(c.passed for c in members):3} of {len(members):3} pass; "
            f"Baton {worst.error:.1e}, reference {worst.reference_error:.1e}, "
            f"tolerance {worst.tolerance:.1e} at {worst.name}"
        )
    return "\n".join(lines)


def main(names: list[str]) -> int:
    if not set(names) <= CASES.keys():
        print(f"{__doc__}\nCases: {' '.join(CASES)}", file=sys.stderr)
        return 2
    baton, all_passed = find_baton(), True
    with tempfile.TemporaryDirectory(prefix="baton-parity-") as directory:
        inputs = write_inputs(baton, Path(directory))
        for name in names or CASES:
            comparisons = check_parity(baton, inputs | CASES[name])
            passed = all(c.passed for c in comparisons)
            print(
                f"{name}: {'ok' if passed else 'FAILED'}\n{format_summary(comparisons)}", flush=True
            )
            all_passed &= passed
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
