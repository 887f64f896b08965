"""Inference with the model alone, as it is deployed."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reference.trainer import Trainer


def create_inference_function(trainer: Trainer) -> Callable[[Tensor], list[Tensor]]:
    """Returns a function from images to host outputs. The trainer cannot train afterwards.

    A tuned execution mode folds batch norms into their convolutions and casts those weights once.
    """
    trainer.model.eval().requires_grad_(False)
    forward = trainer.forward
    if trainer.execution_mode.tuned:
        for module in trainer.model.modules():
            _fold_batch_norms(module)
        for name, module in trainer.model.named_modules():
            # The flow computes in fp32, as Baton's does.
            is_autocast = isinstance(module, nn.Conv2d | nn.Linear) and not name.startswith("flow")
            if is_autocast and trainer.autocast_dtype:
                module.to(trainer.autocast_dtype)
        trainer.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if mode := trainer.execution_mode.inference_compile_mode:
        torch._inductor.config.freezing = True
        forward = torch.compile(forward, mode=mode, dynamic=False)

    @torch.no_grad()
    def run_inference(images: Tensor) -> list[Tensor]:
        return [output.cpu() for output in forward(images.to(trainer.device))]

    return run_inference


def _fold_batch_norms(module: nn.Module) -> None:
    """In all of the reference's models, a convolution's batch norm is declared right after it."""
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())
