"""The GLB and npz files of `baton predict`, and the mesh of `baton export --mesh`."""

import json
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageDraw

from harness.programs import SCRIPTS_DIRECTORY, Baton, run_command, write_config
from harness.stand_in_models import SMPLX_PARENTS, create_model, create_regressor
from onnx_mesh import MeshPredictor, read_image
from tiny_vit import BASE, DECODER

SETTINGS = BASE | DECODER
CAMERA_SETTINGS = {
    "crop": {"MODEL.BBOX_SHAPE": [192, 256]},
    "full_image": {"MODEL.CAMERA": "full_image", "DATASETS.BORDER_MODE": "replicate"},
}
IMAGE_SIZE = np.array([480, 300])
BOXES = [[20, 60, 150, 240], [330, 110, 450, 270]]
# OpenPose's nose, eyes, ears, toes and heels, which are vertices of the mesh.
VERTEX_KEYPOINTS = [0, *range(15, 25)]
# The error from pixel rounding may be this fraction of what a shift of one pixel changes.
MAX_ERROR_FRACTION = 0.1


@dataclass(frozen=True)
class Project:
    baton: Baton
    config: Path

    def run_subcommand(self, subcommand, *arguments):
        command = self.baton.create_command(self.config, *arguments, subcommand=[subcommand])
        return run_command(command, self.config.parent)

    def predict_images(self, output_directory, *arguments):
        self.run_subcommand("predict", "--out", output_directory, *arguments)
        lines = (output_directory / "predictions.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


def train_project(baton, directory, settings):
    config = write_config(directory / "tiny.toml", SETTINGS | settings)
    run_command(baton.create_command(config), directory)
    return Project(baton, config)


@pytest.fixture(scope="module", params=CAMERA_SETTINGS)
def trained(request, baton, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    return train_project(baton, directory, CAMERA_SETTINGS[request.param])


def write_noise_image(path, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (21, 27, 3), np.uint8)
    Image.fromarray(blocks.repeat(5, 0).repeat(5, 1)[:101, :131]).save(path)


def read_gltf_document(path):
    data = path.read_bytes()
    magic, version, file_length, json_length = struct.unpack_from("<4sIII", data)
    assert (magic, version, file_length, json_length % 4) == (b"glTF", 2, len(data), 0)
    return json.loads(data[20 : 20 + json_length])


def project_points(points, perspective):
    """The perspective projection of the glTF specification, to pixels from the top left."""
    assert (perspective["znear"] < -points[:, 2]).all()
    assert (-points[:, 2] < perspective["zfar"]).all()
    tangents = np.tan(perspective["yfov"] / 2) * np.array([perspective["aspectRatio"], -1])
    return (points[:, :2] / tangents / -points[:, 2:] + 1) / 2 * IMAGE_SIZE


@pytest.mark.parametrize("focal_length", [None, 400])
def test_the_glb_projects_onto_the_overlay_and_the_keypoints(trained, tmp_path, focal_length):
    Image.new("RGB", IMAGE_SIZE.tolist()).save(tmp_path / "photo.png")
    arguments = [f"--box={','.join(map(str, box))}" for box in BOXES]
    arguments += [f"--focal-length={focal_length}"] if focal_length else []
    (line,) = trained.predict_images(tmp_path / "out", tmp_path / "photo.png", *arguments)

    document = read_gltf_document(tmp_path / "out" / "photo.glb")
    (camera_node,) = (node for node in document["nodes"] if "camera" in node)
    assert camera_node.keys() == {"name", "camera"}
    perspective = document["cameras"][camera_node["camera"]]["perspective"]
    scene = trimesh.load_scene(tmp_path / "out" / "photo.glb", process=False)
    assert len(scene.geometry) == len(line["people"]) == len(BOXES)

    silhouette = Image.new("1", (IMAGE_SIZE * 4).tolist())
    for index, person in enumerate(line["people"]):
        transform, geometry_name = scene.graph[f"person-{index}"]
        mesh = scene.geometry[geometry_name]
        pixels = project_points(trimesh.transform_points(mesh.vertices, transform), perspective)
        keypoints = np.array(person["keypoints_2d"])
        distances = np.linalg.norm(keypoints[VERTEX_KEYPOINTS, None] - pixels, axis=2)
        assert distances.min(1).max() < 1e-3

        points = np.add(person["keypoints_3d"], person["translation"])
        projected = points[:, :2] / points[:, 2:] * person["focal_length"]
        np.testing.assert_allclose(projected + person["principal_point"], keypoints, atol=1e-3)

        # A positive volume means that the faces point outward.
        recomputed = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
        assert recomputed.volume > 0
        # trimesh weights faces by angle, so exact agreement means that the file has no normals.
        cosines = (mesh.vertex_normals * recomputed.vertex_normals).sum(1)
        assert 0.95 < cosines.mean() < 1 - 1e-6
        for triangle in (pixels[mesh.faces] + 0.5) * 4:
            ImageDraw.Draw(silhouette).polygon(triangle.ravel().tolist(), fill=1)

    expected = np.asarray(silhouette)[2::4, 2::4]
    overlay = np.asarray(Image.open(tmp_path / "out" / "photo-overlay.jpg").convert("L")) > 32
    assert (overlay & expected).sum() / (overlay | expected).sum() > 0.93


def test_the_npz_has_the_frames_in_natural_order(trained, tmp_path):
    box_counts = {"frame1.png": 1, "frame2.png": 2, "frame9.png": 0, "frame10.png": 3}
    (tmp_path / "frames").mkdir()
    paths = [tmp_path / "frames" / name for name in box_counts]
    for seed, path in enumerate(paths):
        write_noise_image(path, seed)
    boxes = {
        name: [[10 + index, 5, 60, 90, 0.75] for index in range(count)]
        for name, count in box_counts.items()
    }
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    arguments = "--boxes", tmp_path / "boxes.json", "--no-pictures"

    lines = trained.predict_images(tmp_path / "out", tmp_path / "frames", *arguments)
    arrays = dict(np.load(tmp_path / "out" / "predictions.npz"))
    assert [line["image"] for line in lines] == list(map(str, paths))
    # A shell's `frames/*` is in lexicographic order.
    trained.predict_images(tmp_path / "glob", *sorted(paths), *arguments)
    for name, values in np.load(tmp_path / "glob" / "predictions.npz").items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, arrays[name], 1e-4, 1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(values, arrays[name], name)

    assert arrays.pop("frame_names").tolist() == list(map(str, paths))
    assert arrays.pop("frame_failed").tolist() == [False] * 4
    assert arrays.pop("frame_index").tolist() == [0, 1, 1, 3, 3, 3]
    assert arrays.pop("person_index").tolist() == [0, 0, 1, 0, 1, 2]
    people = [person for line in lines for person in line["people"]]
    assert arrays.keys() == people[0].keys()
    for name, values in arrays.items():
        expected = np.array([person[name] for person in people], np.float32)
        np.testing.assert_array_equal(values, expected, name, strict=True)
    assert not trimesh.load_scene(tmp_path / "out" / "frame9.glb").geometry


def test_the_onnx_example_gives_the_mesh_of_predict(trained, tmp_path):
    write_noise_image(tmp_path / "photo.png")
    image, model_path = read_image(tmp_path / "photo.png"), tmp_path / "model.onnx"
    result = trained.run_subcommand("export", "--mesh", "--out", model_path)
    assert "license" not in result.error_output
    predictor = MeshPredictor(model_path)

    # The first box is enlarged. The second is reduced, and crosses the image's border.
    for index, (box, focal_length) in enumerate([([40, 30, 61, 58], None), ([70, 9, 140, 99], 90)]):
        arguments = [f"--box={','.join(map(str, box))}"]
        arguments += [f"--focal-length={focal_length}"] if focal_length else []
        output_directory = tmp_path / str(index)
        (line,) = trained.predict_images(output_directory, tmp_path / "photo.png", *arguments)
        expected = trimesh.load_mesh(output_directory / "photo-0.obj", process=False)
        mesh, shifted = (
            predictor.predict_mesh(pixels, box, focal_length)
            for pixels in (image, np.roll(image, 1, axis=1))
        )
        for name, expected_values in [
            ("keypoints_2d", line["people"][0]["keypoints_2d"]),
            ("vertices", expected.vertices * [1, -1, -1]),
        ]:
            error, shifted_error = (
                np.abs(getattr(actual, name) - expected_values).max() for actual in (mesh, shifted)
            )
            print(f"\n{name}: error {error:.1e}, with a shift of one pixel {shifted_error:.1e}")
            assert error < MAX_ERROR_FRACTION * shifted_error
        np.testing.assert_array_equal(mesh.faces, expected.faces)

    script, obj_path = SCRIPTS_DIRECTORY / "onnx_mesh.py", tmp_path / "mesh.obj"
    options = "--box", *map(str, box), "--focal-length", str(focal_length), "--out", obj_path
    run_command([sys.executable, script, model_path, tmp_path / "photo.png", *options])
    written = trimesh.load_mesh(obj_path, process=False)
    np.testing.assert_allclose(written.vertices, mesh.vertices * [1, -1, -1], atol=1e-5)
    np.testing.assert_array_equal(written.faces, expected.faces)


def test_an_exported_smplx_mesh_has_its_pose_correctives(baton, tmp_path):
    vertex_count, rng = 200, np.random.default_rng(0)
    np.savez(
        tmp_path / "body.npz",
        **create_model(0, SMPLX_PARENTS, vertex_count, 10),
        keypoint_vertices=np.arange(11),
        joint_regressor_extra=create_regressor(rng, 19, vertex_count),
    )
    trained = train_project(baton, tmp_path, {"SMPL.MODEL_PATH": "body.npz"})
    result = trained.run_subcommand("export", "--mesh")
    assert "contains the body model body.npz, whose license" in result.error_output

    # Without a box, `predict` takes all pixels of an image of the input size unchanged.
    images = rng.integers(0, 256, (3, 32, 32, 3), np.uint8)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    lines = trained.predict_images(tmp_path / "out", "0.png", "1.png", "2.png", "--no-pictures")
    predictor = MeshPredictor(tmp_path / "tiny.onnx")
    batch = np.array([predictor.normalize_pixels(pixels) for pixels in images], np.float32)

    vertices, keypoints = predictor.session.run(["vertices", "keypoints_3d"], {"images": batch})
    for index, line in enumerate(lines):
        (person,) = line["people"]
        obj_path = tmp_path / "out" / f"{index}-0.obj"
        expected = np.loadtxt(obj_path, usecols=(1, 2, 3), max_rows=vertex_count) * [1, -1, -1]
        np.testing.assert_allclose(vertices[index] + person["translation"], expected, atol=1e-3)
        np.testing.assert_allclose(keypoints[index], person["keypoints_3d"], atol=1e-5)
    assert np.load(tmp_path / "out" / "predictions.npz")["left_hand_pose"].shape == (3, 15, 3)
