//! Device memory as the kernels see it.

use std::any::Any;
use std::sync::Arc;

use cubecl_core::ir::{ElemType, FloatKind, UIntKind};

/// The alignment of the widest vector that a kernel loads: eight fp32 values.
pub const ALIGNMENT_BYTES: usize = 32;

/// The type of a matrix's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// An unsigned byte.
    U8,
}

impl Element {
    /// The size of one element.
    pub fn size_bytes(self) -> usize {
        ElemType::from(self).size()
    }
}

impl From<Element> for ElemType {
    fn from(element: Element) -> Self {
        match element {
            Element::F32 => Self::Float(FloatKind::F32),
            Element::F16 => Self::Float(FloatKind::F16),
            Element::Bf16 => Self::Float(FloatKind::BF16),
            Element::U8 => Self::UInt(UIntKind::U8),
        }
    }
}

/// Allocates the results and the temporary buffers of kernels.
pub trait Allocator: Send + Sync {
    /// Returns an uninitialized, contiguous matrix. Its memory may be reused once it is dropped,
    /// but only by work that is later on the same stream.
    fn allocate(&self, dims: [usize; 2], element: Element) -> Matrix;
}

/// A row-major matrix in the executor's memory. A vector is a matrix of one row.
#[derive(Clone)]
pub struct Matrix {
    owner: Arc<dyn Any + Send + Sync>,
    address: usize,
    dims: [usize; 2],
    row_stride: usize,
    element: Element,
}

/// One pointer parameter of a launch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Argument {
    pub address: usize,
    /// The memory traffic that the launch causes through this pointer, for profiles.
    pub traffic_bytes: usize,
}

impl Matrix {
    /// Panics unless `address` is a multiple of [`ALIGNMENT_BYTES`].
    ///
    /// # Safety
    ///
    /// While `owner` lives, `address` must point to `dims[0]` rows of `dims[1]` elements, each row
    /// `row_stride` elements after the previous one.
    pub unsafe fn from_raw_parts(
        owner: Arc<dyn Any + Send + Sync>,
        address: usize,
        dims: [usize; 2],
        row_stride: usize,
        element: Element,
    ) -> Self {
        assert!(
            address.is_multiple_of(ALIGNMENT_BYTES),
            "address {address:#x} is not a multiple of {ALIGNMENT_BYTES}"
        );
        Self {
            owner,
            address,
            dims,
            row_stride,
            element,
        }
    }

    /// The object that keeps the memory alive.
    pub fn owner(&self) -> &(dyn Any + Send + Sync) {
        &*self.owner
    }

    /// The row count and the column count.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The type of the elements.
    pub fn element(&self) -> Element {
        self.element
    }

    pub(crate) fn element_count(&self) -> usize {
        self.dims[0] * self.dims[1]
    }

    pub(crate) fn row_stride(&self) -> usize {
        self.row_stride
    }

    /// Checks that the matrix has `element_count` elements of type `element`, in any row stride.
    #[track_caller]
    pub(crate) fn bind_strided(&self, element_count: usize, element: Element) -> Argument {
        assert_eq!(
            (self.element_count(), self.element),
            (element_count, element),
            "the element count and type of a kernel argument"
        );
        Argument {
            address: self.address,
            traffic_bytes: element_count * element.size_bytes(),
        }
    }

    /// As [`bind_strided`](Self::bind_strided), for a kernel that needs contiguous rows.
    #[track_caller]
    pub(crate) fn bind(&self, element_count: usize, element: Element) -> Argument {
        assert!(
            self.dims[0] == 1 || self.row_stride == self.dims[1],
            "a kernel argument of dims {:?} has the row stride {}",
            self.dims,
            self.row_stride
        );
        self.bind_strided(element_count, element)
    }

    /// For a matrix whose dims and type the kernel's other arguments were derived from.
    #[track_caller]
    pub(crate) fn bind_all(&self) -> Argument {
        self.bind(self.element_count(), self.element)
    }
}

impl Argument {
    /// For a buffer that the kernel both reads and writes.
    pub fn in_place(mut self) -> Self {
        self.traffic_bytes *= 2;
        self
    }
}

/// [`Matrix::bind`], or a null pointer that the kernel is compiled not to use.
#[track_caller]
pub(crate) fn bind_optional(
    matrix: Option<&Matrix>,
    element_count: usize,
    element: Element,
) -> Argument {
    match matrix {
        Some(matrix) => matrix.bind(element_count, element),
        None => Argument::default(),
    }
}
