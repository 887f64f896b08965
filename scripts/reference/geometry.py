"""Rotations and the weak-perspective camera."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def convert_6d_to_matrix(values: Tensor) -> Tensor:
    """`[..., 6]`, the first column then the second, to matrices `[..., 3, 3]`."""
    first = normalize(values[..., :3], dim=-1)
    second = values[..., 3:]
    second = normalize(second - (first * second).sum(-1, keepdim=True) * first, dim=-1)
    return torch.stack([first, second, torch.linalg.cross(first, second)], dim=-1)


def convert_axis_angle_to_matrix(vectors: Tensor) -> Tensor:
    """`[..., 3]` in radians to matrices `[..., 3, 3]`, by Rodrigues' formula."""
    angle = (vectors + 1e-8).norm(dim=-1, keepdim=True)
    x, y, z = (vectors / angle).unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=-1).unflatten(-1, (3, 3))
    identity = torch.eye(3, dtype=vectors.dtype, device=vectors.device)
    angle = angle[..., None]
    return identity + angle.sin() * cross + (1 - angle.cos()) * multiply_matrices(cross, cross)


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Batched matmul of small matrices."""
    if torch.compiler.is_compiling():
        # The compiler fuses this with its neighbors, where a matmul stays a library call.
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return left @ right


def project_points(points: Tensor, camera: Tensor, focal_length: float, image_size: int) -> Tensor:
    """Points `[batch, n, 3]` in meters to `[batch, n, 2]`, where the crop spans -0.5 to 0.5.

    `camera` is `[batch, 3]`: the scale, then the shift in x and y.
    """
    scale, x, y = camera.unbind(-1)
    depth = 2 * focal_length / (image_size * scale + 1e-9)
    camera_points = points + torch.stack([x, y, depth], dim=-1)[:, None]
    return focal_length / image_size * camera_points[..., :2] / camera_points[..., 2:]
