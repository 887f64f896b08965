"""Two NCCL ranks, whose buckets are transferred inside the CUDA graph, against one rank."""

from functools import partial
from pathlib import Path

from harness.gpu_checks.check import Check, Context
from harness.gpu_checks.processes import run_two_ranks
from harness.gpu_checks.training import (
    FP32,
    MODELS,
    SHORT_RUN,
    compare_metrics,
    create_train_command,
    read_metrics,
    train_model,
)

SYNC_BN = (FP32, "GENERAL.USE_SYNCBN=true")
VIT = (*MODELS["ViT with decoder"], "TRAIN.CLIP_GRAD=true", "TRAIN.ACCUMULATE=2")
# The overrides, the number of nodes, the tolerance, and the environment variables.
CASES: dict[str, tuple[tuple[str, ...], int, float, dict[str, str]]] = {
    "sync-BN on 1 node": (SYNC_BN, 1, 1e-3, {}),
    "sync-BN on 2 nodes": (SYNC_BN, 2, 1e-3, {}),
    "ViT in fp32": ((*VIT, FP32), 2, 1e-4, {}),
    "ViT in bf16": ((*VIT, "GENERAL.HALF_TYPE=bf16"), 1, 1e-2, {}),
    "ViT in fp16, which skips steps": ((*VIT, "GENERAL.HALF_TYPE=fp16"), 1, 1e-2, {}),
    "bf16 reduction": ((*VIT, FP32, "TRAIN.REDUCE_BF16=true"), 1, 1e-3, {}),
    "nonblocking NCCL": (SYNC_BN, 2, 1e-3, {"NCCL_COMM_BLOCKING": "0"}),
    "expandable segments": (SYNC_BN, 1, 1e-3, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
}


def check_two_ranks(name: str, context: Context, directory: Path) -> str:
    """The two ranks also resume once, from step 5."""
    overrides, node_count, tolerance, environment = CASES[name]
    # A cosine schedule would depend on GENERAL.TOTAL_STEPS.
    overrides = (*SHORT_RUN, "TRAIN.SCHEDULE=constant", *overrides)
    expected = train_model(context, directory / "one", *overrides)
    command = [
        *("env", *(f"{variable}={value}" for variable, value in environment.items())),
        *create_train_command(context, directory / "two", *overrides, "TRAIN.BATCH_SIZE=8"),
    ]
    run_two_ranks([*command, "GENERAL.TOTAL_STEPS=5"], node_count)
    gpu_count = run_two_ranks(command, node_count)
    agreement = compare_metrics(read_metrics(directory / "two"), expected, tolerance)
    return f"{agreement}; GPUs: {gpu_count}"


def list_checks() -> list[Check]:
    return [Check(name, partial(check_two_ranks, name), device_memory_gb=6) for name in CASES]
