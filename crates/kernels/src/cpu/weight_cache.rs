//! Caches packed weights across forward passes. At a small batch size, packing takes a third of the
//! inference time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::Tensor;

use super::buffer::Contiguous;
use super::pack::{PackedMatrix, Weight};
use super::simd::Format;
use super::winograd::ConvAlgorithm;

/// The packed forms of the weights in the registered flat buffers.
#[derive(Default)]
pub struct PackedWeightCache(Mutex<Vec<CachedBuffer>>);

struct CachedBuffer {
    /// This reference makes Burn copy the tensor on a write, so an address always has the same
    /// values.
    values: Contiguous<f32>,
    /// Keyed by the weight's address, its shape, the algorithm, and the element count per word.
    packed_weights: HashMap<(usize, [usize; 3], ConvAlgorithm, usize), Arc<PackedMatrix>>,
}

impl PackedWeightCache {
    fn lock_buffers(&self) -> MutexGuard<'_, Vec<CachedBuffer>> {
        self.0.lock().expect("no panic holds this lock")
    }

    /// Registers `buffers`, and evicts the entries of all other buffers.
    pub fn set_buffers(&self, buffers: Vec<Tensor<1>>) {
        let mut registered = self.lock_buffers();
        let mut previous = std::mem::take(&mut *registered);
        for values in buffers.into_iter().map(Contiguous::<f32>::from_tensor) {
            let has_same_address = |previous: &&mut CachedBuffer| {
                previous.values.as_ptr_range() == values.as_ptr_range()
            };
            let packed_weights = previous
                .iter_mut()
                .find(has_same_address)
                .map(|previous| std::mem::take(&mut previous.packed_weights));
            registered.push(CachedBuffer {
                values,
                packed_weights: packed_weights.unwrap_or_default(),
            });
        }
    }

    /// Calls [`PackedMatrix::pack_forward`], and caches the result if `weight` is in a registered
    /// buffer.
    pub fn get_or_pack<F: Format>(&self, weight: Weight) -> Arc<PackedMatrix> {
        let pack_weight = || Arc::new(PackedMatrix::pack_forward::<F>(weight));
        let (mut buffers, start) = (self.lock_buffers(), weight.values.as_ptr());
        match buffers
            .iter_mut()
            .find(|buffer| buffer.values.as_ptr_range().contains(&start))
        {
            Some(buffer) => buffer
                .packed_weights
                .entry((start.addr(), weight.dims, weight.algorithm, F::PACK))
                .or_insert_with(pack_weight)
                .clone(),
            None => pack_weight(),
        }
    }
}
