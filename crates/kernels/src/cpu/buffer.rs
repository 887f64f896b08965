//! Buffers for the kernels, conversions from and to Burn's tensors, and parallel loops.

use std::marker::PhantomData;

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::tensor::{Element, Tensor, TensorData};
use bytemuck::Pod;
use rayon::prelude::*;

/// Calls `job` with each index in `0..count` on the thread pool. Its result must not depend on the
/// thread.
pub fn run_parallel(count: usize, job: impl Fn(usize) + Sync + Send) {
    (0..count).into_par_iter().with_max_len(1).for_each(job);
}

/// Splits `0..len` into ranges of length `block`, and calls `job(index, range)` for each on the
/// thread pool.
pub fn run_parallel_blocks(
    len: usize,
    block: usize,
    job: impl Fn(usize, std::ops::Range<usize>) + Sync + Send,
) {
    run_parallel(len.div_ceil(block), |index| {
        job(index, index * block..len.min((index + 1) * block))
    });
}

/// A tensor's elements in row-major order.
pub struct Contiguous<E> {
    tensor: FlexTensor,
    element: PhantomData<E>,
}

impl<E: Element + Pod> Contiguous<E> {
    pub fn from_tensor<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = if tensor.dtype() == E::dtype() {
            tensor
        } else {
            tensor.cast(E::dtype())
        };
        Self::new(
            tensor
                .try_into_primitive::<Flex>()
                .expect("CPU kernels get untracked CPU tensors"),
        )
    }

    pub fn new(tensor: FlexTensor) -> Self {
        let tensor = if tensor.as_slice::<E>().is_some() {
            tensor
        } else {
            tensor.to_contiguous()
        };
        Self {
            tensor,
            element: PhantomData,
        }
    }

    /// The elements for writing, copied first if another tensor shares them.
    pub fn make_mut(&mut self) -> &mut [E] {
        if !self.tensor.is_unique() {
            self.tensor = FlexTensor::from_data(TensorData::new(
                self.to_vec(),
                self.tensor.layout().shape().clone(),
            ));
        }
        let (start, len) = (self.tensor.layout().start_offset(), self.len());
        &mut self.tensor.storage_mut()[start..start + len]
    }

    pub fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_primitive::<Flex>(self.tensor)
    }
}

impl<E: Element + Pod> std::ops::Deref for Contiguous<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        self.tensor.as_slice().expect("made contiguous in `new`")
    }
}

/// A pointer that parallel jobs share. Jobs that write through it must write disjoint ranges.
pub struct SharedPtr<E>(*mut E);

// SAFETY: it is only an address; each use states why its access is free of races.
unsafe impl<E> Send for SharedPtr<E> {}
unsafe impl<E> Sync for SharedPtr<E> {}

impl<E> Clone for SharedPtr<E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<E> Copy for SharedPtr<E> {}

impl<E> SharedPtr<E> {
    pub fn new(slice: &mut [E]) -> Self {
        Self(slice.as_mut_ptr())
    }

    /// The caller must not write through the result.
    pub fn read_only(slice: &[E]) -> Self {
        Self(slice.as_ptr().cast_mut())
    }

    #[inline(always)]
    pub fn get_ptr(self, index: usize) -> *mut E {
        self.0.wrapping_add(index)
    }

    pub fn cast_to_bytes(self) -> SharedPtr<u8> {
        SharedPtr(self.0.cast())
    }

    pub fn offset(self, elements: usize) -> Self {
        Self(self.get_ptr(elements))
    }
}

/// Returns a vector of `len` elements that `fill` initializes. Zeroing it first would cost a pass
/// over memory.
///
/// # Safety
///
/// `fill` must write every element.
pub unsafe fn create_vec_with<E>(len: usize, fill: impl FnOnce(SharedPtr<E>)) -> Vec<E> {
    let mut values = Vec::with_capacity(len);
    fill(SharedPtr(values.as_mut_ptr()));
    // SAFETY: guaranteed by the caller.
    unsafe { values.set_len(len) };
    values
}

pub fn to_tensor<E: Element, const D: usize>(values: Vec<E>, dims: [usize; D]) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(TensorData::new(values, dims)))
}

/// Runs `map(from, to)`, in place if no other tensor shares `input`'s memory.
///
/// # Safety
///
/// `map` must write every element of `to`, and must not read `from[i]` after writing `to[i]`.
pub unsafe fn map_in_place<E: Element + Pod, const D: usize>(
    input: Tensor<D>,
    map: impl FnOnce(SharedPtr<E>, SharedPtr<E>),
) -> Tensor<D> {
    let dims = input.dims();
    let mut input = Contiguous::<E>::from_tensor(input);
    if input.tensor.is_unique() {
        let pointer = SharedPtr::new(input.make_mut());
        map(pointer, pointer);
        input.into_tensor()
    } else {
        // SAFETY: guaranteed by the caller.
        to_tensor(
            unsafe { create_vec_with(input.len(), |to| map(SharedPtr::read_only(&input), to)) },
            dims,
        )
    }
}

#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// Uninitialized 32-bit words, aligned to a cache line.
pub struct ScratchBuffer {
    words: SharedPtr<f32>,
    _lines: Vec<CacheLine>,
}

impl ScratchBuffer {
    pub fn new(words: usize) -> Self {
        let mut lines = Vec::<CacheLine>::with_capacity(words.div_ceil(16));
        Self {
            words: SharedPtr(lines.as_mut_ptr().cast()),
            _lines: lines,
        }
    }

    #[inline(always)]
    pub fn get_ptr(&self, index: usize) -> *mut f32 {
        self.words.get_ptr(index)
    }

    pub fn as_shared_ptr(&self) -> SharedPtr<f32> {
        self.words
    }
}
