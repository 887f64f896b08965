//! Large files that all ranks write together, on background threads.
//!
//! The files' blocks are assigned round-robin to the ranks that can open the staging directory. Without a
//! shared file system, those are the ranks of rank 0's node.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use baton_collective::Collective;

use super::block_file::{BLOCK_ALIGNMENT, BlockBuffer, BlockFile, MAX_BLOCK_BYTES};
use super::checksum::Checksum;
use super::manifest::FileChecksum;
use super::staging::{StagingDirectory, StagingPaths, WrittenBlock};
use crate::gather::broadcast_value;

/// The threads of one rank. Most of their time is spent waiting for the disk.
const THREAD_COUNT: usize = 4;
const REPORT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A range of a file that one rank writes in one call.
#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    pub file_index: usize,
    pub bytes: Range<u64>,
}

/// Fills a block. It runs on a writer thread, so conversion does not pause training.
pub type BlockSerializer = Box<dyn FnOnce(&mut [u8]) + Send>;

/// The blocks of files of `file_sizes`, in order, for `writer_count` ranks.
fn split_into_blocks(file_sizes: impl Iterator<Item = u64>, writer_count: usize) -> Vec<Block> {
    let split_file = |(file_index, size): (usize, u64)| {
        let block_bytes = (size / writer_count as u64)
            .next_power_of_two()
            .clamp(BLOCK_ALIGNMENT as u64, MAX_BLOCK_BYTES as u64);
        (0..size)
            .step_by(block_bytes as usize)
            .map(move |start| Block {
                file_index,
                bytes: start..size.min(start + block_bytes),
            })
    };
    file_sizes.enumerate().flat_map(split_file).collect()
}

/// A rank's part of a save, while the trainer supplies its blocks.
pub struct ParallelWrite {
    blocks: Vec<Block>,
    // Dropped before `pending_write`, which waits for the end of the queue.
    sender: SyncSender<(Block, BlockSerializer)>,
    pending_write: PendingWrite,
}

impl ParallelWrite {
    /// Collective. Begins `files`, given by name and size, in rank 0's `run_directory`. No other save may
    /// be running. Errors of the file system are returned by [`PendingWrite`].
    pub fn start(
        group: &dyn Collective,
        run_directory: Option<&Path>,
        files: Vec<(String, u64)>,
        max_queued_bytes: usize,
    ) -> Result<Self> {
        let (rank, world_size) = (group.rank(), group.world_size());
        let staging = run_directory.map(|path| StagingDirectory::create(path, &files, world_size));
        let paths = staging
            .as_ref()
            .and_then(|staging| Some(staging.as_ref().ok()?.paths.clone()));
        let paths = broadcast_value(group, paths)?;
        let open_files = |paths: &StagingPaths| -> Result<Vec<_>> {
            let directory = paths.get_checkpoint_directory();
            (files
                .iter()
                .map(|(name, _)| BlockFile::open(&directory.join(name))))
            .collect()
        };
        let block_files = paths
            .as_ref()
            .context("no staging directory")
            .and_then(open_files);
        let has_access = group.all_gather(&[block_files.is_ok().into()])?;
        let writer_ranks: Vec<_> = (0..world_size)
            .filter(|&rank| has_access[rank] == 1)
            .collect();
        let blocks = match writer_ranks.iter().position(|&writer| writer == rank) {
            Some(index) => split_into_blocks(files.iter().map(|file| file.1), writer_ranks.len())
                .into_iter()
                .skip(index)
                .step_by(writer_ranks.len())
                .collect(),
            None => Vec::new(),
        };
        let (sender, receiver) = mpsc::sync_channel(max_queued_bytes / MAX_BLOCK_BYTES);
        let write_part = move || {
            let result = write_blocks(block_files?, receiver);
            match paths {
                Some(paths) if rank > 0 => report_result(&paths, rank, result).map(|()| Vec::new()),
                _ => result,
            }
        };
        let thread = (thread::Builder::new()
            .name("checkpoint".into())
            .spawn(write_part))
        .context("cannot start the checkpoint writer")?;
        Ok(Self {
            blocks,
            sender,
            pending_write: PendingWrite {
                thread: Some(thread),
                staging,
                files,
                writer_ranks,
            },
        })
    }

    /// The blocks that this rank must submit, in any order.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Queues the block with `block_index`. Waits while the queue is full.
    pub fn submit(&self, block_index: usize, serializer: BlockSerializer) {
        // This fails once the writer threads have failed, which `PendingWrite` reports.
        let _ = self
            .sender
            .send((self.blocks[block_index].clone(), serializer));
    }

    /// Call it after the last block.
    pub fn finish(self) -> PendingWrite {
        self.pending_write
    }
}

/// Writes the blocks of `receiver` until it is closed, then syncs and closes `files`.
fn write_blocks(
    files: Vec<BlockFile>,
    receiver: Receiver<(Block, BlockSerializer)>,
) -> Result<Vec<WrittenBlock>> {
    let receiver = Mutex::new(receiver);
    let receive_block = || receiver.lock().ok()?.recv().ok();
    let run_writer = || -> Result<Vec<_>> {
        let mut buffer = BlockBuffer::default();
        let write_block = |(block, serialize): (Block, BlockSerializer)| {
            let bytes = buffer.get_bytes_mut((block.bytes.end - block.bytes.start) as usize);
            serialize(bytes);
            let written_block = WrittenBlock {
                file_index: block.file_index,
                offset: block.bytes.start,
                checksum: Checksum::compute(bytes),
            };
            files[block.file_index].write_block(block.bytes.start, bytes)?;
            Ok(written_block)
        };
        std::iter::from_fn(receive_block).map(write_block).collect()
    };
    let blocks = thread::scope(|scope| -> Result<Vec<_>> {
        let threads: Vec<_> = (0..THREAD_COUNT)
            .map(|_| thread::Builder::new().spawn_scoped(scope, run_writer))
            .collect();
        let results: Vec<_> = (threads.into_iter())
            .map(|thread| flatten_panic(thread?.join()))
            .collect();
        results.into_iter().collect()
    })?;
    files.iter().try_for_each(BlockFile::sync)?;
    Ok(blocks.into_iter().flatten().collect())
}

pub(super) fn flatten_panic<T>(result: thread::Result<Result<T>>) -> Result<T> {
    result.unwrap_or_else(|_| Err(anyhow!("the writer panicked")))
}

fn report_result(
    paths: &StagingPaths,
    rank: usize,
    result: Result<Vec<WrittenBlock>>,
) -> Result<()> {
    result
        .and_then(|blocks| paths.write_report(rank, &blocks))
        .or_else(|error| {
            log::warn!("rank {rank} cannot write its blocks of a checkpoint: {error:#}");
            paths.report_failure(rank)
        })
}

/// A rank's part of a save, after its last block was queued. Dropping it waits until this rank has
/// written its blocks and reported them.
pub struct PendingWrite {
    thread: Option<JoinHandle<Result<Vec<WrittenBlock>>>>,
    /// On rank 0 only.
    staging: Option<Result<StagingDirectory>>,
    files: Vec<(String, u64)>,
    writer_ranks: Vec<usize>,
}

impl PendingWrite {
    /// On rank 0, waits until all ranks' blocks are durable, and returns the files' directory and
    /// checksums. Fails if a rank's report is missing and `has_timed_out`.
    pub(super) fn wait_for_all_ranks(
        mut self,
        mut has_timed_out: impl FnMut() -> bool,
    ) -> Result<(StagingDirectory, BTreeMap<String, FileChecksum>)> {
        let staging = self.staging.take().expect("this is rank 0")?;
        let mut blocks = flatten_panic(self.thread.take().expect("`self` is consumed").join())?;
        for &rank in self.writer_ranks.iter().filter(|&&rank| rank > 0) {
            loop {
                if let Some(rank_blocks) = staging.paths.read_report(rank)? {
                    blocks.extend(rank_blocks);
                    break;
                }
                ensure!(!has_timed_out(), "rank {rank} has not reported its blocks");
                thread::sleep(REPORT_POLL_INTERVAL);
            }
        }
        blocks.sort_by_key(|block| block.offset);
        let mut checksums = BTreeMap::new();
        for (file_index, (name, size)) in self.files.iter().enumerate() {
            let file_blocks = blocks.iter().filter(|block| block.file_index == file_index);
            let checksum = Checksum::concatenate(file_blocks.map(|block| block.checksum));
            ensure!(
                checksum.byte_count == *size,
                "the ranks wrote {} bytes of {name} instead of {size}",
                checksum.byte_count
            );
            checksums.insert(name.clone(), checksum.into());
        }
        Ok((staging, checksums))
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        // Rank 0 learns of a failure from the report.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_cover_each_file_and_share_no_page() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..100 {
            let sizes = [rng.u64(1..1 << 18), rng.u64(1..1 << 33)];
            let mut ends = [0; 2];
            for Block { file_index, bytes } in
                split_into_blocks(sizes.into_iter(), rng.usize(1..300))
            {
                assert_eq!(bytes.start, ends[file_index]);
                assert_eq!(bytes.start % 65536, 0);
                assert!((1..=MAX_BLOCK_BYTES as u64).contains(&(bytes.end - bytes.start)));
                ends[file_index] = bytes.end;
            }
            assert_eq!(ends, sizes);
        }
    }
}
