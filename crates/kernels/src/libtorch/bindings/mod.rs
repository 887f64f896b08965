//! Safe forms of the functions in `bindings.cpp`.
//!
//! SAFETY (all blocks): tensors are borrowed for the call, and the C++ side catches every
//! exception.

mod runtime;

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use anyhow::{Result, anyhow};
use tch::Tensor;
use torch_sys::C_tensor;

use crate::Window;
use crate::errors::unwrap_or_unwind;
pub use runtime::*;

type TensorPointer = *const C_tensor;
type OutputTriple = *mut [*mut C_tensor; 3];
type ErrorMessage = *const c_char;

unsafe extern "C" {
    fn baton_conv_backward(
        dy: TensorPointer,
        x: TensorPointer,
        weight: TensorPointer,
        stride: i64,
        padding: i64,
        is_weight_gradient: bool,
        out: *mut *mut C_tensor,
    ) -> ErrorMessage;
    fn baton_batch_norm_parameter_gradients(
        inputs: *const [TensorPointer; 5],
        out: OutputTriple,
    ) -> ErrorMessage;
    fn baton_layer_norm_backward(
        inputs: *const [TensorPointer; 6],
        out: OutputTriple,
    ) -> ErrorMessage;
    fn baton_flash_attention(inputs: *const [TensorPointer; 3], out: OutputTriple) -> ErrorMessage;
    fn baton_flash_attention_backward(
        dy: TensorPointer,
        inputs: *const [TensorPointer; 3],
        saved: *const [TensorPointer; 3],
        out: OutputTriple,
    ) -> ErrorMessage;
    fn baton_cudnn_attention(inputs: *const [TensorPointer; 3], out: OutputTriple) -> ErrorMessage;
    fn baton_cudnn_attention_backward(
        dy: TensorPointer,
        inputs: *const [TensorPointer; 3],
        saved: *const [TensorPointer; 3],
        out: OutputTriple,
    ) -> ErrorMessage;
    fn baton_multiply_into(
        output: TensorPointer,
        left: TensorPointer,
        right: TensorPointer,
        accumulates: bool,
    ) -> ErrorMessage;
    fn baton_zero_each(tensors: *const TensorPointer, count: usize) -> ErrorMessage;
    fn baton_copy_each(
        to: *const TensorPointer,
        from: *const TensorPointer,
        count: usize,
    ) -> ErrorMessage;
    fn baton_adamw(
        weights: TensorPointer,
        gradient: TensorPointer,
        first: TensorPointer,
        second: TensorPointer,
        count: TensorPointer,
        rate: TensorPointer,
        beta1: f64,
        beta2: f64,
        decay: f64,
        epsilon: f64,
        divisor: TensorPointer,
        skip: TensorPointer,
    ) -> ErrorMessage;
    fn baton_sgd(
        weights: TensorPointer,
        gradient: TensorPointer,
        buffer: TensorPointer,
        rate: TensorPointer,
        decay: f64,
        momentum: f64,
        nesterov: bool,
        divisor: TensorPointer,
        skip: TensorPointer,
    ) -> ErrorMessage;
}

fn convert_error(message: ErrorMessage) -> Result<()> {
    match message.is_null() {
        true => Ok(()),
        false => Err(anyhow!(
            "libtorch: {}",
            unsafe { CStr::from_ptr(message) }.to_string_lossy()
        )),
    }
}

fn unwind_on_error(message: ErrorMessage) {
    unwrap_or_unwind(convert_error(message));
}

/// Returns the three tensors that `call` allocates.
fn collect_outputs(call: impl FnOnce(OutputTriple) -> ErrorMessage) -> [Tensor; 3] {
    let mut out = [null_mut(); 3];
    unwind_on_error(call(&mut out));
    out.map(|tensor| unsafe { Tensor::from_ptr(tensor) })
}

/// The gradient of a convolution's weight, or else of its input. Of that one, only the shape is
/// read.
pub fn conv_backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    window: Window,
    is_weight_gradient: bool,
) -> Tensor {
    let mut out = null_mut();
    unwind_on_error(unsafe {
        baton_conv_backward(
            dy.as_ptr(),
            x.as_ptr(),
            weight.as_ptr(),
            window.stride as i64,
            window.padding as i64,
            is_weight_gradient,
            &mut out,
        )
    });
    unsafe { Tensor::from_ptr(out) }
}

/// An undefined tensor, then the gradients of a batch norm's gamma and beta, from `dy`, `x`, gamma,
/// the mean and the inverse standard deviation.
pub fn compute_batch_norm_parameter_gradients(inputs: [&Tensor; 5]) -> [Tensor; 3] {
    collect_outputs(|out| unsafe {
        baton_batch_norm_parameter_gradients(&inputs.map(Tensor::as_ptr), out)
    })
}

/// The gradients of a layer norm's input, gamma and beta, from `dy`, `x`, the mean, the inverse
/// standard deviation, gamma and beta.
pub fn layer_norm_backward(inputs: [&Tensor; 6]) -> [Tensor; 3] {
    collect_outputs(|out| unsafe { baton_layer_norm_backward(&inputs.map(Tensor::as_ptr), out) })
}

/// An implementation of fused attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttentionLibrary {
    /// On a GPU or the CPU.
    Flash,
    /// On a GPU.
    Cudnn,
}

/// The attention of queries, keys and values, then two tensors that its backward pass needs.
pub fn compute_attention(library: AttentionLibrary, inputs: &[Tensor; 3]) -> [Tensor; 3] {
    let function = match library {
        AttentionLibrary::Flash => baton_flash_attention,
        AttentionLibrary::Cudnn => baton_cudnn_attention,
    };
    collect_outputs(|out| unsafe { function(&inputs.each_ref().map(Tensor::as_ptr), out) })
}

/// The gradients of `inputs`, given what [`compute_attention`] returned.
pub fn backpropagate_attention(
    library: AttentionLibrary,
    dy: &Tensor,
    inputs: &[Tensor; 3],
    saved: &[Tensor; 3],
) -> [Tensor; 3] {
    let function = match library {
        AttentionLibrary::Flash => baton_flash_attention_backward,
        AttentionLibrary::Cudnn => baton_cudnn_attention_backward,
    };
    let [inputs, saved] = [inputs, saved].map(|tensors| tensors.each_ref().map(Tensor::as_ptr));
    collect_outputs(|out| unsafe { function(dy.as_ptr(), &inputs, &saved, out) })
}

/// Writes `left · right` to fp32 `output`, or adds it. On a GPU the operands may have 16 bits.
pub fn multiply_into(output: &Tensor, left: &Tensor, right: &Tensor, accumulates: bool) {
    unwind_on_error(unsafe {
        baton_multiply_into(output.as_ptr(), left.as_ptr(), right.as_ptr(), accumulates)
    });
}

/// Fills the tensors with zeros, in few launches.
pub fn zero_each(tensors: &[Tensor]) {
    let pointers: Vec<_> = tensors.iter().map(Tensor::as_ptr).collect();
    if !pointers.is_empty() {
        unwind_on_error(unsafe { baton_zero_each(pointers.as_ptr(), pointers.len()) });
    }
}

/// Copies the second of each pair to the first, in few launches.
pub fn copy_each(pairs: &[(Tensor, Tensor)]) {
    let (to, from): (Vec<_>, Vec<_>) = pairs
        .iter()
        .map(|(to, from)| (to.as_ptr(), from.as_ptr()))
        .unzip();
    if !pairs.is_empty() {
        unwind_on_error(unsafe { baton_copy_each(to.as_ptr(), from.as_ptr(), pairs.len()) });
    }
}

/// The learning rate, the update count, the gradient's divisor and the skip flag.
pub type StepInputs<'a> = &'a [Tensor; 4];

pub fn apply_adamw(
    weights: &Tensor,
    gradient: &Tensor,
    state: &[Tensor],
    inputs: StepInputs,
    decay: f64,
    [beta1, beta2]: [f64; 2],
    epsilon: f64,
) {
    let [rate, count, divisor, skip] = inputs.each_ref().map(Tensor::as_ptr);
    let [weights, gradient, first, second] =
        [weights, gradient, &state[0], &state[1]].map(Tensor::as_ptr);
    unwind_on_error(unsafe {
        baton_adamw(
            weights, gradient, first, second, count, rate, beta1, beta2, decay, epsilon, divisor,
            skip,
        )
    });
}

pub fn apply_sgd(
    weights: &Tensor,
    gradient: &Tensor,
    buffer: &Tensor,
    inputs: StepInputs,
    decay: f64,
    momentum: f64,
    nesterov: bool,
) {
    let [rate, _, divisor, skip] = inputs.each_ref().map(Tensor::as_ptr);
    unwind_on_error(unsafe {
        baton_sgd(
            weights.as_ptr(),
            gradient.as_ptr(),
            buffer.as_ptr(),
            rate,
            decay,
            momentum,
            nesterov,
            divisor,
            skip,
        )
    });
}
