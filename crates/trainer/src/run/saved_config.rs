//! Resolves a path that refers to a run or a checkpoint, wherever it was moved or copied to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::{Config, Split, list_override_keys};

use crate::checkpoint::{self, Checkpoint, get_step_directory, is_checkpoint, is_run_directory};

pub const CONFIG_FILE: &str = "config.yaml";

/// The checkpoint that `path` names: itself, the newest of a run's directory, or a run's `best`.
pub fn find_checkpoint(path: &Path) -> Result<Option<PathBuf>> {
    // A copy may have dropped the link, or replaced it by a directory.
    if path.ends_with("best")
        && let Some(step) = checkpoint::find_best(get_parent(path))?
    {
        return Ok(Some(get_step_directory(get_parent(path), step)));
    }
    match path.is_dir() {
        true if is_checkpoint(path) => Ok(Some(path.into())),
        true => checkpoint::find_newest(path),
        false => Ok(None),
    }
}

fn get_parent(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// The config that `checkpoint` was trained with.
pub fn read_saved_config(checkpoint: &Checkpoint, overrides: &[String]) -> Result<Config> {
    let text = str::from_utf8(checkpoint.file(CONFIG_FILE)?)?;
    let file = checkpoint.path.join(CONFIG_FILE);
    Ok(Config::from_saved(
        text,
        &file.to_string_lossy(),
        overrides,
    )?)
}

/// [`Config::load`], where `path` may also name a [`SavedConfig`].
pub fn load_config(path: &Path, overrides: &[String]) -> Result<Config> {
    load_config_for_splits(path, overrides, &[Split::Train, Split::Val])
}

/// [`load_config`] for a command that opens only `used_splits`; see [`Config::load_for_splits`].
pub fn load_config_for_splits(
    path: &Path,
    overrides: &[String],
    used_splits: &[Split],
) -> Result<Config> {
    match SavedConfig::find(path)? {
        Some(saved) => saved.load(overrides),
        None => Ok(Config::load_for_splits(path, overrides, used_splits)?),
    }
}

/// The `--config` path and the overrides with which training continues the checkpoint that `path`
/// refers to, if any. They stay valid while the run saves and prunes, as a restart or a
/// requeued job needs.
pub fn resolve_training_source(
    path: &Path,
    overrides: &[String],
) -> Result<(PathBuf, Vec<String>)> {
    match SavedConfig::find(path)? {
        Some(saved) => saved.resolve_for_training(overrides),
        None => Ok((path.into(), overrides.into())),
    }
}

/// The verified config of a checkpoint.
pub struct SavedConfig {
    checkpoint: Checkpoint,
    /// The directory of the run that contains the checkpoint, unless that was copied out of it.
    run_directory: Option<PathBuf>,
    path_kind: PathKind,
}

/// The kind of path that the user passed.
#[derive(PartialEq)]
enum PathKind {
    Run,
    Checkpoint,
    ConfigFile,
}

impl SavedConfig {
    /// `path` is a run or checkpoint directory, or the `config.yaml` in that. Anything else gives `None`.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let is_named_by_file = path.ends_with(CONFIG_FILE);
        let directory = if is_named_by_file {
            get_parent(path)
        } else {
            path
        };
        let names_checkpoint = is_checkpoint(directory) || directory.ends_with("best");
        let checkpoint_directory = match is_named_by_file && !names_checkpoint {
            true => None,
            false => find_checkpoint(directory)?,
        };
        let Some(checkpoint_directory) = checkpoint_directory else {
            return Ok(None);
        };
        let load_config_file =
            |directory: &Path| Checkpoint::load_only(directory, |name| name == CONFIG_FILE);
        if !names_checkpoint {
            // Training skips a corrupt checkpoint, so the run's config may be that of an earlier one.
            let steps = checkpoint::list_steps(directory)?.into_iter().rev();
            let valid = steps
                .map(|step| load_config_file(&get_step_directory(directory, step)))
                .find(Result::is_ok);
            return Ok(Some(Self {
                checkpoint: valid.unwrap_or_else(|| load_config_file(&checkpoint_directory))?,
                run_directory: Some(directory.into()),
                path_kind: PathKind::Run,
            }));
        }
        let checkpoint = load_config_file(&checkpoint_directory).context(
            "the checkpoint is corrupt or was edited; change keys by overrides, or in a copy of its config.yaml",
        )?;
        let canonical_path = checkpoint_directory.canonicalize()?;
        let parent = get_parent(&canonical_path);
        let run_name = &read_saved_config(&checkpoint, &[])?.general.run_name;
        let is_in_run = canonical_path == get_step_directory(parent, checkpoint.step)
            && (directory.ends_with("best") || is_run_directory(parent, run_name)?);
        Ok(Some(Self {
            checkpoint,
            run_directory: is_in_run.then(|| parent.into()),
            path_kind: if is_named_by_file {
                PathKind::ConfigFile
            } else {
                PathKind::Checkpoint
            },
        }))
    }

    /// The checkpoint's directory.
    pub fn get_directory(&self) -> &Path {
        &self.checkpoint.path
    }

    /// The directory that the user named. A run's stands for its newest checkpoint, valid or not.
    pub fn get_named_directory(&self) -> &Path {
        (self
            .get_run_directory()
            .filter(|_| self.path_kind == PathKind::Run))
        .unwrap_or(self.get_directory())
    }

    /// The directory of the run that contains the checkpoint, if one does.
    pub fn get_run_directory(&self) -> Option<&Path> {
        self.run_directory.as_deref()
    }

    /// The config, whose `CHECKPOINT_DIR` and `RUN_NAME` name the run's present location.
    fn load(&self, overrides: &[String]) -> Result<Config> {
        // The saved values describe one process of the group that trained it.
        let single_process_settings = ["WORLD_SIZE=1", "LOCAL_RANK=0", "DISTRIBUTED=false"];
        let mut location =
            Vec::from(single_process_settings.map(|setting| format!("GENERAL.{setting}")));
        if let Some(directory) = &self.run_directory {
            let directory = directory.canonicalize()?;
            let name = directory.file_name().unwrap_or_default();
            location.push(format_override(
                "GENERAL.CHECKPOINT_DIR",
                get_parent(&directory),
            )?);
            location.push(format_override("GENERAL.RUN_NAME", name)?);
        }
        read_saved_config(&self.checkpoint, &[&location, overrides].concat())
    }

    fn resolve_for_training(&self, overrides: &[String]) -> Result<(PathBuf, Vec<String>)> {
        let keys = list_override_keys(overrides)?;
        let location_keys = [
            "GENERAL.RUN_NAME",
            "GENERAL.CHECKPOINT_DIR",
            "GENERAL.RESUME",
        ];
        let is_relocated = location_keys
            .iter()
            .any(|key| keys.iter().any(|override_key| override_key == key));
        let (directory, step) = (self.get_directory(), self.checkpoint.step);
        let mut added_overrides = Vec::new();
        match &self.run_directory {
            // The file then serves as an ordinary config, of a run that starts at step 0.
            _ if is_relocated
                && (self.path_kind == PathKind::ConfigFile
                    || !self.load(overrides)?.general.resume) => {}
            Some(run_directory) if !is_relocated => {
                let newest = checkpoint::list_steps(run_directory)?.last().copied();
                ensure!(
                    newest == Some(step) || self.path_kind == PathKind::Run,
                    "{} is not the newest checkpoint of its run. To continue the run, use --config {}; to \
                     continue this checkpoint as a new run, use --config {0} GENERAL.RUN_NAME=NAME",
                    directory.display(),
                    run_directory.display(),
                );
                return Ok((run_directory.clone(), overrides.into()));
            }
            _ => {
                let name = format!("{}-from-step-{step}", self.load(&[])?.general.run_name);
                added_overrides.push(format_override("GENERAL.RUN_NAME", name)?);
                added_overrides.push(format_override("GENERAL.RESUME_FROM", directory)?);
            }
        }
        Ok((
            directory.join(CONFIG_FILE),
            [&added_overrides, overrides].concat(),
        ))
    }
}

/// An override whose value is the literal text of `path`.
fn format_override(key: &str, path: impl AsRef<Path>) -> Result<String> {
    Ok(format!("{key}={}", serde_json::to_string(path.as_ref())?))
}
