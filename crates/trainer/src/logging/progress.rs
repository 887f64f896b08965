//! Progress on stderr: a bar on a terminal, and occasional plain lines anywhere else.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};

use super::add_progress_bar;

const LINE_INTERVAL: Duration = Duration::from_secs(10);
const TEMPLATE: &str = "step {pos}/{len} {wide_bar} {msg}";

/// Shows the step, the loss, the speed, the time left and how a step's time is spent.
/// Output that fails is dropped.
pub struct Progress {
    /// `None` when stderr is not a terminal.
    bar: Option<ProgressBar>,
    total_steps: u64,
    eta_estimator: EtaEstimator,
    throttle: LineThrottle,
}

impl Progress {
    /// Starts showing a run that has done `start_step` of its `total_steps`.
    pub fn new(start_step: u64, total_steps: u64) -> Self {
        let style =
            ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = add_progress_bar(ProgressBar::new(total_steps))
            .with_style(style)
            .with_position(start_step);
        Self {
            bar: (!bar.is_hidden()).then_some(bar),
            total_steps,
            eta_estimator: EtaEstimator::new(start_step, Instant::now()),
            throttle: LineThrottle::default(),
        }
    }

    /// Reports that `step` steps are done. It is cheap enough to call on every step.
    pub fn update(
        &mut self,
        step: u64,
        loss: f64,
        images_per_second: f64,
        time_fractions: &dyn Display,
    ) {
        let now = Instant::now();
        let mut status = format!("loss {loss:.4}  {images_per_second:.1} images/s");
        if let Some(remaining) =
            self.eta_estimator
                .estimate_remaining_time(step, self.total_steps, now)
        {
            status += &format!("  {} left", FormattedDuration(remaining));
        }
        status += &format!("  {time_fractions}");
        if let Some(bar) = &self.bar {
            bar.set_position(step);
            bar.set_message(status);
        } else {
            let line = format!("step {step}/{}  {status}", self.total_steps);
            if let Some(line) = self.throttle.submit_line(line, now) {
                log::info!("{line}");
            }
        }
    }

    /// Leaves the last update visible, whether or not the run reached its end.
    pub fn finish(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.abandon();
            // The bar leaves the cursor at the end of its own line.
            log::info!("");
        }
        if let Some(line) = self.throttle.pending_line.take() {
            log::info!("{line}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Estimates the remaining time from the mean step duration, including validations and saves.
struct EtaEstimator {
    reference_point: (u64, Instant),
    is_warmed_up: bool,
}

impl EtaEstimator {
    fn new(start_step: u64, now: Instant) -> Self {
        Self {
            reference_point: (start_step, now),
            is_warmed_up: false,
        }
    }

    fn estimate_remaining_time(
        &mut self,
        step: u64,
        total_steps: u64,
        now: Instant,
    ) -> Option<Duration> {
        let (first_step, start) = self.reference_point;
        let step_count = step
            .checked_sub(first_step)
            .filter(|&step_count| step_count > 0)?;
        if !self.is_warmed_up {
            // Later estimates exclude the warm-up.
            self.reference_point = (step, now);
            self.is_warmed_up = true;
        }
        let seconds_per_step = (now - start).as_secs_f64() / step_count as f64;
        let remaining_steps = total_steps.saturating_sub(step) as f64;
        Duration::try_from_secs_f64(seconds_per_step * remaining_steps).ok()
    }
}

/// Rate-limits lines so that a long job's log stays readable.
#[derive(Default)]
struct LineThrottle {
    last_print_time: Option<Instant>,
    pending_line: Option<String>,
}

impl LineThrottle {
    /// Returns the line if it is to be printed now.
    fn submit_line(&mut self, line: String, now: Instant) -> Option<String> {
        self.pending_line = Some(line);
        if self
            .last_print_time
            .is_some_and(|time| now - time < LINE_INTERVAL)
        {
            return None;
        }
        self.last_print_time = Some(now);
        self.pending_line.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_throttled_and_the_last_is_pending() {
        let start = Instant::now();
        let mut throttle = LineThrottle::default();
        let printed: Vec<_> = (0..25)
            .filter_map(|time| {
                throttle.submit_line(time.to_string(), start + Duration::from_secs(time))
            })
            .collect();
        assert_eq!(printed, ["0", "10", "20"]);
        assert_eq!(throttle.pending_line.as_deref(), Some("24"));
    }

    #[test]
    fn estimate_excludes_earlier_launches_and_warm_up() {
        let start = Instant::now();
        let mut eta_estimator = EtaEstimator::new(100, start);
        let mut remaining = |step, time| {
            let remaining =
                eta_estimator.estimate_remaining_time(step, 110, start + Duration::from_secs(time));
            remaining.map(|remaining| remaining.as_secs())
        };
        assert_eq!(remaining(100, 1), None);
        assert_eq!(remaining(101, 30), Some(270));
        assert_eq!(remaining(103, 34), Some(14));
        assert_eq!(remaining(111, 50), Some(0));
    }
}
