"""The equivalent of `baton predict`, for bodies in given boxes and for classification.

It does less than Baton in two respects, since no fast library is available: a person's crop is not
antialiased, and a mesh is drawn flat, without a depth buffer.
"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from reference.augment import View
from reference.body import KeypointBody, MeshBody, read_body_model
from reference.commands import create_thread_pool
from reference.commands.checkpoint import use_checkpoint_weights
from reference.commands.jpeg import encode_jpeg
from reference.geometry import convert_6d_to_matrix, project_points
from reference.inference import create_inference_function
from reference.training_context import TrainingContext

JPEG_QUALITY = 75
BOX_PADDING = 1.2
SHADE_COUNT = 16
MESH_BGR = np.array([245, 210, 190])

# An image's JSON fields, and its output files by file name suffix.
PredictionResult = tuple[dict[str, Any], dict[str, bytes]]


class ClassificationPredictor:
    def __init__(self, context: TrainingContext, arguments: Namespace) -> None:
        self.size = context.config["MODEL.IMAGE_SIZE"]
        self.class_names = context.config["MODEL.CLASSES"]
        self.center_fraction = context.config.get("CLASSIFY.CENTER_FRACTION") or 0.875
        self.draws_overlay = not arguments.no_visualizations

    def preprocess_image(self, _: Path, image: np.ndarray) -> list[np.ndarray]:
        side_length = round(min(image.shape[:2]) * self.center_fraction)
        top, left = ((length - side_length) // 2 for length in image.shape[:2])
        center_crop = image[top : top + side_length, left : left + side_length]
        return [cv2.resize(center_crop, (self.size, self.size), interpolation=cv2.INTER_AREA)]

    def postprocess_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        return list(outputs[0].softmax(1).topk(5))

    def format_result(
        self, _: Path, image: np.ndarray, rows: list[list[np.ndarray]]
    ) -> PredictionResult:
        top = [
            {"class": label, "label": self.class_names[label], "probability": probability}
            for probability, label in zip(*(column.tolist() for column in rows[0]), strict=True)
        ]
        for line, entry in enumerate(reversed(top) if self.draws_overlay else ()):
            caption = f"{entry['probability']:.2f} {entry['label']}"
            baseline_y = len(image) - 10 * line
            cv2.putText(
                image, caption, (0, baseline_y), cv2.FONT_HERSHEY_PLAIN, 0.8, (255, 255, 255)
            )
        return {"labels": [top[0]["label"]], "top": top}, {}


class HmrPredictor:
    def __init__(self, context: TrainingContext, arguments: Namespace) -> None:
        self.size = context.config["MODEL.IMAGE_SIZE"]
        self.focal_length = context.config["EXTRA.FOCAL_LENGTH"]
        self.boxes = json.loads(arguments.boxes.read_text())
        self.draws_overlay = not arguments.no_visualizations
        arrays = read_body_model(Path(context.config["SMPL.MODEL_PATH"]))
        self.mesh, self.faces = MeshBody(arrays, torch.float32), arrays["f"].astype(int)
        self.keypoints = KeypointBody(arrays, torch.float32)
        faces = "f %d %d %d\n" * len(self.faces) % tuple((self.faces + 1).ravel().tolist())
        self.obj_template = "v %.6f %.6f %.6f\n" * len(arrays["v_template"]), faces

    def preprocess_image(self, path: Path, image: np.ndarray) -> list[np.ndarray]:
        views = (View(center, side_length) for center, side_length in self._get_crop_squares(path))
        return [
            cv2.warpAffine(image, view.get_affine_matrix(self.size), (self.size,) * 2)
            for view in views
        ]

    def postprocess_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        poses, betas, camera = outputs
        rotations = convert_6d_to_matrix(poses[:, 0].unflatten(1, (-1, 6)))
        vertices = self.mesh.compute_mesh(rotations, betas)[0]
        keypoints = self.keypoints(rotations, betas)
        crop_keypoints = project_points(keypoints, camera, self.focal_length, self.size)
        return [rotations, betas, camera, vertices, keypoints, crop_keypoints]

    def format_result(
        self, path: Path, image: np.ndarray, rows: list[list[np.ndarray]]
    ) -> PredictionResult:
        image_center = np.array(image.shape[1::-1]) / 2
        focal_length, people, files = self.focal_length / self.size * max(image.shape), [], {}
        for index, ((center, side_length), row) in enumerate(
            zip(self._get_crop_squares(path), rows, strict=True)
        ):
            rotations, betas, camera, vertices, keypoints, crop_keypoints = row
            offset = np.append(center - image_center, focal_length) * 2 / side_length / camera[0]
            translation = np.array([*camera[1:], 0]) + offset
            pose = [cv2.Rodrigues(matrix)[0].ravel().tolist() for matrix in rotations]
            points = keypoints + translation
            pixels = focal_length * points[:, :2] / points[:, 2:] + image_center
            people.append(
                {
                    "box": self.boxes[path.name][index],
                    "global_orient": pose[0],
                    "body_pose": pose[1:],
                    "betas": betas.tolist(),
                    "camera": camera.tolist(),
                    "translation": translation.tolist(),
                    "focal_length": focal_length,
                    "principal_point": image_center.tolist(),
                    "keypoints_3d": keypoints.tolist(),
                    "keypoints_2d": pixels.tolist(),
                    "crop_camera_keypoints_2d": (crop_keypoints * side_length + center).tolist(),
                }
            )
            camera_vertices = vertices + translation
            text = (
                self.obj_template[0] % tuple((camera_vertices * [1, -1, -1]).ravel().tolist())
                + self.obj_template[1]
            )
            files[f"-{index}.obj"] = text.encode()
            if self.draws_overlay:
                self._draw_mesh(
                    image,
                    camera_vertices,
                    focal_length * camera_vertices[:, :2] / camera_vertices[:, 2:] + image_center,
                )
        return {"people": people}, files

    def _get_crop_squares(self, path: Path) -> list[tuple[np.ndarray, float]]:
        corners = np.reshape(self.boxes[path.name], (-1, 2, 2))
        return [((low + high) / 2, BOX_PADDING * max(high - low)) for low, high in corners]

    def _draw_mesh(self, image: np.ndarray, vertices: np.ndarray, pixels: np.ndarray) -> None:
        a, b, c = vertices[self.faces.T]
        normals = np.cross(b - a, c - a)
        facing = -normals[:, 2] / np.linalg.norm(normals, axis=1).clip(1e-12)
        shades, triangles = np.ceil(facing * SHADE_COUNT), pixels.astype(np.int32)[self.faces]
        for shade in np.unique(shades[shades > 0]):
            color = MESH_BGR * (0.3 + 0.7 * shade / SHADE_COUNT)
            cv2.fillPoly(image, list(triangles[shades == shade]), color.tolist())


@torch.no_grad()
def run_subcommand(context: TrainingContext, arguments: Namespace) -> None:
    is_hmr = context.config["MODEL.TASK"] == "hmr"
    predictor = (HmrPredictor if is_hmr else ClassificationPredictor)(context, arguments)
    with use_checkpoint_weights(context):
        trainer = context.create_trainer()
    infer, batch_size = create_inference_function(trainer), context.config["TRAIN.BATCH_SIZE"]

    def load_image(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
        image = cv2.imread(str(path))
        assert image is not None
        return image, [
            cv2.cvtColor(view, cv2.COLOR_BGR2RGB)
            for view in predictor.preprocess_image(path, image)
        ]

    def run_model(pixels: Tensor) -> list[Tensor]:
        inputs = (
            pixels
            if context.execution_mode.tuned
            else trainer._normalize_images(pixels.to(context.device))
        )
        return predictor.postprocess_outputs(infer(inputs.contiguous()))

    def write_result(path: Path, image: np.ndarray, rows: list[list[np.ndarray]]) -> str:
        fields, files = predictor.format_result(path, image, rows)
        if predictor.draws_overlay:
            files["-overlay.jpg"] = encode_jpeg(image, JPEG_QUALITY)
        names = [path.stem + suffix for suffix in files]
        for name, content in zip(names, files.values(), strict=True):
            (arguments.out / name).write_bytes(content)
        return json.dumps({"image": str(path), **fields, "files": names}) + "\n"

    arguments.out.mkdir()
    all_paths = sorted(arguments.image_directory.iterdir())
    with (
        create_thread_pool() as pool,
        (arguments.out / "predictions.jsonl").open("w") as output_file,
    ):
        for start in range(0, len(all_paths), batch_size):
            paths = all_paths[start : start + batch_size]
            images, views = zip(*pool.map(load_image, paths), strict=True)
            pixels = torch.from_numpy(np.concatenate(views))
            parts = zip(*map(run_model, pixels.split(batch_size)), strict=True)
            rows = map(list, zip(*(torch.cat(part).numpy() for part in parts), strict=True))
            rows_per_image = [[next(rows) for _ in image_views] for image_views in views]
            output_file.writelines(pool.map(write_result, paths, images, rows_per_image))
