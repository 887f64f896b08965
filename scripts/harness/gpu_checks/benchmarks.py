"""Timings: Baton against the PyTorch reference, per-kernel profiles, and the wgpu backend."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.case import PreparedCase, prepare_case
from harness.cases import CASES
from harness.gpu_checks.check import CUDA_OVERRIDES, Check, Context
from harness.gpu_checks.processes import run_program
from harness.programs import BUILD_DIRECTORY, SCRIPTS_DIRECTORY
from harness.runners import create_reference_command

ROUND_SECONDS = 1.5
# The cases of benchmark.py, by part.
BENCHMARK_CASES = {
    "benchmark-hmr2": ["hmr2"],
    "benchmark-resnet": ["resnet50", "resnet50-b64", "resnet50-jpeg"],
    "benchmark-heads": ["decoder", "prohmr"],
}
PROFILED_CASES = ["hmr2", "resnet50-b64", "prohmr"]
# Cases that compile the same step as another one, and so share its cache.
EQUIVALENT_CASES = {"resnet50-jpeg": "resnet50"}
REFERENCE_MEMORY_GB = {"hmr2": 32, "resnet50-b64": 6}


def _get_cache_directory(case: str) -> Path:
    return BUILD_DIRECTORY / "torchinductor-cuda" / EQUIVALENT_CASES.get(case, case)


def _prepare_case(case: str, context: Context, directory: Path) -> PreparedCase:
    return prepare_case(CASES[case], replace(context.baton, overrides=CUDA_OVERRIDES), directory)


def compile_reference(case: str, context: Context, directory: Path) -> str:
    command = create_reference_command(
        _prepare_case(case, context, directory), 0.1, "graphs", "cuda"
    )
    cache_directory = _get_cache_directory(case)
    run_program(command, {"TORCHINDUCTOR_CACHE_DIR": str(cache_directory)})
    # Triton's launch parameters were timed on a shared GPU. The benchmark selects them again.
    for path in cache_directory.rglob("*.best_config"):
        path.unlink()
    return "compiled, captured and replayed"


def run_benchmark(case: str, context: Context, directory: Path) -> str:
    json_path, worker_count = directory / "rounds.json", max(1, len(os.sched_getaffinity(0)) - 2)
    command = [
        *(sys.executable, str(SCRIPTS_DIRECTORY / "benchmark.py"), "--device", "cuda"),
        *("--baton", str(context.baton.binary), "--export", str(context.baton.exporter)),
        *("--forms", context.execution_modes, "--rounds", str(context.benchmark_round_count)),
        *("--seconds", str(ROUND_SECONDS), "--json", str(json_path)),
        *(case, f"GENERAL.NUM_WORKERS={worker_count}"),
    ]
    output = run_program(command, {"TORCHINDUCTOR_CACHE_DIR": str(_get_cache_directory(case))})
    prefixes = ("| Case", f"| {case}", "Hardware:")
    table = "\n".join(line for line in output.splitlines() if line.startswith(prefixes))
    runners = json.loads(json_path.read_text())["cases"][case]
    failed_runners = [name for name, runner in runners.items() if runner["error"]]
    assert not failed_runners, f"{', '.join(failed_runners)} failed: {table}"
    return table


def profile_step(case: str, context: Context, directory: Path) -> str:
    prepared = _prepare_case(case, context, directory)
    arguments = ("--profile", "--seconds", "1")
    command = prepared.baton.create_command(
        prepared.config, *arguments, subcommand=["bench", "step"]
    )
    return run_program(command).strip()


def time_wgpu(context: Context, _: Path) -> str:
    resnet50 = ("MODEL.BACKBONE.NUM_LAYERS=50", "MODEL.IMAGE_SIZE=224", "TRAIN.BATCH_SIZE=32")
    measurements = context.run_bench("step", 2, *resnet50, "GENERAL.BACKEND=wgpu")
    return f"{measurements['images_per_second']:.0f} images/s on {measurements['device']}"


def list_compile_checks(selected_parts: list[str]) -> list[Check]:
    """For the benchmarks among `selected_parts`, or for all of them if there is none."""
    parts = [part for part in BENCHMARK_CASES if part in selected_parts] or list(BENCHMARK_CASES)
    return [
        Check(case, partial(compile_reference, case), REFERENCE_MEMORY_GB.get(case, 5))
        for part in parts
        for case in BENCHMARK_CASES[part]
        if case not in EQUIVALENT_CASES
    ]


def list_benchmark_checks(part: str) -> list[Check]:
    return [Check(case, partial(run_benchmark, case)) for case in BENCHMARK_CASES[part]]


def list_profile_checks() -> list[Check]:
    return [Check(case, partial(profile_step, case)) for case in PROFILED_CASES]


def list_wgpu_checks() -> list[Check]:
    return [Check("resnet50", time_wgpu)]
