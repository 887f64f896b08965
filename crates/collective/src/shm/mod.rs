//! Collectives for the ranks of one node, over shared memory.
//!
//! The memory has no name in any file system, is passed only to processes of the same user, and is freed
//! when the last rank exits.

mod barrier;
mod region;
mod rendezvous;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::wire::{self, Bf16, Wire};
use crate::{Collective, get_chunk_range};
use barrier::{Operation, SlotBarrier};
use region::SLOT_BYTES;

const CACHE_LINE: usize = 64;
/// Up to this total size over all ranks, each rank sums the entire buffer, which saves one round.
const DIRECT_BYTES: usize = 64 << 10;

/// A group on one Linux node. It uses 512 KiB per rank, for buffers of any length.
pub struct SharedMemory {
    rank: usize,
    world_size: usize,
    name: String,
    timeout: Duration,
    barrier: Mutex<SlotBarrier>,
    /// Dropping a group signals this rank's exit, which a duplicate must not do before this one.
    duplicates: Mutex<Vec<Arc<Self>>>,
    _connections: Vec<rendezvous::PeerConnection>,
}

impl SharedMemory {
    /// Joins the `world_size` processes of this user that pass the same `name`, and waits for them
    /// all.
    ///
    /// Joining and each collective fail with a [`PeerError`](crate::PeerError) if a rank does not
    /// arrive within `timeout`. A collective also fails at once if a rank has exited.
    pub fn join(name: &str, rank: usize, world_size: usize, timeout: Duration) -> Result<Self> {
        ensure!(
            rank < world_size,
            "rank {rank} is out of range for world size {world_size}"
        );
        let max_world_size = SLOT_BYTES / CACHE_LINE;
        ensure!(
            world_size <= max_world_size,
            "world size {world_size} exceeds the shared-memory limit of {max_world_size} ranks"
        );
        let (region, connections) = rendezvous::join_group(name, rank, world_size, timeout)?;
        Ok(Self {
            rank,
            world_size,
            name: name.into(),
            timeout,
            barrier: Mutex::new(SlotBarrier::new(region, rank, timeout)),
            duplicates: Mutex::default(),
            _connections: connections,
        })
    }

    fn begin_operation(
        &self,
        operation: Operation,
        length: usize,
    ) -> Result<MutexGuard<'_, SlotBarrier>> {
        let mut barrier =
            (self.barrier.lock()).map_err(|_| anyhow!("an earlier collective panicked"))?;
        barrier.begin_operation(operation, length)?;
        Ok(barrier)
    }

    fn reduce<W: Wire>(&self, operation: Operation, values: &mut [f32]) -> Result<()> {
        let (caller_rank, world_size, length) = (self.rank, self.world_size, values.len());
        if world_size == 1 {
            return Ok(());
        }
        let mut barrier = self.begin_operation(operation, length)?;
        if length * size_of::<W>() <= DIRECT_BYTES / world_size {
            barrier.send::<W>(0..length, |slot| wire::encode(values, slot));
            barrier.exchange()?;
            wire::sum_in_order::<W>(values, caller_rank, world_size, |rank| {
                barrier.get_received(rank, 0..length)
            });
            return Ok(());
        }

        // Reduce-scatter and all-gather, chunk by chunk. A slot has one cell per rank. The sender's
        // own cell has its sum for one chunk, and the other cells have its inputs for the next
        // chunk.
        let cell_length = self.get_cell_length::<W>();
        let chunk_count = length.div_ceil(cell_length * world_size);
        let shard_length = length.div_ceil(chunk_count * world_size);
        let get_shard_range = |chunk: usize, rank: usize| {
            let start = (chunk * world_size + rank) * shard_length;
            start.min(length)..(start + shard_length).min(length)
        };
        let get_cell_range =
            |rank: usize, shard: &[f32]| rank * cell_length..rank * cell_length + shard.len();
        let other_ranks = || (0..world_size).filter(move |&rank| rank != caller_rank);
        for chunk in 0..=chunk_count {
            for rank in other_ranks() {
                let part = &values[get_shard_range(chunk, rank)];
                barrier.send::<W>(get_cell_range(rank, part), |slot| wire::encode(part, slot));
            }
            barrier.exchange()?;
            if chunk > 0 {
                for rank in other_ranks() {
                    let sum = &mut values[get_shard_range(chunk - 1, rank)];
                    wire::decode::<W>(barrier.get_received(rank, get_cell_range(rank, sum)), sum);
                }
            }
            let sum = &mut values[get_shard_range(chunk, caller_rank)];
            let cell = get_cell_range(caller_rank, sum);
            wire::sum_in_order::<W>(sum, caller_rank, world_size, |rank| {
                barrier.get_received(rank, cell.clone())
            });
            barrier.send::<W>(cell, |slot| wire::encode(sum, slot));
        }
        Ok(())
    }

    /// The number of values in one rank's cell of a slot.
    fn get_cell_length<W: Wire>(&self) -> usize {
        SLOT_BYTES / self.world_size / CACHE_LINE * CACHE_LINE / size_of::<W>()
    }

    /// Replaces this rank's chunk of `values` by its sum. A round sends one cell to each rank.
    fn reduce_chunks<W: Wire>(&self, operation: Operation, values: &mut [f32]) -> Result<()> {
        let (caller_rank, world_size) = (self.rank, self.world_size);
        let mut barrier = self.begin_operation(operation, values.len())?;
        let (cell_length, chunk_length) = (self.get_cell_length::<W>(), values.len() / world_size);
        for start in (0..chunk_length).step_by(cell_length) {
            let length = cell_length.min(chunk_length - start);
            let get_cell_range = |rank: usize| rank * cell_length..rank * cell_length + length;
            for rank in (0..world_size).filter(|&rank| rank != caller_rank) {
                let part = &values[rank * chunk_length + start..][..length];
                barrier.send::<W>(get_cell_range(rank), |slot| wire::encode(part, slot));
            }
            barrier.exchange()?;
            let sum = &mut values[caller_rank * chunk_length + start..][..length];
            wire::sum_in_order::<W>(sum, caller_rank, world_size, |rank| {
                barrier.get_received(rank, get_cell_range(caller_rank))
            });
        }
        Ok(())
    }
}

/// Splits `length` bytes into slot-sized ranges. There is at least one, so that every call is
/// checked.
fn split_into_slots(length: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..length.max(1)).step_by(SLOT_BYTES);
    starts.map(move |start| start..(start + SLOT_BYTES).min(length))
}

impl Collective for SharedMemory {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn duplicate(&self) -> Result<Arc<dyn Collective>> {
        let mut duplicates = (self.duplicates.lock()).unwrap_or_else(PoisonError::into_inner);
        let name = format!("{} duplicate {}", self.name, duplicates.len());
        // Unlike the rendezvous, a collective fails at once if a rank has exited.
        self.all_gather(&[0])?;
        let duplicate = Arc::new(Self::join(&name, self.rank, self.world_size, self.timeout)?);
        duplicates.push(duplicate.clone());
        Ok(duplicate)
    }

    fn reduce_scatter<'a>(&self, values: &'a mut [f32], as_bf16: bool) -> Result<&'a [f32]> {
        let chunk = get_chunk_range(values.len(), self.rank, self.world_size);
        match as_bf16 {
            _ if self.world_size == 1 => {}
            true => self.reduce_chunks::<Bf16>(Operation::ReduceScatterBf16, values)?,
            false => self.reduce_chunks::<f32>(Operation::ReduceScatter, values)?,
        }
        Ok(&values[chunk])
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        self.reduce::<f32>(Operation::AllReduce, values)
    }

    fn all_reduce_bf16(&self, values: &mut [f32]) -> Result<()> {
        self.reduce::<Bf16>(Operation::AllReduceBf16, values)
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut barrier = self.begin_operation(Operation::AllGather, bytes.len())?;
        let mut gathered = vec![0; bytes.len() * self.world_size];
        for chunk in split_into_slots(bytes.len()) {
            let length = chunk.len();
            barrier.send(0..length, |slot| {
                slot.copy_from_slice(&bytes[chunk.clone()])
            });
            barrier.exchange()?;
            for rank in 0..self.world_size {
                gathered[rank * bytes.len()..][chunk.clone()]
                    .copy_from_slice(barrier.get_received(rank, 0..length));
            }
        }
        Ok(gathered)
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let mut barrier = self.begin_operation(Operation::Broadcast, bytes.len())?;
        for chunk in split_into_slots(bytes.len()) {
            let chunk = &mut bytes[chunk];
            if self.rank == 0 {
                barrier.send(0..chunk.len(), |slot| slot.copy_from_slice(chunk));
            }
            barrier.exchange()?;
            if self.rank != 0 {
                chunk.copy_from_slice(barrier.get_received(0, 0..chunk.len()));
            }
        }
        Ok(())
    }
}
