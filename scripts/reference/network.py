"""The base class of every task's model."""

from typing import Self

from safetensors.torch import load_file
from torch import Tensor, nn

from reference.backbone import create_backbone, resolve_weights_path
from reference.config import Config
from reference.fine_tuning import freeze_first_layers


class Network(nn.Module):
    """A backbone. A subclass adds its head, then calls `load_weights`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone, self.feature_count = create_backbone(config)
        self.is_backbone_frozen = config["MODEL.BACKBONE.FREEZE"]
        self.backbone.requires_grad_(not self.is_backbone_frozen)
        self.frozen_modules = freeze_first_layers(config, self.backbone)

    def load_weights(self, config: Config) -> None:
        if weights := config.get("MODEL.WEIGHTS"):
            self.load_state_dict(load_file(resolve_weights_path(weights)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.is_backbone_frozen)
        for module in self.frozen_modules:
            module.eval()
        return self

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and buffers that Baton saves: all but `num_batches_tracked`."""
        state = self.state_dict().items()
        return {k: v.contiguous() for k, v in state if not k.endswith("num_batches_tracked")}
