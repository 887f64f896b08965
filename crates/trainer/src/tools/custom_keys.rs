//! Finds out whether a custom task reads the keys that the user has set.

use anyhow::{Context, Error, Result};
use baton_config::{Config, Split};
use baton_data::Image;

use crate::PredictionInput;
use crate::datasets::{create_loader, open_dataset};
use crate::model::{Model, TaskFactory};
use crate::sampler::DistributedBatchSampler;
use crate::stop::Signals;
use crate::stop_conditions::StopConditions;
use crate::validation::{Evaluator, Validator};

/// Fails if `config` has a request that the task never reads.
///
/// A task may call [`Config::get`] in any method, and a command calls only some of them. So this
/// runs the task on the CPU, the cheapest methods first, until no request is left unread.
pub fn check_task_requests(config: &Config, task_factory: TaskFactory) -> Result<()> {
    let is_complete = || config.check_custom_requests().is_ok();
    if is_complete() {
        return Ok(());
    }
    let small_config = config
        .with("GENERAL.VAL_BATCHES", 1.into())?
        .with("EXTRA.NUM_LOG_IMAGES", 1.into())?;
    let model = Model::new_on_cpu(&small_config, task_factory)?;
    if !is_complete() {
        // A task need not be able to predict.
        _ = predict_blank_image(&model);
    }
    let mut data_error = None;
    for split in [Split::Val, Split::Train] {
        if !is_complete() && !config.datasets.of(split).is_empty() {
            data_error = data_error.or(evaluate_first_sample(&model, split, is_complete).err());
        }
    }
    config
        .check_custom_requests()
        .map_err(|error| match data_error {
            Some(cause) => {
                cause.context(format!("{error}. The task may read it once its data loads"))
            }
            None => Error::new(error),
        })
}

fn create_evaluator(model: &Model) -> Result<Evaluator<'_>> {
    let weights = model
        .layout
        .create_initial_parameters(model.config.general.seed);
    Evaluator::new(model, model.upload_weights(weights)?)
}

/// Calls the task's `infer`, `views` and `answer`.
fn predict_blank_image(model: &Model) -> Result<()> {
    let size = model.config.model.size();
    let pixels = vec![0; size.byte_count()];
    let (input, image) = (PredictionInput::default(), Image::borrowed(&pixels, size));
    let row = create_evaluator(model)?.infer(&pixels)?;
    let view_count = model.task.views(&input, &image)?.len();
    model
        .task
        .answer(&input, &image, &vec![row; view_count], true)
        .map(drop)
}

/// Opens `split`. Unless the check then `is_complete`, loads a sample and calls the task's `forward`
/// and `draw`, and for validation data also `measure` and `metrics`.
fn evaluate_first_sample(
    model: &Model,
    split: Split,
    is_complete: impl Fn() -> bool,
) -> Result<()> {
    let Some(dataset) = open_dataset(&*model.task, split)?.filter(|_| !is_complete()) else {
        return Ok(());
    };
    let (config, evaluator) = (&model.config, create_evaluator(model)?);
    if split == Split::Val
        && let Some(validator) = Validator::new(model, Some(&dataset), 1)?
    {
        let stop_conditions = StopConditions::without_deadline(Signals::default());
        return validator
            .validate(evaluator, false, &stop_conditions)
            .map(drop);
    }
    let mut request =
        DistributedBatchSampler::new_unsplit(config, dataset.parts())?.create_request(0);
    request.samples.truncate(1);
    let batch = create_loader(&config.general, &dataset, [request]).next();
    evaluator
        .draw_predictions(&batch.context("the loader gave no batch")??)
        .map(drop)
}
