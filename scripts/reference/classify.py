"""The PyTorch reference of the `classify` task.

The plain execution mode loads through Pillow, and the others through torchvision's uint8 tensors.
All return uint8, as Baton's loader does, so neither loader's time includes normalization.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import InterpolationMode, v2

from reference.config import Config
from reference.loader import create_data_loader
from reference.network import Network
from reference.trainer import Batch, Trainer
from reference.training_context import TrainingContext


class Classifier(Network):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config["CLASSIFY.PRETRAINED_HEAD"] or not config["MODEL.CLASSES"]:
            raise ValueError("the reference requires MODEL.CLASSES and no CLASSIFY.PRETRAINED_HEAD")
        self.head_name = "fc" if config["MODEL.BACKBONE.TYPE"] == "resnet" else "head"
        self.add_module(self.head_name, nn.Linear(self.feature_count, len(config["MODEL.CLASSES"])))
        self.load_weights(config)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.get_submodule(self.head_name)(self.backbone(images))]


class ClassifyTrainer(Trainer):
    """A batch's `label` is a class index per image, or with MULTI_LABEL a multi-hot row."""

    def __init__(self, context: TrainingContext, dtype: torch.dtype) -> None:
        config = context.config
        super().__init__(
            config,
            context.execution_mode,
            context.device,
            dtype,
            Classifier,
            {"cross_entropy": 1.0},
        )
        self.multi_label = config["CLASSIFY.MULTI_LABEL"]
        self.smoothing = config["CLASSIFY.LABEL_SMOOTHING"]

    def compute_loss_terms(self, batch: Batch) -> Tensor:
        return self._compute_loss(self._compute_logits(batch["image"]), batch["label"])[None]

    def compute_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        pairs = [(self._compute_logits(batch["image"]), batch["label"]) for batch in batches]
        logits, labels = (torch.cat(column) for column in zip(*pairs, strict=True))
        targets = labels if self.multi_label else functional.one_hot(labels, logits.shape[1])
        is_correct = targets.gather(1, logits.argsort(1, descending=True)).bool()
        scores = logits if self.multi_label else logits.log_softmax(1)
        ranked_targets = targets.gather(0, scores.argsort(0, descending=True)).double()
        precisions = ranked_targets.cumsum(0) / torch.ones_like(ranked_targets).cumsum(0)
        average_precisions = (precisions * ranked_targets).sum(0) / ranked_targets.sum(0)
        return {
            "val/loss": self._compute_loss(logits, labels).item(),
            **{f"val/top{k}": is_correct[:, :k].any(1).double().mean().item() for k in (1, 5)},
            "val/map": average_precisions.nanmean().item(),
        }

    def _compute_logits(self, pixels: Tensor) -> Tensor:
        if self.execution_mode.tuned:
            return self.forward(pixels)[0]
        return self.forward(self._normalize_images(pixels).contiguous())[0]

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.multi_label:
            return functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)
        targets = labels * (1 - self.smoothing) + self.smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, targets)


def _create_transforms(config: Config, split: str, use_tensors: bool) -> list[nn.Module]:
    transform_module, size = v2 if use_tensors else transforms, config["MODEL.IMAGE_SIZE"]
    options = {key: value for key, value in config["CLASSIFY"].items() if value is not None}
    if options["CROP_MODE"] not in ("resized", "center") or config["MODEL.COLOR_FORMAT"] != "rgb":
        raise ValueError("the reference supports only CROP_MODE resized or center, in RGB")
    resampling = InterpolationMode(options.get("RESIZE_FILTER", "bilinear"))
    if split == "TRAIN" and options["CROP_MODE"] == "resized":
        scale = options.get("CROP_SCALE", (0.08, 1))
        ratio = options.get("CROP_RATIO", (3 / 4, 4 / 3))
        operations = [transform_module.RandomResizedCrop(size, scale, ratio, resampling)]
    else:
        shorter_length = int(size / options.get("CENTER_FRACTION", 0.875))
        operations = [
            transform_module.Resize(shorter_length, resampling),
            transform_module.CenterCrop(size),
        ]
    if split == "TRAIN":
        operations.append(transform_module.RandomHorizontalFlip(options.get("FLIP_RATE", 0.5)))
        if "AUTO_AUGMENT" in options:
            policy = transforms.AutoAugmentPolicy(options["AUTO_AUGMENT"])
            interpolation = InterpolationMode(options.get("AUGMENT_INTERPOLATION", "nearest"))
            operations.append(
                transform_module.AutoAugment(policy, interpolation, options.get("AUGMENT_FILL"))
            )
    return operations


class ImageDataset(Dataset):
    """The single ImageFolder or ImageList entry of a split."""

    def __init__(self, context: TrainingContext, split: str) -> None:
        (entry,) = context.config[f"DATASETS.{split}"].values()
        self.config, self.execution_mode = context.config, context.execution_mode
        self.transforms = _create_transforms(context.config, split, self.execution_mode.tuned)
        if entry["TYPE"] == "ImageFolder":
            self.entries = [
                (path, [label]) for path, label in ImageFolder(entry["IMG_DIR"]).samples
            ]
        else:
            lines = Path(entry["DATASET_FILE"]).read_text().splitlines()
            self.entries = [
                (f"{entry['IMG_DIR']}/{name}", [int(label) for label in labels.split(",")])
                for name, labels in (line.rsplit(maxsplit=1) for line in lines)
            ]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Batch:
        path, labels = self.entries[index]
        if self.execution_mode.tuned:
            image = decode_image(path, ImageReadMode.RGB)
        else:
            image = Image.open(path).convert("RGB")
        for operation in self.transforms:
            image = operation(image)
        pixels = image if self.execution_mode.tuned else v2.functional.pil_to_tensor(image)
        return {"image": pixels.permute(1, 2, 0), "label": _encode_label(self.config, labels)}


def _encode_label(config: Config, labels: list[int]) -> Tensor:
    if not config["CLASSIFY.MULTI_LABEL"]:
        return torch.tensor(labels[0])
    return torch.zeros(len(config["MODEL.CLASSES"])).index_fill_(0, torch.tensor(labels), 1)


def create_trainer(context: TrainingContext, dtype: torch.dtype) -> Trainer:
    return ClassifyTrainer(context, dtype)


def create_train_batches(context: TrainingContext) -> Iterator[Batch]:
    images = ImageDataset(context, "TRAIN")
    create_order = torch.randperm if context.config["TRAIN.SHUFFLE"] else torch.arange
    indices = (index for _ in count() for index in create_order(len(images)).tolist())
    return iter(create_data_loader(images, indices, context.device))


def create_fixed_batch(context: TrainingContext) -> Batch:
    """Uses random pixels, which take the same compute time and need no decoding."""
    batch_size, size = context.config["TRAIN.BATCH_SIZE"], context.config["MODEL.IMAGE_SIZE"]
    labels = torch.randint(len(context.config["MODEL.CLASSES"]), (batch_size, 1)).tolist()
    return {
        "image": torch.randint(256, (batch_size, size, size, 3), dtype=torch.uint8),
        "label": torch.stack([_encode_label(context.config, label) for label in labels]),
    }
