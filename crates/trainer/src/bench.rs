//! Times the parts of training, with the code that training runs. Writes no files.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_config::{Config, Split};
use baton_kernels::KernelProfile;
use serde::Serialize;

use crate::datasets::open_required_dataset;
use crate::inherited_keys::{broadcast_inherited_keys, inherit_from_initial_weights};
use crate::model::{Model, TaskFactory};
use crate::resume::StartState;
use crate::trainer::{PendingStepMetrics, Trainer};
use crate::{Failure, ProcessContext};

/// Untimed steps, in which memory is mapped, algorithms are selected and graphs are captured.
const WARMUP_STEPS: u64 = 5;
/// The same on a CPU, where there is only memory to map.
const CPU_WARMUP_STEPS: u64 = 2;
/// The steps of a profile. They follow the timed ones, since tracing slows the host.
const PROFILED_STEPS: u64 = 5;

/// The workload to benchmark.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The loader alone.
    Loader,
    /// Training steps on one fixed batch.
    Step,
    /// Training steps, fed by the loader.
    Train,
    /// The network alone on one fixed batch, in evaluation mode.
    Infer,
}

/// The result of [`run_benchmark`].
#[derive(Debug, Serialize)]
pub struct Measurement {
    /// Over all ranks.
    pub images_per_second: f64,
    /// In MiB, if the backend tracks it.
    pub peak_device_memory_mb: Option<f64>,
    /// The device and its precision, for display.
    pub device: String,
    /// This rank's kernels, slowest first, if a profile was requested.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<KernelMeasurement>,
}

/// One kernel's measurements in a step.
#[derive(Debug, Serialize)]
pub struct KernelMeasurement {
    /// Its entry point.
    pub name: String,
    /// The time of all its launches in a step.
    pub milliseconds: f64,
    /// Its launches in a step.
    pub launch_count: f64,
    /// The bytes that it reads and writes, over that time. Unknown for a library's kernel.
    pub gigabytes_per_second: Option<f64>,
}

fn summarize_kernels(mut profiles: Vec<KernelProfile>) -> Vec<KernelMeasurement> {
    profiles.sort_by(|left, right| right.seconds.total_cmp(&left.seconds));
    let measurements = profiles.into_iter().map(|profile| KernelMeasurement {
        milliseconds: 1e3 * profile.seconds / PROFILED_STEPS as f64,
        launch_count: profile.launch_count as f64 / PROFILED_STEPS as f64,
        gigabytes_per_second: (profile.traffic_bytes)
            .map(|bytes| 1e-9 * bytes as f64 / profile.seconds),
        name: profile.name,
    });
    measurements.collect()
}

/// Collective. Times `mode` for about `duration`, and then each kernel if `profiles_kernels`.
pub fn run_benchmark(
    config: &Config,
    process: &ProcessContext,
    task_factory: TaskFactory,
    mode: Mode,
    duration: Duration,
    profiles_kernels: bool,
) -> Result<Measurement, Failure> {
    let inherit_config = || inherit_from_initial_weights(config);
    let config = &broadcast_inherited_keys(config, &*process.group, inherit_config)
        .map_err(Failure::Setup)?;
    let model = Model::new(config, process, task_factory).map_err(Failure::Setup)?;
    if profiles_kernels && (model.backend.profiler().is_none() || mode == Mode::Loader) {
        return Err(Failure::Setup(anyhow!(
            "--profile needs the mode step, train or infer, on CUDA; the device is {}",
            model.backend.device_name()
        )));
    }
    let create_trainer = || {
        let train_data = open_required_dataset(config, &*model.task, Split::Train)?;
        let start = StartState::without_run(&model, &train_data)?;
        Trainer::new(&model, process, train_data, start)
    };
    let mut trainer = create_trainer().map_err(Failure::Setup)?;
    measure_throughput(&model, &mut trainer, mode, duration, profiles_kernels)
        .and_then(|measurement| model.backend.close_communicators().map(|()| measurement))
        .map_err(Failure::Training)
}

fn measure_throughput(
    model: &Model,
    trainer: &mut Trainer,
    mode: Mode,
    duration: Duration,
    profiles_kernels: bool,
) -> Result<Measurement> {
    let batch_count = match mode {
        Mode::Step | Mode::Infer => 1,
        Mode::Loader | Mode::Train => u64::MAX,
    };
    let mut loader = trainer.create_loader(0..batch_count);
    let mut batch = loader.next().context("the loader ended early")??;
    let evaluator = (mode == Mode::Infer)
        .then(|| trainer.create_evaluator())
        .transpose()?;
    let mut next_step = 0;
    let mut time_steps = |step_count: u64| -> Result<f64> {
        let (start_time, mut in_flight) = (Instant::now(), None);
        for step in next_step..next_step + step_count {
            if let Some(next) = loader.next() {
                loader.recycle(std::mem::replace(&mut batch, next?));
            }
            if let Some(evaluator) = &evaluator {
                evaluator.infer(&batch.images)?;
            } else if mode != Mode::Loader {
                let previous = in_flight.replace(trainer.enqueue_step(step, &batch)?);
                previous.map(PendingStepMetrics::wait).transpose()?;
            }
        }
        in_flight.map(PendingStepMetrics::wait).transpose()?;
        next_step += step_count;
        Ok(start_time.elapsed().as_secs_f64())
    };
    time_steps(if model.backend.is_asynchronous() {
        WARMUP_STEPS
    } else {
        CPU_WARMUP_STEPS
    })?;
    // The ranks must take the same number of steps, so rank 0 sizes each round.
    let (mut step_count, mut seconds, mut round_steps) = (0, 0.0, 1);
    while round_steps > 0 {
        (step_count, seconds) = (step_count + round_steps, seconds + time_steps(round_steps)?);
        round_steps = ((duration.as_secs_f64() / seconds - 1.0) * step_count as f64)
            .round()
            .min(8.0 * step_count as f64) as u64;
        model
            .group()
            .broadcast(bytemuck::bytes_of_mut(&mut round_steps))?;
    }
    let peak_bytes = model.backend.peak_memory_bytes();
    let profiles = match model.backend.profiler().filter(|_| profiles_kernels) {
        Some(profiler) => profiler.profile_kernels(&mut || time_steps(PROFILED_STEPS).map(drop))?,
        None => Vec::new(),
    };
    Ok(Measurement {
        kernels: summarize_kernels(profiles),
        images_per_second: (step_count * model.config.global_batch_size() as u64) as f64 / seconds,
        peak_device_memory_mb: peak_bytes.map(|bytes| bytes as f64 / f64::from(1 << 20)),
        device: model.describe_device(),
    })
}
