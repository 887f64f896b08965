//! Communication of tensors between ranks.

use std::time::Duration;

use anyhow::Result;
use baton_collective::Collective;
use burn::tensor::Tensor;

use crate::{BucketTransport, portable};

/// Collective operations on fp32 tensors. All ranks enter each of them.
pub trait Collectives {
    /// The ranks that train together.
    fn group(&self) -> &dyn Collective;

    /// The total time for which computation has been blocked by communication. It excludes
    /// transfers that ran beside computation, and never decreases.
    fn exposed_communication_time(&self) -> Duration {
        self.group().communication_time()
    }

    /// The device's own transport for buckets, or `None` if they pass through host memory.
    fn create_bucket_transport(&self) -> Option<Box<dyn BucketTransport>> {
        None
    }

    /// Closes the device's communicators after a command has succeeded. No step or collective of
    /// this backend may follow.
    fn close_communicators(&self) -> Result<()> {
        Ok(())
    }

    /// The sum of `flat` over all ranks. If `as_bf16`, it may be sent as bfloat16.
    fn all_reduce(&self, flat: Tensor<1>, as_bf16: bool) -> Tensor<1> {
        portable::all_reduce(self.group(), flat, as_bf16)
    }

    /// Every rank's `flat`, as `[ranks, len]`.
    fn all_gather(&self, flat: Tensor<1>) -> Tensor<2> {
        portable::all_gather(self.group(), flat)
    }
}
