//! Writes checkpoints durably, on a background thread.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::checksum::Checksum;
use super::manifest::{self, FORMAT_VERSION, Manifest, RetentionFlags, Score};
use super::parallel_write::flatten_panic;
use super::staging::StagingDirectory;
use super::{PendingWrite, Run, directories, prune};
use crate::disk;

/// How long [`CheckpointWriter::wait`] waits for other ranks' blocks. They are already written, unless the
/// launch has failed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// Serializes one file. It runs on the writer thread, so encoding does not pause training.
pub type FileSerializer = Box<dyn FnOnce() -> Result<Vec<u8>> + Send>;

/// The contents of one checkpoint.
pub struct Snapshot {
    /// The number of completed optimizer steps.
    pub step: u64,
    /// The best checkpoint is never pruned. A step that is saved again without a score keeps its previous score.
    pub score: Option<Score>,
    /// Why it is saved, and whether it has diverged.
    pub retention_flags: RetentionFlags,
    /// The trainer's state, stored in `state.json`.
    pub state: serde_json::Value,
    /// The other files, by name.
    pub files: Vec<(String, FileSerializer)>,
}

/// Saves one snapshot at a time in the background. Dropping it waits for the save in progress.
pub struct CheckpointWriter {
    run_directory: PathBuf,
    keep_count: Option<usize>,
    pending_save: Option<PendingSave>,
    max_save_duration: Option<Duration>,
}

struct PendingSave {
    step: u64,
    thread: JoinHandle<Result<()>>,
    /// Set when the save has succeeded.
    duration: Arc<OnceLock<Duration>>,
    is_awaited: Arc<AtomicBool>,
}

impl CheckpointWriter {
    /// Keeps the `keep_count` newest checkpoints that are not automatic, or all of them for `None`.
    pub fn new(run: &Run, keep_count: Option<usize>) -> Self {
        Self {
            run_directory: run.checkpoint_directory().to_owned(),
            keep_count,
            pending_save: None,
            max_save_duration: None,
        }
    }

    /// Waits for the previous save, starts this one, and returns the previous one's error.
    ///
    /// This one starts even after such an error, so a caller may report it and continue training.
    pub fn save(&mut self, snapshot: Snapshot) -> Result<()> {
        let previous_result = self.wait();
        self.commit(snapshot, None, Instant::now())?;
        previous_result
    }

    /// Starts to complete the save that began at `start_time`, after [`wait`](Self::wait). Its files are
    /// those of `snapshot` and of `write`.
    pub(crate) fn commit(
        &mut self,
        snapshot: Snapshot,
        write: Option<PendingWrite>,
        start_time: Instant,
    ) -> Result<()> {
        let (run_directory, keep_count, step) =
            (self.run_directory.clone(), self.keep_count, snapshot.step);
        let duration = Arc::new(OnceLock::new());
        let thread_duration = Arc::clone(&duration);
        let is_awaited = Arc::new(AtomicBool::new(false));
        let (thread_is_awaited, mut timeout_start) = (Arc::clone(&is_awaited), None);
        let has_timed_out = move || {
            thread_is_awaited.load(Ordering::Relaxed)
                && timeout_start.get_or_insert_with(Instant::now).elapsed() > REPORT_TIMEOUT
        };
        let thread = thread::Builder::new()
            .name("checkpoint".into())
            .spawn(move || {
                let result = write_snapshot(&run_directory, snapshot, write, has_timed_out);
                prune_after_save(&run_directory, keep_count, result.is_ok());
                result?;
                thread_duration.get_or_init(|| start_time.elapsed());
                Ok(())
            })
            .context("cannot start the checkpoint writer")?;
        self.pending_save = Some(PendingSave {
            step,
            thread,
            duration,
            is_awaited,
        });
        Ok(())
    }

    /// Waits for the save in progress, if any. On success that checkpoint is durable.
    pub fn wait(&mut self) -> Result<()> {
        let Some(PendingSave {
            step,
            thread,
            duration,
            is_awaited,
        }) = self.pending_save.take()
        else {
            return Ok(());
        };
        is_awaited.store(true, Ordering::Relaxed);
        let result = thread.join();
        self.max_save_duration = self.max_save_duration.max(duration.get().copied());
        flatten_panic(result).with_context(|| {
            format!(
                "cannot save step {step} in {}",
                self.run_directory.display()
            )
        })
    }

    /// Waits for the save in progress, and removes the fallback that is kept during training.
    pub fn finish(&mut self) -> Result<()> {
        self.wait()?;
        delete_pruned(
            &self.run_directory,
            prune::prune(&self.run_directory, self.keep_count, false),
        );
        Ok(())
    }

    /// Whether a save has finished and [`wait`](Self::wait) has not yet returned its result.
    pub fn has_result(&self) -> bool {
        (self.pending_save.as_ref()).is_some_and(|pending_save| pending_save.thread.is_finished())
    }

    /// The maximum duration of a successful save, including serialization and pruning.
    pub fn max_save_duration(&self) -> Option<Duration> {
        let latest_duration = self
            .pending_save
            .as_ref()
            .and_then(|pending_save| pending_save.duration.get());
        self.max_save_duration.max(latest_duration.copied())
    }
}

impl Drop for CheckpointWriter {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            log::warn!("{error:#}");
        }
    }
}

fn prune_after_save(run_directory: &Path, keep_count: Option<usize>, has_succeeded: bool) {
    let prune_result = match has_succeeded {
        true => prune::prune(run_directory, keep_count, true),
        false => Ok(()),
    };
    // Clean up after a failure too, to restore a checkpoint that was about to be replaced.
    delete_pruned(run_directory, prune_result);
}

/// Deletes the checkpoints that pruning marked. A failure does not affect durability, so it is only a
/// warning.
fn delete_pruned(run_directory: &Path, prune_result: Result<()>) {
    if let Err(error) = prune_result.and(directories::clean_up(run_directory)) {
        log::warn!("cannot delete old checkpoints: {error:#}");
    }
}

fn write_snapshot(
    run_directory: &Path,
    snapshot: Snapshot,
    write: Option<PendingWrite>,
    has_timed_out: impl FnMut() -> bool,
) -> Result<()> {
    let (staging, mut files) = match write {
        Some(write) => write.wait_for_all_ranks(has_timed_out)?,
        None => (
            StagingDirectory::create(run_directory, &[], 1)?,
            BTreeMap::new(),
        ),
    };
    let directory = staging.paths.get_checkpoint_directory();
    for (name, serialize) in snapshot.files {
        ensure!(
            Path::new(&name).file_name() == Some(name.as_ref()),
            "{name:?} is not a plain file name"
        );
        ensure!(
            name != manifest::FILE_NAME && !files.contains_key(&name),
            "two files are named {name}"
        );
        let bytes = serialize().with_context(|| format!("cannot encode {name}"))?;
        disk::write_synced(&directory.join(&name), &bytes)?;
        files.insert(name, Checksum::compute(&bytes).into());
    }
    let step = snapshot.step;
    let earlier_score = || {
        Manifest::read(&run_directory.join(directories::format_step_name(step)))
            .ok()?
            .get_score()
    };
    let score = snapshot.score.or_else(earlier_score);
    let manifest = Manifest {
        format_version: FORMAT_VERSION,
        step,
        score: score.as_ref().map(|score| score.value),
        score_basis: score.map(|score| score.basis).unwrap_or_default(),
        retention_flags: snapshot.retention_flags,
        files,
        state: snapshot.state,
    };
    disk::write_synced(&directory.join(manifest::FILE_NAME), &manifest.encode()?)?;
    disk::sync_directory(&directory)?;
    directories::publish(run_directory, &directory, step, disk::rename)
}
