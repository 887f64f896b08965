"""Classification. Run the loader's cases on one core, under `taskset -c 0`.

In those, the reference's plain mode uses torchvision's Pillow path, and tuned its tensor path.
"""

from collections.abc import Callable
from pathlib import Path

from harness.case import Case
from harness.cases.loader import write_frames, write_images
from harness.programs import Baton, write_config

RESNET18 = {
    "MODEL.TASK": "classify",
    "MODEL.CLASSES": [str(label) for label in range(1000)],
    "MODEL.IMAGE_SIZE": 224,
    "MODEL.BACKBONE.NUM_LAYERS": 18,
    "TRAIN.BATCH_SIZE": 32,
}


def _create_loader_case(summary: str, write_inputs: Callable[[Path], list[Path]]) -> Case:
    def write_case(_: Baton, directory: Path) -> Path:
        paths, list_file = write_inputs(directory), directory / "train.txt"
        list_file.write_text("".join(f"{path.name} {label}\n" for label, path in enumerate(paths)))
        entry = {"TYPE": "ImageList", "DATASET_FILE": list_file, "IMG_DIR": paths[0].parent}
        data = {f"DATASETS.TRAIN.BENCH.{key}": value for key, value in entry.items()}
        loader_settings = {"CLASSIFY.AUTO_AUGMENT": "imagenet", "GENERAL.NUM_WORKERS": 0}
        return write_config(directory / "case.toml", RESNET18 | data | loader_settings)

    return Case(summary, "loader", write_case)


def _write_step_config(_: Baton, directory: Path) -> Path:
    return write_config(
        directory / "case.toml", RESNET18 | {"DATASETS.TRAIN.BENCH.TYPE": "Synthetic"}
    )


CASES = {
    "classify-photos": _create_loader_case(
        "random resized crop, flip and AutoAugment at 224 px from COCO-sized JPEG files",
        write_images,
    ),
    "classify-frames": _create_loader_case("the same from 1080p JPEG frames", write_frames),
    "classify-step": Case(
        "full steps of ResNet-18 on 1000 classes, 224 px", "step", _write_step_config
    ),
}
