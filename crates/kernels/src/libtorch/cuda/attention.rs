//! Attention on the faster of cuDNN and flash attention.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use baton_fused::kernels::attention::pack_gradients;
use burn::tensor::Tensor;

use super::CudaBackend;
use super::gpu::Gpu;
use super::matrix::{read_raw, split_row, to_tensor};
use crate::errors::unwrap_or_unwind;
use crate::libtorch::attention::{AttentionLibrary, apply_attention};
use crate::{Attention, AttentionBackward, catch_device_error, transformer};

const MAX_HEAD_WIDTH: usize = 192;
/// cuDNN must be this much faster to be chosen, so that noise does not change the choice between
/// runs.
const MIN_CUDNN_SPEEDUP: f32 = 1.05;

/// Remembers the library for each head width and token count. It is timed on the first batch size.
pub struct AttentionSelector {
    /// Whether the libraries support the device and the compute dtype.
    is_supported: bool,
    choices: Mutex<HashMap<[usize; 2], AttentionLibrary>>,
}

impl AttentionSelector {
    pub fn new(is_supported: bool) -> Self {
        Self {
            is_supported,
            choices: Mutex::default(),
        }
    }

    fn select(&self, inputs: &Attention, gpu: Option<&Gpu>) -> Option<AttentionLibrary> {
        let width = inputs.head_width();
        if !self.is_supported || !width.is_multiple_of(8) || width > MAX_HEAD_WIDTH {
            return None;
        }
        let Some(gpu) = gpu else {
            return Some(AttentionLibrary::Flash);
        };
        let key = [width, inputs.packed.dims()[0] / inputs.batch_size];
        let mut choices = self.choices.lock().unwrap_or_else(PoisonError::into_inner);
        Some(
            *choices
                .entry(key)
                .or_insert_with(|| find_faster_library(inputs, gpu)),
        )
    }
}

fn find_faster_library(inputs: &Attention, gpu: &Gpu) -> AttentionLibrary {
    let measure_library = |library| {
        gpu.measure_milliseconds(&|| {
            let (y, backward) = apply_attention(inputs.clone(), library);
            drop(backward(y));
        })
    };
    let flash_time = measure_library(AttentionLibrary::Flash);
    // cuDNN has no kernel for some shapes on some GPUs, and reports that only when it is called.
    match catch_device_error(|| measure_library(AttentionLibrary::Cudnn)) {
        Ok(time) if time * MIN_CUDNN_SPEEDUP < flash_time => AttentionLibrary::Cudnn,
        _ => AttentionLibrary::Flash,
    }
}

pub fn attend(backend: &CudaBackend, inputs: Attention) -> (Tensor<2>, AttentionBackward) {
    let Some(library) = backend
        .attention_selector
        .select(&inputs, backend.gpu.as_ref())
    else {
        return transformer::attention(inputs);
    };
    let ((y, backward), launcher) = (apply_attention(inputs, library), backend.launcher.clone());
    let backward = move |dy| {
        let gradients = backward(dy).map(read_raw);
        let (packed, sums) = unwrap_or_unwind(pack_gradients(&launcher, gradients.each_ref()));
        let [bias_gradient] = split_row(sums);
        (to_tensor(&packed), Some(bias_gradient))
    };
    (y, Box::new(backward))
}
