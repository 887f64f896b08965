"""Small datasets and body models in the file formats of ProHMR, HMR 2.0 and HaMeR.

The images show the written body models, with exact labels, so a model can learn them:

    project = write_project(baton, directory)
    baton.train("prohmr.yaml", *project.list_prohmr_overrides(), "MODEL.IMAGE_SIZE=64", ...)
"""

import io
import json
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scipy.sparse import csc_matrix
from webdataset import TarWriter

from harness.programs import Baton
from upstream_hand import Arrays, create_hand_model, render_hand
from upstream_pickles import PYTHON_2, Ch, Select, write_pickle

SMPL_KEYPOINT_VERTICES = [332, 6260, 2800, 4071, 583, 3216, 3226, 3387, 6617, 6624, 6787]
MANO_KEYPOINT_VERTICES = [744, 320, 443, 554, 671]
SHARD_COUNT = 4

# The names in each project's own configs. All of a project's training sets hold the same people.
PROHMR_TRAIN = ["H36M-TRAIN", "MPII-TRAIN", "COCO-TRAIN-2014", "MPI-INF-TRAIN"]
PROHMR_VAL = ["H36M-VAL-P2", "COCO-VAL"]
HMR2_TRAIN = [
    *("H36M-TRAIN-WMASK", "MPII-TRAIN-WMASK", "COCO-TRAIN-2014-WMASK-PRUNED"),
    *("COCO-TRAIN-2014-VITPOSE-REPLICATE-PRUNED12", "MPI-INF-TRAIN-PRUNED"),
    *("AVA-TRAIN-MIDFRAMES-1FPS-WMASK", "AIC-TRAIN-WMASK", "INSTA-TRAIN-WMASK"),
]


@dataclass(frozen=True)
class Project:
    """Each method returns the overrides that point a config at the files, and no others."""

    directory: Path

    def list_smpl_overrides(self) -> list[str]:
        return [
            f"SMPL.MODEL_PATH={self.directory}/data/smpl",
            f"SMPL.JOINT_REGRESSOR_EXTRA={self.directory}/data/SMPL_to_J19.pkl",
            f"SMPL.MEAN_PARAMS={self.directory}/data/smpl_mean_params.npz",
        ]

    def list_prohmr_overrides(self) -> list[str]:
        """npz files, under the names of `PROHMR_TRAIN`, `PROHMR_VAL` and CMU-MOCAP."""
        return [*self.list_smpl_overrides(), f"DATASETS.REGISTRY={self.directory}/datasets.yaml"]

    def list_hmr2_overrides(self) -> list[str]:
        """Tar shards, under the names of `HMR2_TRAIN`, COCO-VAL and CMU-MOCAP; and 3DPW-TEST."""
        return [
            *self.list_smpl_overrides(),
            f"DATASETS.REGISTRY={self.directory}/datasets_tar.yaml",
            f"DATASETS.POSE_HISTOGRAM={self.directory}/data/pose_histogram.npy",
        ]

    def list_hamer_overrides(self) -> list[str]:
        """HaMeR's experiment file specifies neither MANO nor any data, so these do."""
        return [
            f"MANO.MODEL_PATH={self.directory}/data/mano",
            f"MANO.MEAN_PARAMS={self.directory}/data/mano_mean_params.npz",
            f"DATASETS.REGISTRY={self.directory}/datasets_hands.yaml",
            'DATASETS.TRAIN={"FREIHAND-TRAIN": {"WEIGHT": 1}}',
            'DATASETS.VAL={"HANDS-VAL": {"WEIGHT": 1}}',
            "DATASETS.MOCAP=FREIHAND-MOCAP",
        ]


def write_project(
    baton: Baton, directory: Path, size: int = 64, train: int = 256, val: int = 16
) -> Project:
    """Boxes are `size` pixels wide, and the camera's focal length is 5000 of those pixels."""
    export_directory = baton.export_dataset(directory / "people", train=train, val=val, size=size)
    _write_bodies(directory, export_directory)
    _write_hands(directory, size, train, val)
    return Project(directory)


def convert_to_release_format(
    model: Arrays, vertex_count: int, keypoint_vertices: list[int], corrective_std: float = 1e-4
) -> Arrays:
    """A small mesh with the vertex count and numbering of SMPL or MANO, in their files' types.

    The added vertices belong to no face. `corrective_std` is the scale of the pose-dependent
    offsets.
    """
    rng = np.random.default_rng(0)
    source_vertex_count, joint_count = model["weights"].shape
    vertex_indices = np.setdiff1d(np.arange(vertex_count), keypoint_vertices)[:source_vertex_count]
    vertex_indices[model["keypoint_vertices"]] = keypoint_vertices
    sources = rng.integers(0, source_vertex_count, vertex_count)
    sources[vertex_indices] = np.arange(source_vertex_count)

    def expand_columns(matrix: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(matrix), vertex_count))
        wide[:, vertex_indices] = matrix
        return wide

    expanded = {
        "v_template": model["v_template"][sources].astype(float),
        "shapedirs": Ch(model["shapedirs"][sources].astype(float)),
        "posedirs": rng.normal(0, corrective_std, (vertex_count, 3, 9 * (joint_count - 1))),
        "weights": np.asfortranarray(model["weights"][sources], float),
        "J_regressor": csc_matrix(expand_columns(model["J_regressor"])),
        "kintree_table": model["kintree_table"].astype(np.uint32),
        "f": vertex_indices[model["f"]].astype(np.uint32),
        "bs_style": "lbs",
    }
    if "joint_regressor_extra" in model:
        return expanded | {"joint_regressor_extra": expand_columns(model["joint_regressor_extra"])}
    shapes = np.concatenate(
        [expanded["shapedirs"].x, rng.normal(0, 1, (vertex_count, 3, 10))], axis=2
    )
    return expanded | {
        "shapedirs": Select(Ch(shapes), 10),
        "hands_components": np.eye(45),
        "hands_mean": rng.normal(0, 0.3, 45),
    }


def write_shards(directory: Path, records: Iterable[tuple[bytes, list[Arrays]]]) -> str:
    """Writes (JPEG, people) round-robin to shards of pickle protocols 2 to 5. Returns `URLS`."""
    directory.mkdir(parents=True)
    masks = io.BytesIO()
    np.savez_compressed(masks, masks=np.ones((1, 8, 8), bool))
    writers = [TarWriter(str(directory / f"{shard:06}.tar")) for shard in range(SHARD_COUNT)]
    for index, (image, people) in enumerate(records):
        shard = index % SHARD_COUNT
        extra = {"detection_npz_idx": 0, "fitting_loss": np.array({"reprojection_loss": 250.0})}
        labels = [
            {name: np.asarray(value, np.float32) for name, value in person.items()}
            | {"personid": person_index, "extra_info": extra}
            for person_index, person in enumerate(people)
        ]
        fields = {"jpg": image, "data.pyd": pickle.dumps(labels, 2 + shard)}
        key = f"{directory.name}/{index:06}"
        writers[shard].write({"__key__": key, "detection.npz": masks.getvalue(), **fields})
    for writer in writers:
        writer.close()
    return f"{directory}/{{000000..{SHARD_COUNT - 1:06}}}.tar"


def _write_bodies(directory: Path, export_directory: Path) -> None:
    data = directory / "data"
    smpl = convert_to_release_format(
        dict(np.load(export_directory / "body.npz")), 6890, SMPL_KEYPOINT_VERTICES
    )
    write_pickle(smpl.pop("joint_regressor_extra"), data / "SMPL_to_J19.pkl", 3)
    write_pickle(smpl, data / "smpl" / "SMPL_NEUTRAL.pkl", PYTHON_2)
    _write_means(data / "smpl_mean_params.npz", [1, 0, 0, 1, 0, 0] * 23, 0.9)

    files, shards = {}, {}
    for split in ("val", "train"):
        path = export_directory / f"{split}.npz"
        table = dict(np.load(path))
        del table["betas_of_builtin_body"]
        rows = range(len(table["imgname"]))
        np.savez(path, **table, extra_info=np.array([{"row": row} for row in rows]))
        files[split] = _create_entry(DATASET_FILE=path, IMG_DIR=export_directory / "images")
        images = ((export_directory / "images" / name).read_bytes() for name in table["imgname"])
        records = zip(images, ([_create_body_record(table, row)] for row in rows), strict=True)
        shards[split] = _create_entry(
            URLS=write_shards(directory / "tars" / split, records), epoch_size=1000
        )
    np.savez(data / "cmu_mocap.npz", body_pose=table["body_pose"], betas=table["betas"])
    poses = table["body_pose"].reshape(-1, 24, 3)
    bins = ((poses[:, 1:22] + np.pi) / (2 * np.pi) * 100).astype(int).clip(0, 99)
    histogram = np.zeros((21, 100, 100, 100), np.uint16)
    np.add.at(histogram, (np.arange(21), *bins.transpose(2, 0, 1)), 1)
    np.save(data / "pose_histogram.npy", histogram)

    mocap = {"CMU-MOCAP": {"DATASET_FILE": data / "cmu_mocap.npz"}}
    evaluation_entry = files["val"] | {"KEYPOINT_LIST": [*range(25, 38), 43]}
    _write_registry(
        directory / "datasets.yaml",
        dict.fromkeys(PROHMR_TRAIN, files["train"])
        | dict.fromkeys(PROHMR_VAL, evaluation_entry)
        | mocap,
    )
    others = {
        "COCO-VAL": shards["val"] | {"KEYPOINT_LIST": [0]},
        "3DPW-TEST": evaluation_entry,
    } | mocap
    _write_registry(
        directory / "datasets_tar.yaml", dict.fromkeys(HMR2_TRAIN, shards["train"]) | others
    )


def _create_body_record(table: Arrays, row: int) -> Arrays:
    unchanged_names = ("center", "body_pose", "has_body_pose", "betas", "has_betas")
    person = {name: table[name][row] for name in unchanged_names}
    for name in ("keypoints_2d", "keypoints_3d"):
        person[name] = np.vstack([table[f"body_{name}"][row], table[f"extra_{name}"][row]])
    return person | {"scale": np.full(2, table["scale"][row] / 200)}


def _write_hands(directory: Path, size: int, train: int, val: int) -> None:
    data, images = directory / "data", directory / "hands" / "images"
    images.mkdir(parents=True)
    model, rng = create_hand_model(), np.random.default_rng(1)
    mano = convert_to_release_format(model, 778, MANO_KEYPOINT_VERTICES, corrective_std=1e-5)
    write_pickle(mano, data / "mano" / "MANO_RIGHT.pkl", PYTHON_2)
    _write_means(data / "mano_mean_params.npz", [1, 0, 0, 0, 1, 0] * 15, 4)

    rendered = (render_hand(model, size, rng) for _ in range(train + val))
    records = [(cv2.imencode(".jpg", image)[1].tobytes(), [hand]) for image, hand in rendered]
    urls = write_shards(directory / "tars" / "hands", records[:train])
    names = [f"{row}.jpg" for row in range(val)]
    for name, (image, _) in zip(names, records[train:], strict=True):
        (images / name).write_bytes(image)
    hands = [hand for _, (hand,) in records]
    table: Arrays = {name: np.array([hand[name] for hand in hands]) for name in hands[0]}
    right = table["right"] == 1
    np.savez(data / "hand_mocap.npz", **{key: table[key][right] for key in ("hand_pose", "betas")})
    # In an npz file `scale` is in pixels, and HaMeR doubles it.
    table["scale"] *= 100
    table = {
        key.replace("keypoints", "hand_keypoints"): rows[train:] for key, rows in table.items()
    }
    np.savez(directory / "hands" / "val.npz", imgname=names, **table)
    registry = {
        "FREIHAND-TRAIN": _create_entry(URLS=urls, epoch_size=1000),
        "HANDS-VAL": _create_entry(DATASET_FILE=directory / "hands" / "val.npz", IMG_DIR=images),
        "FREIHAND-MOCAP": {"DATASET_FILE": data / "hand_mocap.npz"},
    }
    _write_registry(directory / "datasets_hands.yaml", registry)


def _write_means(path: Path, joints: list[int], scale: float) -> None:
    """In both families the root is a rotation by pi about x, in SPIN's order."""
    means = {"pose": [1, 0, 0, -1, 0, 0, *joints], "shape": [0] * 10, "cam": [scale, 0, 0]}
    arrays: Arrays = {name: np.array(values, np.float32) for name, values in means.items()}
    np.savez(path, **arrays)


def _create_entry(**options: Any) -> Arrays:
    return {"TYPE": "ImageDataset", **options}


def _write_registry(path: Path, entries: Arrays) -> None:
    path.write_text(json.dumps(entries, indent=1, default=str))
