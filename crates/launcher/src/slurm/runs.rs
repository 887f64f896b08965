//! Loads and checks the runs that a batch script trains: one, or one for each index of a job array.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Backend, Config, Devices, InputKind};

use super::options::JobOptions;
use super::sweep::{SweepPoint, expand_sweep};
use crate::config_loader::{ALL_SPLITS, load_checked_config};
use crate::tasks::TaskRegistry;

/// The arguments of one training command, and the config that they give.
pub struct JobRun {
    pub config_path: PathBuf,
    pub overrides: Vec<String>,
    pub config: Config,
}

impl JobRun {
    /// Fails unless the run can train in a job with `options`.
    pub fn load(
        options: &JobOptions,
        config_path: &Path,
        overrides: &[String],
        tasks: TaskRegistry,
    ) -> Result<Self> {
        let (config_path, overrides) =
            baton_trainer::resolve_training_source(config_path, overrides)?;
        // This comes first, so that the command line's overrides take precedence over --time.
        let mut job_overrides =
            Vec::from_iter(options.time.map(|_| "GENERAL.TIME_TO_RUN=0".to_owned()));
        job_overrides.extend(overrides);
        job_overrides.extend(options.gpus.map(|gpus| format!("GENERAL.NUM_GPUS={gpus}")));
        let config = load_checked_config(&config_path, &job_overrides, ALL_SPLITS, tasks)?;
        config.check_command_requests(InputKind::Datasets)?;
        let run = Self {
            config_path,
            overrides: job_overrides,
            config,
        };
        run.check_job_settings(options)?;
        Ok(run)
    }

    pub fn is_on_cpu(&self) -> bool {
        !self.config.general.allow_cuda || self.config.general.backend == Backend::Cpu
    }

    pub fn get_directory(&self) -> PathBuf {
        let general = &self.config.general;
        general.checkpoint_dir.join(&general.run_name)
    }

    fn check_job_settings(&self, options: &JobOptions) -> Result<()> {
        let general = &self.config.general;
        ensure!(
            general.resume,
            "with GENERAL.RESUME=false every requeued job would start a new run: set a new GENERAL.RUN_NAME instead"
        );
        if self.is_on_cpu() {
            ensure!(
                options.nodes == 1 || cfg!(feature = "mpi"),
                "multi-node CPU training requires MPI: build Baton with `--features mpi`"
            );
            return Ok(());
        }
        ensure!(
            options.gpus.is_some() || general.devices != Some(Devices::Auto),
            "GENERAL.DEVICES is auto, but a Slurm job must request a GPU count: pass --gpus"
        );
        let (indices, gpu_count) = (general.get_device_indices(), general.num_gpus);
        ensure!(
            indices.iter().all(|&index| index < gpu_count),
            "GENERAL.DEVICES is {indices:?}, but Slurm numbers a job's {gpu_count} GPU(s) from 0: \
             set GENERAL.DEVICES=null and pass --gpus"
        );
        Ok(())
    }
}

/// The runs of the sweep in `overrides`, by array index, and the name that theirs derive from.
pub fn load_sweep_runs(
    options: &JobOptions,
    config_path: &Path,
    overrides: &[String],
    tasks: TaskRegistry,
) -> Result<(Vec<JobRun>, String)> {
    let points = expand_sweep(overrides)?;
    let describe_index = |index: usize| describe_point(index, &points[index]);
    let load_run = |index: usize, name_override: Option<String>| {
        let overrides =
            Vec::from_iter(points[index].overrides.iter().cloned().chain(name_override));
        JobRun::load(options, config_path, &overrides, tasks).with_context(|| describe_index(index))
    };
    let runs = (0..points.len())
        .map(|index| load_run(index, None))
        .collect::<Result<Vec<_>>>()?;

    let get_devices = |run: &JobRun| (run.is_on_cpu(), run.config.general.num_gpus);
    let mut index_by_config = HashMap::new();
    for (index, run) in runs.iter().enumerate() {
        if let Some(other_index) = index_by_config.insert(run.config.to_yaml(), index) {
            bail!(
                "{} and {} have the same config: a value is repeated, or a later argument replaces it",
                describe_index(other_index),
                describe_index(index)
            );
        }
        ensure!(
            get_devices(run) == get_devices(&runs[0]),
            "{} and {} differ in GENERAL.NUM_GPUS or in whether they use a GPU, but all jobs of an \
             array get the same resources: submit one sweep for each",
            describe_index(0),
            describe_index(index)
        );
    }

    let names = Vec::from_iter(runs.iter().map(|run| run.config.general.run_name.clone()));
    // The user has named each run, as by sweeping GENERAL.RUN_NAME or by a reference in it.
    if HashSet::<_>::from_iter(&names).len() == names.len() {
        return Ok((runs, names[0].clone()));
    }
    let rename_run = |index: usize| {
        let name = serde_json::to_string(&points[index].format_run_name(&names[index]))?;
        load_run(index, Some(format!("GENERAL.RUN_NAME={name}")))
    };
    let runs = (0..points.len()).map(rename_run).collect::<Result<_>>()?;
    Ok((runs, names[0].clone()))
}

fn describe_point(index: usize, point: &SweepPoint) -> String {
    format!("index {index} ({})", point.swept_overrides.join(" "))
}
