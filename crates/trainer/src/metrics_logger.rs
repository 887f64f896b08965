//! Rank 0's progress bar, TensorBoard events and `metrics.jsonl`.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::Result;
use image::RgbImage;

use crate::logging::{Progress, SummaryWriter};
use crate::step_timer::{StepTimes, TimeFractions};
use crate::time_advice::TimeAdvisor;
use crate::validation::Validation;

/// The progress line's time fractions cover about this long.
const FRACTIONS_INTERVAL: Duration = Duration::from_secs(5);

type SummaryWriterFactory = Box<dyn Fn() -> Result<SummaryWriter>>;

/// A log that cannot be written gives one warning, and never ends a run.
pub struct MetricsLogger {
    /// `None` until `open_writer` has succeeded.
    writer: Option<SummaryWriter>,
    open_writer: SummaryWriterFactory,
    has_lost_entries: bool,
    progress: Progress,
    global_batch_size: f64,
    /// The steps since the last log entry.
    interval: StepTimes,
    /// The steps since `shown_fractions` were computed.
    recent_times: StepTimes,
    shown_fractions: Option<TimeFractions>,
    advisor: TimeAdvisor,
    /// The last step that was shown.
    step: u64,
    step_seconds_ema: Option<f64>,
    last_step_time: Instant,
}

fn add_prefix(prefix: &str, values: &[(impl Display, f64)]) -> Vec<(String, f64)> {
    values
        .iter()
        .map(|(name, value)| (format!("{prefix}/{name}"), *value))
        .collect()
}

impl MetricsLogger {
    pub fn new(
        open_writer: SummaryWriterFactory,
        progress: Progress,
        global_batch_size: usize,
        advisor: TimeAdvisor,
    ) -> Self {
        Self {
            writer: None,
            open_writer,
            has_lost_entries: false,
            progress,
            global_batch_size: global_batch_size as f64,
            interval: StepTimes::default(),
            recent_times: StepTimes::default(),
            shown_fractions: None,
            advisor,
            step: 0,
            step_seconds_ema: None,
            last_step_time: Instant::now(),
        }
    }

    fn write(&mut self, entry: impl FnOnce(&mut SummaryWriter) -> Result<()>) {
        let writer = self.writer.take().map_or_else(&self.open_writer, Ok);
        if let Err(error) = writer.and_then(|writer| entry(self.writer.insert(writer)))
            && !std::mem::replace(&mut self.has_lost_entries, true)
        {
            log::warn!("training continues, but entries are missing from the logs: {error:#}");
        }
    }

    /// Counts the time that one step took on the host.
    pub fn add_step_times(&mut self, times: StepTimes) {
        self.interval += times;
        self.recent_times += times;
        if self.recent_times.elapsed >= FRACTIONS_INTERVAL {
            self.shown_fractions = Some(std::mem::take(&mut self.recent_times).compute_fractions());
        }
        if let Some(advice) = self.advisor.add_step(times) {
            self.log_advice(&advice);
        }
    }

    fn log_advice(&mut self, advice: &str) {
        log::info!("{advice}");
        self.log_text(self.step, "time/advice", advice);
    }

    /// Shows that `step` steps are done.
    pub fn show_progress(&mut self, step: u64, loss: f64) {
        let seconds = std::mem::replace(&mut self.last_step_time, Instant::now())
            .elapsed()
            .as_secs_f64();
        let average = self
            .step_seconds_ema
            .map_or(seconds, |average| 0.9 * average + 0.1 * seconds);
        self.step_seconds_ema = Some(average);
        self.step = step;
        let fractions =
            (self.shown_fractions).unwrap_or_else(|| self.recent_times.compute_fractions());
        self.progress
            .update(step, loss, self.global_batch_size / average, &fractions);
    }

    /// Logs `values` under `train/`, and the mean times since the last such entry under `time/`.
    pub fn log_step(&mut self, step: u64, values: &[(&str, f64)]) {
        let times = std::mem::take(&mut self.interval).compute_means(self.global_batch_size);
        let values = [add_prefix("train", values), add_prefix("time", &times)].concat();
        self.write(|writer| writer.add_scalars(step, &values));
    }

    pub fn log_image(&mut self, step: u64, tag: &str, image: &RgbImage) {
        self.write(|writer| writer.add_image(step, tag, image));
    }

    pub fn log_text(&mut self, step: u64, tag: &str, text: &str) {
        self.write(|writer| writer.add_text(step, tag, text));
    }

    pub fn log_validation(&mut self, step: u64, validation: &Validation) {
        if validation.metrics.is_empty() {
            return;
        }
        let format_metrics = |metrics: &[(String, f64)]| {
            let metrics: Vec<_> = metrics
                .iter()
                .map(|(name, value)| format!("{name} {value:.4}"))
                .collect();
            metrics.join("  ")
        };
        log::info!(
            "validation at step {step}: {}",
            format_metrics(&validation.metrics)
        );
        let mut values = add_prefix("val", &validation.metrics);
        for (name, metrics) in &validation.dataset_metrics {
            values.extend(add_prefix(&format!("val/{name}"), metrics));
            if validation.dataset_metrics.len() > 1 {
                log::info!("  {name}: {}", format_metrics(metrics));
            }
        }
        self.write(|writer| writer.add_scalars(step, &values));
        for (tag, image) in &validation.images {
            self.log_image(step, &format!("val/{tag}"), image);
        }
        self.last_step_time = Instant::now();
    }

    /// Makes the logs durable. Call it before each checkpoint.
    pub fn sync(&mut self) {
        self.write(SummaryWriter::sync);
    }

    pub fn finish(&mut self) {
        self.progress.finish();
        if let Some(fractions) = self.advisor.compute_total_fractions() {
            log::info!("Step time: {fractions}");
            if let Some(advice) = self.advisor.take_advice(fractions) {
                self.log_advice(&advice);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn log_that_fails_to_open_is_opened_by_a_later_entry() {
        let root = tempfile::tempdir().unwrap();
        let log_directory = root.path().join("logs");
        // A file at this path prevents the creation of the directory.
        fs::write(&log_directory, "").unwrap();
        let path = log_directory.clone();
        let open_writer = Box::new(move || SummaryWriter::open(&path, None));
        let advisor = TimeAdvisor::new(&baton_config::Config::from_yaml("{}", &[]).unwrap());
        let mut logger = MetricsLogger::new(open_writer, Progress::new(0, 2), 4, advisor);

        logger.log_step(1, &[("loss", 0.5)]);
        assert!(logger.writer.is_none() && logger.has_lost_entries);

        fs::remove_file(&log_directory).unwrap();
        logger.log_step(2, &[("loss", 0.25)]);
        let metrics = fs::read_to_string(log_directory.join("metrics.jsonl")).unwrap();
        assert_eq!(metrics, "{\"step\":2,\"train/loss\":0.25}\n");
    }
}
