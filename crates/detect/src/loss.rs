//! The MultiBox loss, summed over each image's priors.
//!
//! The gradients are computed manually, since autodiff would store and traverse several more tensors of
//! the size of the logits.

use baton_kernels::Ops;
use burn::tensor::{IndexingUpdateOp, Tensor, activation};

use crate::targets::Targets;

/// A `[batch, priors]` mask of the `count` (`[batch, 1]`) largest values of each row. Ties go to the
/// lower index.
fn compute_top_k_mask(values: Tensor<2>, count: Tensor<2>) -> Tensor<2> {
    let dims = values.dims();
    let kth_index = (count.clone() - 1.0).clamp_min(0.0).int();
    let kth_value = values
        .clone()
        .sort_descending(1)
        .gather(1, kth_index)
        .expand(dims);
    let (above, tied) = (
        values.clone().greater(kth_value.clone()).float(),
        values.equal(kth_value).float(),
    );
    let remaining_count = (count - above.clone().sum_dim(1)).expand(dims);
    above + tied.clone() * tied.cumsum(1).lower_equal(remaining_count).float()
}

/// Returns the cross-entropy over the matched priors and the hard negatives, `[batch, 1]`, and the
/// softmax probabilities, which like `logits` are `[batch, priors * columns]`.
pub fn compute_class_loss(
    ops: &Ops,
    logits: Tensor<2>,
    targets: &Targets,
) -> (Tensor<2>, Tensor<2>) {
    let ([batch, priors], dims) = (targets.match_flags.dims(), logits.dims());
    let rows = logits
        .clone()
        .without_autodiff()
        .reshape([batch * priors, dims[1] / priors]);
    let probabilities = activation::softmax(rows.clone(), 1);
    let target_columns = targets.columns.clone().reshape([batch * priors, 1]).int();
    // The target's probability can underflow to 0, but the maximum cannot.
    let cross_entropy = rows.clone().max_dim(1)
        - rows.gather(1, target_columns.clone())
        - probabilities.clone().max_dim(1).log();
    let cross_entropy = cross_entropy.reshape([batch, priors]);

    let negative_losses = cross_entropy
        .clone()
        .mask_fill(targets.match_flags.clone().not_equal_elem(0.0), -1.0);
    let selection_mask = compute_top_k_mask(negative_losses, targets.negative_count.clone())
        + targets.match_flags.clone().clamp_min(0.0);
    let (value, saved_probabilities) = (
        (cross_entropy * selection_mask.clone()).sum_dim(1),
        probabilities.clone(),
    );
    let loss = ops.with_gradient(logits, value, move |dy| {
        let weights = (selection_mask * dy).reshape([batch * priors, 1]);
        (saved_probabilities * weights.clone())
            .scatter(1, target_columns, weights.neg(), IndexingUpdateOp::Add)
            .reshape(dims)
    });
    (loss, probabilities.reshape(dims))
}

/// Smooth L1 over the matched priors, `[batch, 1]`. `offsets` is `[batch, priors * boxes per prior * 4]`.
pub fn compute_box_loss(ops: &Ops, mut offsets: Tensor<2>, targets: &Targets) -> Tensor<2> {
    let [batch, priors] = targets.match_flags.dims();
    let (row_count, boxes_per_prior) = (batch * priors, offsets.dims()[1] / (priors * 4));
    if boxes_per_prior > 1 {
        // A background without a label has no box. Its loss is masked, so any valid index works.
        let box_index = targets
            .columns
            .clone()
            .clamp_max((boxes_per_prior - 1) as f32)
            .int();
        let box_index = box_index.reshape([row_count, 1, 1]).repeat_dim(2, 4);
        offsets = offsets
            .reshape([row_count, boxes_per_prior, 4])
            .gather(1, box_index)
            .reshape([batch, priors * 4]);
    }
    let matched = targets
        .match_flags
        .clone()
        .clamp_min(0.0)
        .reshape([row_count, 1]);
    let errors = (offsets.clone().without_autodiff() - targets.offsets.clone())
        .reshape([row_count, 4])
        * matched;
    let errors = errors.reshape([batch, priors * 4]);
    let slope = errors.clone().clamp(-1.0, 1.0);
    let value = ((errors - slope.clone() * 0.5) * slope.clone()).sum_dim(1);
    ops.with_gradient(offsets, value, |dy| slope * dy)
}
