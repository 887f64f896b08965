//! Layer norm, attention, and the residual branches of a transformer.

use std::sync::mpsc;

use burn::tensor::{DType, Tensor};

use super::Ops;
use super::linear::{
    FIRST_LAYER, SECOND_LAYER, STREAM, accumulate_input_gradient, accumulate_layer_gradients,
    detach_layer,
};
use crate::autodiff::{Input, Inputs, detach_input};
use crate::{Affine, Attention, BranchEnd, DropPathMask, Epilogue, LayerScale, NextLayerNorm};

/// The index of the layer scale among a branch's inputs, after those of both layers.
const LAYER_SCALE: usize = 6;

/// A transformer's fp32 residual stream, `[samples * tokens, width]`, while a branch is computed.
///
/// Its tensor is private, since the backward pass of a branch's end must find the stream's entire
/// gradient among those that fused operations accumulated.
pub struct ResidualStream {
    values: Tensor<2>,
    /// The samples of the current branch.
    mask: Option<DropPathMask>,
}

impl From<Tensor<2>> for ResidualStream {
    /// The stream before its first branch, which computes all samples.
    fn from(values: Tensor<2>) -> Self {
        Self { values, mask: None }
    }
}

impl Ops {
    /// Layer norm over each row of fp32 `x`, by gamma and beta. The result is fp32 if
    /// `has_fp32_output`, else in the compute dtype.
    pub fn layer_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        epsilon: f64,
        has_fp32_output: bool,
    ) -> Tensor<2> {
        let ((x, x_input), [(gamma, gamma_input), (beta, beta_input)]) =
            (detach_input(x), weights.map(detach_input));
        let dtype = match has_fp32_output {
            true => DType::F32,
            false => self.backend.dtype(),
        };
        let (y, backward) = self.backend.layer_norm(x, [gamma, beta], epsilon, dtype);
        self.tape
            .record([x_input, gamma_input, beta_input], y, move |dy, inputs| {
                let (x, [gamma, beta]) =
                    backward(dy, inputs.take_gradient(0).map(Tensor::from_dispatch));
                inputs.accumulate_gradient(0, x.into_dispatch());
                inputs.accumulate_gradient(1, gamma.into_dispatch());
                inputs.accumulate_gradient(2, beta.into_dispatch());
            })
    }

    /// Projects `x`, `[samples * token_count, width]`, to queries, keys and values, and applies
    /// multi-head attention, scaled by the root of a head's width. The result is in the compute
    /// dtype.
    pub fn self_attention(
        &self,
        x: Tensor<2>,
        projection: Affine<2>,
        token_count: usize,
        head_count: usize,
    ) -> Tensor<2> {
        let backend = self.backend.clone();
        let ((x, x_input), (layer, [weight_input, bias_input])) =
            (detach_input(x), detach_layer(projection));
        let (dtype, x) = (x.dtype(), backend.cast_to_compute_dtype(x));
        let (y, backward) = backend.attention(Attention {
            packed: backend.linear(x.clone(), layer.clone(), Epilogue::Cast(x.dtype())),
            batch_size: x.dims()[0] / token_count,
            head_count,
        });
        let inputs = [x_input, None, weight_input, bias_input];
        self.tape.record(inputs, y, move |dy, inputs| {
            let (dz, bias_gradient) = backward(dy);
            accumulate_layer_gradients(&*backend, inputs, FIRST_LAYER, x, &dz, bias_gradient);
            accumulate_input_gradient(&*backend, inputs, dz, layer.weight, dtype);
        })
    }

    /// Reduces each sample of `stream` from `token_count` tokens to its first.
    pub fn keep_first_tokens(&self, stream: ResidualStream, token_count: usize) -> ResidualStream {
        let (values, input) = detach_input(stream.values);
        let dims @ [row_count, width] = values.dims();
        let by_sample = [row_count / token_count, token_count * width];
        let first_tokens = values.reshape(by_sample).narrow(1, 0, width);
        let values = self.tape.record([input], first_tokens, move |dy, inputs| {
            let zeros = Tensor::<2>::zeros(by_sample, &dy.device());
            let gradient = zeros.slice_assign([0..by_sample[0], 0..width], dy);
            inputs.accumulate_gradient(0, gradient.reshape(dims).into_dispatch());
        });
        ResidualStream { values, ..stream }
    }

    /// Ends the current branch with a linear layer on `x`, whose columns are then multiplied by
    /// `layer_scale`. Returns the stream with that added, and its rows after `norm`, which must be
    /// used.
    pub fn end_branch_with_linear(
        &self,
        stream: ResidualStream,
        x: Tensor<2>,
        layer: Affine<2>,
        layer_scale: Option<Tensor<1>>,
        norm: NextLayerNorm,
    ) -> (ResidualStream, Tensor<2>) {
        let backend = self.backend.clone();
        let ((x, x_input), (layer, [weight_input, bias_input])) =
            (detach_input(x), detach_layer(layer));
        let (dtype, x) = (x.dtype(), backend.cast_to_compute_dtype(x));
        let inputs = [x_input, None, weight_input, bias_input, None, None, None];
        let (saved_x, weight) = (x.clone(), layer.weight.clone());
        self.end_branch(
            stream,
            x,
            (layer, layer_scale),
            norm,
            inputs,
            move |dz, bias_gradient, inputs| {
                accumulate_layer_gradients(
                    &*backend,
                    inputs,
                    FIRST_LAYER,
                    saved_x,
                    &dz,
                    Some(bias_gradient),
                );
                accumulate_input_gradient(&*backend, inputs, dz, weight, dtype);
            },
        )
    }

    /// As [`end_branch_with_linear`](Self::end_branch_with_linear), with a linear layer, exact GELU
    /// and a second linear layer.
    pub fn end_branch_with_mlp(
        &self,
        stream: ResidualStream,
        x: Tensor<2>,
        layers: [Affine<2>; 2],
        layer_scale: Option<Tensor<1>>,
        norm: NextLayerNorm,
    ) -> (ResidualStream, Tensor<2>) {
        let backend = self.backend.clone();
        let (x, x_input) = detach_input(x);
        let [(first, [weight1, bias1]), (second, [weight2, bias2])] = layers.map(detach_layer);
        let inputs = [x_input, None, weight1, bias1, weight2, bias2, None];
        let saves_hidden = inputs.iter().any(Option::is_some) && !self.options.recompute;

        let (dtype, x) = (x.dtype(), backend.cast_to_compute_dtype(x));
        let (hidden, preactivation) = backend.linear_gelu(x.clone(), first.clone(), saves_hidden);
        let saved = saves_hidden.then(|| (hidden.clone(), preactivation));
        let second_weight = second.weight.clone();
        self.end_branch(
            stream,
            hidden,
            (second, layer_scale),
            norm,
            inputs,
            move |dz, bias_gradient, inputs| {
                let (hidden, preactivation) =
                    saved.unwrap_or_else(|| backend.linear_gelu(x.clone(), first.clone(), true));
                accumulate_layer_gradients(
                    &*backend,
                    inputs,
                    SECOND_LAYER,
                    hidden,
                    &dz,
                    Some(bias_gradient),
                );
                let preactivation = preactivation.expect("it was requested");
                let (dz, bias_gradient) =
                    backend.compute_gelu_data_grad(dz, second_weight, preactivation, first.bias);
                accumulate_layer_gradients(
                    &*backend,
                    inputs,
                    FIRST_LAYER,
                    x,
                    &dz,
                    Some(bias_gradient),
                );
                accumulate_input_gradient(&*backend, inputs, dz, first.weight, dtype);
            },
        )
    }

    /// One kernel has two outputs, and a node of Burn's graph has one. So the norm's node runs the
    /// kernel's backward pass, and sends the branch's gradients to the addition's node, which runs
    /// next.
    ///
    /// `branch_backward` gets the gradients of `layer`'s GEMM output and bias. `branch_inputs` has
    /// no entries at [`STREAM`] and [`LAYER_SCALE`].
    fn end_branch(
        &self,
        stream: ResidualStream,
        x: Tensor<2>,
        (layer, layer_scale): (Affine<2>, Option<Tensor<1>>),
        norm: NextLayerNorm,
        mut branch_inputs: [Input; LAYER_SCALE + 1],
        branch_backward: impl FnOnce(Tensor<2>, Tensor<1>, &mut dyn Inputs) + Send + 'static,
    ) -> (ResidualStream, Tensor<2>) {
        let backend = self.backend.clone();
        let (values, stream_input) = detach_input(stream.values);
        let (layer_scale, layer_scale_input) = layer_scale.map(detach_input).unzip();
        branch_inputs[STREAM] = stream_input;
        branch_inputs[LAYER_SCALE] = layer_scale_input.flatten();
        let saves_output = branch_inputs.iter().any(Option::is_some);
        let [(gamma, gamma_input), (beta, beta_input)] = norm.weights.map(detach_input);
        let next_mask = norm.mask.clone();
        let ([values, normalized], backward) = backend.end_branch(BranchEnd {
            x,
            layer,
            layer_scale: layer_scale.map(|gamma| LayerScale {
                gamma,
                saves_output,
            }),
            mask: stream.mask,
            stream: values,
            norm: NextLayerNorm {
                weights: [gamma, beta],
                ..norm
            },
        });

        let (sender, receiver) = mpsc::channel();
        let values = self.tape.record(branch_inputs, values, move |dy, inputs| {
            let (dz, bias_gradient, layer_scale_gradient): (_, _, Option<Tensor<1>>) =
                receiver.try_recv().expect("the normalized rows were used");
            if let Some(gradient) = layer_scale_gradient {
                inputs.accumulate_gradient(LAYER_SCALE, gradient.into_dispatch());
            }
            inputs.accumulate_gradient(STREAM, dy.into_dispatch());
            branch_backward(dz, bias_gradient, inputs);
        });
        let norm_inputs = [detach_input(values.clone()).1, gamma_input, beta_input];
        let normalized = self
            .tape
            .record(norm_inputs, normalized, move |dy, inputs| {
                let accumulated = inputs.take_gradient(0).map(Tensor::from_dispatch);
                let gradients = backward(&*backend, dy, accumulated);
                let [gamma, beta] = gradients.norm_weights;
                inputs.accumulate_gradient(0, gradients.stream.into_dispatch());
                inputs.accumulate_gradient(1, gamma.into_dispatch());
                inputs.accumulate_gradient(2, beta.into_dispatch());
                // There is no receiver if nothing before the norm needs a gradient.
                let _ = sender.send((gradients.branch, gradients.bias, gradients.layer_scale));
            });
        (
            ResidualStream {
                values,
                mask: next_mask,
            },
            normalized,
        )
    }
}
