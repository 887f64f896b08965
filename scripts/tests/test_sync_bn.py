"""Several ranks under sync-BN against PyTorch's batch norm on the global batch."""

import subprocess

import pytest

from parity import (
    CASES,
    check_parity,
    compare_with_reference,
    format_summary,
    read_run,
    write_run_config,
)
from parity_inputs import BATCH_SIZE
from reference.config import Config

EXIT_STOPPED = 75
SYNC_BN = "GENERAL.USE_SYNCBN=true"
TWO_RANKS = ("GENERAL.NUM_GPUS=2", f"TRAIN.BATCH_SIZE={BATCH_SIZE // 2}")


def assert_passed(comparisons):
    print(f"\n{format_summary(comparisons)}")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


@pytest.mark.parametrize("case", ["gradients-18", "gradients-50"])
def test_two_ranks_with_equal_batch_sizes(baton, inputs, case):
    assert_passed(check_parity(baton, inputs | CASES[case], SYNC_BN, *TWO_RANKS))


def test_three_ranks_with_unequal_batch_sizes(baton, inputs, tmp_path):
    """Also checks the running statistics over accumulated steps."""
    assert BATCH_SIZE % 3
    file = write_run_config(baton, inputs | CASES["sgd-18"], tmp_path)
    # Only a resumed run can have a global batch that its ranks do not divide.
    first = subprocess.run(baton.create_command(file, SYNC_BN, "GENERAL.TIME_TO_RUN=0.001"))
    assert first.returncode == EXIT_STOPPED
    second = subprocess.run(
        baton.create_command(file, SYNC_BN, "GENERAL.NUM_GPUS=3"), capture_output=True, text=True
    )
    assert second.returncode == 0, second.stderr
    config = Config(baton.resolve_config(file))
    assert f" {config.global_batch_size} (ranks: 3," in second.stderr
    assert "resuming from 0" in second.stderr
    assert_passed(compare_with_reference(config, read_run(tmp_path)))


def test_tolerances_detect_unsynchronized_statistics(baton, inputs):
    comparisons = check_parity(baton, inputs | CASES["gradients-18"], *TWO_RANKS)
    assert {c.group for c in comparisons if not c.passed} == {"step 1", "model", "optimizer"}
