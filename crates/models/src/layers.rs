//! The layers, with PyTorch's parameter names and initialization.
//!
//! The *compute dtype* is that of images and GEMM operands: 16-bit under mixed precision, otherwise
//! fp32. Pass a tensor in the compute dtype only to another layer or fused operation.

use baton_kernels::{Affine, ConvBatchNormWeights, LinearPrecision, RowBatchNormOptions, Window};
use burn::tensor::Tensor;

use crate::{Builder, Init, Noise, Param, ParameterKind, Pass};

/// PyTorch's default initialization of a weight or bias with a fan-in of `input_size`.
fn get_default_init(input_size: usize) -> Init {
    Init::Uniform((input_size as f32).sqrt().recip())
}

/// Batch norm. If a pass calls it several times, each call updates the running statistics, in order.
pub struct BatchNorm {
    gamma: Param<1>,
    beta: Param<1>,
    moments: Param<2>,
}

impl BatchNorm {
    /// Initializes the weight to 1 and the bias to 0.
    pub fn new(builder: Builder, feature_count: usize) -> Self {
        Self::with_initial_gamma(builder, feature_count, 1.0)
    }

    fn with_initial_gamma(mut builder: Builder, feature_count: usize, gamma: f32) -> Self {
        let mut declare_vector = |name, kind, value| {
            builder.declare_tensor(name, [feature_count], kind, Init::Constant(value))
        };
        let (gamma, beta) = (
            declare_vector("weight", ParameterKind::Trainable, gamma),
            declare_vector("bias", ParameterKind::Trainable, 0.0),
        );
        let moments = [("running_mean", 0.0), ("running_var", 1.0)]
            .map(|(name, value)| (name.into(), Init::Constant(value)));
        Self {
            gamma,
            beta,
            moments: builder.declare_stacked_tensors(
                moments,
                [feature_count],
                ParameterKind::RunningStats,
            ),
        }
    }

    /// `x` is fp32 `[rows, feature_count]`, with the same number of rows for each of the batch's samples.
    pub fn forward(&self, pass: &Pass, x: Tensor<2>, relu: bool) -> Tensor<2> {
        self.forward_with_options(
            pass,
            x,
            RowBatchNormOptions {
                relu,
                ..RowBatchNormOptions::default()
            },
        )
    }

    /// As [`forward`](Self::forward), with a mask on the rows or with dropout.
    pub fn forward_with_options(
        &self,
        pass: &Pass,
        x: Tensor<2>,
        options: RowBatchNormOptions,
    ) -> Tensor<2> {
        let weights = [self.gamma, self.beta].map(|param| pass.get_parameter(param));
        let running_stats = pass.get_running_stats(self.moments);
        let (y, statistics) = pass.ops.batch_norm(x, weights, running_stats, options);
        pass.record_batch_stats(self.moments, statistics);
        y
    }
}

/// A convolution without bias, followed by batch norm.
#[doc(alias = "ConvBatchNorm")]
pub struct ConvNorm {
    weight: Param<4>,
    norm: BatchNorm,
    window: Window,
}

impl ConvNorm {
    /// `names` are the prefixes of the convolution and the batch norm, whose weight is initialized to
    /// `gamma`.
    pub fn new(
        builder: &mut Builder,
        names: [&str; 2],
        [input_size, output_size]: [usize; 2],
        window: Window,
        gamma: f32,
    ) -> Self {
        let size = window.size;
        let kaiming_init = Init::Normal((2.0 / (output_size * size * size) as f32).sqrt());
        let weight = builder.at(names[0]).declare_tensor(
            "weight",
            [output_size, size, size, input_size],
            ParameterKind::Trainable,
            kaiming_init,
        );
        Self {
            weight,
            norm: BatchNorm::with_initial_gamma(builder.at(names[1]), output_size, gamma),
            window,
        }
    }

    /// `x` and `residual` are `[batch, height, width, channels]`. The ReLU comes last.
    pub fn forward(
        &self,
        pass: &Pass,
        x: Tensor<4>,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        let weights = ConvBatchNormWeights {
            conv: pass.get_autocast_weight(self.weight),
            gamma: pass.get_parameter(self.norm.gamma),
            beta: pass.get_parameter(self.norm.beta),
            moments: pass.get_running_stats(self.norm.moments),
        };
        let (y, statistics) = pass
            .ops
            .conv_batch_norm(x, weights, self.window, residual, relu);
        pass.record_batch_stats(self.norm.moments, statistics);
        y
    }
}

/// A convolution with a bias.
pub struct Conv {
    weight: Param<4>,
    bias: Param<1>,
    window: Window,
}

impl Conv {
    /// `channels` is `[input, output]`.
    pub fn new(builder: Builder, channels: [usize; 2], window: Window) -> Self {
        let init = get_default_init(channels[0] * window.size * window.size);
        Self::with_init(builder, channels, window, init.clone(), init)
    }

    /// With this initialization of the weight and the bias.
    pub fn with_init(
        mut builder: Builder,
        [input_size, output_size]: [usize; 2],
        window: Window,
        weight: Init,
        bias: Init,
    ) -> Self {
        let dims = [output_size, window.size, window.size, input_size];
        Self {
            weight: builder.declare_tensor("weight", dims, ParameterKind::Trainable, weight),
            bias: builder.declare_tensor("bias", [output_size], ParameterKind::Trainable, bias),
            window,
        }
    }

    /// `x` and the result are `[batch, height, width, channels]`, in the compute dtype.
    pub fn forward(&self, pass: &Pass, x: Tensor<4>, relu: bool) -> Tensor<4> {
        pass.ops
            .conv(x, self.bind_parameters(pass), self.window, relu, false)
    }

    /// The result without a ReLU, as fp32 `[batch, height * width * output_size]`.
    pub fn forward_flat(&self, pass: &Pass, x: Tensor<4>) -> Tensor<2> {
        let y = pass
            .ops
            .conv(x, self.bind_parameters(pass), self.window, false, true);
        y.flatten(1, 3)
    }

    fn bind_parameters(&self, pass: &Pass) -> Affine<4> {
        Affine {
            weight: pass.get_autocast_weight(self.weight),
            bias: Some(pass.get_parameter(self.bias)),
        }
    }
}

/// A fully connected layer, from `[rows, input_size]`, in fp32 or the compute dtype, to `[rows, output_size]`.
pub struct Linear {
    weight: Param<2>,
    bias: Option<Param<1>>,
}

impl Linear {
    /// With a bias.
    pub fn new(builder: Builder, input_size: usize, output_size: usize) -> Self {
        let init = get_default_init(input_size);
        Self::with_init(builder, input_size, output_size, init.clone(), Some(init))
    }

    /// Without a bias.
    pub fn without_bias(builder: Builder, input_size: usize, output_size: usize) -> Self {
        Self::with_init(
            builder,
            input_size,
            output_size,
            get_default_init(input_size),
            None,
        )
    }

    /// With Xavier's uniform weights, scaled by `gain`.
    pub fn with_xavier_init(
        builder: Builder,
        input_size: usize,
        output_size: usize,
        gain: f32,
    ) -> Self {
        let weight = Init::xavier_uniform(input_size, output_size, gain);
        Self::with_init(
            builder,
            input_size,
            output_size,
            weight,
            Some(get_default_init(input_size)),
        )
    }

    /// With this initialization of the weight and, if it has one, the bias.
    pub fn with_init(
        mut builder: Builder,
        input_size: usize,
        output_size: usize,
        weight: Init,
        bias: Option<Init>,
    ) -> Self {
        Self {
            weight: builder.declare_tensor(
                "weight",
                [output_size, input_size],
                ParameterKind::Trainable,
                weight,
            ),
            bias: bias.map(|init| {
                builder.declare_tensor("bias", [output_size], ParameterKind::Trainable, init)
            }),
        }
    }

    /// The result in fp32, from operands in the compute dtype.
    pub fn forward(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        pass.ops
            .linear(x, self.bind_parameters(pass), LinearPrecision::Fp32Output)
    }

    /// The result in the compute dtype, for attention or another linear layer.
    pub fn forward_compute_dtype(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        pass.ops
            .linear(x, self.bind_parameters(pass), LinearPrecision::ComputeDtype)
    }

    /// The result in fp32 from fp32 operands, even under mixed precision.
    pub fn forward_fp32(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        let layer = Affine {
            weight: pass.get_parameter(self.weight),
            bias: self.bias.map(|bias| pass.get_parameter(bias)),
        };
        pass.ops.linear(x, layer, LinearPrecision::Fp32)
    }

    /// The result plus `residual`, in fp32.
    pub fn forward_with_residual(
        &self,
        pass: &Pass,
        x: Tensor<2>,
        residual: Tensor<2>,
    ) -> Tensor<2> {
        pass.ops.add_linear(x, self.bind_parameters(pass), residual)
    }

    pub(crate) fn bind_parameters(&self, pass: &Pass) -> Affine<2> {
        Affine {
            weight: pass.get_autocast_weight(self.weight),
            bias: self.bias.map(|bias| pass.get_parameter(bias)),
        }
    }
}

/// Dropout. Each call site needs its own instance, since one instance has one mask per pass.
pub struct Dropout {
    noise: Option<Noise>,
    rate: f32,
}

impl Dropout {
    /// Zeroes each of a sample's `feature_count` values with probability `rate`.
    pub fn new(builder: &mut Builder, feature_count: usize, rate: f32) -> Self {
        Self {
            noise: (rate > 0.0).then(|| builder.declare_noise(feature_count)),
            rate,
        }
    }

    /// `x` is `[batch, feature_count]`.
    pub fn forward(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        match self.get_mask(pass) {
            Some(mask) => x * mask,
            None => x,
        }
    }

    /// The scaled mask that [`forward`](Self::forward) multiplies by, or `None` if dropout is inactive.
    pub fn get_mask(&self, pass: &Pass) -> Option<Tensor<2>> {
        let noise = pass.noise(self.noise?)?;
        Some(noise.greater_equal_elem(self.rate).float() / (1.0 - self.rate))
    }
}
