"""The full-image camera of CLIFF and CameraHMR."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from reference.config import Config

BOX_CONDITIONING_LEN = 3


def has_full_image_camera(config: Config) -> bool:
    return config.get("MODEL.CAMERA") == "full_image"


def compute_crop_camera(
    intrinsics: np.ndarray, center: np.ndarray, side_length: float, axes: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns CameraHMR's `bbox_info`, and the `[2, 3]` intrinsics in crop sides.

    `axes` is the `[2, 2]` flip and rotation from the image to the crop.
    """
    focal_matrix, offset = intrinsics[:2, :2], center - intrinsics[:2, 2]
    ray = axes @ np.linalg.solve(focal_matrix, offset)
    return {
        "box_conditioning": np.append(ray, side_length / intrinsics[0, 0]),
        "intrinsics": np.column_stack([axes @ focal_matrix @ axes.T, -axes @ offset]) / side_length,
    }


def compute_translation(camera: Tensor, box_conditioning: Tensor) -> Tensor:
    """From the weak-perspective scale and shift to meters in the image's camera, `[batch, 3]`."""
    scale, x, y = camera.unbind(-1)
    offset_x, offset_y, side = box_conditioning.unbind(-1)
    size = scale * side
    return torch.stack([x + 2 * offset_x / size, y + 2 * offset_y / size, 2 / size], dim=-1)


def project_with_intrinsics(points: Tensor, intrinsics: Tensor) -> Tensor:
    """`[batch, n, 3]` in the camera's frame to `[batch, n, 2]`. `intrinsics` is `[batch, 2, 3]`."""
    return (points / points[..., 2:]) @ intrinsics.mT


def rotate_root_to_image_camera(pose: Tensor, box_conditioning: Tensor) -> Tensor:
    """Rotates the root of a 6D `pose` from the optical axis to the ray through the box's center."""
    direction = normalize(pad(box_conditioning[:, :2], (0, 1), value=1.0), dim=-1)
    # Rodrigues' formula, where the axis has the length of the angle's sine.
    axis = torch.stack([-direction[:, 1], direction[:, 0], 0 * direction[:, 2]], dim=-1)[:, None]
    columns = pose[:, :6].unflatten(1, (2, 3)).to(axis.dtype)
    crossed = torch.linalg.cross(axis, columns)
    rotated = columns + crossed + torch.linalg.cross(axis, crossed) / (1 + direction[:, None, 2:])
    return torch.cat([rotated.flatten(1), pose[:, 6:]], dim=1)
