import numpy as np
import pytest

from parity_inputs import MOCAP_ROW_COUNT, write_inputs
from under_test import find_baton


def pytest_collection_modifyitems(config, items):
    """Deselects the `cuda_path` tests unless the `-m` expression names that marker."""
    if "cuda_path" not in config.option.markexpr:
        deselected = [item for item in items if item.get_closest_marker("cuda_path")]
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if item not in deselected]


@pytest.fixture(scope="session")
def baton():
    return find_baton()


@pytest.fixture(scope="session")
def inputs(baton, tmp_path_factory):
    """Settings for a tiny deterministic training run."""
    return write_inputs(baton, tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def mocap(tmp_path_factory):
    """Settings that add a discriminator, with random poses as its real samples."""
    rng, path = np.random.default_rng(1), tmp_path_factory.mktemp("mocap") / "mocap.npz"
    column_counts = {"body_pose": 72, "hand_pose": 48, "betas": 10}
    np.savez(
        path,
        **{
            k: rng.normal(0, 0.5, (MOCAP_ROW_COUNT, n)).astype("f4")
            for k, n in column_counts.items()
        },
    )
    return {"DATASETS.MOCAP": path, "LOSS_WEIGHTS.ADVERSARIAL": 0.3}


@pytest.fixture(scope="session")
def project(baton, tmp_path_factory):
    """Data and body models in upstream's formats. Only its users need webdataset and SciPy."""
    from upstream_files import write_project

    return write_project(baton, tmp_path_factory.mktemp("project"))
