//! An advisory lock on a directory, which the OS releases when its holder exits.
//!
//! It consists of two locks. `flock` excludes other holders in the same process, and version 0.2.0, but
//! is node-local on GPFS. A POSIX record lock (`fcntl`) spans nodes there. Each has its own file, since
//! NFS implements one with the other, and the two would conflict.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// Has the `flock`, and identifies its holder.
pub(super) const FILE_NAME: &str = ".lock";
const RECORD_LOCK_FILE_NAME: &str = ".lock-fcntl";

pub(super) fn is_lock_file(name: &str) -> bool {
    [FILE_NAME, RECORD_LOCK_FILE_NAME].contains(&name)
}

/// The files are never deleted: two launches could then each lock a different file of one name.
#[derive(Debug)]
pub(crate) struct Lock {
    /// A process loses a record lock when it closes any descriptor of the file. So the file is opened
    /// after the `flock` is acquired, and closed before that is released.
    _record_lock_file: File,
    _flock: FlockGuard,
}

#[derive(Debug)]
struct FlockGuard(File);

impl Drop for FlockGuard {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being spawned shares the file.
        let _ = self.0.unlock();
    }
}

/// Another process has the lock.
pub(crate) struct LockBusy {
    pub holder: String,
}

impl Lock {
    pub fn try_acquire(directory: &Path) -> Result<Result<Self, LockBusy>> {
        let path = directory.join(FILE_NAME);
        let try_flock = |file: &File| Ok(file.try_lock()?);
        let Some(mut flock) = open_and_lock(&path, try_flock)?.map(FlockGuard) else {
            return Ok(Err(read_holder(&path)));
        };
        let record_lock_path = directory.join(RECORD_LOCK_FILE_NAME);
        let Some(record_lock_file) = open_and_lock(&record_lock_path, try_record_lock)? else {
            return Ok(Err(read_holder(&path)));
        };
        let description = describe_process(std::env::var("SLURM_JOB_ID").ok());
        let file = &mut flock.0;
        file.set_len(0)
            .and_then(|()| writeln!(file, "{description}"))
            .and_then(|()| file.sync_all())
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Ok(Self {
            _record_lock_file: record_lock_file,
            _flock: flock,
        }))
    }
}

/// `F_SETLK`, since GPFS is not known to honor open file description locks across nodes.
fn try_record_lock(file: &File) -> io::Result<()> {
    match fcntl_lock(file, FlockOperation::NonBlockingLockExclusive) {
        // POSIX allows EACCES in place of EAGAIN.
        Err(Errno::ACCESS) => Err(ErrorKind::WouldBlock.into()),
        result => Ok(result?),
    }
}

/// The file at `path`, or `None` if `try_lock` would block.
fn open_and_lock(
    path: &Path,
    try_lock: impl FnOnce(&File) -> io::Result<()>,
) -> Result<Option<File>> {
    // An exclusive lock needs a file that is open for writing.
    let file = (File::options().append(true).create(true).open(path))
        .with_context(|| format!("cannot write {}", path.display()))?;
    match try_lock(&file) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
        Err(error) => log::warn!(
            "cannot lock {} ({error}), so a second launch of this run may not be rejected",
            path.display()
        ),
    }
    Ok(Some(file))
}

fn read_holder(path: &Path) -> LockBusy {
    let description = fs::read_to_string(path).unwrap_or_default();
    let holder = match description.trim() {
        "" => "another process",
        description => description,
    };
    LockBusy {
        holder: holder.into(),
    }
}

pub(super) fn describe_process(slurm_job: Option<String>) -> String {
    let host = gethostname::gethostname();
    let job = slurm_job.map_or(String::new(), |job| format!(" (Slurm job {job})"));
    format!("pid {} on {}{job}", std::process::id(), host.display())
}
