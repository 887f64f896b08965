//! Loads a command's config, and rejects the keys in it that have no effect.

use std::path::Path;

use anyhow::Result;
use baton_config::{Config, Split, Task};
use baton_trainer::checkpoint::find_newest;
use baton_trainer::{load_config, load_config_for_splits, tools};

use crate::tasks::TaskRegistry;

/// For a command that opens every dataset, or that shows or schedules training.
pub const ALL_SPLITS: &[Split] = &[Split::Train, Split::Val];

/// Loads and fully validates the config of a single-process command.
pub fn load_checked_config(
    config_path: &Path,
    overrides: &[String],
    used_splits: &[Split],
    tasks: TaskRegistry,
) -> Result<Config> {
    let config = load_run_config(config_path, overrides, used_splits)?;
    check_builtin_keys(&config, tasks)?;
    check_custom_task_keys(&config, tasks)?;
    Ok(config)
}

/// Loads a config without checking for ineffective keys. An experiment that 0.2.0 trained under the
/// config file's name, and not under its `exp_name`, keeps that run.
pub fn load_run_config(
    config_path: &Path,
    overrides: &[String],
    used_splits: &[Split],
) -> Result<Config> {
    let config = load_config_for_splits(config_path, overrides, used_splits)?;
    let general = &config.general;
    let find_checkpoint = |run_name: &str| find_newest(&general.checkpoint_dir.join(run_name));
    if let Some(old_name) = config.get_replaced_run_name()
        && general.resume
        && find_checkpoint(&general.run_name)?.is_none()
        && let Some(checkpoint) = find_checkpoint(old_name)?
        && let Ok(saved_config) = load_config(&checkpoint.join("config.yaml"), &[])
        && saved_config.get::<String>("exp_name").ok() == config.get("exp_name").ok()
    {
        return Ok(config.with("GENERAL.RUN_NAME", old_name.into())?);
    }
    Ok(config)
}

/// Rejects ineffective keys, except those that a custom or extended task may read.
pub fn check_builtin_keys(config: &Config, tasks: TaskRegistry) -> Result<()> {
    config.check_declared_requests()?;
    if config.model.task == Task::Hmr {
        baton_hmr::check_context_width(config)?;
    }
    if config.model.task != Task::Custom && tasks.find_user_factory(config).is_none() {
        config.check_custom_requests()?;
    }
    Ok(())
}

/// Rejects the keys that this program's custom or extended task does not read. It may start the
/// thread pool, so a rank calls it after setting its CPU affinity.
pub fn check_custom_task_keys(config: &Config, tasks: TaskRegistry) -> Result<()> {
    match tasks.find_user_factory(config) {
        Some(build) => {
            baton_kernels::prepare_process();
            tools::check_task_requests(config, build)
        }
        None => Ok(()),
    }
}
