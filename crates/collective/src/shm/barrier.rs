//! The barrier protocol by which ranks exchange data through the shared memory.
//!
//! In a round every rank fills its own slot, waits for all the others, and reads theirs. Each rank
//! alternates between two slots, so one wait a round is enough: it fills a slot again only after
//! the next round's wait, which no rank reaches before it has finished reading.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use rustix::thread::futex::{self, Flags, Timespec};

use super::region::{RankStatus, Region};
use crate::PeerError;
use crate::watchdog::{POLL_INTERVAL, SuspendAwareTimeout};

/// About a microsecond: enough for a synchronized rank, and cheap on an oversubscribed core.
const SPIN_COUNT: usize = 32;
/// Yielding has a lower latency than a futex wake-up, and lets other threads run.
const YIELD_DURATION: Duration = Duration::from_micros(500);

/// The collectives. Ranks compare them to detect mismatched calls.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    AllReduce,
    AllReduceBf16,
    AllGather,
    Broadcast,
    ReduceScatter,
    ReduceScatterBf16,
}

const OPERATION_NAMES: [&str; 6] = [
    "all_reduce",
    "all_reduce_bf16",
    "all_gather",
    "broadcast",
    "reduce_scatter",
    "reduce_scatter as bf16",
];

/// One rank's access to the slots.
pub(super) struct SlotBarrier {
    region: Arc<Region>,
    rank: usize,
    timeout: Duration,
    /// The number of completed rounds, which wraps.
    completed_rounds: u32,
    /// The current operation in the low 3 bits, and its length in the others.
    operation: u64,
    /// Set by a failed round, after which the slots are no longer safe to use.
    is_poisoned: bool,
}

impl SlotBarrier {
    pub fn new(region: Arc<Region>, rank: usize, timeout: Duration) -> Self {
        Self {
            region,
            rank,
            timeout,
            completed_rounds: 0,
            operation: 0,
            is_poisoned: false,
        }
    }

    /// Starts a collective. Each of its rounds checks that all ranks have the same `operation` and
    /// `length`.
    pub fn begin_operation(&mut self, operation: Operation, length: usize) -> Result<()> {
        ensure!(
            !self.is_poisoned,
            "the group is unusable after an earlier collective failed"
        );
        self.operation = (length as u64) << 3 | operation as u64;
        Ok(())
    }

    /// Fills part of this rank's slot for the coming round.
    pub fn send<T: Pod>(&mut self, range: Range<usize>, fill: impl FnOnce(&mut [T])) {
        // SAFETY: the others last read this slot before they entered the round just completed,
        // and will not again before `exchange`. `&mut self` excludes this process.
        unsafe {
            (self.region).write(
                self.rank,
                self.completed_rounds.wrapping_add(1),
                range,
                fill,
            )
        }
    }

    /// Part of what `rank` sent in the round just completed.
    pub fn get_received<T: Pod>(&self, rank: usize, range: Range<usize>) -> &[T] {
        // SAFETY: `rank` fills this slot again only after this rank's next `exchange`, which
        // takes `&mut self` and so ends the borrow.
        unsafe { self.region.read(rank, self.completed_rounds, range) }
    }

    /// Completes a round: publishes what was sent, and waits until every rank has.
    pub fn exchange(&mut self) -> Result<()> {
        self.is_poisoned = true;
        let round = self.completed_rounds.wrapping_add(1);
        let statuses = self.region.statuses();
        let caller_status = &statuses[self.rank];
        caller_status.operations[round as usize % 2].store(self.operation, Relaxed);
        caller_status.round_count.store(round, SeqCst);
        if caller_status.waiter_count.load(SeqCst) > 0 {
            // A missed wake-up costs one `POLL_INTERVAL`.
            let _ = futex::wake(&caller_status.round_count, Flags::empty(), i32::MAX as u32);
        }
        for (rank, status) in statuses.iter().enumerate() {
            self.wait_for_rank(rank, status)?;
            let operation = status.operations[round as usize % 2].load(Relaxed);
            if operation != self.operation {
                let describe_operation = |operation: u64| {
                    format!(
                        "{} with length {}",
                        OPERATION_NAMES[operation as usize % 8],
                        operation >> 3
                    )
                };
                let (actual, expected) = (
                    describe_operation(operation),
                    describe_operation(self.operation),
                );
                let caller_rank = self.rank;
                bail!(
                    "mismatched collectives: rank {rank} called {actual}, but rank {caller_rank} called {expected}"
                );
            }
        }
        (self.completed_rounds, self.is_poisoned) = (round, false);
        Ok(())
    }

    fn is_behind(&self, status: &RankStatus) -> bool {
        status.round_count.load(SeqCst) == self.completed_rounds
    }

    fn wait_for_rank(&self, rank: usize, status: &RankStatus) -> Result<()> {
        for _ in 0..SPIN_COUNT {
            if !self.is_behind(status) {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < YIELD_DURATION {
            std::thread::yield_now();
            if !self.is_behind(status) {
                return Ok(());
            }
        }
        let poll_interval = Timespec::try_from(POLL_INTERVAL)?;
        let mut timer = SuspendAwareTimeout::new(self.timeout);
        loop {
            status.waiter_count.fetch_add(1, SeqCst);
            // Woken, interrupted or timed out, the checks below are the same.
            let _ = futex::wait(
                &status.round_count,
                Flags::empty(),
                self.completed_rounds,
                Some(&poll_interval),
            );
            status.waiter_count.fetch_sub(1, SeqCst);
            if !self.is_behind(status) {
                return Ok(());
            } else if let Some(rank) = self.find_first_exited_rank() {
                bail!(PeerError::Exited { rank });
            } else if timer.has_expired() {
                let timeout = self.timeout;
                bail!(PeerError::Stalled { rank, timeout });
            }
        }
    }

    /// The first rank that exited. No rank can have finished normally while a round is incomplete.
    fn find_first_exited_rank(&self) -> Option<usize> {
        let statuses = self.region.statuses();
        let exit_orders = statuses.iter().map(|status| status.exit_order.load(SeqCst));
        let first = exit_orders
            .zip(0..)
            .filter(|&(exit_order, _)| exit_order > 0)
            .min();
        // The ranks may have completed the round and exited since the caller's check.
        let is_incomplete = statuses.iter().any(|status| self.is_behind(status));
        first.filter(|_| is_incomplete).map(|(_, rank)| rank)
    }
}
