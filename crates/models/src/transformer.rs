//! The layers of a transformer.
//!
//! Tokens are the rows of one matrix, `[batch * tokens, width]`, a sample's rows together. The
//! residual stream is fp32. A branch starts with a layer norm and stays in the compute dtype. One
//! operation adds its last linear layer to the stream and applies the next branch's norm.

use baton_kernels::{DropPathMask, NextLayerNorm, ResidualStream};
use burn::tensor::Tensor;

use crate::{Builder, Init, Linear, Param, ParameterKind, Pass};

/// Layer norm over each row of an fp32 `[rows, feature_count]`.
pub struct LayerNorm {
    weights: [Param<1>; 2],
    epsilon: f64,
}

impl LayerNorm {
    /// `epsilon` is added to the variance.
    pub fn new(mut builder: Builder, feature_count: usize, epsilon: f64) -> Self {
        let weights = [("weight", 1.0), ("bias", 0.0)].map(|(name, value)| {
            builder.declare_tensor(
                name,
                [feature_count],
                ParameterKind::Trainable,
                Init::Constant(value),
            )
        });
        Self { weights, epsilon }
    }

    /// The result in fp32.
    pub fn forward(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        self.normalize_rows(pass, x, true)
    }

    /// The result in the compute dtype, for a linear layer.
    pub fn forward_compute_dtype(&self, pass: &Pass, x: Tensor<2>) -> Tensor<2> {
        self.normalize_rows(pass, x, false)
    }

    /// This norm as an argument of the fused operation that ends a branch, for the samples of `mask`.
    pub(crate) fn bind_parameters(
        &self,
        pass: &Pass,
        has_fp32_output: bool,
        mask: Option<DropPathMask>,
    ) -> NextLayerNorm {
        NextLayerNorm {
            weights: self.weights.map(|param| pass.get_parameter(param)),
            epsilon: self.epsilon,
            has_fp32_output,
            mask,
        }
    }

    fn normalize_rows(&self, pass: &Pass, x: Tensor<2>, has_fp32_output: bool) -> Tensor<2> {
        let weights = self.weights.map(|param| pass.get_parameter(param));
        pass.ops
            .layer_norm(x, weights, self.epsilon, has_fp32_output)
    }
}

/// Two linear layers with an exact (erf) GELU between them.
pub struct Mlp(pub [Linear; 2]);

impl Mlp {
    /// Adds the result for `x`, `[rows, inputs]`, times `layer_scale` to `stream`. Also returns the
    /// sum's rows after `norm`.
    pub fn end_branch(
        &self,
        pass: &Pass,
        stream: ResidualStream,
        x: Tensor<2>,
        layer_scale: Option<Tensor<1>>,
        norm: NextLayerNorm,
    ) -> (ResidualStream, Tensor<2>) {
        let layers = self.0.each_ref().map(|layer| layer.bind_parameters(pass));
        pass.ops
            .end_branch_with_mlp(stream, x, layers, layer_scale, norm)
    }
}
