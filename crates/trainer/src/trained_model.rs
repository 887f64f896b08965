//! The weights that `eval`, `predict` and `export` work on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Config, list_override_keys};
use baton_models::files::{self, LoadScope, TensorFile};
use baton_models::{FlatParameters, ParameterLayout};

use crate::Task;
use crate::checkpoint::{self, Checkpoint};
use crate::inherited_keys::{inherit_from_saved, inherit_from_weights};
use crate::run::{self, CONFIG_FILE, Conflict, Digests};
use crate::tensor_state::{EMA_FILE, MODEL_FILE};
use crate::trainer_state::TrainerState;

/// A config, and trained weights for its model.
pub struct TrainedModel {
    /// The config, with the class names that the weights were trained on.
    pub config: Config,
    source: WeightsSource,
    /// The keys of the command line's overrides, which may differ from a checkpoint's values.
    override_keys: Vec<String>,
}

/// These describe the training. Any other key describes what the model computes.
const TRAINING_SECTIONS: [&str; 5] = [
    "GENERAL",
    "DATASETS",
    "LOSS_WEIGHTS",
    "TRAIN",
    "DETECT.AUGMENT",
];

/// How a checkpoint was trained.
struct Provenance {
    directory: PathBuf,
    config: Config,
    state: TrainerState,
}

enum WeightsSource {
    /// A checkpoint's weights file and a copy of its bytes: on a network file system, a memory map would
    /// fail once the run prunes that checkpoint.
    Checkpoint(PathBuf, Vec<u8>, Box<Provenance>),
    /// Anything that `MODEL.WEIGHTS` accepts.
    External(String),
}

impl TrainedModel {
    /// `weights` is `best`, a step, a checkpoint's or a run's directory, or anything that
    /// `MODEL.WEIGHTS` accepts. Without it, the newest checkpoint of the run that `config` trained
    /// last is taken, or else `MODEL.WEIGHTS`. `overrides` are those in `config`.
    pub fn find(config: &Config, weights: Option<&str>, overrides: &[String]) -> Result<Self> {
        let override_keys = list_override_keys(overrides)?;
        let step = weights.and_then(|weights| weights.parse().ok());
        if let Some(location) = weights.filter(|&weights| weights != "best" && step.is_none()) {
            return Self::open(config, Path::new(location), override_keys);
        }
        let is_named = override_keys.iter().any(|key| key == "GENERAL.RUN_NAME");
        let run_directory = run::find_last_trained_run(config, is_named)?;
        let (steps, directory_name) = (
            checkpoint::list_steps(&run_directory)?,
            run_directory.display(),
        );
        let step = match (step, weights, &config.model.weights) {
            (Some(step), ..) if steps.contains(&step) => step,
            (Some(step), ..) => bail!("{directory_name} has no checkpoint of step {step}; it has the steps {steps:?}"),
            (None, Some(_), _) => checkpoint::find_best(&run_directory)?.with_context(|| {
                format!("{directory_name} has no best checkpoint; a run keeps one once it has validated on DATASETS.VAL")
            })?,
            (None, None, initial_weights) => match (steps.last(), initial_weights) {
                (Some(&step), _) => step,
                (None, Some(location)) => return Self::open(config, Path::new(location), override_keys),
                (None, None) => bail!("{directory_name} has no checkpoint; train first, or give --weights"),
            },
        };
        let directory = checkpoint::get_step_directory(&run_directory, step);
        let trained = Self::open_checkpoint(config, &directory, None, override_keys)?;
        if let WeightsSource::Checkpoint(_, _, saved) = &trained.source
            && !is_named
        {
            let mut differences = trained.config.list_differences(&saved.config);
            differences.retain(|difference| {
                !trained
                    .override_keys
                    .contains(&difference.key.to_uppercase())
            });
            run::check_default_run_name(
                config,
                &differences,
                saved.state.config_file.as_ref(),
                &run_directory,
            )?;
        }
        Ok(trained)
    }

    /// The location of the weights, unless they are in one of Baton's checkpoints.
    pub fn get_foreign_location(&self) -> Option<&str> {
        match &self.source {
            WeightsSource::Checkpoint(..) => None,
            WeightsSource::External(location) => Some(location),
        }
    }

    /// Identifies the run that the weights come from, or else their file.
    pub fn get_run_identity(&self) -> String {
        let path = match &self.source {
            WeightsSource::Checkpoint(_, _, saved) if saved.state.run_id > 0 => {
                return saved.state.run_id.to_string();
            }
            WeightsSource::Checkpoint(_, _, saved) => saved.directory.join(".."),
            WeightsSource::External(location) => location.into(),
        };
        path.canonicalize().unwrap_or(path).to_string_lossy().into()
    }

    fn open(config: &Config, location: &Path, override_keys: Vec<String>) -> Result<Self> {
        // A link to a checkpoint's file is verified like the file.
        let canonical_path = location.canonicalize().unwrap_or(location.into());
        let file_name = [MODEL_FILE, EMA_FILE]
            .into_iter()
            .find(|name| canonical_path.ends_with(name));
        let directory = match (file_name, canonical_path.parent()) {
            (Some(_), Some(parent)) => {
                Some(parent.to_owned()).filter(|parent| checkpoint::is_checkpoint(parent))
            }
            _ => run::find_checkpoint(location)?,
        };
        if let Some(directory) = directory {
            return Self::open_checkpoint(config, &directory, file_name, override_keys);
        }
        ensure!(
            !location.is_dir() || location.join(MODEL_FILE).exists(),
            "the directory {} contains neither {MODEL_FILE} nor a checkpoint such as step-00000100; \
             expected a run directory, a checkpoint directory or a weights file",
            location.display()
        );
        let location = location.to_string_lossy();
        Ok(Self {
            config: inherit_from_weights(config, &location)?,
            source: WeightsSource::External(location.into()),
            override_keys,
        })
    }

    fn open_checkpoint(
        config: &Config,
        directory: &Path,
        file_name: Option<&str>,
        override_keys: Vec<String>,
    ) -> Result<Self> {
        let checkpoint = Checkpoint::load_only(directory, |name| name == CONFIG_FILE)?;
        let provenance = Provenance {
            directory: directory.into(),
            config: run::read_saved_config(&checkpoint, &[])?,
            state: TrainerState::read(&checkpoint)?,
        };
        // Validation uses the moving average where there is one.
        let has_ema = provenance.config.train.ema > 0.0;
        let file_name = file_name.unwrap_or(if has_ema { EMA_FILE } else { MODEL_FILE });
        let bytes = Checkpoint::load_only(directory, |name| name == file_name)?
            .file(file_name)?
            .into();
        Ok(Self {
            config: provenance.complete_config(config)?,
            source: WeightsSource::Checkpoint(
                directory.join(file_name),
                bytes,
                Box::new(provenance),
            ),
            override_keys,
        })
    }

    /// Fails if `task`, which was built from [`config`](Self::config), is not the model that the
    /// checkpoint holds. Only an override may change what that computes.
    pub fn check_task(&self, task: &dyn Task) -> Result<()> {
        let WeightsSource::Checkpoint(_, _, saved) = &self.source else {
            return Ok(());
        };
        let mut free_keys = [
            task.list_free_keys(),
            TRAINING_SECTIONS.map(String::from).into(),
        ]
        .concat();
        free_keys.extend_from_slice(&self.override_keys);
        let mut digests = Digests::from_iter(task.get_input_digests());
        digests.retain(|key, _| !key.starts_with("DATASETS.") && !self.override_keys.contains(key));
        let mut conflicts = run::list_config_conflicts(
            &self.config,
            &saved.config,
            [&digests, &saved.state.digests],
            &free_keys,
            task.is_extended(),
        );
        conflicts.extend(run::list_digest_conflicts(&digests, &saved.state.digests));
        let key = "TRAIN.NORMALIZE_PER_IMAGE";
        let [was, now] =
            [&saved.config, &self.config].map(|config| config.train.normalize_per_image);
        if was != now
            && !self
                .override_keys
                .iter()
                .any(|override_key| override_key == key)
        {
            conflicts.push(Conflict::fatal(format!("{key}: was {was}, now {now}")));
        }
        let advice = format!(
            "Use its own config with --config {}, or state the new values as overrides",
            saved.directory.display()
        );
        run::check_conflicts(
            &conflicts,
            &self.config.general.accept_changes,
            &saved.directory,
            &advice,
        )
    }

    /// The values of every tensor that `layout` declares. This frees the file's bytes.
    pub fn read(self, layout: &ParameterLayout) -> Result<FlatParameters<Vec<f32>>> {
        let mut buffers = layout.create_zeroed_parameters();
        match &self.source {
            WeightsSource::Checkpoint(_, bytes, _) => {
                let file = TensorFile::parse(bytes)?;
                file.read_model(layout, &mut buffers)
                    .with_context(|| format!("{self} does not fit the config's model"))?;
                for parameter in layout.parameters() {
                    let values = &buffers[parameter.kind][parameter.range.clone()];
                    ensure!(
                        values.iter().all(|value| value.is_finite()),
                        "{self}: tensor {} holds NaN or infinity",
                        parameter.name
                    );
                }
            }
            WeightsSource::External(location) => {
                _ = files::load_weights(location, layout, LoadScope::Strict, &mut buffers)?
            }
        }
        Ok(buffers)
    }
}

impl std::fmt::Display for TrainedModel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.source {
            WeightsSource::Checkpoint(path, ..) => path.display().fmt(formatter),
            WeightsSource::External(location) => location.fmt(formatter),
        }
    }
}

impl Provenance {
    /// `config` with the checkpoint's classes, and with its values for the keys that are unset.
    fn complete_config(&self, config: &Config) -> Result<Config> {
        let (saved, path) = (&self.config, self.directory.display());
        let classes = &saved.model.classes;
        ensure!(
            saved.model.task == config.model.task,
            "{path} was trained with MODEL.TASK {}, not {}",
            saved.model.task,
            config.model.task
        );
        ensure!(
            config.model.classes.is_empty() || &config.model.classes == classes,
            "{path} was trained on other MODEL.CLASSES; leave the key unset to take its own"
        );
        crate::with_classes(&inherit_from_saved(config, saved)?, classes)
    }
}
