"""The parts that `scripts/gpu-check` can run."""

from functools import partial

from harness.gpu_checks import benchmarks, hmr2, kernels, memory, parity, ranks, training
from harness.gpu_checks.check import CheckSuite


def create_parts(selected_parts: list[str]) -> dict[str, CheckSuite]:
    """All parts, in the order in which they start. `selected_parts` limits what `compile` does."""
    return {
        "compile": CheckSuite(
            "compiles the PyTorch reference for the selected benchmarks, or for all",
            partial(benchmarks.list_compile_checks, selected_parts),
        ),
        "kernels": CheckSuite("the kernels' unit tests, and NCCL conformance", kernels.list_checks),
        "parity": CheckSuite("small models against the PyTorch reference", parity.list_checks),
        "training": CheckSuite(
            "graph replay, learning, resume, the cpu backend, a missing GPU",
            training.list_checks,
        ),
        "ranks": CheckSuite(
            "two NCCL ranks against one, on two GPUs if visible", ranks.list_checks
        ),
        "hmr2": CheckSuite(
            "full-size HMR 2.0 trains, stops, resumes, evaluates and predicts", hmr2.list_checks
        ),
        "memory": CheckSuite(
            "multi-scale peak memory, activation checkpointing, out of memory", memory.list_checks
        ),
        "profile": CheckSuite(
            f"time per kernel: {', '.join(benchmarks.PROFILED_CASES)}",
            benchmarks.list_profile_checks,
            is_timed=True,
        ),
        **{
            name: CheckSuite(
                f"speed against the PyTorch reference: {', '.join(cases)}",
                partial(benchmarks.list_benchmark_checks, name),
                is_timed=True,
            )
            for name, cases in benchmarks.BENCHMARK_CASES.items()
        },
        "wgpu": CheckSuite(
            "speed of the wgpu backend, for a binary that has it; runs only if named",
            benchmarks.list_wgpu_checks,
            is_timed=True,
        ),
    }
