//! Data parallelism with a sharded optimizer.
//!
//! Between steps, a rank holds only its shard of the trainable weights. A step all-gathers them in
//! buckets, first to last, beside the forward pass. It reduce-scatters the gradient's buckets, last
//! to first, beside the backward pass. Both orders are fixed, so they are the same on all ranks.

mod host_transport;
mod layout;
mod reducer;
mod weights;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use baton_collective::Collective;
use burn::tensor::Tensor;

use crate::{Backend, GradientBuffer};
use host_transport::HostTransport;
pub use layout::{OwnedRange, ShardLayout};
pub use reducer::GradientReducer;
pub use weights::GatheredWeights;

/// Waits for a transfer, and returns its result.
pub type PendingTensor = Box<dyn FnOnce() -> Tensor<1> + Send>;

/// Returns a range of a flat buffer that is being gathered. It waits only for the buckets up to
/// that range's last.
pub type PendingBuffer = Box<dyn FnMut(Range<usize>) -> Tensor<1> + Send>;

/// Runs collectives beside the computation, in the order of the calls. All ranks enter each method.
pub trait BucketTransport: Send + Sync {
    /// Starts an all-gather for each bucket of `layout`. `shard` may have any float dtype.
    fn start_all_gather(&self, layout: &ShardLayout, shard: Tensor<1>) -> PendingBuffer;

    /// Starts the sum of this rank's chunk of the fp32 `bucket`, which is sent as bfloat16 if
    /// `as_bf16`.
    fn start_reduce_scatter(&self, bucket: Tensor<1>, as_bf16: bool) -> PendingTensor;
}

/// Moves weights and gradients between the ranks' shards and the flat buffer. All ranks enter each
/// method.
pub struct ShardExchange {
    backend: Arc<dyn Backend>,
    layout: ShardLayout,
    transport: Box<dyn BucketTransport>,
    /// The start and end of each parameter that a step has read in fp32 despite an autocast copy.
    fp32_ranges: Mutex<BTreeSet<(usize, usize)>>,
}

/// A failed collective unwinds through these locks, and ends the run.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ShardExchange {
    /// `group` is that of `backend`.
    pub fn open(
        backend: Arc<dyn Backend>,
        group: Arc<dyn Collective>,
        layout: ShardLayout,
    ) -> Result<Arc<Self>> {
        let transport: Box<dyn BucketTransport> = match backend.create_bucket_transport() {
            Some(transport) => transport,
            None => Box::new(HostTransport::open(group, backend.device())?),
        };
        Ok(Self::new(backend, transport, layout))
    }

    /// As [`open`](Self::open), with the caller's `transport`.
    pub fn new(
        backend: Arc<dyn Backend>,
        transport: Box<dyn BucketTransport>,
        layout: ShardLayout,
    ) -> Arc<Self> {
        Arc::new(Self {
            backend,
            layout,
            transport,
            fp32_ranges: Mutex::default(),
        })
    }

    /// The flat buffer of which each rank has a `shard`.
    pub fn gather_flat_buffer(&self, shard: Tensor<1>) -> Tensor<1> {
        self.transport.start_all_gather(&self.layout, shard)(0..self.layout.flat_len())
    }

    /// Starts gathering a step's weights from the fp32 `shard`, and its autocast copy if it has one.
    pub fn start_weight_gather(
        self: &Arc<Self>,
        shard: Tensor<1>,
        autocast_shard: Option<Tensor<1>>,
    ) -> Arc<GatheredWeights> {
        Arc::new(GatheredWeights::start(self.clone(), shard, autocast_shard))
    }

    /// Prepares one step's reduction of `buffer`, which has the layout's padded length.
    pub fn create_gradient_reducer(
        self: &Arc<Self>,
        buffer: Arc<dyn GradientBuffer>,
        as_bf16: bool,
    ) -> Arc<GradientReducer> {
        Arc::new(GradientReducer::new(self.clone(), buffer, as_bf16))
    }
}
