"""The configs of ProHMR, HMR 2.0 and HaMeR train on files in their own formats.

Each test runs with Baton's preset, and with upstream's config file from BATON_DATA's configs/.
"""

import numpy as np
import pytest
import torch

from external_data import require_external_data
from upstream_runs import BATCH_SIZE, UPSTREAM_CONFIG_NAMES, Run

STEP_COUNT = 60
pytestmark = pytest.mark.parametrize("model_name", UPSTREAM_CONFIG_NAMES)


@pytest.fixture(params=["preset", "upstream"])
def upstream_config(request, model_name):
    """The path of upstream's config file, or None for Baton's preset."""
    if request.param == "preset":
        return None
    return require_external_data(f"configs/{UPSTREAM_CONFIG_NAMES[model_name]}")


def test_the_loss_decreases_and_a_resumed_run_is_bit_identical(
    baton, project, model_name, upstream_config, tmp_path
):
    uninterrupted, resumed = (
        Run(baton, project, model_name, tmp_path / name, upstream_config)
        for name in ("uninterrupted", "resumed")
    )
    error_output = uninterrupted.train(STEP_COUNT)
    assert "note: Validation measures" in error_output
    # The test's backbone is narrower than the one that upstream's configs describe.
    warnings = [line for line in error_output.splitlines() if "warning" in line]
    assert all("but the head uses the backbone's" in line for line in warnings), warnings
    assert ("A step is one batch" in error_output) == (model_name != "prohmr")
    for tag, window_size in [("train/loss", 15), ("train/discriminator", 15), ("val/loss", 1)]:
        first = np.mean(uninterrupted.read_metric(tag)[:window_size])
        last = np.mean(uninterrupted.read_metric(tag)[-window_size:])
        print(f"\n{model_name} {tag}: {first:.4f} to {last:.4f}", end="")
        # The discriminator's task grows harder as the model learns.
        assert last < (1 if "discriminator" in tag else 0.9) * first, tag

    resumed.train(STEP_COUNT - 7)
    assert f"resuming from {STEP_COUNT - 7}" in resumed.train(STEP_COUNT)
    for name in ("model", "optimizer"):
        assert (
            resumed.get_checkpoint_path(STEP_COUNT, name).read_bytes()
            == uninterrupted.get_checkpoint_path(STEP_COUNT, name).read_bytes()
        )
        assert any(
            tensor.startswith("discriminator.")
            for tensor in uninterrupted.load_tensors(STEP_COUNT, name)
        )


def test_two_ranks_agree_with_one(baton, project, model_name, upstream_config, tmp_path):
    one_rank, two_ranks = (
        Run(baton, project, model_name, tmp_path / name, upstream_config) for name in ("one", "two")
    )
    # Without these, ranks would differ by design: in rounding, and in batch norm's statistics.
    overrides = ("GENERAL.MIXED_PRECISION=false", "GENERAL.USE_SYNCBN=true")
    one_rank.train(3, *overrides)
    two_ranks.train(3, *overrides, "GENERAL.NUM_GPUS=2", f"TRAIN.BATCH_SIZE={BATCH_SIZE // 2}")
    for tag in ("train/loss", "train/adversarial", "train/discriminator", "val/loss"):
        np.testing.assert_allclose(two_ranks.read_metric(tag), one_rank.read_metric(tag), rtol=1e-3)

    # Adam's first moments are the three steps' gradients.
    moments = [run.load_tensors(3, "optimizer") for run in (one_rank, two_ranks)]
    modules = {name.split(".")[0] for name in moments[0]}
    assert len(modules) == 3 and "discriminator" in modules
    for module in sorted(modules):
        names = [n for n in moments[0] if n.startswith(module) and n.endswith(".exp_avg")]
        a, b = (
            torch.cat([run_moments[name].flatten() for name in names]) for run_moments in moments
        )
        error = ((a - b).norm() / a.norm()).item()
        print(f"\n{model_name} {module}: gradients differ by {error:.1e}", end="")
        assert error < 1e-3, module
