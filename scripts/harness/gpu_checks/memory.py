"""Peak device memory, and the out-of-memory error."""

from pathlib import Path

from harness.gpu_checks.check import Check, Context
from harness.gpu_checks.processes import run_program
from harness.gpu_checks.training import create_train_command

BATCH_SIZE = 128
RESNET50 = (
    "MODEL.BACKBONE.NUM_LAYERS=50",
    "MODEL.IMAGE_SIZE=224",
    f"TRAIN.BATCH_SIZE={BATCH_SIZE}",
)
# Multi-scale training at 224 px draws one of six sizes for each step.
LARGEST_IMAGE_SIZE = 320
# Enough that each size is drawn several times, and so has its graph captured.
MIN_MULTI_SCALE_STEP_COUNT = 40
MAX_MULTI_SCALE_RATIO = 1.3


def check_multi_scale(context: Context, _: Path) -> str:
    largest = context.run_bench("step", 0.5, *RESNET50, f"MODEL.IMAGE_SIZE={LARGEST_IMAGE_SIZE}")
    overrides = (*RESNET50, "TRAIN.MULTI_SCALE=true", "GENERAL.NUM_WORKERS=4")
    for seconds in (25, 75):
        multi_scale = context.run_bench("train", seconds, *overrides)
        step_count = multi_scale["images_per_second"] * seconds / BATCH_SIZE
        if step_count >= MIN_MULTI_SCALE_STEP_COUNT:
            break
    peak_mb, baseline_mb = (run["peak_device_memory_mb"] for run in (multi_scale, largest))
    measurements = (
        f"{peak_mb:.0f} MB in about {step_count:.0f} steps, "
        f"{peak_mb / baseline_mb:.2f}x the {baseline_mb:.0f} MB of {LARGEST_IMAGE_SIZE} px alone"
    )
    assert peak_mb <= MAX_MULTI_SCALE_RATIO * baseline_mb, (
        f"{measurements}; expected at most {MAX_MULTI_SCALE_RATIO}x"
    )
    assert step_count >= MIN_MULTI_SCALE_STEP_COUNT, (
        f"{measurements}; expected at least {MIN_MULTI_SCALE_STEP_COUNT} steps"
    )
    return measurements


def check_activation_checkpointing(context: Context, _: Path) -> str:
    runs = (
        context.run_bench("step", 0.5, *RESNET50, f"TRAIN.CHECKPOINT_ACTIVATIONS={flag}")
        for flag in ("false", "true")
    )
    baseline_mb, checkpointed_mb = (run["peak_device_memory_mb"] for run in runs)
    measurements = f"{baseline_mb:.0f} MB, with CHECKPOINT_ACTIVATIONS {checkpointed_mb:.0f} MB"
    assert checkpointed_mb < 0.85 * baseline_mb, (
        f"{measurements}; expected a decrease of at least 15%"
    )
    return measurements


def check_out_of_memory(context: Context, directory: Path) -> str:
    # A low limit, so that concurrent checks keep their memory.
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.02"}
    overrides = (*RESNET50, "TRAIN.BATCH_SIZE=256", "GENERAL.TOTAL_STEPS=2")
    command = create_train_command(context, directory, *overrides)
    output = run_program(command, environment, expected_status=1)
    for expected in ("BATCH_SIZE = 256", "ACCUMULATE", "FREEZE"):
        assert expected in output, f"the error message lacks {expected!r}"
    assert "panicked" not in output, "the output contains a panic message"
    return "the error names the batch size and the settings that reduce memory"


def list_checks() -> list[Check]:
    return [
        Check("multi-scale peak memory", check_multi_scale, device_memory_gb=18),
        Check("activation checkpointing", check_activation_checkpointing, device_memory_gb=8),
        Check("out of memory", check_out_of_memory),
    ]
