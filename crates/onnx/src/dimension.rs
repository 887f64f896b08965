//! Symbolic dimensions that are affine in the batch size.

use anyhow::{Result, ensure};

/// The recorded batch sizes. Two determine a dimension's coefficients and the third verifies them. None
/// is 1, which Burn special-cases.
pub const BATCH_SIZES: [usize; 3] = [2, 3, 7];

/// The dimension `batch_factor * batch_size + offset`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dim {
    pub batch_factor: i64,
    pub offset: i64,
}

impl Dim {
    pub const ONE: Self = Self::constant(1);
    pub const BATCH: Self = Self {
        batch_factor: 1,
        offset: 0,
    };

    pub const fn constant(offset: i64) -> Self {
        Self {
            batch_factor: 0,
            offset,
        }
    }

    /// The dimension that has `sizes` at the [`BATCH_SIZES`].
    pub fn from_recorded_sizes(sizes: [usize; 3]) -> Result<Self> {
        let [sizes, batch_sizes] =
            [sizes, BATCH_SIZES].map(|values| values.map(|value| value as i64));
        let batch_factor = (sizes[1] - sizes[0]) / (batch_sizes[1] - batch_sizes[0]);
        let offset = sizes[0] - batch_factor * batch_sizes[0];
        ensure!(
            batch_sizes.map(|batch_size| batch_factor * batch_size + offset) == sizes,
            "a dimension is {sizes:?} at the batch sizes {batch_sizes:?}, which is not linear in the batch size"
        );
        Ok(Self {
            batch_factor,
            offset,
        })
    }

    pub fn is_constant(&self) -> bool {
        self.batch_factor == 0
    }

    /// Fails if the dimension depends on the batch size.
    pub fn to_constant(self) -> Result<usize> {
        ensure!(
            self.is_constant(),
            "the axis depends on the batch size, expected a constant dimension"
        );
        Ok(self.offset as usize)
    }
}

impl From<usize> for Dim {
    fn from(offset: usize) -> Self {
        Self::constant(offset as i64)
    }
}

impl std::ops::Sub for Dim {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            batch_factor: self.batch_factor - other.batch_factor,
            offset: self.offset - other.offset,
        }
    }
}

/// The symbolic shape with the constant dimensions `dims`.
pub fn create_constant_shape(dims: &[usize]) -> Vec<Dim> {
    dims.iter().copied().map(Dim::from).collect()
}

/// The dimensions of `shape`, unless one depends on the batch size.
pub fn to_constant_dims(shape: &[Dim]) -> Option<Vec<usize>> {
    shape.iter().map(|dim| dim.to_constant().ok()).collect()
}
