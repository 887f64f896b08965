//! Parallel loops over a matrix's rows that also accumulate column sums.

use super::buffer::{SharedPtr, run_parallel_blocks};
use super::simd::{Format, Vector};

/// The row count per job.
const JOB_ROWS: usize = 96;

/// One job's partial sums: the buffer of all jobs, and this job's offset in it.
#[derive(Clone, Copy)]
pub struct PartialSums(SharedPtr<f32>, usize);

impl PartialSums {
    /// Adds the first `count` lanes of `value` to the sums from `offset` on.
    ///
    /// # Safety
    ///
    /// `offset + count` must not exceed the `sum_count` of [`for_each_row`].
    #[inline(always)]
    pub unsafe fn add<V: Vector>(self, offset: usize, value: V, count: usize) {
        let to = self.0.get_ptr(self.1 + offset);
        // SAFETY: guaranteed by the caller; no other job accesses these sums.
        unsafe { (V::load(to, count) + value).store(to, count) }
    }
}

/// Calls `body(row, partial_sums)` for every row, in parallel, and returns `sum_count` totals.
/// `body` must be `#[inline(always)]`, and is compiled for `F`.
pub fn for_each_row<F: Format>(
    row_count: usize,
    sum_count: usize,
    body: impl Fn(usize, PartialSums) + Sync + Send + Copy,
) -> Vec<f32> {
    assert!(F::is_available());
    // A cache line of padding prevents false sharing between jobs.
    let stride = sum_count + 16;
    let mut partials = vec![0f32; row_count.div_ceil(JOB_ROWS) * stride];
    let partial = SharedPtr::new(&mut partials);
    run_parallel_blocks(row_count, JOB_ROWS, |job, rows| {
        // SAFETY: CPU support for `F` was checked.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                move || {
                    // A copy on the stack cannot be aliased by the stores, so it stays in
                    // registers.
                    let body = body;
                    for row in rows {
                        body(row, PartialSums(partial, job * stride));
                    }
                },
            )
        }
    });
    let mut totals = vec![0.0; sum_count];
    for partial in partials.chunks(stride) {
        let pairs = totals.iter_mut().zip(partial);
        pairs.for_each(|(total, value)| *total += value);
    }
    totals
}
