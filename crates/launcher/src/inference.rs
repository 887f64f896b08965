//! The commands that load a trained model: `eval`, `export` and `predict`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use baton_config::{Config, InputKind, Split, Task};
use baton_trainer::tools::{self, PredictionRequest, Predictor};
use baton_trainer::{ExportOutputs, Failure, Outcome, SavedConfig, TrainedModel};

use crate::boxes_file::find_class;
use crate::cli::{ConfigArgs, EvalArgs, FocalLength, ModelArgs, PredictArgs};
use crate::commands::{launch_group, load_command_config, print_output};
use crate::predict_inputs;
use crate::tasks::TaskRegistry;

impl ModelArgs {
    /// If `--config` is a checkpoint, a run directory or a checkpoint's config file, it also
    /// provides the default for `--weights`.
    fn resolve_saved_config(mut self) -> Result<Self> {
        if let Some(saved_config) = SavedConfig::find(&self.source.config)? {
            let is_step_selector =
                |weights: &str| weights == "best" || weights.parse::<u64>().is_ok();
            ensure!(
                saved_config.get_run_directory().is_some()
                    || !self.weights.as_deref().is_some_and(is_step_selector),
                "--weights: {} is not in a run's directory, so it has no other steps",
                saved_config.get_directory().display()
            );
            self.weights
                .get_or_insert_with(|| saved_config.get_named_directory().to_string_lossy().into());
            // The saved config has the world size of training, which may not be available now.
            let single_process_overrides = ["GENERAL.NUM_GPUS=1", "GENERAL.DEVICES=null"];
            (self.source.overrides).splice(0..0, single_process_overrides.map(String::from));
        }
        Ok(self)
    }

    /// `MODEL.WEIGHTS` selects the weights only as a command-line override. In a config file it
    /// holds the initial weights of training.
    fn find_trained_model(&self, config: &Config) -> Result<TrainedModel> {
        let is_overridden = self
            .source
            .overrides
            .iter()
            .any(|argument| argument.to_uppercase().starts_with("MODEL.WEIGHTS"));
        let overridden_weights = config.model.weights.as_deref().filter(|_| is_overridden);
        let mut trained_model = TrainedModel::find(
            config,
            overridden_weights.or(self.weights.as_deref()),
            &self.source.overrides,
        )?;
        if let Some(location) = trained_model.get_foreign_location() {
            for (key, value) in baton_hmr::list_upstream_crop_keys(config, location)? {
                trained_model.config = trained_model.config.with(key, value)?;
            }
        }
        Ok(trained_model)
    }

    fn load_model(self, tasks: TaskRegistry) -> Result<TrainedModel> {
        let model = self.resolve_saved_config()?;
        let trained_model =
            model.find_trained_model(&load_command_config(&model.source, &[], tasks)?)?;
        log::info!("weights     {trained_model}");
        Ok(trained_model)
    }
}

pub fn run_eval(
    model: ModelArgs,
    tasks: TaskRegistry,
    options: EvalArgs,
    start_time: Instant,
) -> Result<Outcome, Failure> {
    let model = model.resolve_saved_config().map_err(Failure::Setup)?;
    let report = options.out.map(|output_directory| tools::ReportRequest {
        output_directory,
        worst_sample_count: options.worst.into(),
        sort_metric: options.sort_by,
    });
    launch_group(
        &model.source,
        &[Split::Val],
        tasks,
        start_time,
        false,
        &|config, process_context| {
            let trained_model = model.find_trained_model(config).map_err(Failure::Setup)?;
            let evaluation = tools::evaluate(
                trained_model,
                process_context,
                tasks.get_factory(config),
                report.as_ref(),
            )?;
            if process_context.group.rank() > 0 {
                return Ok(Outcome::Finished);
            }
            log::info!("weights     {}", evaluation.weights);
            print_output(&if options.json {
                format!("{:#}", evaluation.to_json())
            } else {
                evaluation.to_string()
            })
        },
    )
}

pub fn run_export(
    model: ModelArgs,
    tasks: TaskRegistry,
    out: Option<PathBuf>,
    outputs: ExportOutputs,
) -> Result<()> {
    let trained_model = model.load_model(tasks)?;
    let file = out.unwrap_or(format!("{}.onnx", trained_model.config.general.run_name).into());
    let build = tasks.get_factory(&trained_model.config);
    let config = &trained_model.config;
    let body_model_path = match config.is_hand() {
        true => config.mano.model_path.clone(),
        false => config.smpl.model_path.clone(),
    };
    let weights = baton_trainer::export(trained_model, build, outputs, &file)?;
    log::info!("Wrote {}", file.display());
    if let (ExportOutputs::NetworkAndMesh, Some(path)) = (outputs, body_model_path) {
        log::warn!(
            "{} contains the body model {}, whose license applies to it. \
             Those of SMPL, SMPL-X and MANO forbid redistribution",
            file.display(),
            path.display()
        );
    }
    if let Some(weights) = weights {
        log::info!(
            "The weights are in {}; keep both files in the same directory",
            weights.display()
        );
    }
    Ok(())
}

pub fn run_predict(
    mut model: ModelArgs,
    tasks: TaskRegistry,
    options: &PredictArgs,
) -> Result<Outcome, Failure> {
    baton_kernels::prepare_process();
    let prepare_prediction = || {
        let overrides = &mut model.source.overrides;
        let paths = predict_inputs::extract_paths(overrides)?;
        let destination = tools::open_prediction_destination(&options.out)?;
        let inputs = predict_inputs::InputFiles::list(&paths, &destination)?;
        let mut images = predict_inputs::create_inputs(&inputs.image_paths, options)?;
        let detector_overrides: Vec<_> = overrides
            .extract_if(.., |argument| {
                options.detector.is_some() && is_detector_key(argument)
            })
            .collect();
        let trained_model = model.load_model(tasks)?;
        trained_model
            .config
            .check_command_requests(InputKind::ImageFiles)?;
        let has_hmr_options = options.detector.is_some()
            || options.focal_length.is_some()
            || options.focal_lengths.is_some()
            || images[0].boxes.is_some();
        ensure!(
            matches!(trained_model.config.model.task, Task::Hmr | Task::Custom) || !has_hmr_options,
            "boxes, a detector and a focal length apply only to the hmr task; {} uses entire images",
            trained_model.config.model.task
        );
        ensure!(
            !options.left || trained_model.config.is_hand(),
            "--left is for hands, and the config has no MODEL.MANO_HEAD"
        );
        let requires_exif = options.focal_length == Some(FocalLength::Exif);
        if requires_exif || trained_model.config.has_full_image_camera() {
            predict_inputs::read_exif_focal_lengths(&mut images, requires_exif)?;
        }
        let detector = options.detector.as_deref().map(|config| {
            let overrides = [
                list_detector_keys(&trained_model.config)?,
                detector_overrides,
            ]
            .concat();
            load_detector(config, overrides, tasks, options).context("--detector")
        });
        let request = PredictionRequest {
            inputs: images,
            detector: detector.transpose()?,
            draws_overlays: !options.no_pictures,
        };
        let build = tasks.get_factory(&trained_model.config);
        Ok((
            Predictor::new(trained_model, build)?,
            request,
            destination,
            inputs,
        ))
    };
    let (predictor, request, destination, inputs) = prepare_prediction().map_err(Failure::Setup)?;
    tools::predict(&predictor, &request, destination).map_err(Failure::Training)?;
    log::info!(
        "Wrote the predictions for {} images to {}",
        inputs.image_paths.len(),
        options.out.display()
    );
    inputs.check_skipped_images().map_err(Failure::Training)?;
    Ok(Outcome::Finished)
}

/// The key of an override, in upper case.
fn parse_key(argument: &str) -> String {
    let key = argument.split('=').next().unwrap_or(argument);
    key.trim_start_matches(['+', '~']).trim().to_uppercase()
}

fn is_detector_key(argument: &str) -> bool {
    parse_key(argument).split('.').next() == Some("DETECT")
}

/// The `DETECT` keys that the config of another task changes, as overrides for its detector.
fn list_detector_keys(config: &Config) -> Result<Vec<String>> {
    let defaults = Config::from_yaml("{}", &[])?;
    Ok((config.list_differences(&defaults).into_iter())
        .filter(|difference| is_detector_key(&difference.key))
        .map(|difference| format!("{}={}", difference.key, difference.current))
        .collect())
}

/// A box must pass both of a detector's thresholds. If `overrides` set only one, the other is set
/// to the same value, so that the override determines the result.
fn align_thresholds(config: &Config, overrides: &[String]) -> Result<Config> {
    let keys = ["DETECT.CONFIDENCE_THRESHOLD", "DETECT.VISUALIZE_THRESHOLD"];
    let is_overridden = |key| overrides.iter().any(|argument| parse_key(argument) == key);
    Ok(match keys.map(is_overridden) {
        [true, false] => config.with(keys[1], config.detect.confidence_threshold.into())?,
        [false, true] => config.with(keys[0], config.detect.visualize_threshold.into())?,
        _ => config.clone(),
    })
}

/// Loads the detector of `--detector`, and returns it with the selected class name.
fn load_detector(
    config: &Path,
    overrides: Vec<String>,
    tasks: TaskRegistry,
    options: &PredictArgs,
) -> Result<(Predictor, String)> {
    let source = ConfigArgs {
        config: config.into(),
        overrides: overrides.clone(),
    };
    let mut trained_model = ModelArgs {
        source,
        weights: None,
    }
    .load_model(tasks)?;
    let task = trained_model.config.model.task;
    ensure!(
        task == Task::Detect,
        "MODEL.TASK is {task}, expected detect"
    );
    trained_model.config = align_thresholds(&trained_model.config, &overrides)?;
    let build = tasks.get_factory(&trained_model.config);
    let detector = Predictor::new(trained_model, build)?;
    let class = match (options.detector_class.as_deref(), detector.classes()) {
        (None, [only_class]) => only_class.clone(),
        (requested_class, classes) => {
            let requested_class = requested_class.unwrap_or("person");
            let matching_class = find_class(classes, requested_class);
            matching_class.with_context(|| format!("the detector has no class {requested_class:?}; choose one of {classes:?} with --detector-class"))?.clone()
        }
    };
    Ok((detector, class))
}
