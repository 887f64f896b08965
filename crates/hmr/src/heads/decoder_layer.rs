//! One layer of the transformer decoder, specialized for a single query token.

use baton_config::TransformerDecoder;
use baton_kernels::{Affine, LinearPrecision};
use baton_models::{Builder, Dropout, Init, LayerNorm, Linear, Param, ParameterKind, Pass};
use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, softmax};

const NORM_EPSILON: f64 = 1e-5;

/// The dropouts of one use of a [`Layer`]: inside and after each of its three sublayers.
pub struct Dropouts([[Dropout; 2]; 3]);

impl Dropouts {
    /// An image has at most `max_token_count` tokens.
    pub fn new(builder: &mut Builder, config: &TransformerDecoder, max_token_count: usize) -> Self {
        let create_pair = |inner_len| {
            [inner_len, config.dim].map(|len| Dropout::new(builder, len, config.dropout as f32))
        };
        Self([config.heads, config.heads * max_token_count, config.mlp_dim].map(create_pair))
    }
}

/// Self-attention, cross-attention and a feed-forward network, each a pre-norm residual sublayer.
pub struct Layer {
    head_count: usize,
    norms: [LayerNorm; 3],
    /// The output projection of each sublayer. Upstream omits it for a single head of the token's width.
    outputs: [Option<Linear>; 3],
    /// The last third of `to_qkv`.
    self_attention_value: Param<2>,
    query: Linear,
    /// The halves of `to_kv`.
    key_value: [Param<2>; 2],
    hidden: Linear,
}

impl Layer {
    /// `width` is the feature count of the image's tokens.
    pub fn new(mut builder: Builder, config: &TransformerDecoder, width: usize) -> Self {
        let (dim, inner_dim) = (config.dim, config.heads * config.dim_head);
        let mut declare_packed_weight = |name: &str, matrix_count: usize, input_count: usize| {
            let init = Init::Uniform((input_count as f32).sqrt().recip());
            builder.declare_tensor(
                name,
                [matrix_count * inner_dim, input_count],
                ParameterKind::Trainable,
                init,
            )
        };
        let (qkv, kv) = (
            declare_packed_weight("0.fn.to_qkv.weight", 3, dim),
            declare_packed_weight("1.fn.to_kv.weight", 2, width),
        );
        let has_projection = config.heads > 1 || inner_dim != dim;
        let outputs = [
            has_projection.then_some(("0.fn.to_out.0", inner_dim)),
            has_projection.then_some(("1.fn.to_out.0", inner_dim)),
            Some(("2.fn.net.3", config.mlp_dim)),
        ];
        Self {
            head_count: config.heads,
            self_attention_value: qkv.slice_rows(2 * inner_dim..3 * inner_dim),
            key_value: [
                kv.slice_rows(0..inner_dim),
                kv.slice_rows(inner_dim..2 * inner_dim),
            ],
            norms: [0, 1, 2].map(|sublayer| {
                LayerNorm::new(builder.at(format!("{sublayer}.norm")), dim, NORM_EPSILON)
            }),
            query: Linear::without_bias(builder.at("1.fn.to_q"), dim, inner_dim),
            hidden: Linear::new(builder.at("2.fn.net.0"), dim, config.mlp_dim),
            outputs: outputs.map(|output| {
                output.map(|(name, input_count)| Linear::new(builder.at(name), input_count, dim))
            }),
        }
    }

    /// `x` is `[batch, dim]` and `tokens` is `[batch, tokens, width]`, both fp32.
    pub fn forward(
        &self,
        pass: &Pass,
        mut x: Tensor<2>,
        tokens: Tensor<3>,
        dropouts: &Dropouts,
    ) -> Tensor<2> {
        for (sublayer, [inner_dropout, output_dropout]) in dropouts.0.iter().enumerate() {
            let normed = self.norms[sublayer].forward_compute_dtype(pass, x.clone());
            let branch = match sublayer {
                0 => self.apply_self_attention(pass, normed, inner_dropout),
                1 => self.apply_cross_attention(pass, normed, tokens.clone(), inner_dropout),
                _ => inner_dropout.forward(pass, gelu(self.hidden.forward(pass, normed))),
            };
            x = match (&self.outputs[sublayer], output_dropout.get_mask(pass)) {
                (Some(output), None) => output.forward_with_residual(pass, branch, x),
                (Some(output), Some(mask)) => x + output.forward(pass, branch) * mask,
                // Upstream's last dropout belongs to the omitted projection.
                (None, _) => x + branch,
            };
        }
        x
    }

    /// With a single token the attention weight is 1, so the output is the token's value.
    fn apply_self_attention(&self, pass: &Pass, x: Tensor<2>, dropout: &Dropout) -> Tensor<2> {
        let layer = Affine {
            weight: pass.get_autocast_weight(self.self_attention_value),
            bias: None,
        };
        let value = pass.ops.linear(x, layer, LinearPrecision::Fp32Output);
        let Some(mask) = dropout.get_mask(pass) else {
            return value;
        };
        let [batch, inner_dim] = value.dims();
        (value.reshape([batch, self.head_count, inner_dim / self.head_count])
            * mask.unsqueeze_dim(2))
        .flatten(1, 2)
    }

    /// Cross-attention without materializing keys or values. The key weights are applied to the query,
    /// and the value weights to each head's weighted average token, which in HMR 2.0 takes a fiftieth
    /// of the FLOPs.
    fn apply_cross_attention(
        &self,
        pass: &Pass,
        x: Tensor<2>,
        tokens: Tensor<3>,
        dropout: &Dropout,
    ) -> Tensor<2> {
        let (query, [batch, token_count, width]) = (self.query.forward(pass, x), tokens.dims());
        let (head_count, head_dim) = (self.head_count, query.dims()[1] / self.head_count);
        let [keys, values] = self.key_value.map(|half| {
            pass.get_parameter(half)
                .reshape([head_count, head_dim, width])
        });
        let query = (query / (head_dim as f32).sqrt()).reshape([batch, head_count, head_dim]);
        // `[batch, width, heads]`
        let projected_queries = query.swap_dims(0, 1).matmul(keys).permute([1, 2, 0]);
        let mut attention = softmax(tokens.clone().matmul(projected_queries).swap_dims(1, 2), 2);
        if let Some(mask) = dropout.get_mask(pass) {
            attention = attention
                * mask.narrow(1, 0, head_count * token_count).reshape([
                    batch,
                    head_count,
                    token_count,
                ]);
        }
        // `[heads, width, batch]`
        let averages = attention.matmul(tokens).permute([1, 2, 0]);
        values.matmul(averages).permute([2, 0, 1]).flatten(1, 2)
    }
}
