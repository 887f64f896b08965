//! Transfers buckets in host memory, on a thread with its own duplicate of the group.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};
use baton_collective::Collective;
use burn::tensor::{Device, Tensor, TensorData};

use super::{BucketTransport, PendingBuffer, PendingTensor, ShardLayout};
use crate::errors::unwrap_or_unwind;
use crate::portable::concatenate;
use crate::read_values;

type CollectiveFn = Box<dyn FnOnce(&dyn Collective) + Send>;

/// The thread exits once this is dropped and its queued functions have run.
pub struct HostTransport {
    /// Its communication time includes the waits for the thread.
    group: Arc<dyn Collective>,
    device: Device,
    queue: mpsc::Sender<CollectiveFn>,
}

impl HostTransport {
    /// Collective.
    pub fn open(group: Arc<dyn Collective>, device: Device) -> Result<Self> {
        let (duplicate, (queue, receiver)) = (group.duplicate()?, mpsc::channel::<CollectiveFn>());
        std::thread::Builder::new()
            .name("communication".into())
            .spawn(move || receiver.into_iter().for_each(|job| job(&*duplicate)))
            .context("cannot start the communication thread")?;
        Ok(Self {
            group,
            device,
            queue,
        })
    }

    fn start_transfer(
        &self,
        transfer: impl FnOnce(&dyn Collective) -> Result<TensorData> + Send + 'static,
    ) -> PendingTensor {
        let (sender, receiver) = mpsc::channel();
        // A result that no one awaits is discarded, and a thread that has ended fails the wait.
        _ = (self.queue).send(Box::new(move |group| _ = sender.send(transfer(group))));
        let (group, device) = (self.group.clone(), self.device.clone());
        Box::new(move || {
            let start_time = Instant::now();
            let result = receiver.recv();
            group.add_communication_time(start_time.elapsed());
            let data = unwrap_or_unwind(
                result
                    .context("the communication thread panicked")
                    .flatten(),
            );
            let dtype = data.dtype();
            Tensor::from_data(data, (&device, dtype))
        })
    }
}

impl BucketTransport for HostTransport {
    fn start_all_gather(&self, layout: &ShardLayout, shard: Tensor<1>) -> PendingBuffer {
        let start_bucket = |(index, bucket): (usize, &Range<usize>)| {
            let (chunk, len) = (
                shard.clone().slice(layout.get_chunk(index).shard),
                bucket.len(),
            );
            let chunk = chunk.into_data();
            self.start_transfer(move |group| {
                let bytes = group.all_gather(chunk.as_bytes())?;
                Ok(TensorData::from_bytes_vec(bytes, [len], chunk.dtype()))
            })
        };
        let transfers: Vec<_> = layout
            .buckets()
            .iter()
            .enumerate()
            .map(start_bucket)
            .collect();
        let (layout, mut transfers) = (layout.clone(), transfers.into_iter());
        let mut buckets: Vec<Tensor<1>> = Vec::new();
        Box::new(move |range| {
            let indices = layout.find_buckets(&range);
            let missing_count = indices.end.saturating_sub(buckets.len());
            buckets.extend(transfers.by_ref().take(missing_count).map(|wait| wait()));
            let slice_bucket = |index: usize| {
                let Range { start, end } = layout.buckets()[index];
                (buckets[index].clone())
                    .slice(range.start.max(start) - start..range.end.min(end) - start)
            };
            concatenate(indices.map(slice_bucket).collect())
        })
    }

    fn start_reduce_scatter(&self, bucket: Tensor<1>, as_bf16: bool) -> PendingTensor {
        let mut values = read_values(bucket);
        self.start_transfer(move |group| {
            let sum = group.reduce_scatter(&mut values, as_bf16)?;
            Ok(TensorData::new(sum.to_vec(), [sum.len()]))
        })
    }
}
