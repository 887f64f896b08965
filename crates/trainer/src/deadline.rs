//! Enforces a launch's time limit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The size of the sliding window of step durations, so that a stall eventually stops counting.
const STEP_WINDOW_SIZE: usize = 64;
/// The next step is assumed to take this multiple of the window's maximum.
const STEP_TIME_MARGIN: f64 = 1.5;
/// The fraction of the time limit that is reserved for exiting, clamped to the bounds below.
const EXIT_TIME_FRACTION: f64 = 0.01;
const MIN_EXIT_SECONDS: f64 = 0.5;
const MAX_EXIT_SECONDS: f64 = 30.0;

/// Decides when to stop so that the process has saved and exited within its time limit.
#[derive(Clone, Debug)]
pub struct Deadline {
    process_start: Instant,
    time_limit_seconds: Option<f64>,
    /// The launch's first step, which includes cold caches and autotuning.
    warm_up_seconds: Option<f64>,
    /// The latest steps after that, waiting for data included.
    step_seconds: VecDeque<f64>,
}

impl Deadline {
    /// A deadline `time_limit_seconds` after `process_start`, if any.
    pub fn new(process_start: Instant, time_limit_seconds: Option<f64>) -> Self {
        Self {
            process_start,
            time_limit_seconds,
            warm_up_seconds: None,
            step_seconds: VecDeque::new(),
        }
    }

    /// Records a step's `duration`. The first counts only until there is a second.
    pub fn record_step_duration(&mut self, duration: Duration) {
        if self.warm_up_seconds.is_none() {
            self.warm_up_seconds = Some(duration.as_secs_f64());
            return;
        }
        self.step_seconds.push_front(duration.as_secs_f64());
        self.step_seconds.truncate(STEP_WINDOW_SIZE);
    }

    /// Whether a step, then `reserved_save_seconds` and the exit, still fit into the time limit with a margin.
    pub fn allows_step(&self, reserved_save_seconds: f64) -> bool {
        self.allows_step_after(self.process_start.elapsed(), reserved_save_seconds)
    }

    fn allows_step_after(&self, elapsed: Duration, reserved_save_seconds: f64) -> bool {
        self.time_limit_seconds.is_none_or(|time_limit| {
            let max_step_seconds = self.step_seconds.iter().copied().reduce(f64::max);
            let step = STEP_TIME_MARGIN * max_step_seconds.or(self.warm_up_seconds).unwrap_or(0.0);
            let exit = (EXIT_TIME_FRACTION * time_limit).clamp(MIN_EXIT_SECONDS, MAX_EXIT_SECONDS);
            elapsed.as_secs_f64() + step + reserved_save_seconds + exit <= time_limit
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    /// The last integer second of a 100 s time limit at which a step may begin.
    fn find_last_start_second(deadline: &Deadline) -> Option<u64> {
        (0..=100).rfind(|&second| deadline.allows_step_after(seconds(second), 0.0))
    }

    #[test]
    fn steps_are_unlimited_without_a_time_limit() {
        assert!(Deadline::new(Instant::now(), None).allows_step(0.0));
        assert!(!Deadline::new(Instant::now(), Some(0.0)).allows_step(0.0));
    }

    #[test]
    fn warm_up_and_stalls_leave_the_window() {
        let mut deadline = Deadline::new(Instant::now(), Some(100.0));
        deadline.record_step_duration(seconds(20));
        assert_eq!(find_last_start_second(&deadline), Some(69));
        deadline.record_step_duration(seconds(10));
        deadline.record_step_duration(seconds(2));
        assert_eq!(find_last_start_second(&deadline), Some(84));
        for _ in 0..STEP_WINDOW_SIZE {
            deadline.record_step_duration(seconds(2));
        }
        assert_eq!(find_last_start_second(&deadline), Some(96));
    }

    #[test]
    fn save_reserve_shortens_the_time_for_steps() {
        let deadline = Deadline::new(Instant::now(), Some(100.0));
        assert!(deadline.allows_step_after(seconds(84), 15.0));
        assert!(!deadline.allows_step_after(seconds(85), 15.0));
    }
}
