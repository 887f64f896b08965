//! Between Burn's tensors and the kernels' matrices.

use std::sync::Arc;

use baton_fused::{ALIGNMENT_BYTES, Allocator, Element, Matrix};
use burn::backend::libtorch::TchTensor;
use burn::tensor::{DType, Tensor};
use tch::Kind;

use crate::libtorch::convert::{RawTensor, into_primitive, to_i64_dims, wrap_raw_tensor};

/// Takes memory from libtorch's allocator, which a graph capture redirects to the graph's pool.
pub struct TorchAllocator(pub tch::Device);

impl Allocator for TorchAllocator {
    fn allocate(&self, dims: [usize; 2], element: Element) -> Matrix {
        let kind = match element {
            Element::F32 => Kind::Float,
            Element::F16 => Kind::Half,
            Element::Bf16 => Kind::BFloat16,
            Element::U8 => Kind::Uint8,
        };
        let mut tensor = RawTensor::empty(to_i64_dims(dims), (kind, self.0));
        if !self.0.is_cuda() && element != Element::U8 {
            // With the host executor, an element that a kernel fails to write shows in the tests.
            tensor = tensor.fill_(f64::NAN);
        }
        view_raw(tensor)
    }
}

pub fn to_element(dtype: DType) -> Element {
    match dtype {
        DType::F32 => Element::F32,
        DType::F16 => Element::F16,
        DType::BF16 => Element::Bf16,
        DType::U8 => Element::U8,
        other => unreachable!("no kernel takes {other:?}"),
    }
}

fn is_aligned(tensor: &RawTensor) -> bool {
    tensor.data_ptr().addr().is_multiple_of(ALIGNMENT_BYTES)
}

/// The last axis gives the columns. The matrix holds Burn's handle, so Burn does not reuse its
/// memory.
fn view(owner: TchTensor, row_stride: Option<usize>) -> Matrix {
    let column_count = owner.tensor.size().pop().unwrap_or(1) as usize;
    let dims = [owner.tensor.numel() / column_count, column_count];
    let element = to_element(burn::backend::TensorMetadata::dtype(&owner));
    let address = owner.tensor.data_ptr().expose_provenance();
    let row_stride = row_stride.unwrap_or_else(|| {
        assert!(owner.tensor.is_contiguous());
        column_count
    });
    // SAFETY: the tensor keeps this memory alive, and the layout was read from it.
    unsafe { Matrix::from_raw_parts(Arc::new(owner), address, dims, row_stride, element) }
}

/// `tensor`'s own memory, for a kernel to write. It must be contiguous and aligned.
pub fn view_raw(tensor: RawTensor) -> Matrix {
    view(TchTensor::new(tensor), None)
}

/// A contiguous and aligned copy.
fn copy_to_matrix(tensor: &RawTensor) -> Matrix {
    let mut copy = RawTensor::empty(tensor.size(), (tensor.kind(), tensor.device()));
    copy.copy_(tensor);
    view_raw(copy)
}

/// For a kernel to read. It is copied unless it is contiguous and aligned.
pub fn read_raw(tensor: RawTensor) -> Matrix {
    read_primitive(TchTensor::new(tensor))
}

fn read_primitive(owner: TchTensor) -> Matrix {
    match owner.tensor.is_contiguous() && is_aligned(&owner.tensor) {
        true => view(owner, None),
        false => copy_to_matrix(&owner.tensor),
    }
}

/// As [`read_raw`].
pub fn read_matrix<const D: usize>(tensor: Tensor<D>) -> Matrix {
    read_primitive(into_primitive(tensor))
}

/// As [`read_matrix`], for a kernel that takes a row stride.
pub fn read_strided_matrix(tensor: Tensor<2>) -> Matrix {
    let owner = into_primitive(tensor);
    match owner.tensor.stride()[..] {
        [row_stride, 1] if row_stride % 8 == 0 && is_aligned(&owner.tensor) => {
            view(owner, Some(row_stride as usize))
        }
        _ => read_primitive(owner),
    }
}

/// For a kernel to update in place. It is also copied if another tensor shares its memory.
pub fn take_matrix<const D: usize>(tensor: Tensor<D>) -> Matrix {
    let owner = into_primitive(tensor);
    match owner.can_mut() {
        true => read_primitive(owner),
        false => copy_to_matrix(&owner.tensor),
    }
}

fn get_owner(matrix: &Matrix) -> &TchTensor {
    (matrix.owner().downcast_ref()).expect("this module made the matrix")
}

pub fn to_raw(matrix: &Matrix) -> RawTensor {
    get_owner(matrix).tensor.shallow_clone()
}

/// A tensor of `dims` on `matrix`'s memory. Burn updates it in place only once `matrix` is dropped.
pub fn reshape_to_tensor<const D: usize>(matrix: &Matrix, dims: [usize; D]) -> Tensor<D> {
    let owner = get_owner(matrix);
    let view = TchTensor::from_existing(
        owner.tensor.view(to_i64_dims(dims).as_slice()),
        owner.storage.clone(),
    );
    Tensor::from_primitive::<burn::backend::LibTorch>(view)
}

pub fn to_tensor(matrix: &Matrix) -> Tensor<2> {
    reshape_to_tensor(matrix, matrix.dims())
}

/// The `N` equal parts of a matrix of one row, which nothing else may use.
pub fn split_row<const N: usize>(matrix: Matrix) -> [Tensor<1>; N] {
    let parts = to_raw(&matrix).view([N as i64, -1]);
    std::array::from_fn(|index| wrap_raw_tensor(parts.get(index as i64)))
}
