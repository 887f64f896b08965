"""The example of a custom task gets training, logging, resume and ranks from the library."""

import json
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.programs import SCRIPTS_DIRECTORY
from under_test import find_program

CONFIG = SCRIPTS_DIRECTORY.parent / "crates/launcher/examples/own_task.yaml"
SHORT_RUN = ("GENERAL.TOTAL_STEPS=8", "GENERAL.LOG_STEPS=1", "TRAIN.SCHEDULE=constant")


@pytest.fixture
def train_example(tmp_path):
    def run(name, *arguments):
        example = find_program("BATON_OWN_TASK", "examples/own_task")
        command = [example, "--config", CONFIG, f"GENERAL.RUN_NAME={name}", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
        text = (tmp_path / "tensorboard" / name / "metrics.jsonl").read_text()
        return [
            row["train/loss"] for row in map(json.loads, text.splitlines()) if "train/loss" in row
        ]

    return run


def test_validation_loss_in_tensorboard_decreases(train_example, tmp_path):
    train_example("uninterrupted")
    events = EventAccumulator(str(tmp_path / "tensorboard/uninterrupted")).Reload()
    losses = [event.value for event in events.Scalars("val/loss")]
    # Always predicting the mean count gives a loss of 35/12.
    assert losses[-1] < 0.3 < 35 / 12 < losses[0]


def test_a_resumed_run_is_bit_identical(train_example, tmp_path):
    train_example("resumed", *SHORT_RUN, "GENERAL.TOTAL_STEPS=3")
    assert train_example("resumed", *SHORT_RUN) == train_example("uninterrupted", *SHORT_RUN)
    resumed, uninterrupted = sorted(tmp_path.glob("checkpoints/*/step-00000008/model.safetensors"))
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_two_ranks_with_sync_bn_match_one_rank(train_example):
    arguments = (*SHORT_RUN, "GENERAL.MIXED_PRECISION=false", "GENERAL.USE_SYNCBN=true")
    two_rank_losses = train_example("two", *arguments, "GENERAL.NUM_GPUS=2", "TRAIN.BATCH_SIZE=16")
    assert two_rank_losses == pytest.approx(train_example("one", *arguments), rel=1e-3)


def test_custom_keys_take_effect_and_the_baton_binary_rejects_the_task(train_example, baton):
    narrow_losses = train_example("narrow", *SHORT_RUN, "DISCS.CHANNELS=8")
    assert narrow_losses != train_example("wide", *SHORT_RUN)
    result = subprocess.run(
        baton.create_command(CONFIG, subcommand=["check"]), capture_output=True, text=True
    )
    assert result.returncode == 2 and "MODEL.TASK is custom" in result.stderr
