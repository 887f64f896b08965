//! ATen's fused attention kernels, on the packed queries, keys and values.

use burn::tensor::Tensor;

use super::bindings;
pub use super::bindings::AttentionLibrary;
use super::convert::{RawTensor, to_raw_tensor, wrap_raw_tensor};
use crate::Attention;

/// Returns the output, and the function from its gradient to those of the queries, keys and values,
/// each `[batch_size * tokens, width]`. On CUDA the inputs must have 16 bits.
pub fn apply_attention(
    inputs: Attention,
    library: AttentionLibrary,
) -> (Tensor<2>, impl FnOnce(Tensor<2>) -> [RawTensor; 3] + Send) {
    let [batch_size, head_count, width] =
        [inputs.batch_size, inputs.head_count, inputs.head_width()].map(|len| len as i64);
    // Views of `[batch_size, head_count, tokens, width]`, which the kernels follow by their
    // strides.
    let split_heads = move |x: &Tensor<2>| -> Vec<RawTensor> {
        let part_count = x.dims()[1] as i64 / (head_count * width);
        let x = to_raw_tensor(x.clone())
            .contiguous()
            .view([batch_size, -1, part_count, head_count, width]);
        x.permute([2, 0, 3, 1, 4]).unbind(0)
    };
    let split_inputs = move |inputs: &Attention| -> [RawTensor; 3] {
        (split_heads(&inputs.packed).try_into()).expect("queries, keys and values")
    };
    let merge_heads = move |x: &RawTensor| x.transpose(1, 2).reshape([-1, head_count * width]);

    let saved = bindings::compute_attention(library, &split_inputs(&inputs));
    let y = wrap_raw_tensor(merge_heads(&saved[0]));
    // While Burn's own handle lives, Burn does not reuse the memory.
    let output = y.clone();
    let backward = move |dy: Tensor<2>| {
        let dy = &split_heads(&dy)[0];
        let gradients =
            bindings::backpropagate_attention(library, dy, &split_inputs(&inputs), &saved);
        drop(output);
        gradients.each_ref().map(merge_heads)
    };
    (y, backward)
}
