#!/usr/bin/env python3
"""Times a ViT's training step on two ranks that a slow link joins, and prints one Markdown table.

Baton runs over MPI with and without overlap, and the reference under DistributedDataParallel on
gloo, all in fp32. The ranks are in two network namespaces, and `tc` limits the link so that an
all-reduce of the gradient takes a multiple of Baton's backward pass. The table also shows what
harness/step_model.py predicts. It needs root, Open MPI, and a Baton with `--features mpi`.

    python scripts/benchmark_overlap.py --baton target/release/baton
"""

import argparse
import re
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmark_ranks import format_range
from harness.case import PreparedCase, prepare_case
from harness.cases.hmr import create_step_case
from harness.limited_link import INTERFACE, LimitedLink, create_link
from harness.programs import BUILD_DIRECTORY, Baton, ProgramError, run_command
from harness.report import describe_hardware
from harness.runners import ReferenceRunner
from harness.step_model import BUCKET_COUNT, Link, Workload, predict_step_seconds

WORLD_SIZE = 2
SETTINGS = {
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.VARIANT": "small",
    "MODEL.BACKBONE.DROP_PATH_RATE": 0,
    "MODEL.IMAGE_SIZE": 256,
    "GENERAL.MIXED_PRECISION": False,
    "GENERAL.BACKEND": "cpu",
    "TRAIN.BATCH_SIZE": 2,
}
BUCKET_COUNTS = {"overlapped": BUCKET_COUNT, "unoverlapped": 1}
CALIBRATION_MICRO_BATCH_COUNT = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument, export = parser.add_argument, BUILD_DIRECTORY / "examples" / "export"
    add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="config overrides")
    add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton", help="the binary")
    add_argument("--export", type=Path, default=export, help="the export example")
    add_argument(
        "--ratios",
        type=lambda text: [float(ratio) for ratio in text.split(",")],
        default=[0.5, 1.0, 2.0],
        help="comma-separated durations of an all-reduce, in backward passes; default: 0.5,1,2",
    )
    add_argument("--rounds", type=int, default=3)
    add_argument("--seconds", type=float, default=2.0, help="the duration per runner and round")
    add_argument("--form", dest="execution_mode", choices=("tuned", "compiled"), default="tuned")
    arguments = parser.parse_intermixed_args()
    if min(arguments.rounds, arguments.seconds, *arguments.ratios) <= 0:
        parser.error("--rounds, --seconds and --ratios must be positive")
    for program in (arguments.baton, arguments.export):
        if not program.is_file():
            parser.error(f"{program} is missing: run `cargo build --workspace --bins --examples`")
    return arguments


class MpiRunner:
    """Times `baton bench` across the link."""

    def __init__(self, case: PreparedCase, link: LimitedLink, seconds: float) -> None:
        self.case, self.link, self.seconds = case, link, seconds
        self.batch_size = WORLD_SIZE * case.baton.resolve_config(case.config)["TRAIN"]["BATCH_SIZE"]

    def measure_seconds(self, mode: str, bucket_count: int, micro_batch_count: int = 1) -> float:
        command = self.case.baton.create_command(
            self.case.config,
            *("--json", "--seconds", str(self.seconds)),
            *(f"GENERAL.GRADIENT_BUCKETS={bucket_count}", f"TRAIN.ACCUMULATE={micro_batch_count}"),
            subcommand=["bench", mode],
        )
        measurements = run_command(self.link.create_mpi_command(command)).parse_measurements()
        return micro_batch_count * self.batch_size / measurements["images_per_second"]

    def measure_workload(self) -> Workload:
        """Call it before the link is limited. The processor time of transfers is then `other`."""
        overview = self.case.baton.train(self.case.config, "GENERAL.TOTAL_STEPS=1").error_output
        (parameter_count,) = re.findall(r"(\d+) learned", overview)
        forward = self.measure_seconds("infer", 1)
        step = self.measure_seconds("step", 1)
        accumulated_step = self.measure_seconds("step", 1, CALIBRATION_MICRO_BATCH_COUNT)
        both_passes = min(step, (accumulated_step - step) / (CALIBRATION_MICRO_BATCH_COUNT - 1))
        if both_passes <= forward:
            sys.exit("the backward pass measured no time: use idle cores, or raise --seconds")
        size = 4 * int(parameter_count)
        return Workload(forward, both_passes - forward, step - both_passes, size, size)


def format_row(workload: Workload, rate: float, seconds: dict[str, list[float]]) -> list[str]:
    """`seconds` has each runner's step time in each round."""
    cells = [
        f"{workload.gradient_bytes / rate / workload.backward_seconds:g}",
        f"{8e-9 * rate:.2f}",
    ]
    for name, values in seconds.items():
        cells.append(f"{1000 * median(values):.0f}")
        if name in BUCKET_COUNTS:
            predicted = predict_step_seconds(workload, Link(rate), WORLD_SIZE, BUCKET_COUNTS[name])
            cells[-1] += f" (model {predicted / median(values) - 1:+.0%})"
    for name in ("unoverlapped", "DDP"):
        # Paired by round, so that temporary machine load cancels out.
        pairs = zip(seconds[name], seconds["overlapped"], strict=True)
        cells.append(format_range([other / overlapped for other, overlapped in pairs], 2, "x"))
    return cells


def run_benchmark(arguments: argparse.Namespace, directory: Path, link: LimitedLink) -> str:
    baton = Baton(arguments.baton.resolve(), arguments.export.resolve(), tuple(arguments.overrides))
    # The reference starts its own ranks, and mpirun starts Baton's ranks.
    ranks = replace(baton, overrides=(*baton.overrides, f"GENERAL.NUM_GPUS={WORLD_SIZE}"))
    case = prepare_case(create_step_case("", SETTINGS), ranks, directory)
    single_rank = replace(baton, overrides=(*case.baton.overrides, "GENERAL.NUM_GPUS=1"))
    mpi_runner = MpiRunner(replace(case, baton=single_rank), link, arguments.seconds)
    workload = mpi_runner.measure_workload()
    print(workload, file=sys.stderr)
    header = ["All-reduce / backward", "Gb/s", "Overlapped, ms", "Unoverlapped, ms", "DDP, ms"]
    rows = [[*header, "Against unoverlapped", "Against DDP"], ["---"] * 7]
    with closing(ReferenceRunner(case, arguments.seconds, arguments.execution_mode, "cpu")) as ddp:
        ddp.command = [*ddp.command, "--interface", INTERFACE, "--namespaces", *link.namespaces]
        for ratio in arguments.ratios:
            # With two ranks, an all-reduce sends the gradient's size in each direction.
            link.set_rate(rate := workload.gradient_bytes / (ratio * workload.backward_seconds))
            seconds: dict[str, list[float]] = {name: [] for name in (*BUCKET_COUNTS, "DDP")}
            for _ in range(arguments.rounds):
                for name, bucket_count in BUCKET_COUNTS.items():
                    seconds[name].append(mpi_runner.measure_seconds("step", bucket_count))
                seconds["DDP"].append(
                    mpi_runner.batch_size / ddp.measure_round()["images_per_second"]
                )
            print(f"ratio {ratio}: {seconds}", file=sys.stderr)
            rows.append(format_row(workload, rate, seconds))
    notes = ["", f"Medians over the rounds. Hardware: {describe_hardware({})}."]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), *notes])


def main() -> None:
    arguments = parse_arguments()
    with (
        tempfile.TemporaryDirectory(prefix="baton-bench-") as directory,
        create_link(Path(directory)) as link,
    ):
        print(run_benchmark(arguments, Path(directory), link))


if __name__ == "__main__":
    try:
        main()
    except ProgramError as error:
        sys.exit(str(error))
