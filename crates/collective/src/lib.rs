//! Communication between the processes (ranks) of one run.
//!
//! The training loop uses only [`Collective`]. [`SingleProcessGroup`] has one rank, `SharedMemory`
//! connects the ranks of one node, and `Mpi` (feature `mpi`) those of several. [`WatchdogGroup`]
//! adds stall detection to any of them, and all pass [`conformance`]. A [`Rendezvous`] distributes
//! the bytes that a transport needs from rank 0 for its initialization.
#![warn(missing_docs)]

pub mod conformance;
mod error;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
pub mod nccl;
mod rendezvous;
#[cfg(target_os = "linux")]
mod shm;
mod watchdog;
mod wire;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
pub use error::PeerError;
pub use rendezvous::Rendezvous;
#[cfg(target_os = "linux")]
pub use shm::SharedMemory;
pub use watchdog::{StallLocation, WatchdogGroup};

/// A group of ranks. Every rank must make the same calls, in the same order, with the same lengths.
pub trait Collective: Send + Sync {
    /// This process's index in the group, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// A group of the same ranks whose calls are independent of this group's calls, so that another thread
    /// can make them concurrently. It needs no [`finish`](Self::finish), and must be idle by then.
    fn duplicate(&self) -> Result<Arc<dyn Collective>>;

    /// The total time for which collectives have blocked the caller. Only a [`WatchdogGroup`]
    /// measures it.
    fn communication_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Counts `duration`, a wait for another thread's calls to a duplicate, as communication time.
    fn add_communication_time(&self, _duration: Duration) {}

    /// Replaces `values` by their sum over all ranks. Every rank gets the same bits.
    fn all_reduce(&self, values: &mut [f32]) -> Result<()>;

    /// [`all_reduce`](Self::all_reduce) with half the traffic: inputs and results are sent as bf16,
    /// and summed in f32. With a world size of 1, nothing is sent or rounded.
    fn all_reduce_bf16(&self, values: &mut [f32]) -> Result<()> {
        if self.world_size() > 1 {
            wire::round_in_place::<wire::Bf16>(values);
            self.all_reduce(values)?;
            wire::round_in_place::<wire::Bf16>(values);
        }
        Ok(())
    }

    /// Splits `values` into one equal chunk per rank, and returns the sum of this rank's chunk over
    /// all ranks. It has the bits of [`all_reduce`](Self::all_reduce), or if `as_bf16` those of
    /// [`all_reduce_bf16`](Self::all_reduce_bf16). `values` is scratch space.
    fn reduce_scatter<'a>(&self, values: &'a mut [f32], as_bf16: bool) -> Result<&'a [f32]> {
        let chunk = get_chunk_range(values.len(), self.rank(), self.world_size());
        match as_bf16 {
            true => self.all_reduce_bf16(values)?,
            false => self.all_reduce(values)?,
        }
        Ok(&values[chunk])
    }

    /// Concatenates every rank's `bytes` in rank order. All must have the same length.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// Replaces `bytes` by those of rank 0.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<()>;

    /// Waits for all ranks, and shuts the group down. No call may follow.
    fn finish(&self) -> Result<()> {
        self.all_gather(&[0]).map(drop)
    }
}

/// The indices of `rank`'s chunk in a reduce-scatter of `length` values.
fn get_chunk_range(length: usize, rank: usize, world_size: usize) -> Range<usize> {
    assert!(
        length.is_multiple_of(world_size),
        "reduce_scatter: length {length} is not a multiple of world size {world_size}"
    );
    rank * (length / world_size)..(rank + 1) * (length / world_size)
}

/// The group of a run that has one process.
#[derive(Debug, Clone, Copy, Default)]
pub struct SingleProcessGroup;

impl Collective for SingleProcessGroup {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn duplicate(&self) -> Result<Arc<dyn Collective>> {
        Ok(Arc::new(Self))
    }

    fn all_reduce(&self, _values: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.to_vec())
    }

    fn broadcast(&self, _bytes: &mut [u8]) -> Result<()> {
        Ok(())
    }
}
