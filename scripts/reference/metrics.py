"""MPJPE, PA-MPJPE and PCK."""

import torch
from torch import Tensor

from reference.losses import Batch, Prediction, center_on_pelvis

PCK_THRESHOLDS = (0.05, 0.1)
HAND_PCK_THRESHOLDS = (0.05, 0.1, 0.15)


def align_procrustes(points: Tensor, target: Tensor) -> Tensor:
    """Applies to `points` `[batch, n, 3]` the similarity transform that best fits `target`."""
    origin = target.mean(1, keepdim=True)
    points = points - points.mean(1, keepdim=True)
    u, singular, vh = torch.linalg.svd(points.mT @ (target - origin))
    # Without this sign the best fit could be a reflection.
    signs = torch.ones_like(singular)
    signs[:, 2] = torch.linalg.det(u @ vh).sign()
    scale = (singular * signs).sum(1) / points.square().sum((1, 2))
    return scale[:, None, None] * (points @ (u * signs[:, None]) @ vh) + origin


class MetricAccumulator:
    """Accumulates each batch's errors on the device, and copies them to the host once."""

    def __init__(self, pelvis_index: int, is_hand: bool, reports_min_error: bool) -> None:
        """With `reports_min_error`, the result also has the minimum error over the hypotheses."""
        self.pelvis_index, self.reports_min_error = pelvis_index, reports_min_error
        self.thresholds = HAND_PCK_THRESHOLDS if is_hand else PCK_THRESHOLDS
        self.batch_results: list[tuple[Tensor, ...]] = []

    def add(self, hypotheses: list[Prediction], batch: Batch) -> None:
        target_2d, target_3d = batch["keypoints_2d"], batch["keypoints_3d"]
        self.batch_results.append(
            (
                # Relative to the stored box's side length, of which the crop may be a multiple.
                (hypotheses[0].keypoints_2d - target_2d[..., :2]).norm(dim=2)
                * batch.get("expansion", 1),
                target_2d[..., 2] > 0.5,
                torch.stack(
                    [
                        center_on_pelvis(hypothesis.keypoints_3d, self.pelvis_index)
                        for hypothesis in hypotheses
                    ],
                    dim=1,
                ),
                center_on_pelvis(target_3d, self.pelvis_index),
                batch["evaluated_keypoints"] & (target_3d[..., 3] > 0).any(1, keepdim=True),
            )
        )

    def compute(self) -> dict[str, float]:
        """Returns fractions and millimeters by tag, omitting metrics that have no labels."""
        error_2d, labeled, predicted, targets, evaluated = (
            torch.cat(column).cpu() for column in zip(*self.batch_results, strict=True)
        )
        values = {}
        if labeled.any():
            for threshold in self.thresholds:
                rates = ((error_2d < threshold) & labeled).sum(0).double() / labeled.sum(0)
                values[f"val/pck_{threshold}"] = rates.nanmean().item()

        unaligned, aligned = [], []
        # Each dataset may evaluate its own list of keypoints.
        for keypoints in evaluated[evaluated.any(1)].unique(dim=0):
            rows = (evaluated == keypoints).all(1)
            prediction, target = predicted[rows][:, :, keypoints], targets[rows][:, None, keypoints]
            fitted = align_procrustes(
                prediction.flatten(0, 1), target.expand_as(prediction).flatten(0, 1)
            )
            unaligned.append((prediction - target).norm(dim=3).mean(2))
            aligned.append((fitted.view_as(prediction) - target).norm(dim=3).mean(2))
        for name, parts in (("mpjpe", unaligned), ("pa_mpjpe", aligned)) if unaligned else ():
            errors = 1000 * torch.cat(parts)
            values[f"val/{name}"] = errors[:, 0].mean().item()
            if self.reports_min_error:
                values[f"val/min_{name}"] = errors.amin(1).mean().item()
        return values
