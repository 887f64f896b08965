"""The reference's geometry against the smplx package, which HMR projects use."""

import numpy as np
import pytest
import torch
from smplx.lbs import batch_rodrigues, lbs

from reference.body import KeypointBody, MeshBody
from reference.geometry import convert_6d_to_matrix, convert_axis_angle_to_matrix
from reference.metrics import align_procrustes

PARENTS = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21]
VERTEX_COUNT = 200


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    extra = rng.random((19, VERTEX_COUNT))
    return {
        "v_template": rng.normal(0, 0.4, (VERTEX_COUNT, 3)),
        "shapedirs": rng.normal(0, 0.02, (VERTEX_COUNT, 3, 10)),
        "posedirs": rng.normal(0, 0.01, (VERTEX_COUNT, 3, 207)),
        "weights": rng.dirichlet(np.full(24, 0.1), VERTEX_COUNT),
        "J_regressor": rng.dirichlet(np.full(VERTEX_COUNT, 0.02), 24),
        "kintree_table": np.array([PARENTS, range(24)]).astype(np.uint32),
        "keypoint_vertices": rng.choice(VERTEX_COUNT, 11, replace=False),
        "joint_regressor_extra": extra * (extra > 0.97),
    }


@pytest.mark.parametrize("compiling", [False, True])
@pytest.mark.parametrize("body_type", [MeshBody, KeypointBody])
def test_keypoints_and_their_gradients_match_smplx(arrays, body_type, compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    torch.manual_seed(0)
    pose = torch.randn(3, 24, 6, dtype=torch.float64)
    inputs = (
        convert_6d_to_matrix(pose).requires_grad_(),
        torch.randn(3, 10).double().requires_grad_(),
    )
    model = {name: torch.from_numpy(values) for name, values in arrays.items()}
    vertices, joints = lbs(
        inputs[1],
        inputs[0],
        model["v_template"],
        model["shapedirs"],
        model["posedirs"].reshape(-1, 207).T,
        model["J_regressor"],
        torch.tensor(PARENTS),
        model["weights"],
        pose2rot=False,
    )
    keypoint_vertices = vertices[:, model["keypoint_vertices"]]
    limbs = joints[:, [12, 17, 19, 21, 16, 18, 20, 0, 2, 5, 8, 1, 4, 7]]
    extra = model["joint_regressor_extra"] @ vertices
    expected = torch.cat([keypoint_vertices[:, :1], limbs, keypoint_vertices[:, 1:], extra], dim=1)

    actual = body_type(arrays, torch.float64)(*inputs)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, direction) for x in (actual, expected))
    )


def test_axis_angle_matches_smplx():
    vectors = torch.tensor([[0, 0, 0], [torch.pi, 0, 0], [0.3, -1.2, 2.0], [1e-5, 0, 0]])
    torch.testing.assert_close(convert_axis_angle_to_matrix(vectors), batch_rodrigues(vectors))


def test_6d_values_are_the_first_two_columns():
    rotation = batch_rodrigues(torch.tensor([[0.3, -1.2, 2.0]]))
    values = torch.cat([2 * rotation[..., 0], rotation[..., 1] + rotation[..., 0]], dim=1)
    torch.testing.assert_close(convert_6d_to_matrix(values), rotation)


def test_alignment_inverts_a_similarity_but_not_a_reflection():
    torch.manual_seed(0)
    target = torch.randn(2, 14, 3)
    transformed = 1.7 * target @ batch_rodrigues(torch.randn(2, 3)) + 3
    torch.testing.assert_close(align_procrustes(transformed, target), target)
    assert (align_procrustes(-transformed, target) - target).norm(dim=2).mean() > 0.5
