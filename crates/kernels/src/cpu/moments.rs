//! Column means and variances, accumulated by parallel jobs and merged in a fixed order.

use super::buffer::ScratchBuffer;
use super::simd::{MAX_LANES, Vector};

/// For each chunk of rows and each column: a pivot, the sum of the differences from it, and the sum
/// of their squares. The pivot is one of the values, so a large mean causes no cancellation in the
/// variance.
pub struct PartialMoments {
    words: ScratchBuffer,
    counts: Vec<usize>,
    column_count: usize,
    /// `column_count`, padded to full tiles.
    stride: usize,
}

impl PartialMoments {
    /// `counts` has the row count of each chunk.
    pub fn new(counts: Vec<usize>, column_count: usize) -> Self {
        let stride = column_count.next_multiple_of(4 * MAX_LANES);
        Self {
            words: ScratchBuffer::new(counts.len() * 3 * stride),
            counts,
            column_count,
            stride,
        }
    }

    /// Accumulates the first `height` rows of `values`, which belong to `chunk` and start at
    /// `column`.
    ///
    /// # Safety
    ///
    /// No other thread may access these columns of `chunk`. `is_first` must be true in the first
    /// call for them.
    #[inline(always)]
    pub unsafe fn add<V: Vector, const R: usize>(
        &self,
        chunk: usize,
        column: usize,
        values: [V; R],
        height: usize,
        is_first: bool,
    ) {
        let [pivots, sums, squares] =
            [0, 1, 2].map(|row| self.words.get_ptr((chunk * 3 + row) * self.stride + column));
        // SAFETY: guaranteed by the caller, and `stride` covers full tiles.
        unsafe {
            let (pivot, mut sum, mut square) = if is_first {
                values[0].store(pivots, V::LANES);
                (values[0], V::splat(0.0), V::splat(0.0))
            } else {
                (
                    V::load(pivots, V::LANES),
                    V::load(sums, V::LANES),
                    V::load(squares, V::LANES),
                )
            };
            for (row, &value) in values.iter().enumerate() {
                if row < height {
                    let difference = value - pivot;
                    (sum, square) = (sum + difference, difference.mul_add(difference, square));
                }
            }
            sum.store(sums, V::LANES);
            square.store(squares, V::LANES);
        }
    }

    /// The mean and the biased variance, as `[2, column_count]`.
    ///
    /// # Safety
    ///
    /// Every column of every chunk must have been passed to [`add`](Self::add).
    pub unsafe fn merge(&self) -> Vec<f32> {
        // SAFETY: guaranteed by the caller.
        let get_row = |index: usize| unsafe {
            std::slice::from_raw_parts(self.words.get_ptr(index * self.stride), self.column_count)
        };
        let origin = get_row(0);
        let (mut total, mut total_square) =
            (vec![0f64; self.column_count], vec![0f64; self.column_count]);
        for (chunk, &count) in self.counts.iter().enumerate() {
            let [pivots, sums, squares] = [0, 1, 2].map(|part| get_row(chunk * 3 + part));
            for column in 0..self.column_count {
                let (shift, sum) = (
                    f64::from(pivots[column]) - f64::from(origin[column]),
                    f64::from(sums[column]),
                );
                let shifted = sum + count as f64 * shift;
                total[column] += shifted;
                total_square[column] += f64::from(squares[column]) + shift * (sum + shifted);
            }
        }
        let count = self.counts.iter().sum::<usize>() as f64;
        let means = total
            .iter()
            .zip(origin)
            .map(|(sum, &origin)| f64::from(origin) + sum / count);
        let variances = total
            .iter()
            .zip(&total_square)
            .map(|(sum, square)| (square / count - (sum / count).powi(2)).abs());
        means.chain(variances).map(|value| value as f32).collect()
    }
}
