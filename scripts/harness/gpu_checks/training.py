"""Short training runs that must agree with each other, or must learn."""

import json
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from harness.gpu_checks.check import Check, Context
from harness.gpu_checks.processes import run_program
from harness.programs import Command

EXIT_STOPPED = 75
FP32 = "GENERAL.MIXED_PRECISION=false"
# The learning rate is low enough that rounding errors do not grow from step to step.
SHORT_RUN = (
    *("GENERAL.TOTAL_STEPS=12", "GENERAL.LOG_STEPS=1", "GENERAL.VAL_STEPS=5"),
    *("TRAIN.OPTIMIZER=sgd", "TRAIN.LR=1e-3", "TRAIN.WARMUP=false", "TRAIN.EMA=0.9"),
    *("TRAIN.BATCH_SIZE=16", "DATASETS.VAL.SYNTH.NUM_SAMPLES=31"),
)
MODELS = {
    "ViT with decoder": (
        *("MODEL.BACKBONE.TYPE=vit", "MODEL.BACKBONE.VARIANT=small", "MODEL.BACKBONE.DEPTH=3"),
        *("MODEL.BACKBONE.DROP_PATH_RATE=0.5", "MODEL.SMPL_HEAD.TYPE=transformer_decoder"),
    ),
    "flow": ("MODEL.FLOW.DIM=144", "TRAIN.CLIP_GRAD=true"),
    "classifier": ("MODEL.TASK=classify", "TRAIN.MULTI_SCALE.N_SCALE=2"),
    "detector": ("MODEL.TASK=detect",),
}

# Values by step and tag.
Metrics = dict[tuple[int, str], float]


def list_directory_overrides(directory: Path) -> tuple[str, str]:
    return f"GENERAL.CHECKPOINT_DIR={directory}/saved", f"GENERAL.SUMMARY_DIR={directory}/logs"


def create_train_command(context: Context, directory: Path, *overrides: str) -> Command:
    return context.create_command("hmr.yaml", *list_directory_overrides(directory), *overrides)


def read_metrics(directory: Path) -> Metrics:
    """The losses and the validation error of the one run in `directory`."""
    (log,) = directory.glob("logs/*/metrics.jsonl")
    rows = map(json.loads, log.read_text().splitlines())
    tags = ("train/loss", "val/loss", "val/mpjpe")
    return {(row["step"], tag): row[tag] for row in rows for tag in tags if tag in row}


def train_model(context: Context, directory: Path, *overrides: str) -> Metrics:
    run_program(create_train_command(context, directory, *overrides))
    return read_metrics(directory)


def compare_metrics(actual: Metrics, expected: Metrics, tolerance: float) -> str:
    assert actual.keys() == expected.keys(), f"only one run logged {actual.keys() ^ expected}"
    errors = {key: abs(actual[key] / expected[key] - 1) for key in expected}
    for (step, tag), error in errors.items():
        assert error <= tolerance, (
            f"{tag} at step {step} is {actual[step, tag]}, expected {expected[step, tag]}: "
            f"relative error {error:.1e}, tolerance {tolerance:.0e}"
        )
    return f"within {max(errors.values()):.1e}"


def check_graph_replay(
    overrides: tuple[str, ...], tolerance: float, context: Context, directory: Path
) -> str:
    overrides = (*SHORT_RUN, *overrides)
    replayed = train_model(context, directory / "graph", *overrides, "GENERAL.PIN_MEMORY=true")
    eager = train_model(context, directory / "eager", *overrides, "GENERAL.CUDA_GRAPHS=false")
    return compare_metrics(replayed, eager, tolerance)


def check_against_cpu(model: str, context: Context, directory: Path) -> str:
    overrides = (*SHORT_RUN, FP32, *MODELS[model])
    on_cuda = train_model(context, directory / "cuda", *overrides)
    on_cpu = train_model(context, directory / "cpu", *overrides, "GENERAL.BACKEND=cpu")
    return compare_metrics(on_cuda, on_cpu, 1e-2)


def check_learning(half_type: str, context: Context, directory: Path) -> str:
    metrics = train_model(context, directory, f"GENERAL.HALF_TYPE={half_type}")
    errors = [value for (_, tag), value in metrics.items() if tag == "val/mpjpe"]
    measurements = f"val/mpjpe {errors[0]:.0f} to {errors[-1]:.0f} mm"
    assert errors[-1] <= 0.6 * errors[0], f"{measurements}, expected a decrease of at least 40%"
    return measurements


def check_resume(context: Context, directory: Path) -> str:
    overrides = (*SHORT_RUN, FP32, "GENERAL.TOTAL_STEPS=60", "GENERAL.VAL_STEPS=0")
    uninterrupted = train_model(context, directory / "uninterrupted", *overrides)
    directory /= "interrupted"
    with subprocess.Popen(create_train_command(context, directory, *overrides)) as process:
        log = directory / "logs/hmr/metrics.jsonl"
        while process.poll() is None and not (log.exists() and '"step":5,' in log.read_text()):
            time.sleep(0.002)
        process.send_signal(signal.SIGUSR1)
    status = process.returncode
    assert status == EXIT_STOPPED, f"exit status {status} after SIGUSR1, expected {EXIT_STOPPED}"
    stop_step = max(step for step, _ in read_metrics(directory))
    resumed = train_model(context, directory, *overrides)
    return f"stopped at step {stop_step} of 60, {compare_metrics(resumed, uninterrupted, 1e-3)}"


def check_missing_gpu(context: Context, directory: Path) -> str:
    command = ["env", "-u", "BATON_HOST_EXECUTOR", "CUDA_VISIBLE_DEVICES="]
    output = run_program(
        [*command, *create_train_command(context, directory, *SHORT_RUN)], expected_status=2
    )
    return " ".join(output.split())[-200:]


def list_checks() -> list[Check]:
    bf16 = ("TRAIN.ACCUMULATE=2",)
    return [
        *(Check(f"hmr.yaml learns in {t}", partial(check_learning, t)) for t in ("bf16", "fp16")),
        Check("graph replay against eager, fp32", partial(check_graph_replay, (FP32,), 1e-4)),
        Check("graph replay against eager, bf16", partial(check_graph_replay, bf16, 2e-3)),
        *(Check(f"{name} against cpu", partial(check_against_cpu, name)) for name in MODELS),
        Check("resumed against uninterrupted", check_resume),
        Check("no visible GPU is exit status 2", check_missing_gpu),
    ]
