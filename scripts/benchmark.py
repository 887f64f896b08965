#!/usr/bin/env python3
"""Times Baton and its PyTorch reference in alternating rounds, and prints one Markdown table.

    python scripts/benchmark.py resnet50 job
    python scripts/benchmark.py --device cuda resnet50-jpeg GENERAL.NUM_WORKERS=14

A runner that fails is reported and the others continue. The exit status is 1 if Baton failed.
"""

import argparse
import fnmatch
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

from harness.case import prepare_case
from harness.cases import CASES
from harness.programs import BUILD_DIRECTORY, Baton, ProgramError
from harness.report import Result, Results, format_table, write_json
from harness.runners import BatonRunner, ReferenceRunner
from reference.execution_modes import EXECUTION_MODES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases:\n"
        + "\n".join(f"  {name:<22}{case.summary}" for name, case in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument(
        "positionals",
        nargs="*",
        metavar="CASE | KEY=VALUE",
        help="case names or glob patterns, and config overrides",
    )
    add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton", help="the binary")
    add_argument(
        "--export",
        type=Path,
        default=BUILD_DIRECTORY / "examples" / "export",
        help="the export example",
    )
    add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_argument("--backend", help="GENERAL.BACKEND (default: cpu, or libtorch with --device cuda)")
    add_argument("--rounds", type=int, default=3)
    add_argument(
        "--seconds", type=float, default=10.0, help="the timed duration of a runner per round"
    )
    add_argument(
        "--forms",
        dest="execution_modes",
        help=f"comma-separated, of {','.join(EXECUTION_MODES)} (default: all supported)",
    )
    add_argument(
        "--json", type=Path, help="the file that is updated with every round's measurements"
    )
    arguments = parser.parse_intermixed_args()

    cuda = arguments.device == "cuda"
    supported = [
        name
        for name, execution_mode in EXECUTION_MODES.items()
        if cuda or not execution_mode.needs_cuda
    ]
    arguments.execution_modes = (
        arguments.execution_modes.split(",") if arguments.execution_modes else supported
    )
    patterns = [text for text in arguments.positionals if "=" not in text] or ["resnet50"]
    arguments.cases = [
        name for pattern in patterns for name in fnmatch.filter(CASES, pattern) or [pattern]
    ]
    arguments.overrides = (
        f"GENERAL.BACKEND={arguments.backend or ('libtorch' if cuda else 'cpu')}",
        f"GENERAL.ALLOW_CUDA={json.dumps(cuda)}",
        *(argument for argument in arguments.positionals if "=" in argument),
    )
    for kind, selected, known in (
        ("case", arguments.cases, CASES),
        ("execution mode", arguments.execution_modes, supported),
    ):
        if unknown := [name for name in selected if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]}: choose from {', '.join(known)}")
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    for program in (arguments.baton, arguments.export):
        if not program.is_file():
            parser.error(f"{program} is missing: run `cargo build --workspace --bins --examples`")
    return arguments


def run_case(name: str, arguments: argparse.Namespace) -> Iterator[dict[str, Result]]:
    """Yields the results so far after each measurement."""
    results = {label: Result() for label in ("baton", *arguments.execution_modes)}
    baton = Baton(arguments.baton.resolve(), arguments.export.resolve(), arguments.overrides)
    with tempfile.TemporaryDirectory(prefix="baton-bench-") as directory, ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, CASES[name].environment))
        try:
            case = prepare_case(CASES[name], baton, Path(directory))
        except (ProgramError, ValueError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            yield results | {"baton": Result(error=str(error))}
            return
        runners: dict[str, BatonRunner | ReferenceRunner] = {
            "baton": BatonRunner(case, arguments.seconds)
        }
        for execution_mode in arguments.execution_modes:
            runners[execution_mode] = ReferenceRunner(
                case, arguments.seconds, execution_mode, arguments.device
            )
        for runner in runners.values():
            stack.enter_context(closing(runner))

        for _ in range(arguments.rounds):
            for label, runner in runners.items():
                result = results[label]
                if result.error:
                    continue
                try:
                    result.rounds.append(runner.measure_round())
                except ProgramError as error:
                    result.error = str(error)
                print(f"{name}, {label}: {result.error or result.rounds[-1]}", file=sys.stderr)
                yield results


def main() -> int:
    arguments = parse_arguments()
    results: Results = {}
    for name in arguments.cases:
        for partial_results in run_case(name, arguments):
            results[name] = partial_results
            # Written every time, so that an interrupted run keeps its measurements.
            if arguments.json:
                write_json(arguments.json, results, arguments.overrides)
    print(format_table(results))
    return int(any(case["baton"].error for case in results.values()))


if __name__ == "__main__":
    sys.exit(main())
