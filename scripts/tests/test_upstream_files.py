"""The files of HMR 2.0, ProHMR and HaMeR, as the original libraries write them."""

import pickle
import re

import numpy as np
import pytest
import smplx
import torch
from scipy.ndimage import gaussian_filter
from scipy.sparse import csc_matrix
from scipy.spatial.transform import Rotation

from harness.programs import run_command, write_config
from under_test import find_program
from upstream_files import MANO_KEYPOINT_VERTICES, write_shards
from upstream_pickles import PYTHON_2, Ch, write_pickle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# fmt: off
# The indices of each project's keypoints in smplx's joints and its extra joints.
OPENPOSE = [24, 12, 17, 19, 21, 16, 18, 20, 0, 2, 5, 8, 1, 4, 7, *range(25, 35)]
SPIN = [8, 5, 45, 46, 4, 7, 21, 19, 17, 16, 18, 20, *range(47, 54)]
HAMER = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
THRESHOLDS = [
    5e-5, 5e-5, 2e-3, 5e-6, 5e-6, 0.01, 5e-6, 5e-6, 0.025, 0, 0, 2e-4, 4.5e-4, 4.5e-4, 5e-4,
    2e-4, 2e-4, 4e-5, 4e-5, 1e-3, 1e-3,
]
# fmt: on
HANDS = {"MODEL.BACKBONE.TYPE": "vit", "MODEL.MANO_HEAD.TYPE": "transformer_decoder"}


def read_pickle(path):
    return pickle.loads(path.read_bytes(), encoding="latin1")


def run_baton_body_model(directory, settings, pose, betas):
    np.savez(directory / "in.npz", pose=pose, betas=betas)
    config = write_config(directory / "body.toml", settings)
    run_command(
        [
            find_program("BATON_POSE", "examples/pose"),
            config,
            directory / "in.npz",
            directory / "out.npz",
        ]
    )
    return np.load(directory / "out.npz")


def run_smplx_layer(layer, pose_argument):
    """Random parameters, and the layer's vertices and joints for them."""
    rng = np.random.default_rng(0)
    pose, betas = rng.normal(0, 0.7, (3, len(layer.parents), 3)), rng.normal(0, 1, (3, 10))
    rotations = torch.tensor(Rotation.from_rotvec(pose.reshape(-1, 3)).as_matrix()).view(
        3, -1, 3, 3
    )
    posed = layer(
        betas=torch.tensor(betas),
        global_orient=rotations[:, :1],
        **{pose_argument: rotations[:, 1:]},
    )
    return pose, betas, posed.vertices.numpy(), posed.joints.numpy()


@pytest.mark.parametrize(
    ("protocol", "variation"), [(PYTHON_2, ""), (2, "hips"), (3, "wide"), (4, "spin"), (5, "npy")]
)
def test_smpl_matches_smplx(project, tmp_path, protocol, variation):
    model = read_pickle(project.directory / "data/smpl/SMPL_NEUTRAL.pkl")
    model["posedirs"] = Ch(100 * model["posedirs"])
    if variation == "wide":
        model["shapedirs"] = np.pad(model["shapedirs"], [(0, 0), (0, 0), (0, 290)], "wrap")
    write_pickle(model, tmp_path / "SMPL_NEUTRAL.pkl", protocol)
    row_count = 9 if variation == "spin" else 19
    regressor = read_pickle(project.directory / "data/SMPL_to_J19.pkl")[:row_count]
    extra = write_pickle(regressor, tmp_path / "extra.pkl", protocol)
    if variation in ("spin", "npy"):
        np.save(extra := tmp_path / "extra.npy", regressor)

    layer = smplx.SMPLLayer(str(tmp_path), dtype=torch.float64)
    pose, betas, vertices, joints = run_smplx_layer(layer, "body_pose")
    joints = np.concatenate([joints, regressor @ vertices], axis=1)
    keypoints = joints[:, OPENPOSE + (SPIN if variation == "spin" else [*range(45, 64)])]
    if variation == "hips":
        hips, others, mid_hip = keypoints[:, [9, 12]], keypoints[:, [12, 9]], keypoints[:, [8]]
        keypoints[:, [9, 12]] += 0.25 * (hips - others) + 0.5 * (mid_hip - (hips + others) / 2)

    settings = {
        "SMPL.MODEL_PATH": tmp_path,
        "SMPL.JOINT_REGRESSOR_EXTRA": extra,
        "SMPL.UPDATE_HIPS": variation == "hips",
    }
    actual = run_baton_body_model(tmp_path, settings, pose, betas)
    np.testing.assert_allclose(actual["vertices"], vertices, atol=1e-5)
    np.testing.assert_allclose(actual["keypoints"], keypoints, atol=1e-5)


@pytest.mark.parametrize("protocol", [PYTHON_2, 4])
def test_mano_matches_smplx(project, tmp_path, protocol):
    model = read_pickle(project.directory / "data/mano/MANO_RIGHT.pkl")
    write_pickle(
        model | {"posedirs": 100 * model["posedirs"]}, tmp_path / "MANO_RIGHT.pkl", protocol
    )
    layer = smplx.MANOLayer(str(tmp_path), dtype=torch.float64)
    pose, betas, vertices, joints = run_smplx_layer(layer, "hand_pose")
    keypoints = np.concatenate([joints, vertices[:, MANO_KEYPOINT_VERTICES]], axis=1)[:, HAMER]
    actual = run_baton_body_model(tmp_path, HANDS | {"MANO.MODEL_PATH": tmp_path}, pose, betas)
    np.testing.assert_allclose(actual["vertices"], vertices, atol=1e-6)
    np.testing.assert_allclose(actual["keypoints"], keypoints, atol=1e-6)


def test_the_written_labels_are_those_of_the_written_models(project, tmp_path):
    smpl = dict(setting.split("=") for setting in project.list_smpl_overrides())
    mano = HANDS | {"MANO.MODEL_PATH": project.directory / "data/mano"}
    for settings, file, pose, points in [
        (smpl, "people/val.npz", "body_pose", "extra_keypoints_3d"),
        (mano, "hands/val.npz", "hand_pose", "hand_keypoints_3d"),
    ]:
        table = np.load(project.directory / file)
        poses = table[pose].reshape(len(table["betas"]), -1, 3)
        actual = run_baton_body_model(tmp_path, settings, poses, table["betas"])["keypoints"]
        error = actual[:, -table[points].shape[1] :] - table[points][..., :3]
        assert np.abs(error[table["right"] > 0] if "right" in table else error).max() < 3e-3


@pytest.fixture
def run_check(baton, tmp_path, monkeypatch):
    """A function that returns the counts that `baton check` prints for each dataset."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run_check(settings, overrides):
        config = write_config(tmp_path / "check.toml", {"MODEL.IMAGE_SIZE": 64} | settings)
        output = run_command(baton.create_command(config, *overrides, subcommand=["check"])).output
        return [
            {name: int(count) for count, name in re.findall(r"^ +(\d+)  (.*)$", part, re.M)}
            for part in output.split("DATASETS.")[1:]
        ]

    return run_check


def test_bad_pose_suppression_matches_scipy(project, run_check, tmp_path):
    counts = np.load(project.directory / "data/pose_histogram.npy").astype(np.float32)
    density = gaussian_filter(counts / counts.sum() / (2 * np.pi / 100) ** 3, 2, mode="constant")
    poses = np.load(project.directory / "people/train.npz")["body_pose"].reshape(-1, 24, 3)
    poses = (poses + np.random.default_rng(0).normal(0, 0.17, poses.shape)).clip(-1.8, 1.8)
    bins = ((poses[:, 1:22] + np.pi) / (2 * np.pi) * 100).astype(int)
    probable_count = (
        (density[np.arange(21), *bins.transpose(2, 0, 1)] > THRESHOLDS).all(axis=1).sum()
    )
    assert 50 < probable_count < 200

    # Adding 2 pi to the angle gives the same rotation.
    poses[::2] *= 1 + 2 * np.pi / np.linalg.norm(poses[::2], axis=2, keepdims=True)
    image = (project.directory / "hands/images/0.jpg").read_bytes()
    labels = {"center": [9, 9], "scale": [1, 1], "keypoints_2d": np.tile([9, 9, 1], (44, 1))}
    records = ((image, [labels | {"body_pose": pose}]) for pose in poses)
    settings = {
        "DATASETS.TRAIN.NOISY.TYPE": "ImageDataset",
        "DATASETS.TRAIN.NOISY.URLS": write_shards(tmp_path / "noisy", records),
        "DATASETS.SUPPRESS_BAD_POSES": True,
    }
    (actual,) = run_check(settings, project.list_hmr2_overrides())
    assert (actual["pose"], actual["2D keypoints"]) == (probable_count, 256)


def test_all_samples_of_hand_shards_and_npz_files_are_read(project, run_check):
    tiny = {"MODEL.BACKBONE.TYPE": "resnet", "MODEL.BACKBONE.NUM_LAYERS": 18}
    train, val = run_check(
        HANDS | tiny | {"LOSS_WEIGHTS.ADVERSARIAL": 1}, project.list_hamer_overrides()
    )
    assert (train["pose"], train["keypoint pinky_4"], val["3D keypoints"]) == (256, 256, 16)
    assert val["left hand"] == (np.load(project.directory / "hands/val.npz")["right"] == 0).sum()


def test_an_npz_model_may_hold_a_sparse_regressor_as_an_object(project, tmp_path):
    dense_path, sparse_path = project.directory / "people/body.npz", tmp_path / "sparse.npz"
    arrays = dict(np.load(dense_path))
    np.savez(sparse_path, **arrays | {"J_regressor": csc_matrix(arrays["J_regressor"])})
    assert np.load(sparse_path, allow_pickle=True)["J_regressor"].dtype == object
    rng = np.random.default_rng(0)
    poses, betas = rng.normal(0, 0.3, (2, 24, 3)), rng.normal(size=(2, 10))
    expected, actual = (
        run_baton_body_model(tmp_path, {"SMPL.MODEL_PATH": path}, poses, betas)["vertices"]
        for path in (dense_path, sparse_path)
    )
    assert np.array_equal(actual, expected)
