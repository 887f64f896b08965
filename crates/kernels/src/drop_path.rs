//! Stochastic depth by systematic sampling, which gives a branch a fixed number of samples.
//!
//! With the keep rate *q* and one uniform *u* for each step and branch, position *i* of the global
//! batch is kept if floor((*i* + 1) *q* + *u*) > floor(*i q* + *u*). Each position is kept with
//! probability *q*, and any *n* consecutive positions keep floor(*n q*) or ceil(*n q*).

use std::ops::Range;

use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

/// *q* and *u* are fixed-point numbers, so that no rounding can break the bound on the count.
const FRACTION_BITS: u32 = 32;

/// The samples of a micro-batch that one branch computes. Each has a *slot*, its index in the
/// branch.
#[derive(Debug, Clone, PartialEq)]
pub struct DropPathMask<T = Tensor<1>> {
    /// `[slots]`: each slot's sample.
    pub samples: T,
    /// `[samples]`: each sample's slot, or -1.
    pub slots: T,
    /// `[slots]`: the factor on each slot's output. It is 0 for a slot that is only padding.
    pub scales: T,
}

impl<T> DropPathMask<T> {
    /// Converts each array, in the order of the fields.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> DropPathMask<U> {
        DropPathMask {
            samples: convert(self.samples),
            slots: convert(self.slots),
            scales: convert(self.scales),
        }
    }
}

impl DropPathMask {
    fn to_indices(&self) -> Tensor<1, Int> {
        self.samples.clone().int()
    }

    /// The rows of the slots' samples, from `[samples * tokens, width]`.
    pub(crate) fn gather(&self, rows: Tensor<2>) -> Tensor<2> {
        let ([row_count, width], [sample_count]) = (rows.dims(), self.slots.dims());
        let by_sample = rows.reshape([sample_count, row_count / sample_count * width]);
        (by_sample.select(0, self.to_indices())).reshape([-1, width as i32])
    }

    /// Adds fp32 `branch`, `[slots * tokens, width]`, to its samples' rows of `rows`.
    pub(crate) fn scatter_add(&self, rows: Tensor<2>, branch: Tensor<2>) -> Tensor<2> {
        let (dims, [sample_count], [slot_count]) =
            (rows.dims(), self.slots.dims(), self.samples.dims());
        let sample_len = dims[0] / sample_count * dims[1];
        let (rows, branch) = (
            rows.reshape([sample_count, sample_len]),
            branch.reshape([slot_count, sample_len]),
        );
        (rows.select_assign(0, self.to_indices(), branch, IndexingUpdateOp::Add)).reshape(dims)
    }

    /// `branch`, `[slots * tokens, width]`, times each slot's scale, in fp32.
    pub(crate) fn scale(&self, branch: Tensor<2>) -> Tensor<2> {
        let (dims, [slot_count]) = (branch.dims(), self.scales.dims());
        let by_slot = branch.cast(DType::F32).reshape([slot_count as i32, -1]);
        (by_slot * self.scales.clone().unsqueeze_dim(1)).reshape(dims)
    }
}

/// One branch's choice of samples in one step.
#[derive(Debug, Clone, Copy)]
pub struct DropPathSampler {
    keep_rate: f64,
    fixed_keep_rate: u64,
    fixed_offset: u64,
}

impl DropPathSampler {
    /// `uniform` is *u*, in 0..1.
    pub fn new(drop_rate: f64, uniform: f32) -> Self {
        let to_fixed_point = |value: f64| (value * (1u64 << FRACTION_BITS) as f64) as u64;
        Self {
            keep_rate: 1.0 - drop_rate,
            fixed_keep_rate: to_fixed_point(1.0 - drop_rate),
            fixed_offset: to_fixed_point(uniform.into()),
        }
    }

    /// The number of kept positions before `position`.
    fn count_kept(&self, position: usize) -> u64 {
        (position as u64 * self.fixed_keep_rate + self.fixed_offset) >> FRACTION_BITS
    }

    /// Whether the sample at `position` of the global batch takes the branch.
    pub fn is_kept(&self, position: usize) -> bool {
        self.count_kept(position + 1) > self.count_kept(position)
    }

    /// The mask of the micro-batch at `positions`. It has at least one slot. If `has_static_shape`,
    /// it has ceil(*n q*) whatever *u* and the first position are. A dropped sample fills the
    /// padding slot.
    pub fn build_mask(
        &self,
        positions: Range<usize>,
        has_static_shape: bool,
    ) -> DropPathMask<Vec<f32>> {
        let kept_count = self.count_kept(positions.end) - self.count_kept(positions.start);
        let max_count =
            (positions.len() as u64 * self.fixed_keep_rate).div_ceil(1 << FRACTION_BITS);
        let mut needs_padding = kept_count == 0 || (has_static_shape && kept_count < max_count);
        let mut mask = DropPathMask {
            samples: Vec::new(),
            slots: vec![-1.0; positions.len()],
            scales: Vec::new(),
        };
        for (sample, position) in positions.enumerate() {
            let is_kept = self.is_kept(position);
            if is_kept || std::mem::take(&mut needs_padding) {
                mask.slots[sample] = mask.samples.len() as f32;
                mask.samples.push(sample as f32);
                let scale = if is_kept { self.keep_rate.recip() } else { 0.0 };
                mask.scales.push(scale as f32);
            }
        }
        mask
    }
}
