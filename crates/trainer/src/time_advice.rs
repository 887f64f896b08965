//! Tells the user which keys to change when steps wait for data or for other ranks.

use std::time::Duration;

use baton_config::Config;

use crate::step_timer::{StepTimes, TimeFractions};

/// A wait gets advice from this fraction of the steps' time.
const MIN_WAIT_FRACTION: f64 = 0.25;
/// A launch's first steps fill the loader's queue, tune kernels and capture graphs.
const WARMUP_STEP_COUNT: u32 = 5;
/// The fewest steps that advice is based on.
const MIN_STEP_COUNT: u32 = 10;
/// The steps are judged in windows of this duration, so that a brief stall gives no advice.
const WINDOW_DURATION: Duration = Duration::from_secs(60);

/// Gives each kind of advice at most once in a launch.
pub struct TimeAdvisor {
    /// The remedies for each wait; `None` once they have been shown.
    data_remedies: Option<String>,
    communication_remedies: Option<String>,
    remaining_warmup_steps: u32,
    window: StepTimes,
    /// All steps after the warm-up.
    total: StepTimes,
}

fn format_data_remedies(config: &Config) -> String {
    let (worker_count, datasets) = (config.general.num_workers, &config.datasets);
    let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
    let mut remedies = vec![match worker_count < cpu_count {
        true => format!(
            "raise GENERAL.NUM_WORKERS, which is {worker_count} with {cpu_count} CPUs for this rank"
        ),
        false => format!(
            "give each rank more than {cpu_count} CPU(s), as by `baton slurm --cpus`, and raise \
             GENERAL.NUM_WORKERS above {worker_count}"
        ),
    }];
    if datasets.packs.is_none() {
        remedies.push("run `baton pack` and set DATASETS.PACKS".into());
    }
    if datasets.train.iter().any(|entry| !entry.in_memory) {
        remedies.push("set IN_MEMORY on a dataset that fits, in a new run".into());
    }
    remedies.join("; ")
}

fn format_communication_remedies(config: &Config) -> String {
    let remedies = [
        (!config.train.reduce_bf16)
            .then_some("set TRAIN.REDUCE_BF16=true, which halves the gradient traffic"),
        Some(
            "raise TRAIN.BATCH_SIZE or TRAIN.ACCUMULATE in a new run, for more work per reduction",
        ),
        (config.general.use_syncbn).then_some("set GENERAL.USE_SYNCBN=false"),
        Some("use fewer nodes, or check whether another rank or its loader is slow"),
    ];
    Vec::from_iter(remedies.into_iter().flatten()).join("; ")
}

impl TimeAdvisor {
    pub fn new(config: &Config) -> Self {
        Self {
            data_remedies: Some(format_data_remedies(config)),
            communication_remedies: Some(format_communication_remedies(config)),
            remaining_warmup_steps: WARMUP_STEP_COUNT,
            window: StepTimes::default(),
            total: StepTimes::default(),
        }
    }

    /// Counts one step. Returns advice if it completes a window that deserves some.
    pub fn add_step(&mut self, times: StepTimes) -> Option<String> {
        if self.remaining_warmup_steps > 0 {
            self.remaining_warmup_steps -= 1;
            return None;
        }
        self.total += times;
        self.window += times;
        if self.window.step_count < MIN_STEP_COUNT || self.window.elapsed < WINDOW_DURATION {
            return None;
        }
        let fractions = std::mem::take(&mut self.window).compute_fractions();
        self.take_advice(fractions)
    }

    /// The fractions of all steps after the warm-up, if there were enough of them.
    pub fn compute_total_fractions(&self) -> Option<TimeFractions> {
        (self.total.step_count >= MIN_STEP_COUNT).then(|| self.total.compute_fractions())
    }

    /// The advice for the longer wait in `fractions`, unless that is short or has had its advice.
    pub fn take_advice(&mut self, fractions: TimeFractions) -> Option<String> {
        let (fraction, cause, remedies) = match fractions.data >= fractions.communication {
            true => (fractions.data, "data", &mut self.data_remedies),
            false => (
                fractions.communication,
                "other ranks",
                &mut self.communication_remedies,
            ),
        };
        let remedies = remedies.take_if(|_| fraction >= MIN_WAIT_FRACTION)?;
        Some(format!(
            "Steps spend {:.0}% of their time waiting for {cause}. To reduce that: {remedies}.",
            100.0 * fraction
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice during consecutive phases of one-second steps. A phase is its step count, and
    /// the milliseconds of each step's data wait and communication.
    fn collect_advice(yaml: &str, phases: &[(usize, u64, u64)]) -> Vec<String> {
        let mut advisor = TimeAdvisor::new(&Config::from_yaml(yaml, &[]).unwrap());
        let steps = phases.iter().flat_map(|&(count, data, communication)| {
            let times = StepTimes {
                step_count: 1,
                elapsed: Duration::from_secs(1),
                data_wait: Duration::from_millis(data),
                communication: Duration::from_millis(communication),
                device_busy: Duration::ZERO,
            };
            std::iter::repeat_n(times, count)
        });
        steps.filter_map(|times| advisor.add_step(times)).collect()
    }

    #[test]
    fn warm_up_and_brief_stalls_give_no_advice() {
        let phases = [(5, 1000, 0), (60, 200, 200), (10, 1000, 0), (200, 0, 0)];
        assert_eq!(collect_advice("{}", &phases), [""; 0]);
    }

    #[test]
    fn each_wait_gets_advice_once() {
        let advice = collect_advice("{}", &[(125, 400, 300), (180, 0, 700)]);
        assert_eq!(advice.len(), 2, "{advice:?}");
        for expected in [
            "40% of their time waiting for data",
            "GENERAL.NUM_WORKERS",
            "DATASETS.PACKS",
        ] {
            assert!(advice[0].contains(expected), "{advice:?}");
        }
        for expected in [
            "70% of their time waiting for other ranks",
            "TRAIN.REDUCE_BF16",
        ] {
            assert!(advice[1].contains(expected), "{advice:?}");
        }
    }

    #[test]
    fn advice_depends_on_the_current_settings() {
        let yaml = "{TRAIN: {REDUCE_BF16: true}, GENERAL: {USE_SYNCBN: true}}";
        let advice = collect_advice(yaml, &[(65, 0, 500)]).concat();
        assert!(advice.contains("USE_SYNCBN=false") && !advice.contains("REDUCE_BF16"));
    }
}
