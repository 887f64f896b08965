"""Losses and gradients with SMPL-X's joints and 16 betas, against the reference's."""

import numpy as np

from harness.stand_in_models import SMPLX_PARENTS, create_model, create_regressor
from parity import check_parity, format_summary
from parity_inputs import MOCAP_ROW_COUNT, SAMPLE_COUNTS
from test_parity_heads import EVERY_OPTION, GRADIENTS, RESNET18, create_seeded_batches

BETA_COUNT, POSE_LEN, VERTEX_COUNT = 16, 3 * len(SMPLX_PARENTS), 200


def test_smplx_losses_and_gradients_match_the_reference(baton, inputs, tmp_path):
    rng = np.random.default_rng(0)
    np.savez(
        tmp_path / "body.npz",
        **create_model(0, SMPLX_PARENTS, VERTEX_COUNT, BETA_COUNT),
        keypoint_vertices=np.arange(11),
        joint_regressor_extra=create_regressor(rng, 19, VERTEX_COUNT),
    )

    def sample_parameters(row_count):
        lengths = {"body_pose": POSE_LEN, "betas": BETA_COUNT}
        return {
            name: rng.normal(0, 0.5, (row_count, n)).astype("f4") for name, n in lengths.items()
        }

    np.savez(tmp_path / "mocap.npz", **sample_parameters(MOCAP_ROW_COUNT))
    settings = {
        "SMPL.MODEL_PATH": tmp_path / "body.npz",
        "SMPL.NUM_BETAS": BETA_COUNT,
        "DATASETS.MOCAP": tmp_path / "mocap.npz",
        "LOSS_WEIGHTS.ADVERSARIAL": 0.3,
    }
    for split, sample_count in SAMPLE_COUNTS.items():
        key = f"DATASETS.{split}.PARITY.DATASET_FILE"
        settings[key] = tmp_path / f"{split}.npz"
        np.savez(settings[key], **dict(np.load(inputs[key])) | sample_parameters(sample_count))
    comparisons = check_parity(
        baton,
        inputs | RESNET18 | EVERY_OPTION | GRADIENTS | settings,
        create_batches=create_seeded_batches,
    )
    assert all(comparison.passed for comparison in comparisons), format_summary(comparisons)
    assert any("discriminator.pose_out.53" in comparison.name for comparison in comparisons)
