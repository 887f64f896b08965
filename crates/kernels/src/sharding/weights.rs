//! The weights of one step, gathered from the ranks' shards.
//!
//! Under mixed precision only the 16-bit copy is gathered. The few parameters that a model reads in
//! fp32, such as biases and norms, are summed over the ranks with zeros where a rank does not own
//! them, which is exact. The first step finds them and sends each alone; later steps send all in
//! one call.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;

use super::{PendingBuffer, ShardExchange, lock};
use crate::PARAMETER_ALIGNMENT;
use crate::portable::concatenate;

/// An all-reduce sends 8 bytes per fp32 weight, and the 16-bit gather saves 2 per weight. So it
/// pays only while fewer than one in this many weights are read in fp32.
const BREAK_EVEN_RATIO: usize = 4;

/// The trainable weights of one step. All ranks must read the same ranges in the same order.
pub struct GatheredWeights {
    exchange: Arc<ShardExchange>,
    buffer: Mutex<PendingBuffer>,
    /// This rank's fp32 weights, if `buffer` has the autocast copy.
    fp32_shard: Option<Tensor<1>>,
    /// By start and end.
    fp32_parameters: Mutex<BTreeMap<(usize, usize), Tensor<1>>>,
}

impl GatheredWeights {
    pub(super) fn start(
        exchange: Arc<ShardExchange>,
        shard: Tensor<1>,
        autocast_shard: Option<Tensor<1>>,
    ) -> Self {
        let ranges: Vec<_> = (lock(&exchange.fp32_ranges).iter())
            .map(|&(start, end)| start..end)
            .collect();
        let fp32_len: usize = ranges.iter().map(Range::len).sum();
        let autocast_shard =
            autocast_shard.filter(|_| BREAK_EVEN_RATIO * fp32_len < exchange.layout.flat_len());
        let fp32_shard = autocast_shard.is_some().then(|| shard.clone());
        let buffer = (exchange.transport)
            .start_all_gather(&exchange.layout, autocast_shard.unwrap_or(shard));
        let fp32_parameters = match &fp32_shard {
            Some(shard) if !ranges.is_empty() => gather_ranges(&exchange, shard, &ranges),
            _ => BTreeMap::new(),
        };
        Self {
            exchange,
            buffer: Mutex::new(buffer),
            fp32_shard,
            fp32_parameters: Mutex::new(fp32_parameters),
        }
    }

    /// Waits for `range` of the flat buffer. It is in fp32, or if `is_autocast`, as
    /// [`cast_weights`](crate::Operations::cast_weights) returns it.
    pub fn read_range(&self, range: Range<usize>, is_autocast: bool) -> Tensor<1> {
        if let Some(shard) = self.fp32_shard.as_ref().filter(|_| !is_autocast) {
            let (key, mut parameters) = ((range.start, range.end), lock(&self.fp32_parameters));
            if lock(&self.exchange.fp32_ranges).insert(key) {
                parameters.extend(gather_ranges(&self.exchange, shard, &[range]));
            }
            return parameters[&key].clone();
        }
        let values = (*lock(&self.buffer))(range);
        match is_autocast && self.fp32_shard.is_none() {
            true => (self.exchange.backend.cast_weights(&values)).unwrap_or(values),
            false => values,
        }
    }
}

/// Collective. The values in `ranges` of the flat buffer, by start and end, from one all-reduce.
fn gather_ranges(
    exchange: &ShardExchange,
    shard: &Tensor<1>,
    ranges: &[Range<usize>],
) -> BTreeMap<(usize, usize), Tensor<1>> {
    let (mut offsets, mut packed_len) = (Vec::new(), 0);
    for range in ranges {
        offsets.push(packed_len);
        packed_len += range.len().next_multiple_of(PARAMETER_ALIGNMENT);
    }
    let zeros = Tensor::<1>::zeros([packed_len], &shard.device());
    let slice_zeros = |gap: Range<usize>| (!gap.is_empty()).then(|| zeros.clone().slice(gap));
    let (mut parts, mut end) = (Vec::new(), 0);
    for (range, offset) in ranges.iter().zip(&offsets) {
        for owned in exchange.layout.list_owned_ranges(range) {
            let start = offset + owned.flat.start - range.start;
            parts.extend(slice_zeros(end..start));
            end = start + owned.flat.len();
            parts.push(shard.clone().slice(owned.shard));
        }
    }
    parts.extend(slice_zeros(end..packed_len));
    let packed = exchange.backend.all_reduce(concatenate(parts), false);
    let unpack_range = |(range, offset): (&Range<usize>, usize)| {
        let values = packed.clone().narrow(0, offset, range.len());
        ((range.start, range.end), values)
    };
    ranges.iter().zip(offsets).map(unpack_range).collect()
}
