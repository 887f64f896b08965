"""Random body models with the sizes, array names and kinematic trees of SMPL, SMPL-X and MANO."""

from typing import Any

import numpy as np

Arrays = dict[str, Any]

SHARED_PARENTS = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19]


def list_finger_parents(wrist: int, first_joint: int) -> list[int]:
    return [wrist if index % 3 == 0 else first_joint + index - 1 for index in range(15)]


SMPL_PARENTS = [*SHARED_PARENTS, 20, 21]
SMPLX_PARENTS = [
    *(*SHARED_PARENTS, 15, 15, 15),
    *(*list_finger_parents(20, 25), *list_finger_parents(21, 40)),
]
MANO_PARENTS = [-1, *list_finger_parents(0, 1)]
# The arguments of `smplx.SMPLX` after `global_orient`, with their joint counts.
SMPLX_POSE_PARTS = {
    "body_pose": 21,
    "jaw_pose": 1,
    "leye_pose": 1,
    "reye_pose": 1,
    "left_hand_pose": 15,
    "right_hand_pose": 15,
}
# Settings under which the network takes little time.
TINY_MODEL: dict[str, Any] = {
    "GENERAL.TOTAL_STEPS": 1,
    "GENERAL.MIXED_PRECISION": False,
    "GENERAL.ALLOW_CUDA": False,
    "GENERAL.NUM_WORKERS": 1,
    "TRAIN.BATCH_SIZE": 2,
    "EXTRA.NUM_LOG_IMAGES": 0,
    "MODEL.IMAGE_SIZE": 32,
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.DEPTH": 1,
    "MODEL.BACKBONE.EMBED_DIM": 16,
    "MODEL.BACKBONE.NUM_HEADS": 2,
    "MODEL.BACKBONE.PATCH_SIZE": 8,
}


def create_regressor(rng: np.random.Generator, row_count: int, vertex_count: int) -> np.ndarray:
    """Each row is a convex combination of up to four vertices."""
    matrix = np.zeros((row_count, vertex_count), np.float32)
    columns = rng.integers(0, vertex_count, (row_count, 4))
    np.add.at(matrix, (np.arange(row_count)[:, None], columns), rng.dirichlet([1] * 4, row_count))
    return matrix


def create_model(
    seed: int, parents: list[int], vertex_count: int, direction_count: int = 10, size: float = 0.3
) -> Arrays:
    """`size` is the standard deviation of the template's coordinates, in meters."""
    rng, joint_count = np.random.default_rng(seed), len(parents)

    def sample_offsets(relative_size: float, *shape: int) -> np.ndarray:
        uniform = rng.random((vertex_count, 3, *shape), np.float32) - np.float32(0.5)
        return uniform * np.float32(12**0.5 * relative_size * size)

    return {
        "v_template": sample_offsets(1),
        "shapedirs": sample_offsets(0.03, direction_count),
        "posedirs": sample_offsets(0.01, 9 * (joint_count - 1)),
        "weights": create_regressor(rng, vertex_count, joint_count),
        "J_regressor": create_regressor(rng, joint_count, vertex_count),
        "kintree_table": np.array([parents, range(joint_count)]).astype(np.uint32),
        "f": rng.integers(0, vertex_count, (20, 3)).astype(np.uint32),
    }


def create_smplx_model(seed: int, direction_count: int) -> Arrays:
    """With the further arrays of the released files, some of which are pickled objects."""
    rng = np.random.default_rng(seed)
    return create_model(seed, SMPLX_PARENTS, 10475, direction_count) | {
        **{f"hands_components{side}": np.eye(45) for side in "lr"},
        **{f"hands_mean{side}": rng.normal(0, 0.3, 45) for side in "lr"},
        "lmk_faces_idx": np.zeros(51, np.int64),
        "lmk_bary_coords": np.full((51, 3), 1 / 3),
        "joint2num": np.array({"Pelvis": 0}),
        "part2num": np.array({"Global": 0}),
    }


def create_mano_model(seed: int) -> Arrays:
    hand_space = {"hands_components": np.eye(45), "hands_mean": np.zeros(45)}
    return create_model(seed, MANO_PARENTS, 778, size=0.04) | hand_space
