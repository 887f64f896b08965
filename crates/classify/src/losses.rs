//! Each sample's loss, `[batch, 1]`, from logits and multi-hot labels, both `[batch, classes]`.
//!
//! With label smoothing `e`, the targets are `(1 - e) y + e / classes`, or `(1 - e) y + e / 2` with
//! `MULTI_LABEL`.

use burn::tensor::Tensor;

/// PyTorch's `cross_entropy` with its `label_smoothing`.
pub fn cross_entropy(logits: Tensor<2>, labels: Tensor<2>, smoothing: f64) -> Tensor<2> {
    let targets = labels * (1.0 - smoothing) + smoothing / logits.dims()[1] as f64;
    let shifted = logits.clone() - logits.without_autodiff().max_dim(1);
    shifted.clone().exp().sum_dim(1).log() - (shifted * targets).sum_dim(1)
}

/// PyTorch's `binary_cross_entropy_with_logits`, which is a mean over the classes.
pub fn binary_cross_entropy(logits: Tensor<2>, labels: Tensor<2>, smoothing: f64) -> Tensor<2> {
    let class_count = logits.dims()[1] as f64;
    let targets = labels * (1.0 - smoothing) + smoothing / 2.0;
    // log(1 + e^x), shifted by a constant so that it neither overflows nor is non-differentiable at 0.
    let shift = logits.clone().without_autodiff().clamp_min(0.0);
    let sum = (logits.clone() - shift.clone()).exp() + shift.clone().neg().exp();
    (sum.log() + (shift - logits * targets)).sum_dim(1) / class_count
}
