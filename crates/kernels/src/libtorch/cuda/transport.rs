//! Transfers buckets in device memory. The gathered weights are one flat buffer, so every
//! parameter is a view.

use std::sync::Arc;

use baton_collective::Collective;
use burn::tensor::Tensor;
use tch::Kind;

use crate::errors::unwrap_or_unwind;
use crate::libtorch::convert::{RawTensor, slice_flat, to_raw_tensor, wrap_raw_tensor};
use crate::{BucketTransport, PendingBuffer, PendingTensor, ShardLayout};

/// Makes the compute stream wait for a collective. It keeps that call's tensors allocated.
pub type Completion = Box<dyn FnOnce() + Send>;

/// Queues collectives on contiguous tensors of one type. Each runs after the computation that is
/// queued so far, and beside what is queued next.
pub trait CommunicationStream: Send + Sync {
    fn queue_all_gather(&self, chunk: RawTensor, bucket: RawTensor) -> Completion;

    fn queue_reduce_scatter(&self, bucket: RawTensor, chunk: RawTensor) -> Completion;
}

pub struct StreamTransport {
    pub stream: Box<dyn CommunicationStream>,
    pub world_size: usize,
}

impl BucketTransport for StreamTransport {
    fn start_all_gather(&self, layout: &ShardLayout, shard: Tensor<1>) -> PendingBuffer {
        let shard = to_raw_tensor(shard);
        let mut flat =
            RawTensor::empty([layout.padded_len() as i64], (shard.kind(), shard.device()));
        if !flat.device().is_cuda() {
            // With the host executor, a read that does not wait for its bucket shows in the tests.
            flat = flat.fill_(f64::NAN);
        }
        let bucket_count = layout.buckets().len();
        let queue_bucket = |index: usize| {
            self.stream.queue_all_gather(
                slice_flat(&shard, &layout.get_chunk(index).shard),
                slice_flat(&flat, &layout.buckets()[index]),
            )
        };
        let completions: Vec<_> = (0..bucket_count).map(queue_bucket).collect();
        let (layout, flat) = (layout.clone(), wrap_raw_tensor::<1>(flat));
        let mut completions = completions.into_iter();
        Box::new(move |range| {
            let awaited_count = bucket_count - completions.len();
            let missing_count = (layout.find_buckets(&range).end).saturating_sub(awaited_count);
            (completions.by_ref().take(missing_count)).for_each(|wait| wait());
            flat.clone().slice(range)
        })
    }

    fn start_reduce_scatter(&self, bucket: Tensor<1>, as_bf16: bool) -> PendingTensor {
        let kind = if as_bf16 { Kind::BFloat16 } else { Kind::Float };
        let bucket = to_raw_tensor(bucket).to_kind(kind);
        let chunk_len = bucket.numel() / self.world_size;
        let chunk = RawTensor::empty([chunk_len as i64], (kind, bucket.device()));
        let wait = (self.stream).queue_reduce_scatter(bucket, chunk.shallow_clone());
        Box::new(move || {
            wait();
            wrap_raw_tensor(chunk.to_kind(Kind::Float))
        })
    }
}

/// The host executor's stream. It takes the schedule that would expose a missing dependency: an
/// all-gather runs only when it is awaited, and a reduction reads its input at once.
pub struct HostStream(pub Arc<dyn Collective>);

impl CommunicationStream for HostStream {
    fn queue_all_gather(&self, chunk: RawTensor, mut bucket: RawTensor) -> Completion {
        let group = self.0.clone();
        Box::new(move || {
            let mut bytes = vec![0; chunk.numel() * chunk.kind().elt_size_in_bytes()];
            chunk.copy_data_u8(&mut bytes, chunk.numel());
            let bytes = unwrap_or_unwind(group.all_gather(&bytes));
            let gathered = RawTensor::from_data_size(&bytes, &bucket.size(), bucket.kind());
            bucket.copy_(&gathered);
        })
    }

    fn queue_reduce_scatter(&self, bucket: RawTensor, mut chunk: RawTensor) -> Completion {
        let mut values = vec![0f32; bucket.numel()];
        (bucket.to_kind(Kind::Float)).copy_data(&mut values, bucket.numel());
        let sum = (self.0).reduce_scatter(&mut values, bucket.kind() == Kind::BFloat16);
        let sum = RawTensor::from_slice(unwrap_or_unwind(sum));
        Box::new(move || chunk.copy_(&sum))
    }
}
