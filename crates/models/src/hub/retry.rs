//! Repeats a request after a transient failure, with exponential backoff.

use std::time::Duration;

use anyhow::{Error, Result};

const MAX_RETRY_COUNT: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(60);

/// Why one attempt failed.
pub enum Failure {
    /// Another attempt would fail in the same way.
    Permanent(Error),
    /// `delay` is the server's `Retry-After`, if it sent one.
    Transient {
        error: Error,
        delay: Option<Duration>,
    },
    /// The transfer stopped after it had extended the file, so this attempt does not count.
    Interrupted(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

pub fn run_with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut retry_count = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Interrupted(error)) => {
                log::warn!("resuming the download: {error:#}");
                retry_count = 0;
            }
            Err(Failure::Transient { error, .. }) if retry_count == MAX_RETRY_COUNT => {
                return Err(error.context(format!("{} attempts failed", retry_count + 1)));
            }
            Err(Failure::Transient { error, delay }) => {
                let delay = (delay.unwrap_or(FIRST_DELAY * (1 << retry_count))).min(MAX_DELAY);
                log::warn!("retrying a request to the hub in {delay:?}: {error:#}");
                std::thread::sleep(delay);
                retry_count += 1;
            }
        }
    }
}
