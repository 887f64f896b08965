"""The HMR loss terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from reference.geometry import convert_axis_angle_to_matrix
from reference.trainer import Batch

LOSS_TERMS = ("keypoints_2d", "keypoints_3d", "global_orient", "body_pose", "betas")


class Prediction(NamedTuple):
    """One hypothesis for each image."""

    rotations: Tensor  # [batch, joints, 3, 3]
    betas: Tensor  # [batch, 10]
    keypoints_3d: Tensor  # [batch, keypoints, 3], meters
    keypoints_2d: Tensor  # [batch, keypoints, 2], the crop spanning -0.5 to 0.5


def center_on_pelvis(points: Tensor, pelvis_index: int) -> Tensor:
    return points[..., :3] - points[:, pelvis_index, None, :3]


def compute_supervised_losses(prediction: Prediction, batch: Batch, pelvis_index: int) -> Tensor:
    """Returns the unweighted terms in the order of `LOSS_TERMS`, each a mean over the batch."""
    target_2d, target_3d = batch["keypoints_2d"], batch["keypoints_3d"]
    error_2d = prediction.keypoints_2d - target_2d[..., :2]
    predicted_3d = center_on_pelvis(prediction.keypoints_3d, pelvis_index)
    error_3d = predicted_3d - center_on_pelvis(target_3d, pelvis_index)
    per_joint = (prediction.rotations - convert_axis_angle_to_matrix(batch["pose"])).square()
    per_sample = [
        (target_2d[..., 2:] * error_2d.abs()).sum((1, 2)),
        (target_3d[..., 3:] * error_3d.abs()).sum((1, 2)),
        batch["has_pose"] * per_joint[:, 0].sum((1, 2)),
        batch["has_pose"] * per_joint[:, 1:].sum((1, 2, 3)),
        batch["has_betas"] * (prediction.betas - batch["betas"]).square().sum(1),
    ]
    return torch.stack(per_sample).mean(1)


def compute_orthogonality_loss(poses: Tensor) -> Tensor:
    """The orthonormality error of raw 6D poses `[batch, hypotheses, 6 * joints]`."""
    rows = poses.unflatten(2, (-1, 2, 3))
    squares = (rows @ rows.mT - torch.eye(2, dtype=poses.dtype, device=poses.device)).square()
    return squares[:, 0].mean() + (squares[:, 1:].mean() if poses.shape[1] > 1 else 0)


def compute_hinge_sines(rotations: Tensor) -> tuple[Tensor, Tensor]:
    """The sines of the knees' and elbows' backward and sideways bends, each `[batch, 4]`."""
    # Each limb's direction in its parent's frame, where x is left, y up and z forward.
    shins = -rotations[:, 4:6, :, 1]
    forearms = torch.stack([rotations[:, 18, :, 0], -rotations[:, 19, :, 0]], dim=1)
    backward = torch.cat([shins[..., 2], -forearms[..., 2]], dim=1)
    return backward, torch.cat([shins[..., 0], forearms[..., 1]], dim=1)
