#!/usr/bin/env python3
"""Times Baton's CPU ranks and the reference under DistributedDataParallel on gloo, in alternating
rounds, and prints one Markdown table. The ranks share this process's cores evenly.

    taskset -c 0,1 python scripts/benchmark_ranks.py all-reduce resnet50 save

Cases:
    all-reduce  the sum of 100 MB of fp32
    resnet50    full HMR steps on one fixed batch: ResNet-50, 224 px, batch 16 a rank. Baton runs
                with and without sync-BN, and the reference without: PyTorch's needs a GPU
    save        the time that a checkpoint blocks training, against torch.save of the same state.
                Also the total overhead, and a step's communication time without sync-BN
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness.case import PreparedCase, prepare_case
from harness.cases.hmr import create_step_case
from harness.distributed_runners import AllReduceRunner, CheckpointRunner
from harness.programs import BUILD_DIRECTORY, Baton, ProgramError
from harness.report import Result, Results, describe_hardware, write_json
from harness.runners import BatonRunner, ReferenceRunner
from reference.execution_modes import EXECUTION_MODES

CASES = ("all-reduce", "resnet50", "save")
BATCH_SIZE = 16
# The measurements that the table shows, each with its title, unit and scale.
COLUMNS = {
    "images_per_second": ("speed", "images/s", 1),
    "seconds": ("time", "ms", 1000),
    "lost_seconds": ("total overhead", "ms", 1000),
    "step_seconds": ("step time", "ms", 1000),
    "sync_seconds": ("communication per step", "ms", 1000),
    "peak_memory_mb": ("rank 0's peak memory", "MB", 1),
}

Runner = AllReduceRunner | BatonRunner | ReferenceRunner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument, examples = parser.add_argument, BUILD_DIRECTORY / "examples"
    add_argument(
        "positionals", nargs="*", metavar="CASE | KEY=VALUE", help="cases, and config overrides"
    )
    add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton", help="the binary")
    add_argument("--export", type=Path, default=examples / "export", help="the export example")
    add_argument(
        "--all-reduce", type=Path, default=examples / "all_reduce", help="the all_reduce example"
    )
    add_argument("--ranks", type=int, default=2)
    add_argument("--rounds", type=int, default=5)
    add_argument(
        "--seconds", type=float, default=10.0, help="resnet50's duration per runner and round"
    )
    add_argument(
        "--forms",
        dest="execution_modes",
        default="tuned,compiled",
        help="resnet50's comma-separated execution modes",
    )
    add_argument(
        "--json", type=Path, help="the file that is updated with every round's measurements"
    )
    arguments = parser.parse_intermixed_args()

    arguments.execution_modes = arguments.execution_modes.split(",")
    arguments.cases = [
        argument for argument in arguments.positionals if "=" not in argument
    ] or CASES
    arguments.overrides = (
        *("GENERAL.BACKEND=cpu", f"GENERAL.NUM_GPUS={arguments.ranks}"),
        *(argument for argument in arguments.positionals if "=" in argument),
    )
    supported = [
        name for name, execution_mode in EXECUTION_MODES.items() if not execution_mode.needs_cuda
    ]
    for kind, selected, known in (
        ("case", arguments.cases, CASES),
        ("execution mode", arguments.execution_modes, supported),
    ):
        if unknown := [name for name in selected if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]}: choose from {', '.join(known)}")
    if arguments.ranks < 2 or arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--ranks must be at least 2, and --rounds and --seconds positive")
    for program in (arguments.baton, arguments.export, arguments.all_reduce):
        if not program.is_file():
            parser.error(f"{program} is missing: run `cargo build --workspace --bins --examples`")
    return arguments


def create_runners(
    name: str, case: PreparedCase, arguments: argparse.Namespace
) -> dict[str, Runner]:
    """The first runner is the baseline of the comparison."""
    seconds = arguments.seconds
    if name == "all-reduce":
        baton_runner = AllReduceRunner(arguments.all_reduce.resolve(), arguments.ranks)
        return {
            "baton": baton_runner,
            "gloo": ReferenceRunner(replace(case, mode=name), seconds, "tuned", "cpu"),
        }
    if name == "save":
        reference_runner = ReferenceRunner(replace(case, mode=name), seconds, "tuned", "cpu")
        return {"baton": CheckpointRunner(case), "torch.save": reference_runner}
    sync_bn_baton = replace(
        case.baton, overrides=(*case.baton.overrides, "GENERAL.USE_SYNCBN=true")
    )
    return {
        "baton": BatonRunner(replace(case, baton=sync_bn_baton), seconds),
        "baton without sync-BN": BatonRunner(case, seconds),
        **{
            execution_mode: ReferenceRunner(case, seconds, execution_mode, "cpu")
            for execution_mode in arguments.execution_modes
        },
    }


def format_range(values: list[float], digits: int, unit: str) -> str:
    median_value, low, high = (
        f"{statistic(values):.{digits}f}" for statistic in (median, min, max)
    )
    return f"{median_value}{unit} ({low} to {high})"


def format_table(results: Results) -> str:
    rows = [["Case", "Runner", "Measurements", "Baton is faster by"], ["---"] * 4]
    for name, case in results.items():
        for label, result in case.items():
            measurements = [
                f"{title} {format_range([scale * value for value in values], 1, f' {unit}')}"
                for key, (title, unit, scale) in COLUMNS.items()
                if (values := result.get_values(key))
            ]
            # Paired by round, so that temporary machine load cancels out.
            ratios = [
                a / b for a, b in zip(case["baton"].get_speeds(), result.get_speeds(), strict=True)
            ]
            ratio = "" if label == "baton" else format_range(ratios, 3, "x")
            rows.append([name, label, "; ".join(measurements), ratio])
    notes = ["", "The median over the rounds, then the minimum and the maximum."]
    notes.append(f"Hardware: {describe_hardware(results)}.")
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), *notes])


def main() -> None:
    arguments = parse_arguments()
    baton = Baton(arguments.baton.resolve(), arguments.export.resolve(), arguments.overrides)
    results: Results = {}
    for name in arguments.cases:
        with tempfile.TemporaryDirectory(prefix="baton-bench-") as directory, ExitStack() as stack:
            runners = create_runners(
                name,
                prepare_case(
                    create_step_case(name, {"TRAIN.BATCH_SIZE": BATCH_SIZE}), baton, Path(directory)
                ),
                arguments,
            )
            for runner in runners.values():
                stack.enter_context(closing(runner))
            results[name] = {label: Result() for label in runners}
            for label, runner in list(runners.items()) * arguments.rounds:
                results[name][label].rounds.append(measurements := runner.measure_round())
                print(f"{name}, {label}: {measurements}", file=sys.stderr)
                if arguments.json:
                    write_json(arguments.json, results, arguments.overrides)
    print(format_table(results))


if __name__ == "__main__":
    try:
        main()
    except ProgramError as error:
        sys.exit(str(error))
