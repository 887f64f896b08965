"""Each parameter's learning-rate multiplier and weight decay, and the frozen layers."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from reference.config import Config

BLOCK_PATTERN = re.compile(r"blocks\.\d+|layer\d\.\d+")
FINAL_NORM_NAMES = ("norm", "last_norm")
EMBEDDING_NAMES = ("cls_token", "reg_token", "pos_embed", "pos_embedding")


def _list_block_names(backbone: nn.Module) -> list[str]:
    return [name for name, _ in backbone.named_modules() if BLOCK_PATTERN.fullmatch(name)]


def _get_layer_index(name: str, block_names: list[str]) -> int:
    """Returns 0 for the stem and counts blocks from 1. The final norm is in the last block."""
    if name.split(".")[0] in FINAL_NORM_NAMES:
        return len(block_names)
    match = BLOCK_PATTERN.match(name)
    return block_names.index(match[0]) + 1 if match else 0


def freeze_first_layers(config: Config, backbone: nn.Module) -> list[nn.Module]:
    """Applies FREEZE_BLOCKS or FROZEN_STAGES. Returns the modules that stay in evaluation mode."""
    block_names = _list_block_names(backbone)
    block_count = config["MODEL.BACKBONE.FREEZE_BLOCKS"]
    stage_count = config["MODEL.BACKBONE.FROZEN_STAGES"]
    if stage_count >= 0 and config["MODEL.BACKBONE.TYPE"] == "vit":
        block_count = stage_count
    elif stage_count >= 0:
        block_count = sum(int(name[len("layer")]) <= stage_count for name in block_names)
    elif not block_count:
        return []
    for name, parameter in backbone.named_parameters():
        if _get_layer_index(name, block_names) <= block_count:
            parameter.requires_grad_(False)
    return [
        module
        for module in backbone.modules()
        if not any(parameter.requires_grad for parameter in module.parameters())
    ]


def _has_weight_decay(config: Config, model: nn.Module, name: str) -> bool:
    module_name, _, local_name = name.rpartition(".")
    siblings = model.get_submodule(module_name).parameters(recurse=False)
    kinds = {
        "biases": local_name == "bias",
        "norms": all(parameter.ndim <= 1 for parameter in siblings),
        "embeddings": local_name in EMBEDDING_NAMES,
    }
    items = config["TRAIN.NO_WEIGHT_DECAY"]
    return not any(kinds.get(item, fnmatchcase(name, item)) for item in items)


def list_parameter_groups(
    config: Config, model: nn.Module, names: list[str]
) -> list[dict[str, Any]]:
    """Returns `torch.optim`'s groups for the parameters `names`, with timm's `lr_scale`."""
    block_names = _list_block_names(model.get_submodule("backbone"))
    parameters_by_options: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name in names:
        lr_scale = 1.0
        if name.startswith("backbone."):
            layer_index = _get_layer_index(name.removeprefix("backbone."), block_names)
            lr_scale = config["TRAIN.LAYER_DECAY"] ** (len(block_names) + 1 - layer_index)
            lr_scale *= config["TRAIN.BACKBONE_LR_MULTIPLIER"]
        weight_decay = config["TRAIN.WEIGHT_DECAY"] * _has_weight_decay(config, model, name)
        parameters = parameters_by_options.setdefault((lr_scale, weight_decay), [])
        parameters.append(model.get_parameter(name))
    return [
        {"params": parameters, "lr_scale": lr_scale, "weight_decay": weight_decay}
        for (lr_scale, weight_decay), parameters in parameters_by_options.items()
    ]
