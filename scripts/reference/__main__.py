"""Runs the PyTorch reference on a Baton config, and prints its measurements as one JSON line."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from reference.bench import Benchmark
from reference.blocking_operations import time_all_reduce, time_checkpoint_save
from reference.commands import COMMANDS, run_command
from reference.config import Config
from reference.execution_modes import EXECUTION_MODES
from reference.first_step import run_first_step
from reference.fit import fit
from reference.group import broadcast_flag, is_rank_zero, run_ranks
from reference.training_context import TrainingContext

MODES = ("loader", "step", "train", "infer", "fit", "launch", "resume", "all-reduce", "save")
# The reference's loader does not shard the data across ranks.
DISTRIBUTED_MODES = ("step", "all-reduce", "save")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m reference", description=__doc__)
    add_argument = parser.add_argument
    add_argument("mode", choices=MODES + COMMANDS, help="the benchmark or command to run")
    add_argument("image_directory", type=Path, nargs="?", help="the input directory of `predict`")
    add_argument("--config", type=Path, required=True, help="the output of `baton config --json`")
    add_argument(
        "--exported", dest="export_directory", type=Path, help="the `export` example's output"
    )
    add_argument("--form", dest="execution_mode", choices=EXECUTION_MODES, default="tuned")
    add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_argument("--seconds", type=float, default=10.0, help="how long to time a benchmark")
    add_argument(
        "--serve", action="store_true", help="time the benchmark once for each line of input"
    )
    add_argument("--interface", default="lo", help="the network interface between the ranks")
    add_argument("--namespaces", nargs="+", default=[], help="each rank's network namespace")
    add_argument("--out", type=Path, help="the same as Baton's option")
    add_argument("--boxes", type=Path, help="the same as Baton's option")
    add_argument(
        "--no-pictures",
        dest="no_visualizations",
        action="store_true",
        help="the same as Baton's option",
    )
    add_argument("--json", action="store_true", help="ignored: the output is always JSON")
    arguments = parser.parse_intermixed_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch.cuda.is_available() is false")
    if EXECUTION_MODES[arguments.execution_mode].needs_cuda and arguments.device != "cuda":
        parser.error(f"--form {arguments.execution_mode} needs --device cuda")
    return arguments


def create_measurement(
    context: TrainingContext, arguments: argparse.Namespace
) -> Callable[[], Mapping[str, object]]:
    """Warms up, and returns the function that times one round. Both are collective."""
    mode, seconds = arguments.mode, arguments.seconds
    if mode in COMMANDS:
        return lambda: run_command(context, arguments)
    if mode == "fit":
        return lambda: fit(context)
    if mode in ("launch", "resume"):
        run_first_step(context, mode == "resume")
        return dict
    if mode == "all-reduce":
        return lambda: {"seconds": time_all_reduce()}
    if mode == "save":
        # The optimizer has no state before its first step.
        trainer = Benchmark(context, "step").trainer
        assert trainer
        return lambda: {"seconds": time_checkpoint_save(trainer)} if is_rank_zero() else {}
    bench = Benchmark(context, mode)
    return lambda: {
        "images_per_second": bench.measure_images_per_second(seconds),
        **context.get_resource_usage(),
    }


def run_measurements(context: TrainingContext, arguments: argparse.Namespace) -> None:
    measure = create_measurement(context, arguments)
    requests = iter(sys.stdin if arguments.serve else ["once"])
    while broadcast_flag(is_rank_zero() and next(requests, None) is not None):
        measurements = measure()
        if is_rank_zero():
            print(json.dumps(measurements), flush=True)


def main() -> None:
    arguments = parse_arguments()
    config = Config.read(arguments.config)
    world_size = config["GENERAL.NUM_GPUS"]
    if world_size > 1 and arguments.mode not in DISTRIBUTED_MODES:
        sys.exit(f"GENERAL.NUM_GPUS > 1 supports only the modes {', '.join(DISTRIBUTED_MODES)}")
    if world_size == 1 and arguments.mode == "all-reduce":
        sys.exit("all-reduce requires GENERAL.NUM_GPUS > 1")
    context = TrainingContext(
        config,
        EXECUTION_MODES[arguments.execution_mode],
        torch.device(arguments.device),
        arguments.export_directory,
    )
    context.apply_process_settings()
    with context.select_attention_backends():
        run_ranks(
            world_size,
            lambda: run_measurements(context, arguments),
            arguments.interface,
            arguments.namespaces,
        )


if __name__ == "__main__":
    main()
