"""The PyTorch reference of the `detect` task. As in Baton, the loader matches the priors."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, default_collate

from reference.ssd import Ssd
from reference.trainer import Batch, Trainer
from reference.training_context import TrainingContext
from reference.voc import VocDataset

DEFAULT_PRIORS = {"FLIP": True, "CLIP": False, "OFFSET": 0.5}


class DetectTrainer(Trainer):
    def __init__(self, context: TrainingContext, dtype: torch.dtype) -> None:
        config = context.config
        for key, value in config["DETECT.PRIORS"].items():
            if key != "VARIANCE" and value != DEFAULT_PRIORS.get(key):
                raise ValueError(f"the reference does not support DETECT.PRIORS.{key}")
        weights = {"conf": 1.0, "loc": config["DETECT.LOC_WEIGHT"]}
        super().__init__(config, context.execution_mode, context.device, dtype, Ssd, weights)
        self.negative_ratio = config["DETECT.NEG_POS_RATIO"]

    def compute_loss_terms(self, batch: Batch) -> Tensor:
        """MultiBox with masks instead of indexing, so that no shape depends on the data."""
        offsets, logits = self.forward(batch["image"])
        labels, positive = batch["labels"], batch["positive"]
        cross_entropy = functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="none"
        )
        cross_entropy = cross_entropy.view_as(labels)

        order = (
            cross_entropy.detach().masked_fill(positive, -1).argsort(descending=True, stable=True)
        )
        ranks = torch.arange(labels.shape[1], device=labels.device)
        is_hard_negative = ranks < (self.negative_ratio * positive.sum(1, keepdim=True)).floor()
        selected = torch.zeros_like(positive).scatter_(1, order, is_hard_negative) | positive

        if (box_count := offsets.shape[2]) > 1:
            offsets = offsets.take_along_dim(
                labels.clamp(max=box_count - 1)[..., None, None], dim=2
            )
        errors = functional.smooth_l1_loss(offsets.squeeze(2), batch["offsets"], reduction="none")
        sums = torch.stack([(cross_entropy * selected).sum(), (errors * positive[..., None]).sum()])
        return sums / positive.sum().clamp(min=1)


def create_trainer(context: TrainingContext, dtype: torch.dtype) -> Trainer:
    return DetectTrainer(context, dtype)


def create_train_batches(context: TrainingContext) -> Iterator[Batch]:
    dataset, worker_count = VocDataset(context, augment=True), context.config["GENERAL.NUM_WORKERS"]
    loader = DataLoader(
        dataset,
        batch_size=context.config["TRAIN.BATCH_SIZE"],
        sampler=RandomSampler(dataset, num_samples=2**40),
        num_workers=worker_count,
        prefetch_factor=context.config["GENERAL.PREFETCH_FACTOR"] if worker_count else None,
        pin_memory=context.execution_mode.tuned and context.device.type == "cuda",
    )
    return iter(loader)


def create_fixed_batch(context: TrainingContext) -> Batch:
    """Collates the first samples, without augmentation."""
    dataset = VocDataset(context, augment=False)
    batch_size = context.config["TRAIN.BATCH_SIZE"]
    return default_collate([dataset[index % len(dataset)] for index in range(batch_size)])
