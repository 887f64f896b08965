//! Checkpoints that survive kills, full disks and corrupt files.
//!
//! A [`Run`] locks a run's directories and finds the newest valid [`Checkpoint`] in them. A
//! [`CheckpointWriter`] commits each [`Snapshot`] on a background thread. Files are opaque bytes in this
//! module. Only rank 0 opens the run and commits; all ranks write and verify the large files' blocks.

mod block_file;
mod checksum;
mod directories;
mod load;
pub(crate) mod lock;
mod manifest;
mod parallel_load;
mod parallel_write;
mod prune;
mod run;
mod save;
mod staging;
#[cfg(test)]
mod tests;

pub(crate) use block_file::measure_write_rate;
pub(crate) use directories::find_unused_path;
pub use directories::{get_step_directory, is_run_directory, list_steps};
pub use load::{Checkpoint, find_newest, is_checkpoint, verify_weights};
pub use manifest::{RetentionFlags, Score};
pub(crate) use parallel_load::{ParallelLoader, serve_load_requests};
pub(crate) use parallel_write::{Block, ParallelWrite, PendingWrite};
pub use prune::{find_best, read_best_scores};
pub use run::Run;
pub use save::{CheckpointWriter, FileSerializer, Snapshot};
