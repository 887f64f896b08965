"""The unit tests of the kernels crate."""

import re
from pathlib import Path

from harness.gpu_checks.check import Check, Context, SkippedError
from harness.gpu_checks.processes import run_program, run_two_ranks


def _get_test_binary(context: Context) -> Path:
    if not context.kernel_tests:
        raise SkippedError("needs a bundle or --kernel-tests")
    return context.kernel_tests


def check_kernels(context: Context, _: Path) -> str:
    output = run_program([_get_test_binary(context), "--test-threads", "4"])
    return re.findall(r"test result: ok\. (.*? ignored)", output)[-1]


def check_nccl_conformance(context: Context, _: Path) -> str:
    command = [str(_get_test_binary(context)), "--ignored", "nccl"]
    assert ": test" in run_program([*command, "--list"]), "no ignored test is named nccl"
    run_two_ranks(command, node_count=2)
    return "2 ranks"


def list_checks() -> list[Check]:
    return [
        Check("kernels against their portable references", check_kernels),
        Check("NCCL conformance", check_nccl_conformance),
    ]
