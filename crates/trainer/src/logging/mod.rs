//! Messages and progress on stderr, and log files for TensorBoard and for scripts.

mod append;
mod console;
mod events;
mod metrics;
mod progress;
mod proto;
mod summary_writer;

pub(crate) use console::add_progress_bar;
pub use console::{install_logger, log_row, set_rank};
pub(crate) use progress::Progress;
pub(crate) use summary_writer::SummaryWriter;
