//! Accumulates the gradients of a step's micro-batches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor};

use crate::portable::add_optional;

/// The gradient of one parameter.
#[derive(Debug, Clone)]
pub struct GradientPart {
    /// The parameter's first index in the flat buffer.
    pub offset: usize,
    /// In fp32 or the compute dtype.
    pub values: Tensor<1>,
}

/// The sum of all gradients since the last [`take_gradient`](Self::take_gradient).
///
/// Two parameters must be the same range of the flat buffer, or be disjoint.
pub trait GradientBuffer: Send + Sync {
    /// Adds `dyᵀ · x`, the gradient of the linear weight at `offset`, without a temporary tensor.
    /// Returns false, and does nothing, if the backend cannot.
    fn try_add_linear_gradient(&self, _offset: usize, _x: &Tensor<2>, _dy: &Tensor<2>) -> bool {
        false
    }

    /// Adds the gradients of some parameters.
    fn add_parts(&self, parts: Vec<GradientPart>);

    /// Returns fp32 tensors that make up the flat gradient, with zeros where nothing was added, and
    /// starts a new sum. They may share memory with that sum, so use them before the next backward
    /// pass.
    fn take_gradient(&self) -> Vec<Tensor<1>> {
        self.take_range(0..usize::MAX)
    }

    /// As [`take_gradient`](Self::take_gradient), for the part of the buffer in `range`. A sum's
    /// ranges must be taken from the last to the first, each once its parameters are complete.
    fn take_range(&self, range: Range<usize>) -> Vec<Tensor<1>>;
}

/// Removes the parameters that start in `range` or later, and returns those that intersect it, each
/// after that intersection and its offset, which is its key in `parameters`.
pub(crate) fn take_parameters<T: Clone>(
    parameters: &mut BTreeMap<usize, T>,
    range: &Range<usize>,
    get_len: impl Fn(&T) -> usize,
) -> Vec<(Range<usize>, usize, T)> {
    let taken = parameters.split_off(&range.start);
    let previous = (parameters.last_key_value()).map(|(&offset, value)| (offset, value.clone()));
    let intersect_range = |(offset, value): (usize, T)| {
        let intersection = offset.max(range.start)..(offset + get_len(&value)).min(range.end);
        (!intersection.is_empty()).then_some((intersection, offset, value))
    };
    previous
        .into_iter()
        .chain(taken)
        .filter_map(intersect_range)
        .collect()
}

/// The parts of `bounds` outside `ranges`, which are in order. One gap, possibly empty, precedes
/// each range, and one follows the last.
pub(crate) fn list_gaps(
    ranges: impl Iterator<Item = Range<usize>>,
    bounds: &Range<usize>,
) -> Vec<Range<usize>> {
    let gaps =
        ranges
            .chain(std::iter::once(bounds.end..bounds.end))
            .scan(bounds.start, |end, range| {
                assert!(
                    *end <= range.start,
                    "two parameters have overlapping ranges in the flat gradient buffer"
                );
                Some(std::mem::replace(end, range.end)..range.start)
            });
    gaps.collect()
}

/// The elements of `gradient`, a list of consecutive tensors, that are in `range`. Nothing is
/// copied.
pub fn slice_gradient(gradient: &[Tensor<1>], range: &Range<usize>) -> Vec<Tensor<1>> {
    let mut offset = 0;
    let slice_part = |part: &Tensor<1>| {
        let (start, len) = (offset, part.dims()[0]);
        offset += len;
        let [first, end] = [range.start, range.end].map(|index| index.clamp(start, offset) - start);
        (first < end).then(|| part.clone().slice(first..end))
    };
    gradient.iter().filter_map(slice_part).collect()
}

/// Keeps each parameter's gradient in the tensor that the backward pass made.
pub(crate) struct PerTensorGradients {
    len: usize,
    device: Device,
    by_offset: Mutex<BTreeMap<usize, Tensor<1>>>,
}

impl PerTensorGradients {
    pub fn new(len: usize, device: Device) -> Self {
        Self {
            len,
            device,
            by_offset: Mutex::default(),
        }
    }
}

impl GradientBuffer for PerTensorGradients {
    fn add_parts(&self, parts: Vec<GradientPart>) {
        let mut sums = self
            .by_offset
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        for GradientPart { offset, values } in parts {
            let sum = add_optional(values.cast(DType::F32), sums.remove(&offset));
            sums.insert(offset, sum);
        }
    }

    fn take_range(&self, range: Range<usize>) -> Vec<Tensor<1>> {
        let range = range.start..range.end.min(self.len);
        let mut sums = (self.by_offset.lock()).unwrap_or_else(PoisonError::into_inner);
        let sums = take_parameters(&mut sums, &range, |sum: &Tensor<1>| sum.dims()[0]);
        let gaps = list_gaps(sums.iter().map(|(part, ..)| part.clone()), &range);
        let mut sums =
            (sums.into_iter()).map(|(part, offset, sum)| match part.len() == sum.dims()[0] {
                true => sum,
                false => sum.narrow(0, part.start - offset, part.len()),
            });
        let mut gradient = Vec::new();
        for gap in gaps {
            gradient.extend((!gap.is_empty()).then(|| Tensor::zeros([gap.len()], &self.device)));
            gradient.extend(sums.next());
        }
        gradient
    }
}
