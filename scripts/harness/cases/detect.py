"""SSD at 300 px with VOC's 21 labels."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.case import Case
from harness.programs import Baton, write_config


def write_voc(
    directory: Path, image_count: int, size: tuple[int, int], class_count: int, extension: str
) -> dict[str, Any]:
    """Writes noisy images of (width, height) with up to five boxes. Returns the settings."""
    rng = np.random.default_rng(0)
    for name in ("JPEGImages", "Annotations"):
        (directory / name).mkdir()
    for index in range(image_count):
        coarse = Image.fromarray(rng.integers(0, 200, (6, 6, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
        image = Image.fromarray(smooth + rng.integers(0, 30, smooth.shape, dtype=np.uint8))
        image.save(directory / "JPEGImages" / f"{index:04}.{extension}")
        objects = ""
        for _ in range(index % 6):
            extent = rng.uniform(0.1, 0.8, 2) * size
            corner = rng.uniform(1, size - extent)
            edges = zip(("xmin", "ymin", "xmax", "ymax"), (*corner, *corner + extent), strict=True)
            box = "".join(f"<{name}>{round(edge)}</{name}>" for name, edge in edges)
            name = f"<name>c{rng.integers(class_count)}</name>"
            objects += f"<object>{name}<bndbox>{box}</bndbox></object>"
        text = f"<annotation>{objects}</annotation>"
        (directory / "Annotations" / f"{index:04}.xml").write_text(text)
    return {
        "MODEL.TASK": "detect",
        "MODEL.CLASSES": [f"c{label}" for label in range(class_count)],
        "DATASETS.TRAIN.VOC.TYPE": "Voc",
        "DATASETS.TRAIN.VOC.IMG_DIR": directory,
    }


def _create_ssd_case(depth: int, mode: str, summary: str) -> Case:
    def write_case(_: Baton, directory: Path) -> Path:
        settings = {
            "GENERAL.PIN_MEMORY": True,
            "TRAIN.BATCH_SIZE": 32,
            "MODEL.IMAGE_SIZE": 300,
            "MODEL.BACKBONE.NUM_LAYERS": depth,
        }
        data = write_voc(directory, 96, (500, 375), 20, "jpg")
        return write_config(directory / "case.toml", settings | data)

    return Case(summary, mode, write_case)


CASES = {
    "ssd-resnet18": _create_ssd_case(
        18, "step", "full SSD steps: ResNet-18, 300 px, 21 labels, batch 32"
    ),
    "ssd-resnet50": _create_ssd_case(50, "step", "the same on ResNet-50"),
    "ssd-jpeg": _create_ssd_case(
        18, "train", "ssd-resnet18, with decoding, augmentation and matching"
    ),
}
