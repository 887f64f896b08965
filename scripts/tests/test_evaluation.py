"""The evaluation protocols, against NumPy on the meshes of the `smplx` package."""

import json
from functools import cache

import numpy as np
import onnxruntime
import pytest
import smplx
import torch
from PIL import Image
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csc_matrix
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from harness.programs import ProgramError, run_command, write_config
from harness.stand_in_models import (
    SMPL_PARENTS,
    SMPLX_POSE_PARTS,
    TINY_MODEL,
    create_mano_model,
    create_model,
    create_regressor,
    create_smplx_model,
)
from upstream_pickles import PYTHON_2, write_pickle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

IMAGE_SIZE, SAMPLE_COUNT = TINY_MODEL["MODEL.IMAGE_SIZE"], 5
# A tenth of SMPL's count, so that the dense matrix from SMPL-X's vertices is small.
SMPL_VERTEX_COUNT = 689
GENDERS = ["m", "f", "f", "m", "f"]
H36M_TO_LSP = [6, 5, 4, 1, 2, 3, 16, 15, 14, 11, 12, 13, 8, 10]
# fmt: off
OPENPOSE_FROM_SMPLX = [55, 12, 17, 19, 21, 16, 18, 20, 0, 2, 5, 8, 1, 4, 7, *range(56, 66)]
HAMER_FROM_MANO = [0, 13, 14, 15, 16, 1, 2, 3, 17, 4, 5, 6, 18, 10, 11, 12, 19, 7, 8, 9, 20]
# fmt: on


class Experiment:
    """A tiny run on images that are their own crops, so that `predict` and `eval` see the same."""

    def __init__(self, baton, directory, settings):
        self.baton, self.directory, self.settings = baton, directory, TINY_MODEL | settings
        self.rng = np.random.default_rng(0)
        self.image_names = [f"{row}.png" for row in range(SAMPLE_COUNT)]
        (directory / "images").mkdir()
        for name in self.image_names:
            colors = self.rng.integers(0, 256, (2, 2, 3), np.uint8)
            Image.fromarray(colors).resize((IMAGE_SIZE,) * 2).save(directory / "images" / name)

    def add_dataset(self, key, scale, arrays, **options):
        path = self.directory / f"{key}.npz"
        center = np.full((SAMPLE_COUNT, 2), IMAGE_SIZE / 2)
        scales = np.full(SAMPLE_COUNT, scale)
        np.savez(path, imgname=self.image_names, center=center, scale=scales, **arrays)
        entry = {"TYPE": "ImageDataset", "DATASET_FILE": path, "IMG_DIR": "images", **options}
        self.settings |= {f"DATASETS.{key}.{name}": value for name, value in entry.items()}

    def run_baton(self, *arguments):
        config = write_config(self.directory / "run.toml", self.settings)
        command = self.baton.create_command(config, subcommand=arguments)
        return run_command(command, self.directory).output

    def evaluate(self, *arguments):
        return json.loads(self.run_baton("eval", "--json", *arguments))["datasets"]

    def read_lines(self, name):
        return [json.loads(line) for line in (self.directory / name).read_text().splitlines()]

    def predict(self, subjects_key, *arguments):
        self.run_baton("predict", "images", "--no-pictures", *arguments)
        lines = self.read_lines("predictions/predictions.jsonl")
        subjects = [line[subjects_key][0] for line in lines]
        return {name: np.array([subject[name] for subject in subjects]) for name in subjects[0]}

    def assert_metrics(self, evaluation, name, expected):
        """Compares a dataset's per-sample errors in `out`, and their means, with `expected`."""
        lines = self.read_lines(f"out/{name}-errors.jsonl")
        errors = [line["mpjpe"] for line in lines]
        assert errors == sorted(errors, reverse=True)
        lines.sort(key=lambda line: line["index"])
        assert all(f"{row}.png" in line["sample"] for row, line in enumerate(lines))
        for metric, values in expected.items():
            # Rounding may move one of 778 vertices across a threshold.
            tolerance = 1e-3 if metric.startswith("pa_f") else 0
            actual = [line[metric] for line in lines]
            np.testing.assert_allclose(actual, values, 1e-4, tolerance, err_msg=metric)
            np.testing.assert_allclose(evaluation[name][metric], np.mean(values), 1e-4, tolerance)


def run_layer(layer, betas, **axis_angles):
    """The vertices and joints that a layer of `smplx` gives."""
    matrices = {
        name: torch.tensor(Rotation.from_rotvec(values.reshape(-1, 3)).as_matrix()).view(
            len(betas), -1, 3, 3
        )
        for name, values in axis_angles.items()
    }
    output = layer(betas=torch.tensor(betas), **matrices)
    return output.vertices.numpy(), output.joints.numpy()


@cache
def load_smpl_layer(directory, gender):
    vertex_ids = dict.fromkeys(smplx.vertex_ids.vertex_ids["smplh"], 0)
    return smplx.SMPLLayer(
        str(directory), gender=gender, dtype=torch.float64, vertex_ids=vertex_ids
    )


def align_similarity(points, targets):
    """Umeyama's alignment of one sample."""
    centered, target_center = points - points.mean(0), targets.mean(0)
    u, singular_values, vt = np.linalg.svd(centered.T @ (targets - target_center))
    signs = np.array([1, 1, np.linalg.det(u @ vt)])
    scale = singular_values @ signs / np.square(centered).sum()
    return scale * centered @ (u * signs) @ vt + target_center


def align_as_freihand(points, targets):
    centered, target_center = points - points.mean(0), targets.mean(0)
    transform, singular_value_sum = orthogonal_procrustes(centered, targets - target_center)
    return singular_value_sum / np.square(centered).sum() * centered @ transform + target_center


def compute_errors(meshes, regress_joints, align=align_similarity):
    """`regress_joints` gives the joints and the origin of the predicted and the labeled mesh."""
    joints, origins = zip(*(regress_joints(index) for index in range(2)), strict=True)
    errors = {}
    for name, point_sets in (("mpjpe", joints), ("pve", meshes)):
        points, targets = (point_sets[index] - origins[index][:, None] for index in range(2))
        aligned = np.array([align(*pair) for pair in zip(points, targets, strict=True)])
        errors[name] = 1000 * np.linalg.norm(points - targets, axis=2).mean(1)
        errors[f"pa_{name}"] = 1000 * np.linalg.norm(aligned - targets, axis=2).mean(1)
    return errors


def compute_regressed_errors(meshes, regressor, evaluated_rows, origin_rows):
    def regress_joints(index):
        joints = regressor @ meshes[index]
        return joints[:, evaluated_rows], joints[:, origin_rows].mean(1)

    return compute_errors(meshes, regress_joints)


@pytest.fixture(scope="module")
def smpl(tmp_path_factory):
    """SMPL's files, labels as in SPIN's `3dpw_test.npz`, and the labels' meshes."""
    directory, rng = tmp_path_factory.mktemp("smpl"), np.random.default_rng(1)
    for seed, gender in enumerate(["NEUTRAL", "MALE", "FEMALE"]):
        model = create_model(seed, SMPL_PARENTS, SMPL_VERTEX_COUNT)
        model["keypoint_vertices"] = np.arange(11)
        model["J_regressor"] = csc_matrix(model["J_regressor"])
        write_pickle(model, directory / f"SMPL_{gender}.pkl", PYTHON_2)
    regressors = {
        "extra": create_regressor(rng, 19, SMPL_VERTEX_COUNT),
        "h36m": create_regressor(rng, 17, SMPL_VERTEX_COUNT),
    }
    for name, regressor in regressors.items():
        np.save(directory / f"{name}.npy", regressor)
    mean_pose = Rotation.from_rotvec(rng.normal(0, 0.4, (24, 3))).as_matrix()[..., :2]
    means = {"pose": mean_pose.ravel(), "shape": rng.normal(0, 1, 10), "cam": [0.9, 0, 0]}
    np.savez(directory / "means.npz", **means)

    pose, betas = rng.normal(0, 0.4, (SAMPLE_COUNT, 72)), rng.normal(0, 1, (SAMPLE_COUNT, 10))
    male, female = (
        run_layer(
            load_smpl_layer(directory, gender),
            betas,
            global_orient=pose[:, :3],
            body_pose=pose[:, 3:],
        )[0]
        for gender in ("male", "female")
    )
    return regressors | {
        "directory": directory,
        "labels": {"pose": pose, "shape": betas, "gender": GENDERS},
        "meshes": np.where((np.array(GENDERS) == "m")[:, None, None], male, female),
        "settings": {
            "MODEL.HEAD.HIDDEN_FEATURES": 16,
            "SMPL.JOINT_REGRESSOR_EXTRA": directory / "extra.npy",
            "SMPL.JOINT_REGRESSOR_H36M": directory / "h36m.npy",
            "SMPL.MEAN_PARAMS": directory / "means.npz",
        },
    }


def add_smpl_benchmarks(experiment, smpl):
    for name, protocol in (("PW3D", "3dpw"), ("EMDB", "emdb")):
        experiment.add_dataset(f"VAL.{name}", IMAGE_SIZE / 200, smpl["labels"], PROTOCOL=protocol)


def assert_smpl_benchmarks(experiment, evaluation, smpl, predicted_meshes):
    meshes = predicted_meshes, smpl["meshes"]
    expected = compute_regressed_errors(meshes, smpl["h36m"], H36M_TO_LSP, [0])
    experiment.assert_metrics(evaluation, "PW3D", expected)
    regressor = load_smpl_layer(smpl["directory"], "neutral").J_regressor.numpy()
    expected = compute_regressed_errors(meshes, regressor, range(24), [1, 2])
    experiment.assert_metrics(evaluation, "EMDB", expected)


def test_gendered_smpl_labels_give_the_metrics_of_each_protocol(baton, smpl, tmp_path):
    settings = smpl["settings"] | {"SMPL.MODEL_PATH": smpl["directory"]}
    experiment = Experiment(baton, tmp_path, settings)
    experiment.add_dataset("TRAIN.SPIN", IMAGE_SIZE / 200, smpl["labels"])
    experiment.add_dataset("VAL.SPIN", IMAGE_SIZE / 200, smpl["labels"])
    add_smpl_benchmarks(experiment, smpl)
    experiment.run_baton()
    evaluation = experiment.evaluate("--out", "out", "--worst", "3")

    predicted = experiment.predict("people")
    meshes, _ = run_layer(
        load_smpl_layer(smpl["directory"], "neutral"),
        **{name: predicted[name] for name in ("betas", "global_orient", "body_pose")},
    )
    assert_smpl_benchmarks(experiment, evaluation, smpl, meshes)
    expected = compute_regressed_errors((meshes, smpl["meshes"]), smpl["extra"], range(14), [14])
    experiment.assert_metrics(evaluation, "SPIN", expected)
    image = Image.open(tmp_path / "out" / "PW3D-worst.png")
    assert image.height == image.width, "three samples of three panels each"

    (log,) = tmp_path.rglob("metrics.jsonl")
    logged = {tag: value for row in experiment.read_lines(log) for tag, value in row.items()}
    for name, metrics in evaluation.items():
        assert all(logged[f"val/{name}/{tag}"] == pytest.approx(metrics[tag]) for tag in expected)
    experiment.run_baton("pack", "--out", "packs")
    assert experiment.evaluate("DATASETS.PACKS=packs", "GENERAL.NUM_GPUS=2") == evaluation

    neutral_only = f"SMPL.MODEL_PATH={smpl['directory']}/SMPL_NEUTRAL.pkl"
    for override, message in [
        (neutral_only, r"VAL\.SPIN.* male body model.*SMPL\.LABEL_MODEL_PATH"),
        ("SMPL.JOINT_REGRESSOR_H36M=null", r"VAL\.PW3D.*SMPL\.JOINT_REGRESSOR_H36M"),
    ]:
        with pytest.raises(ProgramError, match=f"(?s)exited with 2.*{message}"):
            experiment.evaluate(override)


def test_smplx_predicts_as_the_package_and_is_evaluated_on_smpl_labels(baton, smpl, tmp_path):
    models, rng = tmp_path / "models", np.random.default_rng(2)
    models.mkdir()
    model = create_smplx_model(3, direction_count=400)
    np.savez(models / "SMPLX_NEUTRAL.npz", **model)
    (models / "SMPL_NEUTRAL.pkl").symlink_to(smpl["directory"] / "SMPL_NEUTRAL.pkl")
    to_smpl = create_regressor(rng, SMPL_VERTEX_COUNT, 10475)
    settings = smpl["settings"] | {
        "SMPL.MODEL_PATH": models,
        "SMPL.MODEL_TYPE": "smplx",
        "SMPL.NUM_BETAS": 16,
        "SMPL.NUM_BODY_JOINTS": 21,
        "SMPL.LABEL_MODEL_PATH": smpl["directory"],
        "SMPL.SMPLX_TO_SMPL": write_pickle({"matrix": to_smpl}, tmp_path / "smplx2smpl.pkl", 3),
        # Large enough that one step moves the hands from their rest pose.
        "TRAIN.LR": 0.01,
    }
    experiment = Experiment(baton, tmp_path, settings)
    # As in BEDLAM, there are 11 betas.
    labels = {"betas": rng.normal(0, 1, (SAMPLE_COUNT, 11))} | {
        name: rng.normal(0, 0.4, (SAMPLE_COUNT, 3 * joint_count))
        for name, joint_count in ({"global_orient": 1} | SMPLX_POSE_PARTS).items()
    }
    for key in ("TRAIN.WHOLE_BODY", "VAL.WHOLE_BODY"):
        experiment.add_dataset(key, IMAGE_SIZE, labels, USE_POSE=True, USE_BETAS=True)
    add_smpl_benchmarks(experiment, smpl)
    experiment.run_baton()
    evaluation = experiment.evaluate("--out", "out", "--worst", "0")

    # The same arrays as a pickle.
    pickle_path = write_pickle(model, tmp_path / "SMPLX_NEUTRAL.pkl", PYTHON_2)
    predicted = experiment.predict("people", f"SMPL.MODEL_PATH={pickle_path}")
    assert np.abs(predicted["left_hand_pose"]).max() > 0.01
    layer = smplx.SMPLXLayer(str(models), num_betas=16, use_pca=False, dtype=torch.float64)
    meshes, joints = run_layer(layer, **{name: predicted[name] for name in labels})
    extra_regressor = smpl["extra"] @ to_smpl
    keypoints = np.concatenate([joints[:, OPENPOSE_FROM_SMPLX], extra_regressor @ meshes], axis=1)
    np.testing.assert_allclose(predicted["keypoints_3d"], keypoints, atol=1e-5)
    assert_smpl_benchmarks(experiment, evaluation, smpl, to_smpl @ meshes)
    padded_betas = np.pad(labels["betas"], ((0, 0), (0, 5)))
    label_meshes, _ = run_layer(layer, **labels | {"betas": padded_betas})
    expected = compute_regressed_errors((meshes, label_meshes), extra_regressor, range(14), [14])
    experiment.assert_metrics(evaluation, "WHOLE_BODY", expected)

    experiment.run_baton("export", "--out", "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert [output.shape[1:] for output in outputs] == [[55, 3, 3], [16], [3]]


def compute_auc(distances):
    thresholds = np.linspace(0, 0.05, 100)
    return np.trapezoid((distances[..., None] <= thresholds).mean(1), thresholds) / 0.05


def compute_f_score(points, targets, threshold):
    precision, recall = (
        (KDTree(a).query(b)[0] < threshold).mean()
        for a, b in ((points, targets), (targets, points))
    )
    return 2 * precision * recall / (precision + recall)


def test_freihand_metrics_and_submission(baton, tmp_path):
    write_pickle(create_mano_model(4), tmp_path / "MANO_RIGHT.pkl", PYTHON_2)
    decoder = {"DIM": 16, "DEPTH": 1, "HEADS": 2, "DIM_HEAD": 4, "MLP_DIM": 16}
    settings = {f"MODEL.MANO_HEAD.TRANSFORMER_DECODER.{key}": size for key, size in decoder.items()}
    settings |= {"MANO.MODEL_PATH": tmp_path, "MODEL.MANO_HEAD.INIT_DECODER_XAVIER": True}
    experiment = Experiment(baton, tmp_path, settings)
    pose = experiment.rng.normal(0, 0.12, (SAMPLE_COUNT, 48))
    betas = experiment.rng.normal(0, 1, (SAMPLE_COUNT, 10))
    flags = dict.fromkeys(["has_hand_pose", "has_betas"], np.ones(SAMPLE_COUNT))
    labels = {"hand_pose": pose, "betas": betas, **flags}
    experiment.add_dataset("TRAIN.FREIHAND", IMAGE_SIZE, labels)
    experiment.add_dataset("VAL.FREIHAND", IMAGE_SIZE, labels, PROTOCOL="freihand")
    experiment.add_dataset("VAL.FREIHAND-TEST", IMAGE_SIZE, {}, PROTOCOL="freihand")
    experiment.run_baton()
    evaluation = experiment.evaluate("--out", "out", "GENERAL.NUM_GPUS=2")

    layer = smplx.MANOLayer(str(tmp_path), use_pca=False, dtype=torch.float64)
    tips = list(smplx.vertex_ids.vertex_ids["mano"].values())
    predicted = experiment.predict("hands")
    outputs = (
        run_layer(
            layer, **{key: predicted[key] for key in ("betas", "global_orient", "hand_pose")}
        ),
        run_layer(layer, betas, global_orient=pose[:, :3], hand_pose=pose[:, 3:]),
    )
    meshes = [vertices for vertices, _ in outputs]
    keypoints = [
        np.concatenate([joints[:, :16], vertices[:, tips]], axis=1)[:, HAMER_FROM_MANO]
        for vertices, joints in outputs
    ]
    expected = compute_errors(
        meshes, lambda index: (keypoints[index], keypoints[index][:, 0]), align_as_freihand
    )
    for name, (points, targets) in {"joints": keypoints, "vertices": meshes}.items():
        pairs = [(align_as_freihand(a, b), b) for a, b in zip(points, targets, strict=True)]
        distances = np.array([np.linalg.norm(a - b, axis=1) for a, b in pairs])
        expected[f"pa_auc_{name}"] = compute_auc(distances)
    for millimeters in (5, 15):
        scores = [compute_f_score(*pair, millimeters / 1000) for pair in pairs]
        expected[f"pa_f_{millimeters}"] = scores
    assert 0.05 < np.mean(expected["pa_f_5"]) < 0.95, "the threshold separates the vertices"
    experiment.assert_metrics(evaluation, "FREIHAND", expected)

    assert "mpjpe" not in evaluation["FREIHAND-TEST"]
    submission = json.loads((tmp_path / "out" / "FREIHAND-TEST-pred.json").read_text())
    for actual, points in zip(submission, (keypoints[0], meshes[0]), strict=True):
        np.testing.assert_allclose(actual, points, atol=1e-6)
