"""Batch norm over a subset of rows, with shapes that do not depend on the subset."""

import torch
from torch import Tensor, nn


class MaskedBatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor, row_mask: Tensor | None = None) -> Tensor:
        """Normalizes `x` `[rows, features]` by the statistics of the rows where `row_mask` is true.

        If it selects no row, the running statistics are unchanged.
        """
        # PyTorch's batch norm saves the running statistics for its backward pass, which fails if a
        # masked call updates them in between. So a compiled step uses the formula below throughout.
        if not self.training or (row_mask is None and not torch.compiler.is_compiling()):
            return super().forward(x)
        if row_mask is None:
            row_mask = x.new_ones(len(x), dtype=torch.bool)
        row_mask, row_count = row_mask[:, None], row_mask.sum().to(x.dtype)
        mean = x.where(row_mask, 0).sum(0) / row_count.clamp(min=1)
        centered = (x - mean).where(row_mask, 0)
        square_sum = centered.square().sum(0)
        with torch.no_grad():
            assert self.running_mean is not None and self.running_var is not None and self.momentum
            momentum = self.momentum * row_count.clamp(max=1)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(square_sum / (row_count - 1).clamp(min=1), momentum)
        variance = square_sum / row_count.clamp(min=1)
        return centered * (variance + self.eps).rsqrt() * self.weight + self.bias
