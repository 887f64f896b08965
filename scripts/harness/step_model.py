"""A model of a data-parallel step's duration. benchmark_overlap.py checks it against real runs."""

from dataclasses import dataclass

# Baton's default for a large model.
BUCKET_COUNT = 32


@dataclass(frozen=True)
class Workload:
    # Of one micro-batch.
    forward_seconds: float
    backward_seconds: float
    # The rest of a step, such as the update of one rank's shard.
    other_seconds: float
    weight_bytes: float
    gradient_bytes: float
    micro_batch_count: int = 1


@dataclass(frozen=True)
class Link:
    # What each rank of a ring can send, as NCCL's "bus bandwidth".
    bytes_per_second: float
    hop_seconds: float = 0


def _predict_pipeline_seconds(first: float, second: float, bucket_count: int) -> float:
    """Two stages with these total durations, through which equal buckets pass in order."""
    return max(first, second) + min(first, second) / bucket_count


def predict_step_seconds(
    workload: Workload, link: Link, world_size: int, bucket_count: int = BUCKET_COUNT
) -> float:
    """Assumes that computation is spread evenly over the weights, and not slowed by transfers."""
    hop_count = world_size - 1
    gather_seconds, reduce_seconds = (
        hop_count * (size / world_size / link.bytes_per_second + bucket_count * link.hop_seconds)
        for size in (workload.weight_bytes, workload.gradient_bytes)
    )
    forward, backward = workload.forward_seconds, workload.backward_seconds
    return (
        _predict_pipeline_seconds(gather_seconds, forward, bucket_count)
        + (workload.micro_batch_count - 1) * (forward + backward)
        + _predict_pipeline_seconds(backward, reduce_seconds, bucket_count)
        + workload.other_seconds
    )
