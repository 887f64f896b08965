"""The scheduler of gpu-check and the archive of gpu-bundle, with fake programs."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from harness.programs import SCRIPTS_DIRECTORY, get_python_environment

# In its own interpreter, since the scheduler forks.
SCHEDULER_PROGRAM = """
import os, sys, time
from pathlib import Path
from harness.gpu_checks.check import Check, SkippedError
from harness.gpu_checks.processes import run_program
from harness.gpu_checks.results import ResultWriter
from harness.gpu_checks.scheduler import Limits, run_checks

def skip_check(*_):
    raise SkippedError("no input")

checks = [
    ("slow", Check("hangs", lambda *_: run_program(["sh", "-c", "echo pid $$; exec sleep 60"]), 6)),
    ("slow", Check("queued", lambda *_: "", 6)),
    ("fast", Check("fails", lambda *_: run_program(["sh", "-c", "echo cause; exit 3"]), 1)),
    ("fast", Check("raises", lambda *_: {}["key"], 1)),
    ("fast", Check("crashes", lambda *_: os._exit(9), 1)),
    ("fast", Check("skips", skip_check, 1)),
    ("large", Check("waits for memory", lambda *_: "42 images/s", 20)),
]
run_checks(checks, None, Limits(3, 4, 10), ResultWriter(Path(sys.argv[1])))
"""


def is_process_running(process_id):
    try:
        state = Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0]
    except FileNotFoundError:
        return False
    return state != "Z"


def test_every_check_gets_a_result_despite_failures_and_timeouts(tmp_path):
    command = [sys.executable, "-c", SCHEDULER_PROGRAM, tmp_path]
    subprocess.run(command, env=get_python_environment(), check=True, timeout=40)

    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    results = {row["check"]: f"{row['status']}: {row['details']}" for row in rows}
    assert results == {
        "hangs": "failed: the part exceeded its timeout of 3 s",
        "queued": "failed: not started: the part exceeded its timeout of 3 s",
        "fails": "failed: AssertionError: exit status 3, expected 0: cause",
        "raises": "failed: KeyError: 'key'",
        "crashes": "failed: the check's process crashed",
        "skips": "skipped: no input",
        "waits for memory": "passed: 42 images/s",
    }
    assert list(results).index("waits for memory") > list(results).index("hangs")
    lines = (tmp_path / "failures.log").read_text().splitlines()
    (process_id,) = (line.removeprefix("pid ") for line in lines if line.startswith("pid "))
    assert "cause" in lines and not is_process_running(process_id)


@pytest.fixture
def cargo_environment(tmp_path):
    """An environment whose cargo reports `true` as each of the programs."""
    messages = (
        json.dumps({"target": {"name": name}, "executable": shutil.which("true")})
        for name in ("baton", "export", "baton_kernels")
    )
    cargo = tmp_path / "cargo"
    cargo.write_text("#!/bin/sh\n" + "".join(f"echo '{message}'\n" for message in messages))
    cargo.chmod(0o755)
    return os.environ | {"CARGO": str(cargo), "BATON_HOST_EXECUTOR": "1"}


def test_gpu_check_finds_the_programs_of_an_unpacked_bundle(cargo_environment, tmp_path):
    dataset_directory = tmp_path / "source"
    (dataset_directory / "images").mkdir(parents=True)
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(200)]
    for image in images:
        (dataset_directory / "images" / image["file_name"]).touch()
    dataset = {"images": images, "annotations": [{"image_id": index} for index in range(1, 200)]}
    for split in ("train", "val"):
        (dataset_directory / f"{split}.json").write_text(json.dumps(dataset))
    command = [
        sys.executable,
        SCRIPTS_DIRECTORY / "gpu_bundle.py",
        tmp_path,
        "--photos",
        dataset_directory,
    ]
    subprocess.run(command, env=cargo_environment, check=True)

    with tarfile.open(tmp_path / "baton-gpu.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "baton-gpu"
    subset = json.loads((root / "dataset" / "train.json").read_text())
    assert len(subset["annotations"]) == len(list(root.glob("dataset/images/*"))) == 160
    assert (root / "configs" / "hmr.yaml").exists()

    command = [sys.executable, root / "scripts" / "gpu_check.py", "kernels", "--out", tmp_path]
    assert subprocess.run(command, env=cargo_environment).returncode == 1
    assert f"$ {root}/bin/baton_kernels" in (tmp_path / "failures.log").read_text()
