//! Keys that weights determine: the backbone's architecture, and the input's mean and standard
//! deviation. Where a config leaves one unset, it takes the value of its weights.

use std::path::Path;

use anyhow::{Context, Result};
use baton_collective::Collective;
use baton_config::{ARCHITECTURE_KEYS, Config, NORMALIZATION_KEYS};
use baton_models::files::ModelConfig;

use crate::checkpoint::{self, Checkpoint};
use crate::run::{self, CONFIG_FILE};
use crate::tensor_state::{EMA_FILE, MODEL_FILE};

/// For weights that were trained with `saved`, whose architecture may have come from its own
/// initial weights.
pub fn inherit_from_saved(config: &Config, saved: &Config) -> Result<Config> {
    inherit_from_checkpoint(config, saved, saved.model.initial_weights().is_some())
}

fn inherit_from_checkpoint(
    config: &Config,
    saved: &Config,
    inherits_architecture: bool,
) -> Result<Config> {
    let config = match inherits_architecture {
        true => config.inherit_architecture(saved)?,
        false => config.clone(),
    };
    check_backbone(config.inherit_shapeless_keys(saved)?)
}

/// For the weights at `location`, if they are in a checkpoint or have a `config.json`.
pub fn inherit_from_weights(config: &Config, location: &str) -> Result<Config> {
    let path = Path::new(location);
    let is_weights_file = [MODEL_FILE, EMA_FILE].map(|name| path.ends_with(name));
    let directory = (path.parent())
        .filter(|_| is_weights_file.contains(&true))
        .unwrap_or(path);
    if let Some(directory) = run::find_checkpoint(directory)? {
        return inherit_from_checkpoint(config, &read_saved_config(&directory)?, true);
    }
    check_backbone(match read_model_config(config, location)? {
        Some(model) => model.apply_normalization(&model.apply_architecture(config)?)?,
        None => config.clone(),
    })
}

/// For the initial weights that `config` names, if any.
pub fn inherit_from_initial_weights(config: &Config) -> Result<Config> {
    match config.model.initial_weights() {
        Some(location) => inherit_from_weights(config, location),
        None => Ok(config.clone()),
    }
}

/// For a run that resumes from a checkpoint with the config `saved`. Its initial weights are read
/// only if their location changed, to reject another architecture.
fn inherit_for_resume(config: &Config, saved: &Config) -> Result<Config> {
    let (Some(location), Some(saved_location)) = (
        config.model.initial_weights(),
        saved.model.initial_weights(),
    ) else {
        return inherit_from_checkpoint(config, saved, false);
    };
    if location == saved_location {
        return inherit_from_checkpoint(config, saved, true);
    }
    let Some(model_config) = read_model_config(config, location)? else {
        return inherit_from_checkpoint(config, saved, false);
    };
    model_config.apply_architecture(saved).with_context(|| {
        format!(
            "the run started from {saved_location}, and {location} has another architecture; choose another GENERAL.RUN_NAME"
        )
    })?;
    inherit_from_checkpoint(config, saved, true)
}

/// For the checkpoint that training resumes from, or else for its initial weights.
pub fn inherit_from_run(config: &Config) -> Result<Config> {
    match find_resumed_config(config)? {
        Some(saved) => inherit_for_resume(config, &saved),
        None => inherit_from_initial_weights(config),
    }
}

/// Collective. [`inherit_from_run`], with only rank 0 reading the files.
pub fn inherit_for_training(config: &Config, group: &dyn Collective) -> Result<Config> {
    broadcast_inherited_keys(config, group, || inherit_from_run(config))
}

/// Collective. Rank 0 calls `inherit`, and the other ranks take the inherited keys of its result.
pub fn broadcast_inherited_keys(
    config: &Config,
    group: &dyn Collective,
    inherit: impl FnOnce() -> Result<Config>,
) -> Result<Config> {
    let inherited = (group.rank() == 0).then(inherit).transpose()?;
    let mut yaml = (inherited.as_ref()).map_or_else(Vec::new, |config| config.to_yaml().into());
    let mut len = yaml.len();
    group.broadcast(bytemuck::bytes_of_mut(&mut len))?;
    yaml.resize(len, 0);
    group.broadcast(&mut yaml)?;
    if let Some(inherited) = inherited {
        return Ok(inherited);
    }
    let inherited = Config::from_saved(str::from_utf8(&yaml)?, config.source(), &[])?;
    let keys = [&ARCHITECTURE_KEYS[..], &NORMALIZATION_KEYS].concat();
    Ok(config.inherit_keys(&inherited, &keys)?)
}

/// An offline cache may have only the weights. They suffice if `config` sets the keys that their
/// shapes cannot verify.
fn read_model_config(config: &Config, location: &str) -> Result<Option<ModelConfig>> {
    let size_key = match config.vit() {
        Some(_) => "MODEL.BACKBONE.NUM_HEADS",
        None => "MODEL.BACKBONE.NUM_LAYERS",
    };
    match ModelConfig::read(location) {
        Err(_) if config.is_set(size_key) && !ModelConfig::needs_normalization(config) => Ok(None),
        result => result.with_context(|| {
            format!(
                "cannot read the config.json of {location}, which is not needed if MODEL.IMAGE_MEAN, \
                 MODEL.IMAGE_STD and {size_key} are set"
            )
        }),
    }
}

fn check_backbone(config: Config) -> Result<Config> {
    config.check_backbone()?;
    Ok(config)
}

fn read_saved_config(directory: &Path) -> Result<Config> {
    let checkpoint = Checkpoint::load_only(directory, |name| name == CONFIG_FILE)?;
    run::read_saved_config(&checkpoint, &[])
}

/// All checkpoints of a run agree on the inherited keys, so any valid one serves.
pub fn find_resumed_config(config: &Config) -> Result<Option<Config>> {
    let general = &config.general;
    let run_directory = general.checkpoint_dir.join(&general.run_name);
    let steps = match general.resume && run_directory.is_dir() {
        true => checkpoint::list_steps(&run_directory)?,
        false => Vec::new(),
    };
    let resume_from = general
        .resume_from
        .as_deref()
        .map(run::find_checkpoint)
        .transpose()?;
    Ok((steps.into_iter().rev())
        .map(|step| checkpoint::get_step_directory(&run_directory, step))
        .chain(resume_from.flatten())
        .find_map(|directory| read_saved_config(&directory).ok()))
}
