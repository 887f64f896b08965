//! A strided array view of any element type and byte order.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};

/// The dtype of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are named after Rust's types")]
pub enum ElementType {
    I8,
    I16,
    I32,
    I64,
    /// Also used for `bool`.
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

impl ElementType {
    /// The type with the NumPy type code `code`, such as `f4`.
    pub fn from_numpy_code(code: &[u8]) -> Option<Self> {
        Some(match code {
            b"i1" => Self::I8,
            b"i2" => Self::I16,
            b"i4" => Self::I32,
            b"i8" => Self::I64,
            b"u1" | b"b1" => Self::U8,
            b"u2" => Self::U16,
            b"u4" => Self::U32,
            b"u8" => Self::U64,
            b"f2" => Self::F16,
            b"f4" => Self::F32,
            b"f8" => Self::F64,
            _ => return None,
        })
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// A view of an array in a file's bytes. Elements are decoded on demand, in row-major order.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    shape: Vec<usize>,
    /// In elements. `None` is row-major and dense.
    strides: Option<Vec<usize>>,
    element_type: ElementType,
    big_endian: bool,
    bytes: Cow<'a, [u8]>,
}

/// The element count of `shape`. The overflow check treats empty axes as 1, so the product of any
/// subset of axes fits too.
pub(crate) fn count_elements(shape: &[usize]) -> Result<usize> {
    let byte_count = shape
        .iter()
        .try_fold(8_usize, |product, &len| product.checked_mul(len.max(1)));
    byte_count.with_context(|| format!("the shape {shape:?} is too large"))?;
    Ok(shape.iter().product())
}

/// Converts each element of `$array` to `$to`, as `as` does.
macro_rules! convert {
    ($array:expr, $to:ty) => {
        match $array.element_type {
            ElementType::I8 => $array.map_elements(|bytes| i8::from_le_bytes(bytes) as $to),
            ElementType::I16 => $array.map_elements(|bytes| i16::from_le_bytes(bytes) as $to),
            ElementType::I32 => $array.map_elements(|bytes| i32::from_le_bytes(bytes) as $to),
            ElementType::I64 => $array.map_elements(|bytes| i64::from_le_bytes(bytes) as $to),
            ElementType::U8 => $array.map_elements(|bytes| u8::from_le_bytes(bytes) as $to),
            ElementType::U16 => $array.map_elements(|bytes| u16::from_le_bytes(bytes) as $to),
            ElementType::U32 => $array.map_elements(|bytes| u32::from_le_bytes(bytes) as $to),
            ElementType::U64 => $array.map_elements(|bytes| u64::from_le_bytes(bytes) as $to),
            ElementType::F16 => {
                $array.map_elements(|bytes| f16::from_le_bytes(bytes).to_f32() as $to)
            }
            ElementType::Bf16 => {
                $array.map_elements(|bytes| bf16::from_le_bytes(bytes).to_f32() as $to)
            }
            ElementType::F32 => $array.map_elements(|bytes| f32::from_le_bytes(bytes) as $to),
            ElementType::F64 => $array.map_elements(|bytes| f64::from_le_bytes(bytes) as $to),
        }
    };
}

impl<'a> Array<'a> {
    /// A view of little-endian `bytes` in row-major order.
    pub fn new(
        element_type: ElementType,
        shape: Vec<usize>,
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        let (bytes, expected_len) = (bytes.into(), count_elements(&shape)? * element_type.size());
        ensure!(
            bytes.len() == expected_len,
            "an array of shape {shape:?} has {} bytes, expected {expected_len}",
            bytes.len()
        );
        Ok(Self {
            shape,
            strides: None,
            element_type,
            big_endian: false,
            bytes,
        })
    }

    /// A view of little-endian `bytes` in column-major (Fortran) order.
    pub fn from_column_major(
        element_type: ElementType,
        mut shape: Vec<usize>,
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        shape.reverse();
        let reversed: Vec<_> = (0..shape.len()).rev().collect();
        Self::new(element_type, shape, bytes)?.permute_axes(&reversed)
    }

    /// Sets the byte order of the elements.
    pub fn with_byte_order(self, big_endian: bool) -> Self {
        Self { big_endian, ..self }
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has the length 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, rounded to `f32`.
    pub fn to_f32_vec(&self) -> Vec<f32> {
        convert!(self, f32)
    }

    /// The elements as `f64`.
    pub fn to_f64_vec(&self) -> Vec<f64> {
        convert!(self, f64)
    }

    /// The elements as `i64`. Floats must be integral, and a `u64` above `i64::MAX` wraps around.
    pub fn to_i64_vec(&self) -> Result<Vec<i64>> {
        if matches!(
            self.element_type,
            ElementType::F16 | ElementType::Bf16 | ElementType::F32 | ElementType::F64
        ) {
            ensure!(
                self.to_f64_vec().iter().all(|float| float.fract() == 0.0),
                "expected integers"
            );
        }
        Ok(convert!(self, i64))
    }

    pub(crate) fn from_f64_slice(shape: Vec<usize>, values: &[f64]) -> Result<Self> {
        let bytes: Vec<_> = values.iter().map(|value| value.to_le_bytes()).collect();
        Self::new(ElementType::F64, shape, bytes.into_flattened())
    }

    /// A view of `bytes` with `strides`, in elements.
    pub(crate) fn from_strides(
        element_type: ElementType,
        shape: Vec<usize>,
        strides: Vec<usize>,
        bytes: Cow<'a, [u8]>,
    ) -> Result<Self> {
        ensure!(
            shape.len() == strides.len(),
            "a tensor's shape and strides differ in length"
        );
        let last_offset = (shape.iter().zip(&strides)).try_fold(0_usize, |sum, (len, stride)| {
            sum.checked_add(len.saturating_sub(1).checked_mul(*stride)?)
        });
        ensure!(
            count_elements(&shape)? == 0
                || last_offset
                    .is_some_and(|last_offset| last_offset < bytes.len() / element_type.size()),
            "a tensor of shape {shape:?} is out of the bounds of its storage"
        );
        let strides = (strides != compute_row_major_strides(&shape)).then_some(strides);
        Ok(Self {
            shape,
            strides,
            element_type,
            big_endian: false,
            bytes,
        })
    }

    /// The view whose axis `i` is axis `order[i]` of this row-major one.
    pub(crate) fn permute_axes(self, order: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        ensure!(
            order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
            "invalid axis permutation {order:?} for rank {rank}"
        );
        let permute_values = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
        Ok(Self {
            shape: permute_values(&self.shape),
            strides: Some(permute_values(&compute_row_major_strides(&self.shape))),
            ..self
        })
    }

    /// The number of bytes that were copied to create this view.
    pub(crate) fn owned_byte_count(&self) -> usize {
        match &self.bytes {
            Cow::Borrowed(_) => 0,
            Cow::Owned(bytes) => bytes.capacity(),
        }
    }

    /// Whether it has more elements than its storage, so that some are repeated.
    pub(crate) fn is_broadcast(&self) -> bool {
        self.len() > self.bytes.len() / self.element_type.size()
    }

    fn map_elements<const N: usize, T>(&self, convert: impl Fn([u8; N]) -> T) -> Vec<T> {
        let elements = self.bytes.as_chunks::<N>().0;
        let decode_element = |&(mut bytes): &[u8; N]| {
            if self.big_endian {
                bytes.reverse();
            }
            convert(bytes)
        };
        let Some(strides) = &self.strides else {
            return elements[..self.len()].iter().map(decode_element).collect();
        };
        let (mut indices, mut offset) = (vec![0; strides.len()], 0_usize);
        let decode_next_element = |_| {
            let value = decode_element(&elements[offset]);
            for axis in (0..strides.len()).rev() {
                if indices[axis] + 1 < self.shape[axis] {
                    indices[axis] += 1;
                    offset += strides[axis];
                    break;
                }
                offset -= std::mem::take(&mut indices[axis]) * strides[axis];
            }
            value
        };
        (0..self.len()).map(decode_next_element).collect()
    }
}

fn compute_row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|next| shape[next..].iter().product())
        .collect()
}
