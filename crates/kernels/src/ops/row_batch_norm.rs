//! Batch norm over the rows of a matrix, as an MLP has it.

use burn::tensor::{Tensor, activation};

use super::Ops;
use crate::autodiff::detach_input;
use crate::batch_norm::BatchNorm;
use crate::{BATCH_NORM_EPSILON, BatchStatistics, RowBatchNormOptions};

impl Ops {
    /// Batch norm over the rows of fp32 `x`, by gamma and beta. Each of this rank's samples has the
    /// same number of rows. `moments` are as in
    /// [`ConvBatchNormWeights`](crate::ConvBatchNormWeights).
    pub fn batch_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        moments: Option<Tensor<2>>,
        options: RowBatchNormOptions,
    ) -> (Tensor<2>, Option<BatchStatistics>) {
        if moments.is_none() && self.options.sync_batch_norm.is_none() {
            let (x, x_input) = detach_input(x.clone());
            let values = weights.clone().map(Tensor::without_autodiff);
            if let Some((fused, statistics)) =
                self.backend.try_batch_norm_rows(&x, &values, &options)
            {
                let [gamma, beta] = weights.map(|weight| detach_input(weight.unsqueeze::<2>()).1);
                return (
                    self.record_fused([x_input, gamma, beta], fused),
                    Some(statistics),
                );
            }
        }
        let RowBatchNormOptions {
            row_mask,
            relu,
            dropout,
        } = options;
        let (y, statistics) = match row_mask {
            Some(mask) if moments.is_none() => {
                let (normalized, statistics) = self.standardize_masked_rows(x, mask);
                let [gamma, beta] = weights.map(Tensor::unsqueeze);
                let y = normalized * gamma + beta;
                (if relu { activation::relu(y) } else { y }, Some(statistics))
            }
            mask => self.normalize_rows(
                mask.into_iter().fold(x, Tensor::mul),
                weights,
                moments,
                relu,
            ),
        };
        (dropout.into_iter().fold(y, Tensor::mul), statistics)
    }

    /// Treats each sample's rows as the pixels of an image.
    fn normalize_rows(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        moments: Option<Tensor<2>>,
        relu: bool,
    ) -> (Tensor<2>, Option<BatchStatistics>) {
        let ((x, x_input), [(gamma, gamma_input), (beta, beta_input)]) =
            (detach_input(x), weights.map(detach_input));
        let ([rows, features], sync) = (x.dims(), self.options.sync_batch_norm);
        let samples = sync.map_or(rows, |sizes| sizes.local);
        let dims = [samples, rows / samples, 1, features];
        let x = x.reshape(dims);
        let norm = BatchNorm {
            backend: self.backend.clone(),
            gamma,
            beta,
            residual: None,
            relu,
            sync,
        };
        let moments = norm.select_moments(&x, moments);
        let (y, statistics, backward) = norm.apply(x.clone(), moments);
        let inputs = [x_input, gamma_input, beta_input];
        let y = self
            .tape
            .record(inputs, y.flatten::<2>(0, 2), move |dy, inputs| {
                let grads = backward(dy.reshape(dims), x);
                inputs.accumulate_gradient(0, grads.x.flatten::<2>(0, 2).into_dispatch());
                inputs.accumulate_gradient(1, grads.gamma.into_dispatch());
                inputs.accumulate_gradient(2, grads.beta.into_dispatch());
            });
        (y, statistics)
    }

    /// Batch norm without weights, over the rows whose `mask` is 1. The other rows become zeros.
    fn standardize_masked_rows(
        &self,
        x: Tensor<2>,
        mask: Tensor<2>,
    ) -> (Tensor<2>, BatchStatistics) {
        let (backend, sync) = (self.backend.clone(), self.options.sync_batch_norm.is_some());
        // The concatenated column sums of `parts`; over all ranks with sync-BN.
        let sum_columns = move |parts: Vec<Tensor<2>>| {
            let local = Tensor::cat(parts, 1).sum_dim(0);
            match sync {
                true => backend.all_reduce(local.flatten(0, 1), false).unsqueeze(),
                false => local,
            }
        };
        let ((x, input), mask) = (detach_input(x), mask.without_autodiff());
        let features = x.dims()[1];
        let first_sums = sum_columns(vec![x.clone() * mask.clone(), mask.clone()]);
        let valid_count = first_sums.clone().narrow(1, features, 1);
        let count = valid_count.clone().clamp_min(1.0);
        let mean = first_sums.narrow(1, 0, features) / count.clone();
        let centered = (x - mean.clone()) * mask.clone();
        let squares = sum_columns(vec![centered.clone().square()]);
        let scale = (squares.clone() / count.clone() + BATCH_NORM_EPSILON)
            .sqrt()
            .recip();
        let y = centered * scale.clone();
        let statistics = BatchStatistics {
            moments: Tensor::cat(
                vec![mean, squares / (valid_count.clone() - 1.0).clamp_min(1.0)],
                0,
            ),
            correction: 1.0,
            is_valid: Some(valid_count.greater_elem(1.5).float().flatten(0, 1)),
        };
        let output = self.tape.record([input], y.clone(), move |dy, inputs| {
            let dy = dy * mask.clone();
            let means = sum_columns(vec![dy.clone(), dy.clone() * y.clone()]) / count;
            let [gradient_mean, projection_mean] =
                [0, features].map(|start| means.clone().narrow(1, start, features));
            inputs.accumulate_gradient(
                0,
                ((dy - gradient_mean * mask - y * projection_mean) * scale).into_dispatch(),
            );
        });
        (output, statistics)
    }
}
