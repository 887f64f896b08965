//! The layout of the memory that the ranks share, and all access to it.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, Mode, SealFlags};

/// The bytes that one rank can send in one round. A round's data fits in the L2 cache.
pub(super) const SLOT_BYTES: usize = 256 << 10;

/// A rank's status, aligned to avoid false sharing. Its initial state is all zeros.
#[repr(C, align(128))]
pub(super) struct RankStatus {
    /// The number of rounds for which the rank has filled its slot.
    pub round_count: AtomicU32,
    /// An upper bound on the number of ranks in a futex wait on `round_count`.
    pub waiter_count: AtomicU32,
    /// The encoded operation of the even and of the odd rounds.
    pub operations: [AtomicU64; 2],
    /// Its 1-based index among the ranks that have exited, or 0 while it runs.
    pub exit_order: AtomicU32,
}

/// A [`RankStatus`] and two slots for each rank.
pub(super) struct Region {
    map: MmapRaw,
    world_size: usize,
}

impl Region {
    fn compute_size_bytes(world_size: usize) -> usize {
        world_size * (size_of::<RankStatus>() + 2 * SLOT_BYTES)
    }

    /// Creates the memory. It has no name in any file system, so it is freed when its last user
    /// exits.
    pub fn create(world_size: usize) -> Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("baton", flags)?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        file.set_len(Self::compute_size_bytes(world_size) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    }

    pub fn map(file: &File, world_size: usize) -> Result<Self> {
        let map = MmapRaw::map_raw(file).context("cannot map the shared memory")?;
        ensure!(
            map.len() == Self::compute_size_bytes(world_size),
            "rank 0's shared memory has the wrong size for world size {world_size}; all ranks must run the same version of Baton"
        );
        Ok(Self { map, world_size })
    }

    pub fn statuses(&self) -> &[RankStatus] {
        // SAFETY: the map is page-aligned, cannot shrink and begins with `world_size` statuses.
        // They hold only atomics, for which any bits are valid and which other processes may
        // change.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.world_size) }
    }

    fn get_slot_ptr<T>(&self, rank: usize, round: u32, range: &Range<usize>) -> *mut T {
        assert!(rank < self.world_size && range.start <= range.end);
        assert!(range.end <= SLOT_BYTES / size_of::<T>());
        let slot = 2 * rank + round as usize % 2;
        let offset = self.world_size * size_of::<RankStatus>() + slot * SLOT_BYTES;
        let start = self.map.as_mut_ptr().wrapping_add(offset);
        start.cast::<T>().wrapping_add(range.start)
    }

    /// Part of the slot that `rank` uses in `round`.
    ///
    /// # Safety
    ///
    /// Nothing may write to that slot while the result lives.
    pub unsafe fn read<T: Pod>(&self, rank: usize, round: u32, range: Range<usize>) -> &[T] {
        // SAFETY: `slot` checks the bounds, slots are aligned to 128 bytes, any bits are a valid
        // `T`, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.get_slot_ptr(rank, round, &range), range.len()) }
    }

    /// Lets `fill` write to part of the slot that `rank` uses in `round`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that slot meanwhile.
    pub unsafe fn write<T: Pod>(
        &self,
        rank: usize,
        round: u32,
        range: Range<usize>,
        fill: impl FnOnce(&mut [T]),
    ) {
        // SAFETY: as in `read`, and the caller rules out any other access.
        fill(unsafe {
            std::slice::from_raw_parts_mut(self.get_slot_ptr(rank, round, &range), range.len())
        })
    }
}
