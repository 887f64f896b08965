//! The config file that a run belongs to. Two files with the same stem have the same default run name.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_config::{Config, Difference, DifferenceKind};

use super::{Conflict, StoredPath, check_conflicts};
use crate::checkpoint::{self, Checkpoint};
use crate::disk;
use crate::trainer_state::TrainerState;

/// Its name in `GENERAL.ACCEPT_CHANGES`.
const CONFLICT_NAME: &str = "CONFIG_FILE";

/// The file of `config`, as the run in `run_directory` stores it.
pub fn identify_config_file(config: &Config, run_directory: &Path) -> StoredPath {
    StoredPath::new(Path::new(config.source()), run_directory)
}

/// Whether `difference` makes another experiment, unlike a change in where and how the same training
/// is executed. Another path does if the config file that it replaces `is_still_in_use`.
fn is_other_experiment(difference: &Difference, is_still_in_use: bool) -> bool {
    match difference.kind {
        DifferenceKind::Path => is_still_in_use,
        _ => !difference.key.starts_with("GENERAL.") || difference.key == "GENERAL.TOTAL_STEPS",
    }
}

/// Whether `key` is a hyperparameter that has meant the same in every release.
fn is_hyperparameter(key: &str) -> bool {
    (key.starts_with("TRAIN.") || key.starts_with("LOSS_WEIGHTS."))
        && !["CLIP", "BATCH_SIZE", "ACCUMULATE", "NUM_EPOCHS"]
            .iter()
            .any(|word| key.contains(word))
}

/// Compares the file of `config` with the `recorded` one of a run from whose config it has `differences`. Returns the
/// file that the run belongs to from now on, and a conflict if that is another experiment's file.
pub fn check_config_file(
    config: &Config,
    differences: &[Difference],
    recorded: Option<&StoredPath>,
    run_directory: &Path,
) -> Result<(Option<StoredPath>, Option<Conflict>)> {
    let actual = identify_config_file(config, run_directory);
    if Path::new(&actual.absolute).starts_with(run_directory.canonicalize()?) {
        return Ok((recorded.cloned(), None));
    }
    let previous_name = match recorded {
        Some(recorded) if recorded.matches(&actual) => return Ok((Some(actual), None)),
        Some(recorded) => {
            let exists = Path::new(&recorded.absolute).exists();
            if !differences
                .iter()
                .any(|difference| is_other_experiment(difference, exists))
            {
                return Ok((Some(if exists { recorded.clone() } else { actual }), None));
            }
            recorded.absolute.clone()
        }
        // A checkpoint of 0.2.0 does not record its file, so only the settings can be compared.
        None => match differences
            .iter()
            .find(|difference| is_hyperparameter(&difference.key))
        {
            Some(difference) if has_default_run_name(config) => {
                format!("an unknown one with another {}", difference.key)
            }
            _ => return Ok((Some(actual), None)),
        },
    };
    let message = format!(
        "the config file: was {previous_name}, now {}",
        actual.absolute
    );
    Ok((
        Some(actual),
        Some(Conflict::acceptable(CONFLICT_NAME, message)),
    ))
}

fn has_default_run_name(config: &Config) -> bool {
    Path::new(config.source()).file_stem() == Some(config.general.run_name.as_ref())
}

/// Fails if `config` selects the run in `run_directory` only because another experiment's file has the
/// same stem. The run has `recorded` its file, and `config` has `differences` from the run's config.
pub fn check_default_run_name(
    config: &Config,
    differences: &[Difference],
    recorded: Option<&StoredPath>,
    run_directory: &Path,
) -> Result<()> {
    if recorded.is_none() || !has_default_run_name(config) {
        return Ok(());
    }
    let (_, conflict) = check_config_file(config, differences, recorded, run_directory)?;
    let advice = "Name the run by GENERAL.RUN_NAME, or give --weights";
    check_conflicts(
        conflict.as_slice(),
        &config.general.accept_changes,
        run_directory,
        advice,
    )
}

/// The directory of the run that `config` trained last: `RUN_NAME`, or one of the numbered runs
/// that `GENERAL.RESUME=false` made of it. If it `is_named` by an override, it is that one.
pub fn find_last_trained_run(config: &Config, is_named: bool) -> Result<PathBuf> {
    let general = &config.general;
    let first_directory = general.checkpoint_dir.join(&general.run_name);
    // A checkpoint's own config identifies its run exactly.
    if is_named
        || checkpoint::is_checkpoint(Path::new(config.source()).parent().unwrap_or(Path::new("")))
    {
        return Ok(first_directory);
    }
    let is_moved = |file: &StoredPath| {
        Path::new(&file.absolute).is_absolute() && !Path::new(&file.absolute).exists()
    };
    let mut last = (0.0, 0, first_directory);
    for name in disk::list_names(&general.checkpoint_dir).unwrap_or_default() {
        let number = match name.strip_prefix(&general.run_name) {
            Some("") => Some(1),
            suffix => suffix.and_then(|suffix| suffix.strip_prefix('-')?.parse::<u64>().ok()),
        };
        let directory = general.checkpoint_dir.join(name);
        let Some(number) = number.filter(|_| directory.is_dir()) else {
            continue;
        };
        // If the newest checkpoint is corrupt, its loader reports that.
        let read_state = |step| {
            TrainerState::read(&Checkpoint::load_only(
                &checkpoint::get_step_directory(&directory, step),
                |_| false,
            )?)
        };
        let steps = checkpoint::list_steps(&directory).unwrap_or_default();
        let Some(state) = steps
            .into_iter()
            .rev()
            .find_map(|step| read_state(step).ok())
        else {
            continue;
        };
        let is_same_run = match &state.config_file {
            Some(file) => {
                (number == 1 || state.is_numbered)
                    && (file.matches(&identify_config_file(config, &directory)) || is_moved(file))
            }
            None => number == 1 || !general.resume,
        };
        if is_same_run && (state.save_time, number) > (last.0, last.1) {
            last = (state.save_time, number, directory);
        }
    }
    Ok(last.2)
}
