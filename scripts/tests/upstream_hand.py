"""A synthetic right hand in MANO's layout, and images of it with exact labels."""

from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

Arrays = dict[str, Any]

PARENTS = [-1, 0, 1, 2, 0, 4, 5, 0, 7, 8, 0, 10, 11, 0, 13, 14]
# Each finger's first joint, knuckle (meters) and color, from the thumb to the little finger.
FINGERS = [
    (13, (-0.025, -0.01, 0.035), (240, 90, 70)),
    (1, (-0.085, 0, 0.025), (240, 200, 80)),
    (4, (-0.09, 0, 0.003), (110, 220, 110)),
    (10, (-0.083, 0, -0.018), (90, 190, 240)),
    (7, (-0.073, 0, -0.038), (200, 120, 240)),
]
RING = 0.008 * np.array([(0, 1, 0), (0, 0, 1), (0, -1, 0), (0, 0, -1)])


def create_hand_model() -> Arrays:
    """Each finger is a tube of five rings from the wrist. `keypoint_vertices` are their tips."""
    rng = np.random.default_rng(0)
    points: list[np.ndarray] = []
    bones, faces, tips = [], [], []
    regressor = np.zeros((16, 21 * len(FINGERS)))
    for joint, knuckle, _ in FINGERS:
        first = len(points)
        segment = 0.026 * np.array(knuckle) / np.linalg.norm(knuckle)
        centers = [np.zeros(3), *(knuckle + step * segment for step in range(4))]
        for ring, bone in enumerate([0, joint, joint + 1, joint + 2, joint + 2]):
            if ring < 4:
                regressor[bone, len(points) : len(points) + 4] = 1
            points += list(centers[ring] + RING)
            bones += [bone] * 4
        for vertex in range(16):
            a, b = first + vertex, first + vertex // 4 * 4 + (vertex + 1) % 4
            faces += [(a, b + 4, b), (a, a + 4, b + 4)]
        tips.append(len(points))
        points.append(centers[-1])
        bones.append(joint + 2)
    template = np.array(points)
    return {
        "v_template": template,
        "shapedirs": np.einsum("vi,iab->vab", template, rng.normal(0, 0.02, (3, 3, 10))),
        "weights": np.eye(16)[bones],
        "J_regressor": regressor / regressor.sum(axis=1, keepdims=True),
        "kintree_table": np.array([PARENTS, range(16)]).astype(np.uint32),
        "f": np.array(faces),
        "keypoint_vertices": np.array(tips),
    }


def _compute_mesh(
    model: Arrays, pose: np.ndarray, betas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vertices and the 21 keypoints."""
    rest = model["v_template"] + model["shapedirs"] @ betas
    rest_joints = model["J_regressor"] @ rest
    rotations, joints = Rotation.from_rotvec(pose).as_matrix(), rest_joints.copy()
    for joint, parent in list(enumerate(PARENTS))[1:]:
        joints[joint] = joints[parent] + rotations[parent] @ (
            rest_joints[joint] - rest_joints[parent]
        )
        rotations[joint] = rotations[parent] @ rotations[joint]
    bones = model["weights"].argmax(axis=1)
    vertices = joints[bones] + np.einsum("vab,vb->va", rotations[bones], rest - rest_joints[bones])
    fingers = [
        [*joints[joint : joint + 3], vertices[tip]]
        for (joint, _, _), tip in zip(FINGERS, model["keypoint_vertices"], strict=True)
    ]
    return vertices, np.vstack([joints[0], *fingers])


def render_hand(model: Arrays, size: int, rng: np.random.Generator) -> tuple[np.ndarray, Arrays]:
    """Returns a BGR image and its labels as in a tar record. A third of the hands are left."""
    pose, betas = np.zeros((16, 3)), rng.normal(0, 1, 10).clip(-2.5, 2.5)
    root = Rotation.from_rotvec(rng.normal(0, 0.5, 3)) * Rotation.from_rotvec([np.pi / 2, 0, 0])
    pose[0] = root.as_rotvec()
    pose[1:, 2] = rng.uniform(0, 1, 5).repeat(3)
    vertices, keypoints = _compute_mesh(model, pose, betas)

    # As in HaMeR's data, the box is about twice as large as the hand.
    low, high = keypoints.min(axis=0), keypoints.max(axis=0)
    image_size = int(1.3 * size)
    center = np.full(2, (image_size - 1) / 2)
    translation = [0, 0, 5000 / size * 2 * (high - low)[:2].max()] - (low + high) / 2

    def project_points(points: np.ndarray) -> np.ndarray:
        camera_points = points + translation
        return 5000 * camera_points[:, :2] / camera_points[:, 2:] + center

    image = np.full((image_size, image_size, 3), rng.integers(0, 70, 3), np.uint8)
    corners = (16 * project_points(vertices)).round().astype(np.int32)
    for face in model["f"][np.argsort(-vertices[model["f"], 2].sum(axis=1))]:
        shade = 1 - 0.12 * (face[0] % 4)
        color = [shade * channel for channel in FINGERS[face[0] // 21][2]]
        cv2.fillConvexPoly(image, corners[face], color, shift=4)
    pixels, right = project_points(keypoints), rng.random() > 1 / 3
    if not right:
        image, pixels[:, 0] = image[:, ::-1], image_size - 1 - pixels[:, 0]
        keypoints, pose = keypoints * [-1, 1, 1], pose * [1, -1, -1]
    return image, {
        "center": center,
        "scale": np.full(2, size / 200),
        "keypoints_2d": np.column_stack([pixels, np.ones(21)]),
        "keypoints_3d": np.column_stack([keypoints, np.ones(21)]),
        "hand_pose": pose.ravel(),
        "has_hand_pose": np.array(1.0),
        "betas": betas,
        "has_betas": np.array(1.0),
        "right": np.array(float(right)),
    }
