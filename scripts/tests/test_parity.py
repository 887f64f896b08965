"""Baton's losses, gradients, updates and metrics against the reference. `-s` shows the errors."""

import pytest

from parity import CASES, check_parity, format_summary

# The depth changes only the kind of block, which one case covers.
CASE_NAMES = [name for name in CASES if not name.endswith("-50") or name == "gradients-50"]


@pytest.mark.parametrize("case", CASE_NAMES)
def test_baton_matches_the_reference_to_rounding_error(baton, inputs, case):
    comparisons = check_parity(baton, inputs | CASES[case])
    print(f"\n{case}\n{format_summary(comparisons)}")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


@pytest.mark.parametrize(
    ("case", "override", "group"),
    [
        ("gradients-18", "LOSS_WEIGHTS.BETAS=0.0301", "optimizer"),
        ("adamw-18", "TRAIN.WEIGHT_DECAY=0.4", "model"),
        ("sgd-18", "TRAIN.EMA=0.27", "ema"),
    ],
)
def test_tolerances_detect_a_small_config_change(baton, inputs, case, override, group):
    comparisons = check_parity(baton, inputs | CASES[case], override)
    assert group in {c.group for c in comparisons if not c.passed}
    # Before any update, the override can affect only the weighted loss.
    assert all(c.passed for c in comparisons if c.group == "step 0" and c.name != "val/loss")
