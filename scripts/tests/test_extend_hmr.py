"""The example that adds a dataset and a loss term to the built-in HMR task."""

import json
import subprocess

import pytest

from harness.programs import SCRIPTS_DIRECTORY
from under_test import find_program

CONFIG = SCRIPTS_DIRECTORY.parent / "crates/launcher/examples/extend_hmr.yaml"
SHORT_RUN = ("GENERAL.TOTAL_STEPS=4", "GENERAL.LOG_STEPS=1", "GENERAL.MIXED_PRECISION=false")
RADIUS = "DATASETS.TRAIN.MARKERS.RADIUS"


@pytest.fixture
def run_example(tmp_path):
    def run(*arguments, subcommand=(), expected_status=0):
        example = find_program("BATON_EXTEND_HMR", "examples/extend_hmr")
        command = [example, *subcommand, "--config", CONFIG, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == expected_status, result.stderr
        assert "nothing reads these keys" not in result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def train_example(run_example, tmp_path):
    def train(name, *arguments):
        """Returns the values of the training metrics at each step, by tag."""
        run_example(f"GENERAL.RUN_NAME={name}", *SHORT_RUN, *arguments)
        text = (tmp_path / "tensorboard" / name / "metrics.jsonl").read_text()
        rows = [row for row in map(json.loads, text.splitlines()) if "train/loss" in row]
        return {tag: [row[tag] for row in rows] for tag in rows[0] if tag.startswith("train/")}

    return train


def test_the_term_is_logged_weighted_and_trained(train_example):
    weighted = train_example("weighted", "LOSS_WEIGHTS.POSE_PRIOR=100")
    omitted = train_example("omitted", "LOSS_WEIGHTS.POSE_PRIOR=0")
    tag, pose_tag = "train/pose_prior", "train/body_pose"
    assert weighted.keys() - omitted.keys() == {tag} and weighted[tag][0] > 0
    difference = weighted["train/loss"][0] - omitted["train/loss"][0]
    assert difference == pytest.approx(100 * weighted[tag][0], rel=1e-3)
    assert weighted[pose_tag][0] == omitted[pose_tag][0]
    assert weighted[pose_tag][1] != omitted[pose_tag][1]


def test_a_resumed_run_is_bit_identical(train_example, tmp_path):
    train_example("resumed", "GENERAL.TOTAL_STEPS=2")
    assert train_example("resumed") == train_example("uninterrupted")
    resumed, uninterrupted = sorted(tmp_path.glob("checkpoints/*/step-00000004/model.safetensors"))
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_a_changed_custom_key_blocks_a_resume_until_it_is_accepted(train_example, run_example):
    train_example("changed", "GENERAL.TOTAL_STEPS=1")
    for key in (RADIUS, "LOSS_WEIGHTS.POSE_PRIOR"):
        output = run_example("GENERAL.RUN_NAME=changed", *SHORT_RUN, f"{key}=3", expected_status=2)
        assert f"GENERAL.ACCEPT_CHANGES=[{key}]" in output
    train_example("changed", f"{RADIUS}=3", f"GENERAL.ACCEPT_CHANGES=[{RADIUS}]")


def test_the_dataset_is_checked_and_packed(train_example, run_example):
    assert "MARKERS" in run_example(subcommand=["check"])
    run_example("--out", "packs", subcommand=["pack"])
    packed, unpacked = train_example("packed", "DATASETS.PACKS=packs"), train_example("unpacked")
    assert packed["train/loss"][0] == pytest.approx(unpacked["train/loss"][0], rel=0.01)
    output = run_example("DATASETS.PACKS=packs", f"{RADIUS}=3", expected_status=2)
    assert f"{RADIUS}=6" in output


def test_two_ranks_with_sync_bn_match_one_rank(train_example):
    arguments = ("GENERAL.TOTAL_STEPS=1", "GENERAL.USE_SYNCBN=true")
    two_ranks = train_example("two", *arguments, "GENERAL.NUM_GPUS=2", "TRAIN.BATCH_SIZE=4")
    for tag, expected in train_example("one", *arguments).items():
        assert two_ranks[tag] == pytest.approx(expected, rel=1e-3), tag


def test_unread_keys_are_rejected(run_example, baton):
    output = run_example("LOSS_WEIGHTS.SMOOTHNESS=1", subcommand=["check"], expected_status=2)
    assert "LOSS_WEIGHTS.SMOOTHNESS" in output
    command = baton.create_command(CONFIG, subcommand=["check"])
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "LOSS_WEIGHTS.POSE_PRIOR" in result.stderr
