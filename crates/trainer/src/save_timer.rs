//! How long a save takes, and when the next one is due by time. Every rank has a timer.

use std::path::Path;
use std::time::Instant;

use crate::checkpoint::measure_write_rate;

/// The next save is assumed to take this multiple of the expected time.
const SAVE_TIME_MARGIN: f64 = 1.5;
/// Slurm's default `KillWait`, and torchrun's timeout: the seconds from SIGTERM to SIGKILL.
const KILL_TIMEOUT_SECONDS: f64 = 30.0;
/// If a save does not fit in that, the interval is this multiple of its duration, but not below the minimum.
const SHORT_INTERVAL_SAVE_COUNT: f64 = 5.0;
const MIN_SHORT_INTERVAL_SECONDS: f64 = 120.0;

/// The throughput of a busy network file system.
const ASSUMED_WRITE_BYTES_PER_SECOND: f64 = 100e6;
/// That of a download to pageable memory.
const ASSUMED_DOWNLOAD_BYTES_PER_SECOND: f64 = 4e9;
/// A smaller checkpoint takes a few seconds at the assumed rate, which a measurement would not repay.
const MIN_MEASURED_CHECKPOINT_BYTES: usize = 500_000_000;
const WRITE_PROBE_BYTES: usize = 256 << 20;

/// The duration of a save of `checkpoint_bytes` to `directory`, before one has been timed.
pub fn estimate_save_seconds(directory: &Path, checkpoint_bytes: usize) -> f64 {
    let measured_rate = (checkpoint_bytes >= MIN_MEASURED_CHECKPOINT_BYTES)
        .then(|| measure_write_rate(directory, WRITE_PROBE_BYTES).ok())
        .flatten();
    let byte_count = checkpoint_bytes as f64;
    byte_count / measured_rate.unwrap_or(ASSUMED_WRITE_BYTES_PER_SECOND)
        + byte_count / ASSUMED_DOWNLOAD_BYTES_PER_SECOND
}

pub struct SaveTimer {
    /// `GENERAL.CHECKPOINT_SECONDS`.
    configured_interval_seconds: f64,
    start_time: Instant,
    last_save_time: Option<Instant>,
    /// The expected time until a checkpoint is durable.
    save_seconds: f64,
}

impl SaveTimer {
    /// An interval of 0 disables saves by time.
    pub fn new(interval_seconds: f64) -> Self {
        Self {
            configured_interval_seconds: interval_seconds,
            start_time: Instant::now(),
            last_save_time: None,
            save_seconds: 0.0,
        }
    }

    pub fn save_seconds(&self) -> f64 {
        self.save_seconds
    }

    /// Returns a note for the user if this shortens the interval.
    pub fn set_save_seconds(&mut self, seconds: f64) -> Option<String> {
        let was_shortened = self.is_interval_shortened();
        self.save_seconds = seconds;
        (self.is_interval_shortened() && !was_shortened).then(|| {
            format!(
                "note: a save takes about {seconds:.0} s, and Slurm and torchrun kill a job \
                 {KILL_TIMEOUT_SECONDS} s after SIGTERM, so the run saves every {:.0} s instead of every \
                 {} s (GENERAL.CHECKPOINT_SECONDS)",
                self.get_interval_seconds(),
                self.configured_interval_seconds
            )
        })
    }

    fn is_interval_shortened(&self) -> bool {
        self.get_interval_seconds() < self.configured_interval_seconds
    }

    fn get_interval_seconds(&self) -> f64 {
        if SAVE_TIME_MARGIN * self.save_seconds <= KILL_TIMEOUT_SECONDS {
            return self.configured_interval_seconds;
        }
        (SHORT_INTERVAL_SAVE_COUNT * self.save_seconds)
            .max(MIN_SHORT_INTERVAL_SECONDS)
            .min(self.configured_interval_seconds)
    }

    pub fn record_save_start(&mut self) {
        self.last_save_time = Some(Instant::now());
    }

    pub fn is_save_due(&self) -> bool {
        let elapsed = self.last_save_time.unwrap_or(self.start_time).elapsed();
        self.configured_interval_seconds > 0.0
            && elapsed.as_secs_f64() >= self.get_interval_seconds()
    }

    /// The time to reserve for one more save, which must wait for the one that is running.
    pub fn get_reserved_seconds(&self) -> f64 {
        SAVE_TIME_MARGIN * self.save_seconds + self.get_pending_seconds()
    }

    /// The expected time until the last save that was started is durable.
    fn get_pending_seconds(&self) -> f64 {
        (self.last_save_time).map_or(0.0, |time| {
            (self.save_seconds - time.elapsed().as_secs_f64()).max(0.0)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn interval_is_shortened_only_if_a_save_does_not_fit_after_sigterm() {
        // The configured interval, the duration of a save, and the expected interval.
        let cases = [
            (900.0, 19.0, 900.0),
            (900.0, 23.0, 120.0),
            (900.0, 80.0, 400.0),
            (900.0, 500.0, 900.0),
            (60.0, 80.0, 60.0),
            (0.0, 80.0, 0.0),
        ];
        for (configured, save_seconds, expected) in cases {
            let mut timer = SaveTimer::new(configured);
            let note = timer.set_save_seconds(save_seconds);
            assert_eq!(timer.get_interval_seconds(), expected);
            assert_eq!(note.is_some(), expected < configured);
            assert_eq!(timer.set_save_seconds(save_seconds), None);
            assert!(!timer.is_save_due());
            timer.start_time -= Duration::from_secs_f64(expected);
            assert_eq!(timer.is_save_due(), configured > 0.0);
            assert_eq!(timer.get_reserved_seconds(), 1.5 * save_seconds);
            timer.record_save_start();
            assert!(!timer.is_save_due() && timer.get_reserved_seconds() > 1.5 * save_seconds);
        }
    }
}
