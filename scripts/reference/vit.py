"""The vision transformer, in timm's and HMR 2.0's implementations, and DINOv2."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reference.config import Config

# Depth, width, heads, and the rate of stochastic depth in HMR 2.0's implementation.
VARIANTS = {
    "small": (12, 384, 6, 0.1),
    "base": (12, 768, 12, 0.3),
    "large": (24, 1024, 16, 0.5),
    "huge": (32, 1280, 16, 0.55),
}


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-5))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(
        self, width: int, head_count: int, drop_rate: float, has_layer_scale: bool, epsilon: float
    ) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, head_count)
        self.norm2 = nn.LayerNorm(width, epsilon)
        self.mlp = Mlp(width)
        self.ls1 = LayerScale(width) if has_layer_scale else nn.Identity()
        self.ls2 = LayerScale(width) if has_layer_scale else nn.Identity()

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is `[batch, 2]`: whether a sample keeps the attention and the MLP branch."""
        x = x + self._apply_drop_path(
            self.ls1(self.attn(self.norm1(x))), None if mask is None else mask[:, 0]
        )
        return x + self._apply_drop_path(
            self.ls2(self.mlp(self.norm2(x))), None if mask is None else mask[:, 1]
        )

    def _apply_drop_path(self, branch: Tensor, mask: Tensor | None) -> Tensor:
        if not (self.training and self.drop_rate):
            return branch
        if mask is None:
            return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_rate)
        return branch * mask[:, None, None] / (1 - self.drop_rate)


class Vit(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()

        def get_option(name: str, default: Any) -> Any:
            value = config.get(f"MODEL.BACKBONE.{name}")
            return default if value is None else value

        is_hmr = config["MODEL.TASK"] == "hmr"
        has_layer_scale = get_option("LAYER_SCALE", False)
        self.register_count = get_option("NUM_REGISTERS", 0)
        epsilon = get_option("NORM_EPSILON", 1e-6)
        is_plain = not (has_layer_scale or self.register_count)
        self.is_timm = get_option("FORM", "hmr2" if is_hmr and is_plain else "timm") == "timm"
        variant = get_option("VARIANT", "huge" if is_hmr else "base")
        depth, width, head_count, rate = VARIANTS[variant]
        depth = get_option("DEPTH", depth)
        width = get_option("EMBED_DIM", width)
        head_count = get_option("NUM_HEADS", head_count)
        rate = get_option("DROP_PATH_RATE", 0.0 if self.is_timm else rate)
        size = [
            config.get(f"MODEL.RESIZE_{axis}") or config["MODEL.IMAGE_SIZE"]
            for axis in ("HEIGHT", "WIDTH")
        ]
        self.feature_count = width
        self.margin = size[1] // 8 if is_hmr and not self.is_timm else 0

        patch_size = config["MODEL.BACKBONE.PATCH_SIZE"]
        projection = nn.Conv2d(3, width, patch_size, patch_size, padding=0 if self.is_timm else 2)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        patch_count = self._embed_patches(torch.zeros(1, 3, *size)).shape[1]
        self.row_count = projection(torch.zeros(1, 3, *size)).shape[2]
        position_count = patch_count if self.register_count else 1 + patch_count
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, position_count, width))
        rates = [rate * index / max(depth - 1, 1) for index in range(depth)]
        self.blocks = nn.ModuleList(
            Block(width, head_count, rate, has_layer_scale, epsilon) for rate in rates
        )
        if self.register_count:
            self.reg_token = nn.Parameter(1e-6 * torch.randn(1, self.register_count, width))
        if self.is_timm:
            self.cls_token = nn.Parameter(1e-6 * torch.randn(1, 1, width))
            self.norm = nn.LayerNorm(width, epsilon)
        else:
            self.last_norm = nn.LayerNorm(width, epsilon)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, drop_path_mask: Tensor | None = None) -> Tensor:
        """One vector for each image: `[batch, features]`.

        `drop_path_mask` is `[batch, depth, 2]`: whether a sample keeps each block's attention and
        MLP branch in training. Without it, PyTorch draws a Bernoulli mask.
        """
        tokens = self._encode_images(images, drop_path_mask)
        return tokens[:, 0] if self.is_timm else tokens.mean(1)

    def forward_tokens(self, images: Tensor, drop_path_mask: Tensor | None = None) -> Tensor:
        """One vector for each patch: `[batch, patches, features]`."""
        tokens = self._encode_images(images, drop_path_mask)
        return tokens[:, 1 + self.register_count :] if self.is_timm else tokens

    def _embed_patches(self, images: Tensor) -> Tensor:
        cropped = images[..., self.margin : images.shape[3] - self.margin]
        return self.patch_embed["proj"](cropped).flatten(2).transpose(1, 2)

    def _encode_images(self, images: Tensor, mask: Tensor | None) -> Tensor:
        x = self._embed_patches(images)
        if self.register_count:
            prefix = torch.cat([self.cls_token, self.reg_token], dim=1).expand(len(x), -1, -1)
            x = torch.cat([prefix, x + self.pos_embed], dim=1)
        elif self.is_timm:
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1) + self.pos_embed
        else:
            x = x + self.pos_embed[:, 1:] + self.pos_embed[:, :1]
        for index, block in enumerate(self.blocks):
            x = block(x, None if mask is None else mask[:, index])
        return self.norm(x) if self.is_timm else self.last_norm(x)
