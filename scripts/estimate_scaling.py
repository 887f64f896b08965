#!/usr/bin/env python3
"""Prints the table of docs/cluster.md: HMR 2.0's estimated speed, relative to free communication.

The figures in parentheses are with TRAIN.REDUCE_BF16=true and TRAIN.ACCUMULATE=4.
"""

import math

from harness.step_model import Link, Workload, predict_step_seconds

PARAMETER_COUNT = 670e6
# An assumed step of 90 ms at batch 48 on one GPU. The update moves 30 bytes per parameter.
FORWARD_SECONDS, BACKWARD_SECONDS, UPDATE_SECONDS = 0.028, 0.056, 0.006
GPUS_PER_NODE = 8
WORLD_SIZES = (8, 16, 64, 256)
HOP_SECONDS = 3e-6
# Assumed bus bandwidths in bytes per second, within a node and across nodes.
BANDWIDTHS = {
    "NVLink, 8 x 400 Gb/s InfiniBand": (450e9, 350e9),
    "NVLink, 200 Gb/s InfiniBand": (450e9, 23e9),
    "PCIe, 200 Gb/s InfiniBand": (15e9, 15e9),
}


def estimate_efficiency(
    link: Link, world_size: int, gradient_element_bytes: int, micro_batch_count: int
) -> float:
    workload = Workload(
        FORWARD_SECONDS,
        BACKWARD_SECONDS,
        UPDATE_SECONDS / world_size,
        weight_bytes=2 * PARAMETER_COUNT,
        gradient_bytes=gradient_element_bytes * PARAMETER_COUNT,
        micro_batch_count=micro_batch_count,
    )
    ideal_seconds = predict_step_seconds(workload, Link(math.inf), world_size)
    return ideal_seconds / predict_step_seconds(workload, link, world_size)


def format_table() -> str:
    rows = [["GPUs", *map(str, WORLD_SIZES)]]
    for name, bandwidths in BANDWIDTHS.items():
        rows.append([name])
        for world_size in WORLD_SIZES:
            link = Link(bandwidths[world_size > GPUS_PER_NODE], HOP_SECONDS)
            default = estimate_efficiency(link, world_size, 4, 1)
            accumulated = estimate_efficiency(link, world_size, 2, 4)
            rows[-1].append(f"{default:.0%} ({accumulated:.0%})")
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


if __name__ == "__main__":
    print(format_table())
