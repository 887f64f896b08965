//! Which rank owns which elements of the flat trainable buffer.

use std::ops::Range;

use crate::{PARAMETER_ALIGNMENT, ParameterGroup};

/// With more buckets, less communication is exposed at the ends of a step, but latency adds up.
const DEFAULT_BUCKET_COUNT: usize = 32;
/// By default, each rank's chunk of a bucket has at least this many elements: 256 KiB in fp32.
const MIN_DEFAULT_CHUNK_LEN: usize = 64 << 10;

/// The partition of a flat buffer among the ranks.
///
/// The buffer is padded with zeros and split into buckets, and each bucket into one equal chunk for
/// each rank. A rank's *shard* is the concatenation of its chunks. All boundaries are multiples of
/// [`PARAMETER_ALIGNMENT`]. With one rank, the shard is the flat buffer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ShardLayout {
    flat_len: usize,
    rank: usize,
    world_size: usize,
    buckets: Vec<Range<usize>>,
}

/// Consecutive elements of the flat buffer that one rank owns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnedRange {
    /// Their indices in the flat buffer.
    pub flat: Range<usize>,
    /// Their indices in the rank's shard.
    pub shard: Range<usize>,
}

impl ShardLayout {
    /// `bucket_count` is reduced if a chunk would be empty. `None` selects it by size.
    pub fn new(
        flat_len: usize,
        rank: usize,
        world_size: usize,
        bucket_count: Option<usize>,
    ) -> Self {
        assert!(rank < world_size);
        let (unit_len, bucket_count) = match world_size {
            1 => (1, Some(1)),
            _ => (PARAMETER_ALIGNMENT * world_size, bucket_count),
        };
        let unit_count = flat_len.div_ceil(unit_len).max(1);
        let default_count = flat_len / (MIN_DEFAULT_CHUNK_LEN * world_size);
        let bucket_count = bucket_count
            .unwrap_or(default_count.min(DEFAULT_BUCKET_COUNT))
            .clamp(1, unit_count);
        let get_start = |bucket: usize| bucket * unit_count / bucket_count * unit_len;
        Self {
            flat_len,
            rank,
            world_size,
            buckets: (0..bucket_count)
                .map(|bucket| get_start(bucket)..get_start(bucket + 1))
                .collect(),
        }
    }

    /// The same partition, as `rank` sees it.
    pub fn with_rank(&self, rank: usize) -> Self {
        assert!(rank < self.world_size);
        Self {
            rank,
            ..self.clone()
        }
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// The length of the flat buffer, without padding.
    pub fn flat_len(&self) -> usize {
        self.flat_len
    }

    /// The length of the flat buffer with its padding.
    pub fn padded_len(&self) -> usize {
        self.buckets.last().map_or(0, |bucket| bucket.end)
    }

    /// The length of every rank's shard. Its padding, if any, is at its end.
    pub fn shard_len(&self) -> usize {
        self.padded_len() / self.world_size
    }

    /// The buckets, in order. They cover the padded buffer.
    pub fn buckets(&self) -> &[Range<usize>] {
        &self.buckets
    }

    /// The indices of the buckets that intersect `range` of the flat buffer.
    pub fn find_buckets(&self, range: &Range<usize>) -> Range<usize> {
        let first = (self.buckets).partition_point(|bucket| bucket.end <= range.start);
        first..(self.buckets).partition_point(|bucket| bucket.start < range.end)
    }

    /// This rank's chunk of the bucket with the index `bucket`, including any padding.
    pub fn get_chunk(&self, bucket: usize) -> OwnedRange {
        let bucket = &self.buckets[bucket];
        let len = bucket.len() / self.world_size;
        let (flat_start, shard_start) = (
            bucket.start + self.rank * len,
            bucket.start / self.world_size,
        );
        OwnedRange {
            flat: flat_start..flat_start + len,
            shard: shard_start..shard_start + len,
        }
    }

    /// The nonempty parts of `range` of the flat buffer that this rank owns, in order.
    pub fn list_owned_ranges(&self, range: &Range<usize>) -> Vec<OwnedRange> {
        let intersect_chunk = |bucket| {
            let chunk = self.get_chunk(bucket);
            let flat = range.start.max(chunk.flat.start)..range.end.min(chunk.flat.end);
            let shard_start = chunk.shard.start + flat.start - chunk.flat.start;
            let shard = shard_start..shard_start + flat.len();
            (!flat.is_empty()).then_some(OwnedRange { flat, shard })
        };
        self.find_buckets(range)
            .filter_map(intersect_chunk)
            .collect()
    }

    /// Converts the ranges of `groups`, which cover the flat buffer, to ranges of this rank's
    /// shard. The padding joins the last group, and groups without elements here are removed.
    pub fn shard_groups(&self, groups: Vec<ParameterGroup>) -> Vec<ParameterGroup> {
        let convert_group = |group: ParameterGroup| {
            let is_last = group.range.end == self.flat_len;
            let end = if is_last {
                self.padded_len()
            } else {
                group.range.end
            };
            let owned = self.list_owned_ranges(&(group.range.start..end));
            let range = owned.first()?.shard.start..owned.last()?.shard.end;
            Some(ParameterGroup { range, ..group })
        };
        groups.into_iter().filter_map(convert_group).collect()
    }
}
