//! `baton eval`: the metrics of trained weights on each validation dataset.

use std::fmt;
use std::ops::ControlFlow;

use anyhow::anyhow;
use baton_config::Split;
use baton_data::select_evenly_spaced_samples;
use serde_json::{Map, Value, json};

use super::eval_report::{Report, ReportRequest};
use crate::datasets::open_required_dataset;
use crate::model::Model;
use crate::startup_watchdog::StartupWatchdog;
use crate::stop::StopReason;
use crate::stop_conditions::StopConditions;
use crate::validation::Evaluator;
use crate::{Failure, ProcessContext, TaskFactory, TrainedModel, exit_status};

/// The metrics of each validation dataset, and of all of them together.
pub struct Evaluation {
    /// The weights file that was evaluated.
    pub weights: String,
    /// Each dataset's name and metrics.
    datasets: Vec<(String, Map<String, Value>)>,
    overall: Map<String, Value>,
}

/// Collective. Evaluates every sample of `DATASETS.VAL`. Rank 0 writes the files of `report`.
pub fn evaluate(
    trained: TrainedModel,
    process: &ProcessContext,
    task_factory: TaskFactory,
    report: Option<&ReportRequest>,
) -> Result<Evaluation, Failure> {
    let report = (report
        .map(|request| Report::open(request, &trained))
        .transpose())
    .map_err(Failure::Setup)?;
    let watchdog =
        StartupWatchdog::start(process, None, exit_status::FAILED).map_err(Failure::Setup)?;
    let model = Model::new(&trained.config, process, task_factory).map_err(Failure::Setup)?;
    let data = &open_required_dataset(&trained.config, &*model.task, Split::Val)
        .map_err(Failure::Setup)?;
    trained.check_task(&*model.task).map_err(Failure::Setup)?;
    model
        .task
        .prepare_validation(&**data)
        .map_err(Failure::Setup)?;
    let name = trained.to_string();
    let mut weights = trained.read(&model.layout).map_err(Failure::Setup)?;
    // In a run that is still training, another rank may have found a newer checkpoint.
    for buffer in [&mut weights.trainable, &mut weights.running_stats] {
        model
            .group()
            .broadcast(bytemuck::cast_slice_mut(buffer))
            .map_err(Failure::Training)?;
    }
    let weights = model.upload_weights(weights).map_err(Failure::Setup)?;
    let mut evaluator = Evaluator::new(&model, weights).map_err(Failure::Setup)?;
    drop(watchdog);
    let stop_conditions = StopConditions::without_deadline(process.signals.clone());
    let ids = select_evenly_spaced_samples(data.parts(), usize::MAX);
    let measurements = match evaluator
        .measure_samples(data, Split::Val, &ids, &stop_conditions)
        .map_err(Failure::Training)?
    {
        ControlFlow::Continue(measurements) => measurements,
        ControlFlow::Break(StopReason::DataError(error)) => return Err(Failure::Setup(error)),
        ControlFlow::Break(_) => {
            return Err(Failure::Training(anyhow!("the evaluation was stopped")));
        }
    };
    (model.backend.close_communicators()).map_err(Failure::Training)?;
    measurements
        .check_failed_counts(&model.config.general, &**data)
        .map_err(Failure::Setup)?;
    measurements
        .check_finite(&**data)
        .map_err(Failure::Training)?;
    let compute_metrics = |part: Option<usize>| {
        let (samples, metrics) =
            measurements.compute_metrics(&model, |id| part.is_none_or(|part| part == id.part));
        let values = metrics
            .values
            .into_iter()
            .map(|(name, value)| (name, value.into()));
        [("samples".into(), samples.into())]
            .into_iter()
            .chain(values)
            .collect()
    };
    let parts = data.parts().iter().enumerate();
    let evaluation = Evaluation {
        weights: name,
        datasets: parts
            .map(|(part, subset)| (subset.name.clone(), compute_metrics(Some(part))))
            .collect(),
        overall: compute_metrics(None),
    };
    if let Some(report) = report.filter(|_| model.group().rank() == 0) {
        (report.write(&evaluation.to_json(), &evaluator, data, &measurements))
            .map_err(Failure::Setup)?;
    }
    Ok(evaluation)
}

impl Evaluation {
    /// The metrics as one JSON object.
    pub fn to_json(&self) -> Value {
        let datasets = self
            .datasets
            .iter()
            .map(|(name, metrics_by_name)| (name.clone(), metrics_by_name.clone().into()));
        json!({"weights": self.weights, "datasets": Map::from_iter(datasets), "all": self.overall})
    }
}

/// A column for each dataset, since there are more metrics than datasets.
impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let dataset_columns = self
            .datasets
            .iter()
            .map(|(name, metrics_by_name)| (name.as_str(), metrics_by_name));
        let columns: Vec<_> = dataset_columns
            .chain((self.datasets.len() > 1).then_some(("all", &self.overall)))
            .collect();
        let indent = self
            .overall
            .keys()
            .map(|name| name.chars().count())
            .max()
            .unwrap_or(0);
        for metric in [None].into_iter().chain(self.overall.keys().map(Some)) {
            write!(formatter, "{:indent$}", metric.map_or("", |name| name))?;
            for (name, metrics_by_name) in &columns {
                let cell = match metric.map(|metric| metrics_by_name.get(metric)) {
                    None => name.to_string(),
                    Some(Some(Value::Number(count))) if count.is_u64() => count.to_string(),
                    Some(value) => value
                        .and_then(Value::as_f64)
                        .map_or("-".into(), |value| format!("{value:.4}")),
                };
                write!(formatter, "  {cell:>0$}", name.chars().count().max(10))?;
            }
            writeln!(formatter)?;
        }
        Ok(())
    }
}
