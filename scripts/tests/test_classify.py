"""The classify task's losses, gradients and metrics against PyTorch, and its weights in timm."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from harness.programs import write_config
from parity import read_run
from reference.classify import Classifier, ImageDataset, create_train_batches
from reference.config import Config
from reference.execution_modes import EXECUTION_MODES
from reference.loader import create_data_loader
from reference.training_context import TrainingContext

CLASS_COUNT, IMAGE_SIZE, IMAGE_COUNT = 9, 48, 29


def write_dataset(directory, max_label_count):
    """Writes images that need no resizing, and returns the settings of one SGD step.

    After that step the momentum buffers equal the gradients.
    """
    rng = np.random.default_rng(0)
    with (directory / "list.txt").open("w") as list_file:
        for row in range(IMAGE_COUNT):
            coarse = Image.fromarray(rng.integers(0, 200, (3, 3, 3), dtype=np.uint8))
            smooth = np.asarray(coarse.resize((IMAGE_SIZE, IMAGE_SIZE)), np.uint8).clip(0, 200)
            noise = rng.integers(0, 56, smooth.shape, dtype=np.uint8)
            Image.fromarray(smooth + noise).save(directory / f"{row}.png")
            # The last class has no sample, and so no average precision.
            labels = rng.choice(CLASS_COUNT - 1, 1 + row % max_label_count, replace=False)
            print(f"{row}.png", ",".join(map(str, labels)), file=list_file)
    entry = {"TYPE": "ImageList", "DATASET_FILE": directory / "list.txt", "IMG_DIR": directory}
    return {
        **{f"DATASETS.{s}.LIST.{k}": v for s in ("TRAIN", "VAL") for k, v in entry.items()},
        "GENERAL.CHECKPOINT_DIR": directory / "checkpoints",
        "GENERAL.SUMMARY_DIR": directory / "summaries",
        "GENERAL.MIXED_PRECISION": False,
        "GENERAL.TOTAL_STEPS": 1,
        "GENERAL.NUM_WORKERS": 0,
        "TRAIN.BATCH_SIZE": 8,
        "TRAIN.SHUFFLE": False,
        "TRAIN.OPTIMIZER": "sgd",
        "TRAIN.WEIGHT_DECAY": 0,
        "MODEL.TASK": "classify",
        "MODEL.CLASSES": list("abcdefghi"),
        "MODEL.IMAGE_SIZE": IMAGE_SIZE,
        "MODEL.BACKBONE.NUM_LAYERS": 18,
        "CLASSIFY.MULTI_LABEL": max_label_count > 1,
        "CLASSIFY.CROP_MODE": "center",
        "CLASSIFY.CENTER_FRACTION": 1,
        "CLASSIFY.FLIP_RATE": 0,
    }


def create_reference_context(baton, file):
    return TrainingContext(
        Config(baton.resolve_config(file)), EXECUTION_MODES["plain"], torch.device("cpu")
    )


def assert_classifier_parity(baton, max_label_count, smoothing, tmp_path):
    settings = write_dataset(tmp_path, max_label_count) | {"CLASSIFY.LABEL_SMOOTHING": smoothing}
    file, weights = write_config(tmp_path / "run.toml", settings), tmp_path / "start.safetensors"
    torch.manual_seed(0)
    model = Classifier(create_reference_context(baton, file).config)
    with torch.no_grad():
        for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1.2)
    save_file(model.get_checkpoint_tensors(), weights)
    baton.train(write_config(file, settings | {"MODEL.WEIGHTS": weights}))
    actual, context = read_run(tmp_path), create_reference_context(baton, file)

    trainer = context.create_trainer(torch.float64)
    metrics = trainer.validate(
        create_data_loader(ImageDataset(context, "VAL"), range(IMAGE_COUNT), context.device)
    )
    assert {tag: actual["step 0"][tag].item() for tag in metrics} == pytest.approx(metrics, 2e-5)
    logged = trainer.train_step(create_train_batches(context), context.config["TRAIN.LR"], log=True)
    for tag in ("train/loss", "train/cross_entropy"):
        assert actual["step 1"][tag].item() == pytest.approx(logged[tag], 2e-5)
    for name, expected in trainer.get_optimizer_tensors().items():
        error = (actual["optimizer"][name] - expected).norm() / expected.norm()
        # Rounding can flip the sign of a ReLU's input.
        assert error < (1e-2 if name.startswith("backbone.") else 2e-5), name


@pytest.mark.parametrize(("max_label_count", "smoothing"), [(1, 0), (1, 0.2), (3, 0), (3, 0.2)])
def test_losses_gradients_and_metrics_match_pytorch(baton, max_label_count, smoothing, tmp_path):
    assert_classifier_parity(baton, max_label_count, smoothing, tmp_path)


@pytest.mark.parametrize("loads_head", [False, True])
def test_classifier_weights_round_trip_with_timm(baton, loads_head, tmp_path):
    torch.manual_seed(0)
    source = timm.create_model("resnet18", num_classes=CLASS_COUNT if loads_head else 1000)
    save_file(source.state_dict(), weights := tmp_path / "timm.safetensors")
    settings = write_dataset(tmp_path, 1) | {
        "MODEL.BACKBONE.PRETRAINED_WEIGHTS": weights,
        "MODEL.BACKBONE.FREEZE": True,
        "CLASSIFY.PRETRAINED_HEAD": loads_head,
        "TRAIN.LR": 0,
    }
    baton.train(file := write_config(tmp_path / "run.toml", settings))
    run, model = read_run(tmp_path), timm.create_model("resnet18", num_classes=CLASS_COUNT).eval()
    model.load_state_dict({k.removeprefix("backbone."): v for k, v in run["model"].items()})
    assert torch.equal(model.conv1.weight, source.conv1.weight)
    assert torch.equal(model.fc.weight, source.fc.weight) == loads_head

    context = create_reference_context(baton, file)
    batch = torch.utils.data.default_collate(
        [ImageDataset(context, "VAL")[row] for row in range(IMAGE_COUNT)]
    )
    mean, std = (torch.tensor(context.config[f"MODEL.IMAGE_{key}"]) for key in ("MEAN", "STD"))
    logits = model(((batch["image"] / 255 - mean) / std).permute(0, 3, 1, 2))
    loss = torch.nn.functional.cross_entropy(logits, batch["label"])
    assert run["step 0"]["val/loss"].item() == pytest.approx(loss.item(), 2e-5)
