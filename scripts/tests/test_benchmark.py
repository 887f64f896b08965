"""The benchmark scripts, on a model small enough to take seconds."""

import json
import sys

import pytest

from harness.programs import SCRIPTS_DIRECTORY, run_command
from harness.report import Result, format_table
from under_test import find_program

TINY = ("MODEL.BACKBONE.NUM_LAYERS=18", "MODEL.IMAGE_SIZE=32", "TRAIN.BATCH_SIZE=4")


def create_result(*speeds):
    return Result([{"images_per_second": speed, "peak_memory_mb": speed} for speed in speeds])


def test_ratios_pair_the_rounds_and_skip_a_failed_runner():
    case = {
        "baton": create_result(20, 40, 30),
        "plain": create_result(5, 10, 10),
        "tuned": create_result(10, 10, 10),
        "compiled": create_result(20, 20, 20),
        "graphs": Result(create_result(99).rounds, error="out of memory"),
    }
    cells = format_table({"case": case}).splitlines()[2].strip("| ").split(" | ")
    assert cells[1] == "30.0 images/s, 40 MB"
    assert cells[5:] == ["failed", "4.00x (3.00 to 4.00)", "1.50x (1.00 to 2.00), compiled"]


def test_a_shorter_time_gives_a_higher_ratio():
    baton_round = {"seconds": 10, "peak_memory_mb": 1}
    reference_round = {"seconds": 30, "seconds_without_start_up": 20, "peak_memory_mb": 1}
    lines = format_table(
        {"job": {"baton": Result([baton_round]), "tuned": Result([reference_round])}}
    ).splitlines()
    assert "3.00x" in lines[2]
    assert "2.00x" in lines[3]


@pytest.mark.parametrize(
    ("case", "metric", "round_count"),
    [("resnet50", "images_per_second", 2), ("job", "val/mpjpe", 1)],
)
def test_baton_and_the_reference_run(baton, tmp_path, case, metric, round_count):
    arguments = [*TINY, "GENERAL.NUM_WORKERS=1", "GENERAL.TOTAL_STEPS=4"]
    for split in ("TRAIN", "VAL"):
        arguments.append(f"DATASETS.{split}={{SMALL: {{TYPE: Synthetic, NUM_SAMPLES: 8}}}}")
    options = ["--baton", baton.binary, "--export", baton.exporter, "--json", tmp_path / "out.json"]
    options += ["--rounds", str(round_count), "--seconds", "0.2", "--forms", "tuned"]
    output = run_command(
        [sys.executable, SCRIPTS_DIRECTORY / "benchmark.py", *options, case, *arguments]
    ).output

    assert output.splitlines()[2].endswith("), tuned |"), output
    runners = json.loads((tmp_path / "out.json").read_text())["cases"][case]
    for runner in ("baton", "tuned"):
        assert [r[metric] > 0 for r in runners[runner]["rounds"]] == [True] * round_count


def test_the_cases_with_two_ranks_run(baton, tmp_path):
    options = ["--baton", baton.binary, "--export", baton.exporter, "--json", tmp_path / "out.json"]
    options += ["--all-reduce", find_program("BATON_ALL_REDUCE", "examples/all_reduce")]
    options += ["--rounds", "1", "--seconds", "0.2", "--forms", "tuned"]
    output = run_command(
        [sys.executable, SCRIPTS_DIRECTORY / "benchmark_ranks.py", *options, *TINY]
    ).output

    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert {name: list(runners) for name, runners in cases.items()} == {
        "all-reduce": ["baton", "gloo"],
        "resnet50": ["baton", "baton without sync-BN", "tuned"],
        "save": ["baton", "torch.save"],
    }
    for runners in cases.values():
        assert all(Result(**runner).get_speeds()[0] > 0 for runner in runners.values())
    assert output.count("x (") == 4, output
