//! The reasons to save and stop early, and the signals that ask for it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};

/// The signals that ask a run to save and stop, with their names.
pub const STOP_SIGNALS: [(c_int, &str); 6] = [
    (SIGINT, "SIGINT"),
    (SIGTERM, "SIGTERM"),
    (SIGUSR1, "SIGUSR1"),
    (SIGUSR2, "SIGUSR2"),
    (SIGHUP, "SIGHUP"),
    (SIGXCPU, "SIGXCPU"),
];

/// One Ctrl-C can arrive twice, from the terminal and from a wrapper that forwards it.
const INTERRUPT_DEBOUNCE_INTERVAL: Duration = Duration::from_secs(1);

/// Why a launch saves and exits before the end of the run.
pub(crate) enum StopReason {
    Signal(&'static str),
    TimeLimit,
    AnotherRank,
    /// A sample cannot be loaded. The training state is still valid, so it is saved.
    DataError(anyhow::Error),
    /// The final weights give non-finite outputs.
    Diverged(anyhow::Error),
}

/// Turns each of [`STOP_SIGNALS`] into a request to save and stop.
#[derive(Clone, Debug, Default)]
pub struct Signals {
    /// The number of the latest signal, or 0.
    latest_signal: Arc<AtomicUsize>,
}

impl Signals {
    /// Installs the handlers for the lifetime of the process. Call it early: until then, any of these
    /// signals terminates the process.
    ///
    /// Slurm repeats SIGTERM, so repeats are harmless. The exception is a SIGINT more than a second
    /// after the first, which ends the process at once.
    pub fn install() -> Result<Self> {
        let latest_signal = Arc::new(AtomicUsize::new(0));
        for (signal, name) in STOP_SIGNALS {
            // `nohup` asks for a run that outlives its terminal.
            if signal == SIGHUP && is_ignored(signal) {
                continue;
            }
            signal_hook::flag::register_usize(signal, Arc::clone(&latest_signal), signal as usize)
                .with_context(|| format!("cannot handle {name}"))?;
        }
        // SIGXFSZ kills the process by default. With a handler, the write fails as on a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).context("cannot handle SIGXFSZ")?;
        let mut interrupts =
            signal_hook::iterator::Signals::new([SIGINT]).context("cannot handle SIGINT")?;
        thread::Builder::new()
            .name("signals".into())
            .spawn(move || {
                if wait_for_repeated_interrupt(interrupts.forever().map(|_| Instant::now())) {
                    // Termination by the signal, unlike exiting, also stops a calling shell's loop.
                    let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
                }
            })
            .context("cannot start the signal thread")?;
        Ok(Self { latest_signal })
    }

    /// The name of the latest signal, once any has arrived.
    pub fn received(&self) -> Option<&'static str> {
        let latest_signal = self.latest_signal.load(Ordering::SeqCst) as c_int;
        STOP_SIGNALS
            .into_iter()
            .find_map(|(signal, name)| (signal == latest_signal).then_some(name))
    }
}

#[expect(unsafe_code, reason = "only libc can read a signal's disposition")]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes to `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Consumes interrupt `times` until one follows the first by more than the debounce interval.
fn wait_for_repeated_interrupt(mut times: impl Iterator<Item = Instant>) -> bool {
    let first = times.next();
    first.is_some_and(|first| times.any(|time| time - first > INTERRUPT_DEBOUNCE_INTERVAL))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(unsafe_code, reason = "only libc can set a signal's disposition")]
    fn signals_set_the_flag_and_may_repeat() {
        let install_with = |hangup_disposition| {
            // SAFETY: both dispositions are valid, and no other test uses SIGHUP.
            unsafe { libc::signal(SIGHUP, hangup_disposition) };
            Signals::install().unwrap()
        };
        let under_nohup = install_with(libc::SIG_IGN);
        signal_hook::low_level::raise(SIGHUP).unwrap();
        assert_eq!(under_nohup.received(), None);

        let signals = install_with(libc::SIG_DFL);
        assert_eq!(signals.received(), None);
        for index in [1, 1, 2, 2, 3, 4, 5, 0] {
            let (signal, name) = STOP_SIGNALS[index];
            signal_hook::low_level::raise(signal).unwrap();
            assert_eq!(signals.received(), Some(name));
        }
    }

    #[test]
    fn second_interrupt_counts_only_after_the_debounce_interval() {
        let start = Instant::now();
        let to_instant = |millis| start + Duration::from_millis(millis);
        assert!(!wait_for_repeated_interrupt(
            [5000, 5001, 5900].map(to_instant).into_iter()
        ));
        assert!(wait_for_repeated_interrupt(
            [0, 600, 1200].map(to_instant).into_iter()
        ));
    }
}
