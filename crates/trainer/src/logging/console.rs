//! The one path from the `log` macros to stderr.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar};
use log::{Level, LevelFilter, Log, Metadata, Record};

const LEVEL_VARIABLE: &str = "BATON_LOG";
/// The crates whose warnings concern one rank. Every rank would repeat those of the others.
const RANK_LOCAL_CRATES: [&str; 4] = [
    "baton",
    "baton_trainer",
    "baton_kernels",
    "baton_collective",
];

static RANK: AtomicUsize = AtomicUsize::new(0);
static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct ConsoleLogger;

/// Below the level `debug`, the libraries' messages are hidden.
fn is_shown(metadata: &Metadata, rank: usize, max_level: LevelFilter) -> bool {
    let crate_name = metadata.target().split("::").next().unwrap_or_default();
    match rank {
        _ if max_level >= LevelFilter::Debug => true,
        0 => crate_name.starts_with("baton"),
        _ => metadata.level() <= Level::Warn && RANK_LOCAL_CRATES.contains(&crate_name),
    }
}

impl Log for ConsoleLogger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        is_shown(metadata, RANK.load(Ordering::Relaxed), log::max_level())
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = match record.level() {
            Level::Error => format!("error: {}\n", record.args()),
            Level::Warn => format!("warning: {}\n", record.args()),
            Level::Info => format!("{}\n", record.args()),
            Level::Debug | Level::Trace => format!("{}: {}\n", record.target(), record.args()),
        };
        // One write, so that the lines of several processes do not mix. A closed pipe ends no run.
        let _ = PROGRESS_BARS.suspend(|| std::io::stderr().write_all(line.as_bytes()));
    }

    fn flush(&self) {}
}

/// Prints messages on stderr, up to the level in `BATON_LOG`. A logger that the program has
/// installed before stays in use.
pub fn install_logger() -> Result<()> {
    if log::set_logger(&ConsoleLogger).is_err() {
        return Ok(());
    }
    log::set_max_level(LevelFilter::Info);
    if let Some(name) = std::env::var(LEVEL_VARIABLE)
        .ok()
        .filter(|name| !name.is_empty())
    {
        let level = name.parse().ok();
        log::set_max_level(level.with_context(|| {
            format!("{LEVEL_VARIABLE} is {name:?}; expected error, warn, info or debug")
        })?);
    }
    Ok(())
}

/// A rank above 0 shows only its own warnings and errors.
pub fn set_rank(rank: usize) {
    RANK.store(rank, Ordering::Relaxed);
}

/// Shows `bar` below the messages, if stderr is a terminal.
pub fn add_progress_bar(bar: ProgressBar) -> ProgressBar {
    PROGRESS_BARS.add(bar)
}

/// Logs a row of the table that a command starts with. Further lines of `text` stay in its column.
pub fn log_row(label: &str, text: impl Display) {
    let text = text.to_string().replace('\n', &format!("\n{:12}", ""));
    log::info!("{label:12}{text}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_ranks_show_only_their_own_warnings() {
        let cases = [
            ("baton_data::mix", Level::Warn, [true, false]),
            ("baton_trainer::failed_samples", Level::Warn, [true, true]),
            ("baton_trainer::resume", Level::Info, [true, false]),
            ("baton::group::rank", Level::Error, [true, true]),
            ("ureq::pool", Level::Warn, [false, false]),
        ];
        for (target, level, expected) in cases {
            let metadata = Metadata::builder().target(target).level(level).build();
            assert_eq!(
                [0, 1].map(|rank| is_shown(&metadata, rank, LevelFilter::Info)),
                expected,
                "{target}"
            );
            assert!(is_shown(&metadata, 1, LevelFilter::Debug));
        }
    }
}
