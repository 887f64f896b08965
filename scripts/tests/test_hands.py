"""`baton predict` on hands."""

import json

import numpy as np
import trimesh
from PIL import Image, ImageOps

from upstream_runs import Run


def read_mesh(path):
    lines = [line.split() for line in path.read_text().splitlines()]
    return [
        np.array([line[1:] for line in lines if line[0] == line_type], float) for line_type in "vf"
    ]


def test_a_left_hand_is_predicted_as_a_mirrored_right_hand(baton, project, tmp_path):
    run = Run(baton, project, "hamer", tmp_path)
    run.train(1)
    source_image = Image.open(project.directory / "hands" / "images" / "0.jpg")
    width = source_image.width

    def predict_hand(name, image, box, *flags):
        path, output_directory = tmp_path / f"{name}.png", tmp_path / name
        image.save(path)
        arguments = ("--box", ",".join(map(str, box)), "--out", str(output_directory), *flags)
        result = run.run_baton(
            "GENERAL.MIXED_PRECISION=false", str(path), *arguments, subcommand=("predict",)
        )
        assert result.returncode == 0, result.stderr
        (hand,) = json.loads((output_directory / "predictions.jsonl").read_text())["hands"]
        return hand, *read_mesh(output_directory / f"{name}-0.obj")

    # The crop's pixel grid is aligned with the image's grid, so both runs get the same input.
    right, vertices, faces = predict_hand("right", source_image, [11, 21, 43, 53])
    mirrored = (ImageOps.mirror(source_image), [width - 1 - 43, 21, width - 1 - 11, 53])
    left, left_vertices, left_faces = predict_hand("left", *mirrored, "--left")

    assert right["right"] and not left["right"]
    # Upstream's principal point is at width / 2, half a pixel from the flip's axis.
    offset = [1 / (64 * left["camera"][0] / 2), 0, 0]
    left["translation"], left_vertices = np.add(left["translation"], offset), left_vertices + offset
    for field, signs in [
        ("global_orient", [1, -1, -1]),
        ("hand_pose", [1, -1, -1]),
        ("betas", 1),
        ("camera", [1, -1, 1]),
        ("translation", [-1, 1, 1]),
        ("keypoints_3d", [-1, 1, 1]),
    ]:
        np.testing.assert_allclose(left[field], np.multiply(right[field], signs), 1e-3, 1e-3)
    expected = np.multiply(right["keypoints_2d"], [-1, 1]) + np.array([width - 1, 0])
    np.testing.assert_allclose(left["keypoints_2d"], expected, atol=0.1)
    np.testing.assert_allclose(left_vertices, vertices * [-1, 1, 1], 1e-3, 1e-3)
    assert (left_faces == faces[:, ::-1]).all()

    for name in ("left", "right"):
        assert np.load(tmp_path / name / "predictions.npz")["right"].tolist() == [name == "right"]
    scene = trimesh.load_scene(tmp_path / "left" / "left.glb", process=False)
    assert (scene.geometry["hand-0"].faces + 1 == left_faces).all()
