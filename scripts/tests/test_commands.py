"""Baton and the reference do the same work in the benchmarks of the commands."""

import json
import sys
import tarfile
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from io import StringIO
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from harness.case import prepare_case
from harness.cases.commands import CLASSIFY, create_command_case
from harness.programs import run_command
from reference.__main__ import main

# Large enough that no crop is antialiased.
TINY = {"MODEL.BACKBONE.NUM_LAYERS": 18, "MODEL.IMAGE_SIZE": 96, "TRAIN.BATCH_SIZE": 2}
SIZE = 160, 112


@pytest.fixture(autouse=True)
def use_synthetic_images(monkeypatch):
    """With BATON_DATA set, the benchmark cases would read other images."""
    monkeypatch.delenv("BATON_DATA", raising=False)


def run_baton_and_reference(baton, directory, mode, model, person_count=0):
    """Returns the stdout of Baton and of the reference. Their files are in baton-out/ and out/."""
    baton = replace(baton, overrides=(*baton.overrides, "GENERAL.NUM_WORKERS=0"))
    settings = model | {"GENERAL.MIXED_PRECISION": False}
    case = prepare_case(
        create_command_case(mode, settings, 3, SIZE, person_count), baton, directory
    )
    baton_output = run_command(
        case.baton.create_command(case.config, *case.arguments, subcommand=[mode]), directory
    ).output
    if (directory / "out").exists():
        (directory / "out").rename(directory / "baton-out")
    arguments = ["reference", mode, "--config", str(case.reference_config), *case.arguments]
    with (
        chdir(directory),
        patch.object(sys, "argv", arguments),
        redirect_stdout(StringIO()) as reference_output,
    ):
        main()
    return baton_output, json.loads(reference_output.getvalue())


@pytest.mark.parametrize(
    ("model", "metrics"), [(TINY, ["loss", "pck_0.1"]), (TINY | CLASSIFY, ["loss", "top5"])]
)
def test_eval_matches_the_reference(baton, tmp_path, model, metrics):
    actual, expected = run_baton_and_reference(baton, tmp_path, "eval", model)
    for name in metrics:
        assert json.loads(actual)["all"][name] == pytest.approx(expected[f"val/{name}"], rel=1e-2)


def test_predict_matches_the_reference(baton, tmp_path):
    run_baton_and_reference(baton, tmp_path, "predict", TINY, person_count=2)
    directories = tmp_path / "baton-out", tmp_path / "out"
    lines = [
        (directory / "predictions.jsonl").read_text().splitlines() for directory in directories
    ]
    assert len(lines[0]) == 3
    for actual, expected in zip(
        *(map(json.loads, file_lines) for file_lines in lines), strict=True
    ):
        # The reference writes no GLB.
        assert actual["files"].pop(-2).endswith(".glb")
        assert actual["files"] == expected["files"]
        for actual_person, expected_person in zip(
            actual["people"], expected["people"], strict=True
        ):
            assert actual_person.keys() == expected_person.keys()
            for key in actual_person:
                np.testing.assert_allclose(
                    actual_person[key], expected_person[key], 1e-2, 1e-2, err_msg=key
                )
        *meshes, overlay = actual["files"]
        for name in meshes:
            rows = (np.loadtxt(directory / name, usecols=(1, 2, 3)) for directory in directories)
            np.testing.assert_allclose(*rows, rtol=1e-3, atol=1e-2)
        assert [Image.open(directory / overlay).size for directory in directories] == [SIZE] * 2


def test_export_matches_the_reference(baton, tmp_path):
    run_baton_and_reference(baton, tmp_path, "export", TINY | CLASSIFY)
    feed = {"images": np.random.default_rng(0).normal(size=(2, 3, 96, 96)).astype(np.float32)}
    actual, expected = (
        onnxruntime.InferenceSession(tmp_path / name / "model.onnx").run(None, feed)
        for name in ("baton-out", "out")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_check_matches_the_reference(baton, tmp_path):
    actual, expected = run_baton_and_reference(baton, tmp_path, "check", TINY)
    counts = [int(line.split()[0]) for line in actual.splitlines() if "  keypoint " in line]
    assert sorted(counts) == sorted(count for count in expected["keypoints"] if count)


def test_pack_runs_and_the_reference_writes_every_sample(baton, tmp_path):
    run_baton_and_reference(baton, tmp_path, "pack", TINY)
    with tarfile.open(tmp_path / "out" / "train.tar") as shard:
        assert sum(name.endswith(".jpg") for name in shard.getnames()) == 3
