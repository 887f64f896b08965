//! Layer norm and attention: their arguments, and their portable implementations with each backward
//! pass.

use burn::tensor::{DType, Tensor, activation};

use crate::portable::{add_optional, matmul_in_dtype};
use crate::{Affine, DropPathMask, Epilogue, EpilogueGradient, Operations};

/// From an output's gradient, and a gradient of `x` to add to, to those of `x`, gamma and beta.
pub type LayerNormBackward =
    Box<dyn FnOnce(Tensor<2>, Option<Tensor<2>>) -> (Tensor<2>, [Tensor<1>; 2]) + Send>;

/// From an output's gradient to that of [`Attention::packed`], and the sum of the latter's rows if
/// the same pass can compute it.
pub type AttentionBackward = Box<dyn FnOnce(Tensor<2>) -> (Tensor<2>, Option<Tensor<1>>) + Send>;

/// The layer norm that starts the next branch of a transformer, or that ends the last.
#[derive(Debug, Clone)]
pub struct NextLayerNorm {
    /// Gamma and beta.
    pub weights: [Tensor<1>; 2],
    /// Added to the variance.
    pub epsilon: f64,
    /// Whether its output is fp32, instead of the compute dtype.
    pub has_fp32_output: bool,
    /// The samples to normalize, or `None` for all.
    pub mask: Option<DropPathMask>,
}

impl NextLayerNorm {
    pub(crate) fn get_output_dtype(&self, compute_dtype: DType) -> DType {
        match self.has_fp32_output {
            true => DType::F32,
            false => compute_dtype,
        }
    }
}

/// A factor for each column of a branch's output.
pub struct LayerScale {
    /// fp32 `[width]`
    pub gamma: Tensor<1>,
    /// Whether the branch has a backward pass, which needs the output before this factor.
    pub saves_output: bool,
}

/// The inputs of [`Operations::end_branch`].
pub struct BranchEnd {
    /// The input of `layer`, with rows for the samples of `mask`, in the compute dtype.
    pub x: Tensor<2>,
    /// The branch's last layer.
    pub layer: Affine<2>,
    /// Applied after `layer` and its bias.
    pub layer_scale: Option<LayerScale>,
    /// The samples that the branch computed, or `None` for all.
    pub mask: Option<DropPathMask>,
    /// fp32 `[samples * tokens, width]`
    pub stream: Tensor<2>,
    /// The layer norm after the residual addition.
    pub norm: NextLayerNorm,
}

/// The results of a [`BranchEndBackward`].
pub struct BranchEndGradients {
    /// That of the stream, which is the same before and after the addition.
    pub stream: Tensor<2>,
    /// That of the output of the branch's last GEMM, in the compute dtype.
    pub branch: Tensor<2>,
    /// That of the branch's last bias.
    pub bias: Tensor<1>,
    /// That of the layer scale, if there is one that [saves its output](LayerScale::saves_output).
    pub layer_scale: Option<Tensor<1>>,
    /// Those of gamma and beta.
    pub norm_weights: [Tensor<1>; 2],
}

/// Takes the backend, the gradient of the normalized rows, and the stream's gradient from later
/// layers.
pub type BranchEndBackward =
    Box<dyn FnOnce(&dyn Operations, Tensor<2>, Option<Tensor<2>>) -> BranchEndGradients + Send>;

/// The inputs of multi-head self-attention, as a linear layer leaves them: one row for each token,
/// a sample's rows together, and the heads side by side within each of the queries, keys and
/// values.
#[derive(Debug, Clone)]
pub struct Attention {
    /// `[batch_size * tokens, 3 * width]`: queries, keys, then values.
    pub packed: Tensor<2>,
    /// The number of samples.
    pub batch_size: usize,
    /// The number of heads.
    pub head_count: usize,
}

impl Attention {
    /// The columns of one head.
    pub(crate) fn head_width(&self) -> usize {
        self.packed.dims()[1] / 3 / self.head_count
    }
}

pub(crate) fn layer_norm(
    x: Tensor<2>,
    [gamma, beta]: [Tensor<1>; 2],
    epsilon: f64,
    dtype: DType,
) -> (Tensor<2>, LayerNormBackward) {
    let (variance, mean) = x.clone().var_mean_bias(1);
    let (inverse_std, gamma) = ((variance + epsilon).sqrt().recip(), gamma.unsqueeze::<2>());
    let normalized = (x - mean) * inverse_std.clone();
    let y = normalized.clone() * gamma.clone() + beta.unsqueeze();
    let backward = move |dy: Tensor<2>, accumulated_gradient| {
        let dy = dy.cast(DType::F32);
        let scaled = dy.clone() * gamma;
        let projection = (scaled.clone() * normalized.clone()).mean_dim(1);
        let dx =
            (scaled.clone() - scaled.mean_dim(1) - normalized.clone() * projection) * inverse_std;
        (
            add_optional(dx, accumulated_gradient),
            [dy.clone() * normalized, dy].map(|terms| terms.sum_dim(0).squeeze_dim(0)),
        )
    };
    (y.cast(dtype), Box::new(backward))
}

pub(crate) fn apply_scaled_linear(
    backend: &(impl Operations + ?Sized),
    x: Tensor<2>,
    layer: Affine<2>,
    scale: &LayerScale,
    residual: Option<Tensor<2>>,
) -> (Tensor<2>, Option<Tensor<2>>) {
    let dtype = x.dtype();
    let output = backend.linear(x, layer, Epilogue::Cast(DType::F32));
    let saved = scale.saves_output.then(|| output.clone().cast(dtype));
    let scaled = output * scale.gamma.clone().unsqueeze();
    (add_optional(scaled, residual), saved)
}

pub(crate) fn backpropagate_layer_scale(
    dy: Tensor<2>,
    gamma: Tensor<1>,
    output: Tensor<2>,
) -> (Tensor<2>, [Tensor<1>; 2]) {
    let (dtype, dz) = (output.dtype(), dy.clone() * gamma.unsqueeze());
    let sums =
        [dz.clone(), dy * output.cast(DType::F32)].map(|terms| terms.sum_dim(0).squeeze_dim(0));
    (dz.cast(dtype), sums)
}

/// Composes [`Operations::end_branch`] from `backend`'s linear layer and layer norm.
pub(crate) fn end_branch(
    backend: &(impl Operations + ?Sized),
    inputs: BranchEnd,
) -> ([Tensor<2>; 2], BranchEndBackward) {
    let BranchEnd {
        x,
        layer,
        layer_scale,
        mask,
        stream,
        norm,
    } = inputs;
    let apply_layer = |residual: Option<Tensor<2>>| match &layer_scale {
        Some(scale) => backend.apply_scaled_linear(x, layer, scale, residual),
        None => {
            let epilogue = residual.map_or(Epilogue::Cast(DType::F32), Epilogue::AddResidual);
            (backend.linear(x, layer, epilogue), None)
        }
    };
    let (stream, saved_output) = match &mask {
        Some(mask) => {
            let (branch, saved_output) = apply_layer(None);
            (mask.scatter_add(stream, mask.scale(branch)), saved_output)
        }
        None => apply_layer(Some(stream)),
    };
    let (dims, dtype) = (stream.dims(), norm.get_output_dtype(backend.dtype()));
    let rows = (norm.mask.iter()).fold(stream.clone(), |rows, mask| mask.gather(rows));
    let (normalized, norm_backward) = backend.layer_norm(rows, norm.weights, norm.epsilon, dtype);

    let backward = move |backend: &dyn Operations, dy, accumulated: Option<Tensor<2>>| {
        let (stream, norm_weights) = match &norm.mask {
            Some(mask) => {
                let (rows, weights) = norm_backward(dy, None);
                let stream = accumulated.unwrap_or_else(|| Tensor::zeros(dims, &backend.device()));
                (mask.scatter_add(stream, rows), weights)
            }
            None => norm_backward(dy, accumulated),
        };
        let rows = (mask.iter()).fold(stream.clone(), |rows, mask| mask.scale(mask.gather(rows)));
        let ((branch, bias), layer_scale) = match layer_scale.zip(saved_output) {
            Some((scale, output)) => {
                let (branch, [bias, gamma]) =
                    backend.backpropagate_layer_scale(rows, scale.gamma, output);
                ((branch, bias), Some(gamma))
            }
            None => (
                backend.backpropagate_epilogue(rows, EpilogueGradient::Identity, backend.dtype()),
                None,
            ),
        };
        BranchEndGradients {
            stream,
            branch,
            bias,
            layer_scale,
            norm_weights,
        }
    };
    ([stream, normalized], Box::new(backward))
}

pub(crate) fn attention(inputs: Attention) -> (Tensor<2>, AttentionBackward) {
    let (batch_size, head_count, head_width) =
        (inputs.batch_size, inputs.head_count, inputs.head_width());
    let (width, dtype) = (head_count * head_width, inputs.packed.dtype());
    let split_heads = move |x: Tensor<2>| {
        let tokens = x.dims()[0] / batch_size;
        x.reshape([batch_size, tokens, head_count, head_width])
            .swap_dims(1, 2)
    };
    let merge_heads = move |x: Tensor<4>| {
        let rows = batch_size * x.dims()[2];
        x.cast(dtype).swap_dims(1, 2).reshape([rows, width])
    };
    let multiply_matrices =
        move |left: &Tensor<4>, right| matmul_in_dtype(left.clone(), right, dtype);

    let [queries, keys, values] =
        [0, 1, 2].map(|part| split_heads(inputs.packed.clone().narrow(1, part * width, width)));

    let scale = (head_width as f32).sqrt().recip();
    let weights = activation::softmax(multiply_matrices(&queries, keys.clone().t()) * scale, 3);
    let y = multiply_matrices(&weights, values.clone());
    let backward = move |dy: Tensor<2>| {
        let dy = split_heads(dy);
        let weighted = multiply_matrices(&dy, values.t()) * weights.clone();
        let scores = (weighted.clone() - weights.clone() * weighted.sum_dim(3)) * scale;
        let parts = [
            multiply_matrices(&scores, keys),
            multiply_matrices(&scores.t(), queries),
            multiply_matrices(&weights.t(), dy),
        ];
        (Tensor::cat(parts.map(merge_heads).into(), 1), None)
    };
    (merge_heads(y), Box::new(backward))
}
