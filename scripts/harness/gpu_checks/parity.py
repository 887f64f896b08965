"""The tests of tests/test_cuda_path.py, each in its own process."""

import sys
from functools import partial
from pathlib import Path

from harness.gpu_checks.check import Check, Context, SkippedError
from harness.gpu_checks.processes import run_program
from harness.programs import SCRIPTS_DIRECTORY, run_command

TEST_FILE = SCRIPTS_DIRECTORY / "tests" / "test_cuda_path.py"
PYTEST = (sys.executable, "-m", "pytest", "-m", "cuda_path", "--quiet", "-p", "no:cacheprovider")


def run_test(test_name: str, context: Context, _: Path) -> str:
    environment = {
        "BATON": str(context.baton.binary),
        "BATON_EXPORT": str(context.baton.exporter),
        "OMP_NUM_THREADS": "2",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    output = run_program([*PYTEST, "--tb=short", f"{TEST_FILE}::{test_name}"], environment)
    for line in output.splitlines():
        if line.startswith("SKIPPED"):
            raise SkippedError(line.partition(": ")[2])
    return ""


def list_checks() -> list[Check]:
    collect = ["timeout", "120", *PYTEST, "--collect-only", str(TEST_FILE)]
    output = run_command(["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *collect]).output
    names = [line.partition("::")[2] for line in output.splitlines() if "::test_" in line]
    assert names, f"pytest collected no test from {TEST_FILE}"
    return [Check(name, partial(run_test, name), device_memory_gb=2) for name in names]
