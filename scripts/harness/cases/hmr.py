"""Human mesh recovery on the built-in body."""

from pathlib import Path
from typing import Any

from harness.case import Case
from harness.programs import SCRIPTS_DIRECTORY, Baton, write_config

# Real images are larger than their crops, and decoding them is most of the cost.
JPEG_SIZE = 512
JPEG_COUNT = 512

RESNET50 = {
    "GENERAL.PIN_MEMORY": True,
    "TRAIN.BATCH_SIZE": 32,
    "MODEL.IMAGE_SIZE": 224,
    "MODEL.BACKBONE.NUM_LAYERS": 50,
}


def create_step_case(summary: str, settings: dict[str, Any]) -> Case:
    """Full steps on one fixed batch of the built-in dataset. `settings` override `RESNET50`."""

    def write_case(baton: Baton, directory: Path) -> Path:
        data = {"DATASETS.TRAIN.BENCH.TYPE": "Synthetic", "DATASETS.TRAIN.BENCH.NUM_SAMPLES": 128}
        config = write_config(directory / "case.toml", RESNET50 | data | settings)
        return _export_synthetic(baton, directory, config)

    return Case(summary, "step", write_case)


def _write_jpeg_case(baton: Baton, directory: Path) -> Path:
    export_directory = directory / "exported"
    baton.export_dataset(export_directory, train=JPEG_COUNT, val=1, size=JPEG_SIZE, format="jpg")
    entry = {
        "TYPE": "ImageDataset",
        "DATASET_FILE": export_directory / "train.npz",
        "IMG_DIR": export_directory / "images",
    }
    data = {f"DATASETS.TRAIN.BENCH.{key}": value for key, value in entry.items()}
    return write_config(directory / "case.toml", RESNET50 | data)


def _write_preset_case(baton: Baton, directory: Path) -> Path:
    return _export_synthetic(baton, directory, SCRIPTS_DIRECTORY.parent / "configs" / "hmr.yaml")


def _export_synthetic(baton: Baton, directory: Path, config: Path) -> Path:
    tree = baton.resolve_config(config)
    baton.export_dataset(
        directory / "exported",
        train=_count_synthetic_samples(tree, "TRAIN"),
        val=_count_synthetic_samples(tree, "VAL"),
        size=tree["MODEL"]["IMAGE_SIZE"],
        focal_length=tree["EXTRA"]["FOCAL_LENGTH"],
        seed=tree["GENERAL"]["SEED"],
        format="jpg",
    )
    return config


def _count_synthetic_samples(tree: dict[str, Any], split: str) -> int:
    entries = tree["DATASETS"][split].items()
    sizes = {name: entry["NUM_SAMPLES"] for name, entry in entries if entry["TYPE"] == "Synthetic"}
    for name, size in sizes.items():
        if size is None:
            raise ValueError(f"set DATASETS.{split}.{name}.NUM_SAMPLES to export the samples")
    return max(sizes.values(), default=1)


CASES = {
    "resnet50": create_step_case(
        "full HMR steps on one fixed batch: ResNet-50, 224 px, batch 32", {}
    ),
    "resnet50-b64": create_step_case("the same at batch 64", {"TRAIN.BATCH_SIZE": 64}),
    "resnet50-jpeg": Case(
        "the same at batch 32, fed from 512 px JPEG files", "train", _write_jpeg_case
    ),
    "job": Case("configs/hmr.yaml from start to end, by wall time", "fit", _write_preset_case),
}
