"""The source of the HMR heads' random numbers."""

import math

import torch
from torch import Tensor
from torch.nn import functional


class NoiseSource:
    """Uses PyTorch's generator, or consumes the columns of `uniform` `[batch, n]` in order."""

    def __init__(self, training: bool, uniform: Tensor | None) -> None:
        self.training, self.uniform, self.offset = training, uniform, 0

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        if not self.training or probability == 0:
            return x
        if self.uniform is None:
            return functional.dropout(x, probability)
        return x * (self._consume_uniform(x.shape) >= probability) / (1 - probability)

    def sample_normal(self, like: Tensor) -> Tensor:
        if self.uniform is None:
            return torch.randn_like(like)
        first, second = self._consume_uniform(like.shape).flatten(1).chunk(2, dim=1)
        radius, angle = (-2 * (1 - first).log()).sqrt(), math.tau * second
        return torch.cat([radius * angle.cos(), radius * angle.sin()], dim=1).view_as(like)

    def _consume_uniform(self, shape: torch.Size) -> Tensor:
        assert self.uniform is not None
        start, self.offset = self.offset, self.offset + shape[1:].numel()
        return self.uniform[:, start : self.offset].reshape(shape)
