"""`baton convert-body` on the `anny` wheel, and real BVH files retargeted to its body."""

import subprocess
import sys
import tarfile
import zipfile
from itertools import islice, pairwise

import bvhio
import numpy as np
import pytest
import trimesh

from external_data import require_external_data
from harness.programs import run_command, write_config
from under_test import find_program
from upstream_runs import Run

pytestmark = pytest.mark.download

# Each limb bone's ends: the names in CMU's files, and the indices of OpenPose's keypoints.
LIMBS = [
    (f"{side}{start}", f"{side}{end}", first + offset, first + offset + 1)
    for side, arm, leg in (("Right", 2, 9), ("Left", 5, 12))
    for first, names in ((arm, ("Arm", "ForeArm", "Hand")), (leg, ("UpLeg", "Leg", "Foot")))
    for offset, (start, end) in enumerate(pairwise(names))
]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anny")
    run_command([sys.executable, "-m", "pip", "download", "--no-deps", "anny==0.6.2"], directory)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def body_file(baton, wheel):
    run_command([baton.binary, "convert-body", wheel, "--out", "body.npz"], wheel.parent)
    return wheel.parent / "body.npz"


def create_surface(model, betas):
    vertices = model["v_template"] + model["shapedirs"] @ betas
    return trimesh.Trimesh(vertices, model["f"])


def test_the_body_is_a_symmetric_adult_in_a_t_pose(body_file):
    model = np.load(body_file)
    rng = np.random.default_rng(0)
    surfaces = [create_surface(model, rng.normal(size=10)) for _ in range(40)]
    statures = np.array([surface.extents[1] for surface in surfaces])
    assert 1.62 < statures.mean() < 1.76 and 0.06 < statures.std() < 0.13
    # A positive volume means that the faces point outward. A body has about the density of water.
    mass_indices = [1000 * surface.volume for surface in surfaces] / statures**2
    assert 17 < mass_indices.mean() < 27

    joints = model["J_regressor"] @ model["v_template"]
    left, right = [1, 4, 7, 10, 13, 16, 18, 20, 22], [2, 5, 8, 11, 14, 17, 19, 21, 23]
    np.testing.assert_allclose(joints[left] * [-1, 1, 1], joints[right], atol=1e-4)
    arm = joints[[16, 18, 20, 22]]
    np.testing.assert_allclose(arm[:, 1:], arm[[0] * 4, 1:], atol=1e-4)
    assert (np.diff(arm[:, 0]) > 0.05).all() and abs(joints[7, 0] - joints[1, 0]) < 1e-4
    nose = model["v_template"][model["keypoint_vertices"][0]]
    assert abs(nose[0]) < 1e-4 and nose[2] > joints[15, 2] + 0.08


def test_the_unpacked_wheel_gives_a_hand_that_trains(baton, wheel, project, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    run_command([baton.binary, "convert-body", ".", "--hand", "--out", "hand.npz"], tmp_path)
    model = np.load(tmp_path / "hand.npz")
    assert model["kintree_table"][0, 1:].tolist() == [
        0,
        1,
        2,
        0,
        4,
        5,
        0,
        7,
        8,
        0,
        10,
        11,
        0,
        13,
        14,
    ]
    wrist = (model["J_regressor"] @ model["v_template"])[0]
    tips = model["v_template"][model["keypoint_vertices"]] - wrist
    # From the thumb to the little finger of a right hand that points to -x with its palm down.
    assert (np.diff(tips[:, 2]) < 0).all() and tips[:, 0].argmin() == 2
    assert 0.16 < -tips[2, 0] < 0.21 and abs(tips[1:, 1]).max() < 0.02

    Run(baton, project, "hamer", tmp_path).train(1, f"MANO.MODEL_PATH={tmp_path / 'hand.npz'}")


def test_a_malformed_source_is_rejected_and_nothing_is_replaced(baton, wheel, tmp_path):
    def convert(source, output_name):
        command = [baton.binary, "convert-body", source, "--out", output_name]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 2
        return result.stderr

    (tmp_path / "mine.npz").write_text("labels")
    assert "mine.npz" in convert(wheel, "mine.npz")
    assert (tmp_path / "mine.npz").read_text() == "labels"
    assert "neither a wheel nor a directory" in convert("mine.npz", "body.npz")
    assert "pip download" in convert(".", "body.npz")
    (tmp_path / "3dobjs").mkdir()
    (tmp_path / "3dobjs" / "base.obj").write_text("v 0 0 0\nv 0 0\n")
    assert "base.obj, line 2: expected three coordinates" in convert(".", "body.npz")


def measure_limb_errors(clip_path, body_file, directory):
    """Returns the largest angle of any limb for each retargeted pose, in degrees."""
    config = write_config(directory / "body.toml", {"SMPL.MODEL_PATH": body_file})
    program = find_program("BATON_POSE", "examples/pose")
    run_command([program, config, clip_path, directory / "posed.npz"])
    keypoints = np.load(directory / "posed.npz")["keypoints"]
    actual = np.stack([keypoints[:, end] - keypoints[:, start] for *_, start, end in LIMBS], 1)

    root = bvhio.readAsHierarchy(str(clip_path))
    joints = {joint.Name: joint for joint, *_ in root.layout()}
    expected = []
    for frame in range(1, root.getKeyframeRange()[1] + 1, 4):
        root.loadPose(frame)
        expected.append(
            [
                list(joints[end].PositionWorld - joints[start].PositionWorld)
                for start, end, *_ in LIMBS
            ]
        )
    actual, expected = (
        v / np.linalg.norm(v, axis=-1, keepdims=True) for v in (actual, np.array(expected))
    )
    # Similar frames are dropped, so each pose is compared with the frame that is nearest to it.
    cosines = np.einsum("plc,flc->pfl", actual, expected).min(2).max(1)
    return np.degrees(np.arccos(cosines.clip(-1, 1)))


def test_retargeted_limbs_match_an_independent_reader(body_file, tmp_path):
    with tarfile.open(require_external_data("cmu-mocap/bvh.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for clip_path in sorted(tmp_path.rglob("*.bvh"))[::16]:
        errors = measure_limb_errors(clip_path, body_file, tmp_path)
        assert len(errors) > 3 and errors.max() < 0.5, clip_path


def test_the_keypoints_preset_trains_and_predicts(baton, body_file, tmp_path):
    dataset_directory = require_external_data("lspet")
    (tmp_path / "photos").symlink_to(dataset_directory)
    (tmp_path / "body.npz").symlink_to(body_file)
    with tarfile.open(require_external_data("cmu-mocap") / "bvh.tar.gz") as archive:
        clips = list(islice((member for member in archive if member.isfile()), 2))
        archive.extractall(tmp_path / "mocap", clips, filter="data")
    overrides = ["GENERAL.TOTAL_STEPS=2", "DATASETS.VAL.PHOTOS.NUM_SAMPLES=8"]

    result = run_command([baton.binary, "--config", "keypoints.yaml", *overrides], tmp_path)
    assert "note:" not in result.error_output
    logged = (tmp_path / "tensorboard" / "keypoints" / "metrics.jsonl").read_text()
    assert all(f"train/{term}" in logged for term in ("joint_limits", "discriminator", "body_pose"))
    image = dataset_directory / "images" / "im00001.jpg"
    run_command([baton.binary, "predict", "-c", "keypoints.yaml", "--out", "out", image], tmp_path)
    (mesh,) = trimesh.load(tmp_path / "out" / "im00001.glb").geometry.values()
    assert len(mesh.faces) == len(np.load(body_file)["f"])
