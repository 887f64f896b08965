"""TensorBoard's own reader on the logs of a run that was stopped, killed and resumed."""

import io
import json
import signal
import subprocess
import time

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from harness.programs import write_config

STEP_COUNT = 40
EXIT_STOPPED = 75
# Each kill comes some steps after a checkpoint, so the resumed run logs those steps again.
INTERRUPTIONS = [(1, signal.SIGTERM), (12, signal.SIGKILL), (22, signal.SIGKILL)]


def interrupt_run(command, metrics_path, step, signal_number):
    """Sends the signal once `step` is logged, and returns the exit status."""
    process = subprocess.Popen(command)
    try:
        deadline = time.monotonic() + 120
        while not (metrics_path.exists() and f'"step":{step},' in metrics_path.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, f"no step {step}"
            time.sleep(0.005)
        process.send_signal(signal_number)
        return process.wait(120)
    finally:
        process.kill()


@pytest.fixture(scope="module")
def log_directory(baton, inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("resumed")
    settings = inputs | {
        "GENERAL.TOTAL_STEPS": STEP_COUNT,
        "GENERAL.VAL_STEPS": 10,
        "GENERAL.CHECKPOINT_STEPS": 9,
        "GENERAL.CHECKPOINT_DIR": directory / "checkpoints",
        "GENERAL.SUMMARY_DIR": directory / "summaries",
        "MODEL.BACKBONE.NUM_LAYERS": 18,
    }
    config = write_config(directory / "run.toml", settings)
    metrics_path = directory / "summaries" / "run" / "metrics.jsonl"
    for step, signal_number in INTERRUPTIONS:
        status = interrupt_run(baton.create_command(config), metrics_path, step, signal_number)
        assert status == (EXIT_STOPPED if signal_number == signal.SIGTERM else -signal_number)
    baton.train(config)
    return metrics_path.parent


@pytest.fixture(scope="module")
def reader(log_directory):
    keep_all = {"scalars": 0, "images": 0, "tensors": 0}
    return EventAccumulator(str(log_directory), size_guidance=keep_all).Reload()


def test_scalars_have_every_step_once_and_agree_with_the_json_log(log_directory, reader):
    rows = [json.loads(line) for line in (log_directory / "metrics.jsonl").read_text().splitlines()]
    steps = {
        **dict.fromkeys(["train/loss", "train/grad_norm", "train/lr"], range(1, STEP_COUNT + 1)),
        **dict.fromkeys(["val/mpjpe", "val/pa_mpjpe", "val/pck_0.1"], range(0, STEP_COUNT + 1, 10)),
    }
    for tag, expected in steps.items():
        events = reader.Scalars(tag)
        assert [event.step for event in events] == list(expected), tag
        assert [e.value for e in events] == pytest.approx([r[tag] for r in rows if tag in r]), tag


def test_event_files_contain_steps_that_the_reader_purges(log_directory):
    steps = [
        event.step
        for file in log_directory.glob("events.out.tfevents.*")
        for event in EventFileLoader(str(file)).Load()
        if any(value.tag == "train/loss" for value in event.summary.value)
    ]
    assert len(steps) > len(set(steps)) == STEP_COUNT


@pytest.mark.parametrize("tag", ["train/predictions", "val/predictions"])
def test_images_decode(reader, tag):
    events = reader.Images(tag)
    assert len({event.step for event in events}) == len(events) > 0
    for event in events:
        image = Image.open(io.BytesIO(event.encoded_image_string))
        assert image.size == (event.width, event.height)
        assert np.asarray(image).std() > 10


def test_the_config_is_logged_as_text(log_directory):
    texts = [
        value
        for file in log_directory.glob("events.out.tfevents.*")
        for event in EventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag.removesuffix("/text_summary") == "config"
    ]
    assert texts
    assert texts[0].metadata.plugin_data.plugin_name == "text"
    assert f"TOTAL_STEPS: {STEP_COUNT}" in texts[0].tensor.string_val[0].decode()
