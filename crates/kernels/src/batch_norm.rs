//! Batch norm's forward and backward pass, from a backend's stages, on one rank or over all.

use std::sync::Arc;

use burn::tensor::Tensor;

use crate::{Backend, BatchNormParameters, Window, portable};

/// The sizes of a micro-batch that all ranks share, in samples.
#[derive(Debug, Clone, Copy)]
pub struct BatchSizes {
    /// The size on this rank.
    pub local: usize,
    /// The total over all ranks.
    pub global: usize,
}

/// The statistics that a batch norm computed from the batch.
#[derive(Debug, Clone)]
pub struct BatchStatistics {
    /// `[2, channels]`: the mean, then the variance.
    pub moments: Tensor<2>,
    /// The factor that makes that variance unbiased.
    pub correction: f32,
    /// `[1]`: 0 if a mask left fewer than the two rows that a variance needs, else 1.
    pub is_valid: Option<Tensor<1>>,
}

/// The options of [`Ops::batch_norm`](crate::Ops::batch_norm).
#[derive(Debug, Clone, Default)]
pub struct RowBatchNormOptions {
    /// `[rows, 1]`: 1 for the rows that count in the statistics, else 0. The other rows' outputs
    /// are finite, and have no meaning. Selecting rows instead would make shapes depend on values.
    pub row_mask: Option<Tensor<2>>,
    /// Whether a ReLU follows the norm.
    pub relu: bool,
    /// `[rows, features]`: dropout's scaled mask, which is applied last.
    pub dropout: Option<Tensor<2>>,
}

/// The source of a batch norm's mean and variance.
pub enum Moments {
    /// The running statistics.
    Running(Tensor<2>),
    /// The current batch's statistics.
    Batch(Tensor<2>),
}

/// The gradients of a batch norm's inputs.
pub struct BatchNormGradients {
    pub x: Tensor<4>,
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
    /// Has no meaning if there was no residual.
    pub residual: Tensor<4>,
}

/// A batch norm's backward pass, from its output's gradient and its input.
type BatchNormBackward = Box<dyn FnOnce(Tensor<4>, Tensor<4>) -> BatchNormGradients + Send>;

/// One use of a batch norm, with its residual and ReLU.
pub struct BatchNorm {
    pub backend: Arc<dyn Backend>,
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
    pub residual: Option<Tensor<4>>,
    pub relu: bool,
    pub sync: Option<BatchSizes>,
}

impl BatchNorm {
    /// Runs the convolution before the batch norm. Computes the batch's moments unless
    /// `running_moments` is given.
    pub fn convolve(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        running_moments: Option<Tensor<2>>,
    ) -> (Tensor<4>, Moments) {
        if let Some(moments) = running_moments {
            return (
                self.backend.conv(x, weight, window),
                Moments::Running(moments),
            );
        }
        let (z, local) = self.backend.compute_conv_moments(x, weight, window);
        (z, Moments::Batch(self.merge_across_ranks(local)))
    }

    /// The moments for an input that is not a convolution's output.
    pub fn select_moments(&self, x: &Tensor<4>, running_moments: Option<Tensor<2>>) -> Moments {
        match running_moments {
            Some(moments) => Moments::Running(moments),
            None => {
                Moments::Batch(self.merge_across_ranks(self.backend.compute_moments(x.clone())))
            }
        }
    }

    /// The moments of all ranks' pixels together, with sync-BN, else `local`.
    fn merge_across_ranks(&self, local: Tensor<2>) -> Tensor<2> {
        let Some(sizes) = self.sync else {
            return local;
        };
        let fraction =
            portable::create_scalar(sizes.local as f32 / sizes.global as f32, &local.device());
        let row = Tensor::cat(vec![local.flatten(0, 1), fraction], 0);
        self.backend.merge_moments(self.backend.all_gather(row))
    }

    pub fn apply(
        self,
        z: Tensor<4>,
        moments: Moments,
    ) -> (Tensor<4>, Option<BatchStatistics>, BatchNormBackward) {
        let Self {
            backend,
            gamma,
            beta,
            residual,
            relu,
            sync,
        } = self;
        let (moments, uses_batch_moments) = match moments {
            Moments::Running(moments) => (moments, false),
            Moments::Batch(moments) => (moments, true),
        };
        let [batch_size, height, width, _] = z.dims();
        let pixel_count = sync.map_or(batch_size, |sizes| sizes.global) * height * width;
        let statistics = uses_batch_moments.then(|| BatchStatistics {
            moments: moments.clone(),
            correction: pixel_count as f32 / (pixel_count - 1).max(1) as f32,
            is_valid: None,
        });
        let parameters = BatchNormParameters {
            moments,
            gamma,
            beta,
        };
        let (y, mask) = if relu {
            let (y, mask) = backend.apply_batch_norm_with_mask(z, &parameters, residual);
            (y, Some(mask))
        } else {
            (backend.batch_norm(z, &parameters, residual, false), None)
        };

        let backward = move |dy, z: Tensor<4>| {
            let mask = mask.as_ref();
            let (dy, sums) =
                backend.compute_batch_norm_parameter_grads(dy, z.clone(), &parameters, mask);
            // These are this rank's sums: all gradients are added over the ranks later.
            let [beta, gamma] = [0, 1].map(|row| sums.clone().narrow(0, row, 1).squeeze_dim(0));
            let sums = match sync {
                // Running moments do not depend on `z`, so the terms that flow through them vanish.
                _ if !uses_batch_moments => sums.zeros_like(),
                Some(_) => backend
                    .all_reduce(sums.clone().flatten(0, 1), false)
                    .reshape(sums.dims()),
                None => sums,
            };
            let [x, residual] =
                backend.compute_batch_norm_data_grad(dy, z, &parameters, mask, sums, pixel_count);
            BatchNormGradients {
                x,
                gamma,
                beta,
                residual,
            }
        };
        (y, statistics, Box::new(backward))
    }
}
