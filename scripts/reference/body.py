"""A model in SMPL's or MANO's layout, as a function from pose and shape to its keypoints."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from reference.geometry import multiply_matrices

JOINT_COUNT = 24
BETA_COUNT = 10
# OpenPose's 25 keypoints, as indices into the joints followed by the 11 keypoint vertices.
OPENPOSE_INDICES = [24, 12, 17, 19, 21, 16, 18, 20, 0, 2, 5, 8, 1, 4, 7, *range(25, 35)]
# A hand's 21, as indices into its 16 joints followed by the 5 fingertips.
HAND_INDICES = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]

Arrays = dict[str, np.ndarray]


def read_joint_count(path: Path | str | None) -> int:
    """Without `path`, that of the built-in body."""
    if not path:
        return JOINT_COUNT
    with np.load(path) as file:
        return int(file["kintree_table"].shape[1])


def read_body_model(path: Path, beta_count: int = BETA_COUNT) -> Arrays:
    with np.load(path) as file:
        arrays = dict(file)
    arrays["shapedirs"] = arrays["shapedirs"][..., :beta_count]
    # A hand has no extra keypoints.
    return {"joint_regressor_extra": arrays["J_regressor"][:0]} | arrays


def _create_buffer(values: np.ndarray | list[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return nn.Buffer(torch.tensor(np.ascontiguousarray(values)).to(dtype), persistent=False)


class MeshBody(nn.Module):
    """Skins every vertex and traverses the kinematic tree joint by joint, as smplx does."""

    def __init__(self, arrays: Arrays, dtype: torch.dtype) -> None:
        super().__init__()
        self.parents = [-1, *arrays["kintree_table"][0, 1:].tolist()]
        self.joint_count = len(self.parents)
        self.template = _create_buffer(arrays["v_template"], dtype)
        self.shape_basis = _create_buffer(np.concatenate(arrays["shapedirs"]).T, dtype)
        self.pose_basis = _create_buffer(
            arrays["posedirs"].reshape(-1, 9 * (self.joint_count - 1)).T, dtype
        )
        self.skin_weights = _create_buffer(arrays["weights"], dtype)
        self.joint_regressor = _create_buffer(arrays["J_regressor"], dtype)
        self.extra_regressor = _create_buffer(arrays["joint_regressor_extra"], dtype)
        self.keypoint_vertices = _create_buffer(arrays["keypoint_vertices"])
        # The keypoint vertices follow the joints, however many there are.
        body_indices = np.array(OPENPOSE_INDICES)
        body_indices[body_indices >= JOINT_COUNT] += self.joint_count - JOINT_COUNT
        is_hand = len(arrays["joint_regressor_extra"]) == 0
        self.openpose_indices = _create_buffer(HAND_INDICES if is_hand else body_indices)
        self.parent_index = _create_buffer(self.parents[1:])

    def forward(self, rotations: Tensor, betas: Tensor) -> Tensor:
        """Maps `[batch, joints, 3, 3]` and `betas` `[batch, betas]` to meters `[batch, n, 3]`."""
        vertices, joints = self.compute_mesh(rotations, betas)
        openpose = torch.cat([joints, vertices.index_select(1, self.keypoint_vertices)], dim=1)
        extra = self.extra_regressor @ vertices
        return torch.cat([openpose.index_select(1, self.openpose_indices), extra], dim=1)

    def compute_mesh(self, rotations: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the posed vertices `[batch, vertices, 3]` and joints `[batch, joints, 3]`."""
        identity = torch.eye(4, dtype=betas.dtype, device=betas.device)
        shaped_vertices = self.template + (betas @ self.shape_basis).unflatten(1, (-1, 3))
        pose_features = (rotations[:, 1:] - identity[:3, :3]).flatten(1)
        pose_offsets = (pose_features @ self.pose_basis).unflatten(1, (-1, 3))
        corrected_vertices = shaped_vertices + pose_offsets

        rest_joints = self.compute_rest_joints(shaped_vertices, betas)
        bones = rest_joints - pad(rest_joints.index_select(1, self.parent_index), (0, 0, 1, 0))
        last_row = identity[3].expand(len(betas), self.joint_count, 1, 4)
        local = torch.cat([torch.cat([rotations, bones[..., None]], dim=3), last_row], dim=2)
        world = self.compute_world_transforms(local)

        world_rotations, joints = world[..., :3, :3], world[..., :3, 3]
        translations = joints[..., None] - multiply_matrices(
            world_rotations, rest_joints[..., None]
        )
        transforms = torch.cat([world_rotations, translations], dim=3)
        vertex_transforms = (self.skin_weights @ transforms.flatten(2)).unflatten(2, (3, 4))
        homogeneous_vertices = pad(corrected_vertices, (0, 1), value=1.0)[..., None]
        return multiply_matrices(vertex_transforms, homogeneous_vertices)[..., 0], joints

    def compute_rest_joints(self, shaped_vertices: Tensor, betas: Tensor) -> Tensor:
        return self.joint_regressor @ shaped_vertices

    def compute_world_transforms(self, local: Tensor) -> Tensor:
        """Converts parent-relative transforms `[batch, joints, 4, 4]` to world transforms."""
        world = [local[:, 0]]
        for joint in range(1, self.joint_count):
            world.append(world[self.parents[joint]] @ local[:, joint])
        return torch.stack(world, dim=1)


class KeypointBody(MeshBody):
    """The same keypoints from only the vertices that they depend on, in fewer operations."""

    def __init__(self, arrays: Arrays, dtype: torch.dtype, keeps_mesh: bool = False) -> None:
        """With `keeps_mesh`, `compute_mesh` returns all vertices."""
        extra = arrays["joint_regressor_extra"]
        vertex_indices = np.union1d(np.flatnonzero(extra.any(axis=0)), arrays["keypoint_vertices"])
        per_vertex = ("v_template", "shapedirs", "posedirs", "weights")
        reduced = arrays | {name: arrays[name][vertex_indices] for name in per_vertex}
        reduced["joint_regressor_extra"] = extra[:, vertex_indices]
        reduced["keypoint_vertices"] = np.searchsorted(vertex_indices, arrays["keypoint_vertices"])
        super().__init__(arrays if keeps_mesh else reduced, dtype)

        regressor = arrays["J_regressor"].astype(np.float64)
        basis = np.einsum("jv,vcs->sjc", regressor, arrays["shapedirs"])
        self.joint_template = _create_buffer(regressor @ arrays["v_template"], dtype)
        self.joint_basis = _create_buffer(basis.reshape(len(basis), -1), dtype)

        # Row k holds each joint's 2^k-th ancestor. The root's parent is an identity transform.
        ancestors = np.array([self.joint_count, *self.parents[1:], self.joint_count])
        ancestor_rows = []
        while (ancestors != self.joint_count).any():
            ancestor_rows.append(ancestors)
            ancestors = ancestors[ancestors]
        self.ancestor_table = _create_buffer(np.stack(ancestor_rows))

    def compute_rest_joints(self, shaped_vertices: Tensor, betas: Tensor) -> Tensor:
        return self.joint_template + (betas @ self.joint_basis).unflatten(1, (-1, 3))

    def compute_world_transforms(self, local: Tensor) -> Tensor:
        # Pointer jumping takes 4 batched matmuls where the sequential traversal takes 23.
        identity = torch.eye(4, dtype=local.dtype, device=local.device)
        world = torch.cat([local, identity.expand(len(local), 1, 4, 4)], dim=1)
        for ancestors in self.ancestor_table.unbind():
            world = multiply_matrices(world.index_select(1, ancestors), world)
        return world[:, : self.joint_count]
