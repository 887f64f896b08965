"""The equivalent of `baton export`, for a classifier, with PyTorch's faster exporter."""

from argparse import Namespace
from pathlib import Path

import onnx  # noqa: F401  (or the exporter would import it while it is timed)
import torch
from torch import Tensor, nn

from reference.classify import Classifier
from reference.commands.checkpoint import use_checkpoint_weights
from reference.training_context import TrainingContext


class ClassifierWithSoftmax(Classifier):
    def forward(self, images: Tensor) -> list[Tensor]:
        (logits,) = super().forward(images)
        return [logits, logits.softmax(1)]


def write_onnx(model: nn.Module, size: int, output_names: list[str], file: Path) -> None:
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, size, size),),
        file,
        input_names=["images"],
        output_names=output_names,
        dynamic_axes={"images": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def run_subcommand(context: TrainingContext, arguments: Namespace) -> None:
    with use_checkpoint_weights(context):
        model = ClassifierWithSoftmax(context.config).eval().requires_grad_(False)
    arguments.out.parent.mkdir(exist_ok=True)
    write_onnx(
        model, context.config["MODEL.IMAGE_SIZE"], ["logits", "probabilities"], arguments.out
    )
