//! Splits the duration of steps into data wait, computation and exposed communication.

use std::fmt;
use std::ops::AddAssign;
use std::time::{Duration, Instant};

use baton_kernels::Backend;

/// The total times of `step_count` steps.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepTimes {
    pub step_count: u32,
    pub elapsed: Duration,
    /// The host's wait for the loader, during which an asynchronous device may have computed.
    pub data_wait: Duration,
    /// Communication that blocked computation, including the wait for other ranks.
    pub communication: Duration,
    /// [`busy_time`](baton_kernels::DeviceContext::busy_time), or zero if the device has no clock.
    pub device_busy: Duration,
}

/// The fractions of the elapsed time. Their sum is 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeFractions {
    pub data: f64,
    pub compute: f64,
    pub communication: f64,
}

impl AddAssign for StepTimes {
    fn add_assign(&mut self, other: Self) {
        self.step_count += other.step_count;
        self.elapsed += other.elapsed;
        self.data_wait += other.data_wait;
        self.communication += other.communication;
        self.device_busy += other.device_busy;
    }
}

impl StepTimes {
    pub fn compute_fractions(&self) -> TimeFractions {
        // While the device runs the previous step, a wait for data costs nothing.
        let data = (self.data_wait).min(self.elapsed.saturating_sub(self.device_busy));
        let communication = self.communication.min(self.elapsed - data);
        let [data, compute, communication] =
            [data, self.elapsed - data - communication, communication]
                .map(|time| time.div_duration_f64(self.elapsed.max(Duration::from_nanos(1))));
        TimeFractions {
            data,
            compute,
            communication,
        }
    }

    /// The mean times and throughput of steps of `batch_size` images. Empty if there was no step.
    pub fn compute_means(&self, batch_size: f64) -> Vec<(&'static str, f64)> {
        if self.step_count == 0 {
            return Vec::new();
        }
        let (seconds, fractions) = (
            self.elapsed.as_secs_f64() / f64::from(self.step_count),
            self.compute_fractions(),
        );
        vec![
            ("data_seconds", fractions.data * seconds),
            ("compute_seconds", fractions.compute * seconds),
            ("sync_seconds", fractions.communication * seconds),
            ("images_per_second", batch_size / seconds),
        ]
    }
}

impl fmt::Display for TimeFractions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [data, compute, communication] =
            [self.data, self.compute, self.communication].map(|fraction| 100.0 * fraction);
        write!(formatter, "data {data:.0}% compute {compute:.0}%")?;
        if communication > 0.0 {
            write!(formatter, " sync {communication:.0}%")?;
        }
        Ok(())
    }
}

/// Times one step. The backend supplies `exposed_communication_time` and `busy_time`.
pub struct StepTimer<'a> {
    backend: &'a dyn Backend,
    start_time: Instant,
    initial_communication_time: Duration,
    initial_busy_time: Option<Duration>,
    data: Duration,
}

impl<'a> StepTimer<'a> {
    pub fn start(backend: &'a dyn Backend) -> Self {
        Self {
            backend,
            start_time: Instant::now(),
            initial_communication_time: backend.exposed_communication_time(),
            initial_busy_time: backend.busy_time(),
            data: Duration::ZERO,
        }
    }

    pub fn restart(&mut self) {
        *self = Self::start(self.backend);
    }

    /// Counts `wait` as waiting for data.
    pub fn time_data_wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let (start_time, result) = (Instant::now(), wait());
        self.data += start_time.elapsed();
        result
    }

    pub fn elapsed(&self) -> Duration {
        self.start_time.elapsed()
    }

    pub fn get_times(&self) -> StepTimes {
        let busy_times = self.backend.busy_time().zip(self.initial_busy_time);
        StepTimes {
            step_count: 1,
            elapsed: self.elapsed(),
            data_wait: self.data,
            communication: self.backend.exposed_communication_time()
                - self.initial_communication_time,
            device_busy: busy_times.map_or(Duration::ZERO, |(end, start)| end - start),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_wait_counts_only_while_the_device_is_idle() {
        // In milliseconds of a step of 200: data wait, communication and busy time.
        for (milliseconds, expected) in [
            ([50, 0, 0], "data 25% compute 75%"),
            ([50, 20, 0], "data 25% compute 65% sync 10%"),
            ([190, 0, 180], "data 10% compute 90%"),
            ([100, 60, 210], "data 0% compute 70% sync 30%"),
        ] {
            let [data_wait, communication, device_busy] = milliseconds.map(Duration::from_millis);
            let step = StepTimes {
                step_count: 1,
                elapsed: Duration::from_millis(200),
                data_wait,
                communication,
                device_busy,
            };
            let mut times = step;
            times += step;
            assert_eq!(times.compute_fractions().to_string(), expected);
            let means = Vec::from_iter(times.compute_means(8.0).into_iter().map(|mean| mean.1));
            assert!((means[..3].iter().sum::<f64>() - 0.2).abs() < 1e-12);
            assert_eq!(means[3], 40.0);
        }
    }
}
