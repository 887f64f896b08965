//! Keeps shards open between samples, since each `open` is a request to a cluster's metadata server.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use anyhow::Result;
use baton_data::tar;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The soft limit of open files that is requested. Half of it exceeds the shard count of any known mix.
const REQUESTED_FILE_LIMIT: u64 = 1 << 16;

/// A shard's file while it is open. A read in progress keeps a file open after its eviction.
type Slot = Mutex<Option<Arc<File>>>;

/// The slots that were filled, oldest first, for all datasets of the process.
static OPEN_SLOTS: Mutex<VecDeque<Weak<Slot>>> = Mutex::new(VecDeque::new());

/// Half of the process's limit. The usual soft limit, 1024, is below HMR 2.0's shard count, so it is
/// raised as far as the hard limit allows.
static MAX_OPEN_SHARD_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let cap_limit = |limit: Option<u64>| limit.unwrap_or(u64::MAX).min(REQUESTED_FILE_LIMIT);
    let limit = getrlimit(Resource::Nofile);
    let (current, requested) = (cap_limit(limit.current), cap_limit(limit.maximum));
    let raised_limit = Rlimit {
        current: Some(requested),
        ..limit
    };
    let is_raised = requested > current && setrlimit(Resource::Nofile, raised_limit).is_ok();
    (if is_raised { requested } else { current }) as usize / 2
});

/// A shard that is opened on its first read. When too many are open, the oldest is closed.
pub struct ShardFile {
    pub path: PathBuf,
    slot: Arc<Slot>,
}

impl ShardFile {
    pub fn new(path: PathBuf) -> Self {
        let slot = Arc::default();
        Self { path, slot }
    }

    /// Calls `operation` on the open file. Threads share it, so reads must be positional.
    pub fn read<T>(&self, operation: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        // After an error, such as NFS's stale handle, the next read opens the file again.
        operation(&*self.open()?).inspect_err(|_| close_slot(&self.slot))
    }

    fn open(&self) -> Result<Arc<File>> {
        let max_open_count = *MAX_OPEN_SHARD_COUNT;
        let file = match &mut *self.slot.lock().expect("no holder panics") {
            Some(file) => return Ok(file.clone()),
            slot => slot.insert(tar::open(&self.path)?.into()).clone(),
        };
        let evicted_slot = {
            let mut slots = OPEN_SLOTS.lock().expect("no holder panics");
            slots.push_back(Arc::downgrade(&self.slot));
            let is_full = slots.len() > max_open_count;
            slots.pop_front_if(|_| is_full)
        };
        if let Some(slot) = evicted_slot.and_then(|slot| slot.upgrade()) {
            close_slot(&slot);
        }
        Ok(file)
    }
}

fn close_slot(slot: &Slot) {
    *slot.lock().expect("no holder panics") = None;
}
