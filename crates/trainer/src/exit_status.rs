//! The program's exit statuses.

/// The command did all that it was asked to.
pub const FINISHED: u8 = 0;
/// A failure of any kind but the next.
pub const FAILED: u8 = 1;
/// Invalid usage, config or data, detected before the first step.
pub const BAD_SETUP: u8 = 2;
/// `EX_TEMPFAIL`: stopped early with a checkpoint, so try again.
pub const STOPPED: u8 = 75;
