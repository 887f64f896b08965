#!/usr/bin/env python3
"""Predicts the mesh of a person or a right hand with a file of `baton export --mesh`.

It needs only ONNX Runtime, NumPy and, to read the image, Pillow:

    onnx_mesh.py hmr.onnx photo.jpg --box 120 40 310 470 --out photo.obj
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image, ImageOps

Floats = NDArray[np.float64]

MAX_REDUCTION_FACTOR = 16


@dataclass(frozen=True)
class Mesh:
    """3D values are in meters in the image's camera frame: x right, y down and z forward."""

    vertices: Floats  # [vertices, 3]
    faces: NDArray[np.int64]  # [faces, 3]
    keypoints_3d: Floats  # [keypoints, 3]
    keypoints_2d: Floats  # [keypoints, 2], in pixels


def read_image(path: Path) -> NDArray[np.uint8]:
    """Returns upright RGB pixels, [height, width, 3]."""
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def crop_square(
    image: NDArray[np.uint8], center: Floats, side: float, size: int, border: str
) -> Floats:
    """Resamples the square of `side` pixels around `center` to [size, size, 3]."""

    def pad_pixels(pixels: Floats, rows: tuple[int, int], columns: tuple[int, int]) -> Floats:
        widths = rows, columns, (0, 0)
        return np.pad(pixels, widths, "edge") if border == "replicate" else np.pad(pixels, widths)

    pixels, origin, step = image.astype(np.float64), center - side / 2, side / size
    # Antialiasing averages blocks of pixels until the step is below 1.5.
    while (factor := min(int(step + 0.5), MAX_REDUCTION_FACTOR)) > 1:
        pixels = pad_pixels(pixels, (0, -pixels.shape[0] % factor), (0, -pixels.shape[1] % factor))
        blocks = pixels.reshape(len(pixels) // factor, factor, -1, factor, 3)
        pixels = np.floor(blocks.mean((1, 3)) + 0.5)
        origin, step = (origin + 0.5) / factor - 0.5, step / factor

    # Each pass interpolates between rows and transposes, so the first is along y and the second x.
    pixels = pad_pixels(pixels, (1, 1), (1, 1))
    for start in origin[::-1]:
        positions = np.clip(start + step * np.arange(size) + 1, 0, len(pixels) - 1)
        rows = np.minimum(positions.astype(int), len(pixels) - 2)
        weights = (positions - rows)[:, None, None]
        pixels = (pixels[rows] * (1 - weights) + pixels[rows + 1] * weights).swapaxes(0, 1)
    return np.floor(pixels + 0.5)


class MeshPredictor:
    def __init__(self, model_path: Path) -> None:
        self.session = onnxruntime.InferenceSession(model_path)
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        if "faces" not in self.metadata:
            raise ValueError(f"{model_path} has no mesh; write it with `baton export --mesh`")
        self.faces = np.array(json.loads(self.metadata["faces"]), np.int64)
        self.crop = json.loads(self.metadata["crop"])
        self.input_size: int = self.session.get_inputs()[0].shape[-1]
        self.has_full_image_camera = "focal_length" not in self.crop

    def normalize_pixels(self, pixels: Floats) -> Floats:
        """From [size, size, 3] with values up to 255 to the network's [3, size, size]."""
        pixels = pixels / 255
        if json.loads(self.metadata["normalize_per_image"]):
            mean, std = pixels.mean((0, 1)), pixels.std((0, 1)) + 1e-6
        else:
            mean, std = (np.array(json.loads(self.metadata[key])) for key in ("mean", "std"))
        return ((pixels - mean) / std).transpose(2, 0, 1)

    def compute_default_focal_length(self, image_size: Floats) -> float:
        if self.has_full_image_camera:
            return float(np.hypot(*image_size))
        return float(self.crop["focal_length"] / self.input_size * image_size.max())

    def predict_mesh(
        self, image: NDArray[np.uint8], box: Sequence[float], focal_length: float | None = None
    ) -> Mesh:
        """`box` is the tight left, top, right and bottom. It and `focal_length` are in pixels."""
        low, high = np.array(box, np.float64).reshape(2, 2)
        if not (low < high).all():
            raise ValueError(f"box is {box}, expected left < right and top < bottom")
        image_size = np.array(image.shape[1::-1], np.float64)
        if focal_length is None:
            focal_length = self.compute_default_focal_length(image_size)
        box_shape, center = np.array(self.crop["box_shape"]), (low + high) / 2
        side = ((high - low) * self.crop["padding"] * box_shape.max() / box_shape).max()
        center_ray = (center - image_size / 2) / focal_length

        pixels = crop_square(image, center, side, self.input_size, self.crop["border"])
        inputs = {"images": self.normalize_pixels(pixels)}
        if self.has_full_image_camera:
            inputs["box_conditioning"] = np.append(center_ray, side / focal_length)
        batch = {name: values[None].astype(np.float32) for name, values in inputs.items()}
        outputs = self.session.run(["vertices", "keypoints_3d", "camera"], batch)
        vertices, keypoints, (scale, x, y) = (values[0].astype(np.float64) for values in outputs)

        depth = 2 * focal_length / (scale * side)
        translation = np.array([x, y, 0]) + np.append(center_ray, 1) * depth
        keypoints = keypoints + translation
        projected = keypoints[:, :2] / keypoints[:, 2:] * focal_length + image_size / 2
        return Mesh(vertices + translation, self.faces, keypoints, projected)


def write_obj(mesh: Mesh, path: Path) -> None:
    """Writes a new file with y up and z toward the viewer, as `baton predict` does."""
    with path.open("x") as file:
        np.savetxt(file, mesh.vertices * [1, -1, -1], "v %.6f %.6f %.6f")
        np.savetxt(file, mesh.faces + 1, "f %d %d %d")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    edges = "LEFT", "TOP", "RIGHT", "BOTTOM"
    parser.add_argument("--box", type=float, nargs=4, metavar=edges, required=True)
    parser.add_argument("--focal-length", type=float, help="in pixels; EXIF's is not read")
    parser.add_argument("--out", type=Path, default="mesh.obj", help="a new OBJ file")
    arguments = parser.parse_args()
    predictor, image = MeshPredictor(arguments.model), read_image(arguments.image)
    write_obj(predictor.predict_mesh(image, arguments.box, arguments.focal_length), arguments.out)


if __name__ == "__main__":
    main()
