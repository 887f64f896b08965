"""The loader alone, on person crops. Run these on one core, under `taskset -c 0`.

The images are COCO's if BATON_DATA is set, from its `coco-tiny`, and otherwise random textures.
The reference reads the JPEG files in every case.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.case import Case
from harness.programs import Baton, run_command, write_config

# Together the frames are far larger than a CPU's cache, and the warmup reads each of them.
FRAME_COUNT = 128
FRAME_QUALITY = 92
TILE_SIZE = (480, 360)


def create_texture(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Multi-scale noise whose amplitude decreases with frequency, as in natural images."""
    total = np.full((height, width, 3), 128.0, np.float32)
    for cell in (2, 4, 8, 16, 32, 64):
        shape = (height // cell + 2, width // cell + 2)
        noise = 128 + 32 * rng.normal(size=(*shape, 1)) + 10 * rng.normal(size=(*shape, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
        smooth = np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        total += (smooth - 128) * (cell / 100) ** 0.4
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def write_people(
    directory: Path, images: list[Path], box_height_range: tuple[float, float]
) -> dict[str, Any]:
    """Writes annotations of one person per image, and returns the training set's settings.

    `box_height_range` bounds the side length of a box, as a fraction of the image's height.
    """
    rng = np.random.default_rng(0)
    sizes = np.array([_read_image_size(path) for path in images])
    side_lengths = sizes[:, 1] * rng.uniform(*box_height_range, len(images))
    free_space = (sizes - side_lengths[:, None] * [0.4, 0.8]).clip(0)
    centers = sizes / 2 + free_space * rng.uniform(-0.5, 0.5, sizes.shape)
    offsets = rng.uniform(-1, 1, (len(images), 44, 2)) * [0.2, 0.4]
    points = centers[:, None] + offsets * side_lengths[:, None, None]
    points = np.concatenate([points, np.ones_like(points[..., :1])], axis=2)
    np.savez(
        directory / "people.npz",
        imgname=[path.name for path in images],
        center=centers,
        scale=side_lengths,
        body_keypoints_2d=points[:, :25],
        extra_keypoints_2d=points[:, 25:],
    )
    entry = {
        "TYPE": "ImageDataset",
        "DATASET_FILE": directory / "people.npz",
        "IMG_DIR": images[0].parent,
        "SCALE_UNIT": "pixels",
    }
    return {f"DATASETS.TRAIN.BENCH.{key}": value for key, value in entry.items()}


def _read_image_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size


def write_images(directory: Path) -> list[Path]:
    if data := os.environ.get("BATON_DATA"):
        paths = sorted(Path(data).resolve().glob("coco-tiny/train2017/*.jpg"))
        if not paths:
            raise ValueError(f"BATON_DATA is {data}, which has no coco-tiny/train2017/*.jpg")
        return paths
    print("BATON_DATA is unset: using random textures instead of COCO's images", file=sys.stderr)
    rng = np.random.default_rng(0)
    paths = [directory / f"image-{index}.jpg" for index in range(48)]
    for path in paths:
        # The JPEG settings of COCO's images.
        create_texture(rng, 640, 480).save(path, quality=96, subsampling="4:4:4")
    return paths


def write_frames(directory: Path) -> list[Path]:
    """Writes mosaics of unscaled images, with the JPEG settings of extracted video frames."""
    rng = np.random.default_rng(0)
    images = (Image.open(path).convert("RGB") for path in write_images(directory))
    tiles = [
        image for image in images if image.width >= TILE_SIZE[0] and image.height >= TILE_SIZE[1]
    ]
    paths = [directory / f"frame-{index}.jpg" for index in range(FRAME_COUNT)]
    for path in paths:
        frame = Image.new("RGB", (1920, 1080))
        for y in range(0, frame.height, TILE_SIZE[1]):
            for x in range(0, frame.width, TILE_SIZE[0]):
                frame.paste(tiles[rng.integers(len(tiles))], (x, y))
        frame.save(path, quality=FRAME_QUALITY, subsampling="4:2:0")
    return paths


def _create_loader_case(
    summary: str,
    *,
    frames: bool,
    packed: bool = False,
    in_memory: bool = False,
    photometric: bool = False,
) -> Case:
    def write_case(baton: Baton, directory: Path) -> Path:
        images = (write_frames if frames else write_images)(directory)
        settings = write_people(directory, images, (0.4, 1.0)) | {
            "DATASETS.TRAIN.BENCH.IN_MEMORY": in_memory,
            "DATASETS.CONFIG.USE_ALB": photometric,
            "GENERAL.NUM_WORKERS": 0,
            "TRAIN.BATCH_SIZE": 32,
            "MODEL.IMAGE_SIZE": 224,
            "MODEL.BACKBONE.NUM_LAYERS": 18,
        }
        if packed:
            settings["DATASETS.PACKS"] = directory / "packs"
        config = write_config(directory / "case.toml", settings)
        if packed:
            run_command(baton.create_command(config, subcommand=["pack"]))
        return config

    return Case(summary, "loader", write_case)


CASES = {
    "crops-photos": _create_loader_case(
        "person crops at 224 px from COCO-sized JPEG files", frames=False
    ),
    "crops-photometric": _create_loader_case(
        "the same with CameraHMR's photometric augmentation", frames=False, photometric=True
    ),
    "crops-frames": _create_loader_case("person crops from 1080p JPEG frames", frames=True),
    "crops-pack": _create_loader_case(
        "the same from a pack of those frames", frames=True, packed=True
    ),
    "crops-memory": _create_loader_case(
        "the same with those frames IN_MEMORY", frames=True, in_memory=True
    ),
}
