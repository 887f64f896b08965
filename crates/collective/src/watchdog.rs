//! Detects that a rank has stalled, inside or between collectives, on any transport.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::{Collective, PeerError};

/// The interval at which a waiting thread checks its timeout and its peers.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A timeout that pauses while the process is suspended, so that a job survives Ctrl-Z and
/// `scontrol suspend`. [`has_expired`](Self::has_expired) must be called every [`POLL_INTERVAL`].
pub(crate) struct SuspendAwareTimeout {
    remaining: Duration,
    last_poll: Instant,
}

impl SuspendAwareTimeout {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self {
            remaining: timeout,
            last_poll: Instant::now(),
        }
    }

    pub(crate) fn has_expired(&mut self) -> bool {
        let elapsed = std::mem::replace(&mut self.last_poll, Instant::now()).elapsed();
        self.remaining = self
            .remaining
            .saturating_sub(elapsed.min(10 * POLL_INTERVAL));
        self.remaining.is_zero()
    }
}

/// Where a rank was when its watchdog timed out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StallLocation {
    /// Joining the group or in a call, so probably waiting for another rank.
    InCollective,
    /// In local computation, between two collectives.
    BetweenCollectives,
}

/// What a group and its duplicates report to their watchdog.
#[derive(Default)]
struct Activity {
    started_count: AtomicU64,
    completed_count: AtomicU64,
    peer_error: OnceLock<PeerError>,
}

impl Activity {
    fn count_calls(&self) -> [u64; 2] {
        [&self.started_count, &self.completed_count].map(|count| count.load(Ordering::Relaxed))
    }

    fn record_call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.started_count.fetch_add(1, Ordering::Relaxed);
        let result = call();
        self.completed_count.fetch_add(1, Ordering::Relaxed);
        result.inspect_err(|error| {
            if let Some(&peer_error) = error.downcast_ref() {
                self.peer_error.get_or_init(|| peer_error);
            }
        })
    }
}

/// A group whose collectives are heartbeats for a watchdog thread. The thread exits when the group
/// and its duplicates are dropped.
pub struct WatchdogGroup {
    group: Arc<dyn Collective>,
    activity: Arc<Activity>,
    communication_nanoseconds: AtomicU64,
}

impl WatchdogGroup {
    /// Starts the watchdog, then joins a group with `join`.
    ///
    /// If no call begins or ends for `timeout`, `on_stall` runs on the watchdog's thread. A stalled
    /// thread cannot be interrupted, so it should end the process.
    pub fn join(
        timeout: Duration,
        on_stall: impl FnOnce(StallLocation) + Send + 'static,
        join: impl FnOnce() -> Result<Box<dyn Collective>>,
    ) -> Result<Self> {
        let activity = Arc::new(Activity::default());
        let weak_activity = Arc::downgrade(&activity);
        let run_watchdog = move || {
            let (mut last_counts, mut timer) = ([0; 2], SuspendAwareTimeout::new(timeout));
            while let Some(counts) = weak_activity.upgrade().map(|shared| shared.count_calls()) {
                if counts != last_counts {
                    (last_counts, timer) = (counts, SuspendAwareTimeout::new(timeout));
                } else if timer.has_expired() {
                    return on_stall(match counts[0] > counts[1] {
                        true => StallLocation::InCollective,
                        false => StallLocation::BetweenCollectives,
                    });
                }
                thread::sleep(POLL_INTERVAL);
            }
        };
        thread::Builder::new()
            .name("watchdog".into())
            .spawn(run_watchdog)
            .context("cannot start the watchdog")?;
        Ok(Self {
            group: activity.record_call(join)?.into(),
            activity,
            communication_nanoseconds: AtomicU64::new(0),
        })
    }

    /// The first [`PeerError`] of any collective, even if the caller discarded that error.
    pub fn peer_error(&self) -> Option<PeerError> {
        self.activity.peer_error.get().copied()
    }

    fn run_monitored<T>(&self, call: impl FnOnce(&dyn Collective) -> Result<T>) -> Result<T> {
        let start_time = Instant::now();
        let result = self.activity.record_call(|| call(&*self.group));
        self.add_communication_time(start_time.elapsed());
        result
    }
}

impl Collective for WatchdogGroup {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn world_size(&self) -> usize {
        self.group.world_size()
    }

    fn duplicate(&self) -> Result<Arc<dyn Collective>> {
        Ok(Arc::new(Self {
            group: self.run_monitored(|group| group.duplicate())?,
            activity: self.activity.clone(),
            communication_nanoseconds: AtomicU64::new(0),
        }))
    }

    fn communication_time(&self) -> Duration {
        Duration::from_nanos(self.communication_nanoseconds.load(Ordering::Relaxed))
    }

    fn add_communication_time(&self, duration: Duration) {
        self.communication_nanoseconds
            .fetch_add(duration.as_nanos() as u64, Ordering::Relaxed);
    }

    fn reduce_scatter<'a>(&self, values: &'a mut [f32], as_bf16: bool) -> Result<&'a [f32]> {
        self.run_monitored(move |group| group.reduce_scatter(values, as_bf16))
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        self.run_monitored(|group| group.all_reduce(values))
    }

    fn all_reduce_bf16(&self, values: &mut [f32]) -> Result<()> {
        self.run_monitored(|group| group.all_reduce_bf16(values))
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.run_monitored(|group| group.all_gather(bytes))
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.run_monitored(|group| group.broadcast(bytes))
    }

    fn finish(&self) -> Result<()> {
        self.run_monitored(|group| group.finish())
    }
}
