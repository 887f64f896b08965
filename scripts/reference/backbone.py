"""The image encoders, under the tensor names of Baton's checkpoints."""

from pathlib import Path

import torchvision
from safetensors.torch import load_file
from torch import nn

from reference.config import Config
from reference.vit import Vit


def create_backbone(config: Config) -> tuple[nn.Module, int]:
    """Returns the initialized encoder, which outputs `[batch, feature_count]`, and that count."""
    if config["MODEL.BACKBONE.TYPE"] == "vit":
        backbone = Vit(config)
        feature_count = backbone.feature_count
    else:
        # torchvision's ResNet is timm's under the same names, and is installed wherever torch is.
        name = f"resnet{config['MODEL.BACKBONE.NUM_LAYERS']}"
        backbone = torchvision.models.get_model(name, zero_init_residual=True)
        feature_count, backbone.fc = backbone.fc.in_features, nn.Identity()
    weights = config.get("MODEL.BACKBONE.PRETRAINED_WEIGHTS")
    if weights and not config.get("MODEL.WEIGHTS"):
        tensors = load_file(resolve_weights_path(weights))
        backbone.load_state_dict(
            {k: v for k, v in tensors.items() if k.split(".")[0] not in ("fc", "head")}
        )
    return backbone, feature_count


def resolve_weights_path(location: str) -> Path:
    """Returns the local file for a path or an `hf://owner/model` URI, downloading it if needed."""
    if not location.startswith("hf://"):
        return Path(location)
    from huggingface_hub import constants, hf_hub_download

    # httpcore2 overflows on a timeout of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
    return Path(hf_hub_download(location.removeprefix("hf://"), "model.safetensors"))
