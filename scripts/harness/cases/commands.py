"""Baton's other commands, timed from process start to exit.

All runners get the same arguments, and write the same kinds of files into `out`. The images are
those of the loader cases, tiled to the required size.
"""

import json
import tempfile
from functools import cache
from io import BytesIO
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.case import Case
from harness.cases.loader import FRAME_QUALITY, write_images, write_people
from harness.programs import Baton, write_config

VGA, FULL_HD, TWELVE_MP = (640, 480), (1920, 1080), (4000, 3000)
# A case's image files cycle through this many distinct images.
DISTINCT_IMAGE_COUNT = 8
# SMPL's vertex and face counts, which are ten times those of the built-in body.
SMPL_MESH_SIZE = 6890, 13776

RESNET34 = {"MODEL.BACKBONE.NUM_LAYERS": 34, "MODEL.IMAGE_SIZE": 160, "TRAIN.BATCH_SIZE": 32}
RESNET101 = {"MODEL.BACKBONE.NUM_LAYERS": 101, "MODEL.IMAGE_SIZE": 320, "TRAIN.BATCH_SIZE": 7}
CLASSIFY = {"MODEL.TASK": "classify", "MODEL.CLASSES": [str(label) for label in range(100)]}

COMMAND_ARGUMENTS = {
    "eval": ("--json",),
    "predict": ("images", "--out", "out"),
    "export": ("--out", "out/model.onnx"),
    "check": (),
    "pack": ("--out", "out"),
}


@cache
def _load_source_images() -> list[Image.Image]:
    with tempfile.TemporaryDirectory() as directory:
        paths = write_images(Path(directory))[:DISTINCT_IMAGE_COUNT]
        return [Image.open(path).convert("RGB") for path in paths]


@cache
def _encode_jpegs(size: tuple[int, int]) -> list[bytes]:
    files, image = [BytesIO() for _ in _load_source_images()], Image.new("RGB", size)
    for file, tile in zip(files, _load_source_images(), strict=True):
        for corner in product(range(0, size[0], tile.width), range(0, size[1], tile.height)):
            image.paste(tile, corner)
        image.save(file, "JPEG", quality=FRAME_QUALITY, subsampling="4:2:0")
    return [file.getvalue() for file in files]


def _write_copies(directory: Path, count: int, size: tuple[int, int]) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index:05}.jpg" for index in range(count)]
    for path, jpeg in zip(paths, islice(cycle(_encode_jpegs(size)), count), strict=True):
        path.write_bytes(jpeg)
    return paths


def _write_boxes(path: Path, images: list[Path], size: tuple[int, int], person_count: int) -> None:
    rng = np.random.default_rng(0)
    extents = size[1] * rng.uniform(0.25, 0.8, (len(images), person_count, 1)) * [0.4, 1]
    corners = (size - extents) * rng.random(extents.shape)
    boxes = np.concatenate([corners, corners + extents], axis=2).round().tolist()
    path.write_text(json.dumps({image.name: row for image, row in zip(images, boxes, strict=True)}))


def _write_body(baton: Baton, directory: Path) -> Path:
    """Writes the built-in body, padded to SMPL's size with invisible vertices and faces."""
    path = baton.export_dataset(directory / "exported", train=1, val=1, size=32) / "body.npz"
    with np.load(path) as file:
        body = dict(file)
    for name in ("v_template", "shapedirs", "posedirs", "weights"):
        body[name] = np.resize(body[name], (SMPL_MESH_SIZE[0], *body[name].shape[1:]))
    for name in ("J_regressor", "joint_regressor_extra"):
        body[name] = np.pad(body[name], ((0, 0), (0, SMPL_MESH_SIZE[0] - body[name].shape[1])))
    body["f"] = np.pad(
        body["f"], ((0, SMPL_MESH_SIZE[1] - len(body["f"])), (0, 0)), constant_values=1000
    )
    # Baton skips the corrections if all are zero.
    body["posedirs"] += 1e-5
    np.savez(path, **body)
    return path


def _write_dataset(
    directory: Path, images: list[Path], split: str, is_classification: bool
) -> dict[str, Any]:
    if not is_classification:
        people = write_people(directory, images, (0.4, 1.0))
        return {key.replace("TRAIN", split): value for key, value in people.items()}
    list_file = directory / "list.txt"
    list_file.write_text("".join(f"{path.name} {row % 100}\n" for row, path in enumerate(images)))
    entry = {"TYPE": "ImageList", "DATASET_FILE": list_file, "IMG_DIR": images[0].parent}
    return {f"DATASETS.{split}.BENCH.{key}": value for key, value in entry.items()}


def create_command_case(
    mode: str,
    model: dict[str, Any],
    image_count: int = 0,
    size: tuple[int, int] = VGA,
    person_count: int = 0,
    *extra_arguments: str,
) -> Case:
    """`baton MODE` on `image_count` images of `size`, each with `person_count` boxes."""
    task, needs_checkpoint = model.get("MODEL.TASK", "hmr"), mode not in ("check", "pack")

    def write_case(baton: Baton, directory: Path) -> Path:
        images = _write_copies(directory / "images", max(image_count, 2), size)
        _write_boxes(directory / "boxes.json", images, size, person_count)
        settings = model | _write_dataset(directory, images, "TRAIN", task == "classify")
        if task == "hmr":
            settings["SMPL.MODEL_PATH"] = _write_body(baton, directory)
        config = write_config(directory / "case.toml", settings)
        if needs_checkpoint:
            baton.train(config, "GENERAL.TOTAL_STEPS=1", "TRAIN.BATCH_SIZE=2")
        if mode == "eval":
            write_config(
                config, settings | _write_dataset(directory, images, "VAL", task == "classify")
            )
        return config

    depth, image_size = model["MODEL.BACKBONE.NUM_LAYERS"], model["MODEL.IMAGE_SIZE"]
    parts = [
        f"{task} on ResNet-{depth} at {image_size} px"
        if needs_checkpoint
        else f"person crops at {image_size} px"
    ]
    parts += [f"{image_count} images of {size[0]}x{size[1]}"] if image_count else []
    parts += [f"{person_count} people in each"] if person_count else []
    arguments = (
        *COMMAND_ARGUMENTS[mode],
        *(("--boxes", "boxes.json") if person_count else ()),
        *extra_arguments,
    )
    return Case(", ".join([*parts, *extra_arguments]), mode, write_case, arguments=arguments)


CASES = {
    "eval-small": create_command_case("eval", RESNET34, 10),
    "eval-large": create_command_case("eval", RESNET101, 140, FULL_HD),
    "eval-classify": create_command_case("eval", RESNET34 | CLASSIFY, 1000),
    "predict-small": create_command_case("predict", RESNET34, 4, VGA, 2),
    "predict-large": create_command_case("predict", RESNET34, 48, TWELVE_MP, 4),
    "predict-meshes": create_command_case("predict", RESNET34, 200, FULL_HD, 3, "--no-pictures"),
    "predict-classify": create_command_case("predict", RESNET34 | CLASSIFY, 300, FULL_HD),
    "export-small": create_command_case("export", RESNET34 | CLASSIFY),
    "export-large": create_command_case("export", RESNET101 | CLASSIFY),
    "check-small": create_command_case("check", RESNET34, 10),
    "check-large": create_command_case("check", RESNET101, 1000, FULL_HD),
    "pack-small": create_command_case("pack", RESNET34, 10),
    "pack-large": create_command_case("pack", RESNET101, 500, FULL_HD),
}
