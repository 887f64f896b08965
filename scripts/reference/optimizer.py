"""The optimizers of the PyTorch reference."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from reference.config import Config
from reference.execution_modes import ExecutionMode


def create_optimizer(
    config: Config, groups: list[dict[str, Any]], execution_mode: ExecutionMode
) -> Optimizer:
    """With `captures_step`, the learning rates are tensors and the state is preallocated."""
    for group in groups:
        group["lr"] = float(config["TRAIN.LR"] * group["lr_scale"])
        if execution_mode.captures_step:
            # A CUDA graph would keep the value that a float had during capture.
            group["lr"] = torch.tensor(group["lr"], device=group["params"][0].device)
    options: dict[str, Any] = {"fused": True if execution_mode.tuned else None}
    optimizer: Optimizer
    match config["TRAIN.OPTIMIZER"]:
        case "adamw":
            options["betas"] = tuple(map(float, config["TRAIN.ADAM_BETAS"]))
            options["eps"] = config["TRAIN.ADAM_EPSILON"]
            optimizer = AdamW(groups, capturable=execution_mode.captures_step, **options)
        case "sgd":
            momentum, nesterov = config["TRAIN.MOMENTUM"], config["TRAIN.NESTEROV"]
            optimizer = SGD(groups, momentum=momentum, nesterov=nesterov, **options)
        case other:
            raise ValueError(f"the reference does not support TRAIN.OPTIMIZER {other}")
    if execution_mode.captures_step:
        _allocate_state(optimizer)
    return optimizer


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(learning_rate * group["lr_scale"])
        else:
            group["lr"] = learning_rate * group["lr_scale"]


def _allocate_state(optimizer: Optimizer) -> None:
    """Allocates the state before any activation.

    The first update would allocate it inside the allocator segments that the activations have
    freed, and those segments could then not be released before capture.
    """
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if isinstance(optimizer, AdamW):
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        elif optimizer.defaults["momentum"]:
            optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
