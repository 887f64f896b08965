//! Failures of a collective that another rank caused.

use std::fmt;
use std::time::Duration;

/// A collective failed because of another rank. It is returned inside an [`anyhow::Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PeerError {
    /// A rank exited before the collective completed.
    Exited {
        /// The first rank that exited.
        rank: usize,
    },
    /// A rank is alive, but did not enter the collective before the timeout.
    Stalled {
        /// The rank that was waited for.
        rank: usize,
        /// The timeout that expired.
        timeout: Duration,
    },
}

impl fmt::Display for PeerError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exited { rank } => write!(
                f,
                "rank {rank} exited while other ranks were waiting for it"
            ),
            Self::Stalled { rank, timeout } => {
                let seconds = timeout.as_secs_f64();
                write!(f, "rank {rank} stalled: no response within {seconds} s")
            }
        }
    }
}

impl std::error::Error for PeerError {}
