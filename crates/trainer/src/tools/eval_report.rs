//! The files of `baton eval --out`: the metrics, and for each dataset its per-sample errors, an image of its
//! worst samples, and any submission to a benchmark's server.

use std::cmp::Ordering;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_data::{Dataset, SampleId};
use serde_json::{Value, json};

use crate::model::Model;
use crate::outputs::Destination;
use crate::validation::{Evaluator, Measurements};
use crate::{Metrics, TrainedModel};

const METRICS_FILE: &str = "metrics.json";

/// The files that `eval` is to write.
pub struct ReportRequest {
    /// Their directory.
    pub output_directory: PathBuf,
    /// The number of samples to draw for each dataset.
    pub worst_sample_count: usize,
    /// The metric that ranks the samples. `None` is the task's score.
    pub sort_metric: Option<String>,
}

pub(super) struct Report<'a> {
    request: &'a ReportRequest,
    destination: Destination,
}

impl<'a> Report<'a> {
    /// Fails if the files may not be written. It creates nothing.
    pub fn open(request: &'a ReportRequest, trained: &TrainedModel) -> Result<Self> {
        let mut destination =
            Destination::open("eval", &request.output_directory.join(METRICS_FILE))?;
        destination.set_run_identity(&trained.get_run_identity())?;
        Ok(Self {
            request,
            destination,
        })
    }

    pub fn write(
        self,
        summary: &Value,
        evaluator: &Evaluator,
        data: &Arc<dyn Dataset>,
        measurements: &Measurements,
    ) -> Result<()> {
        let (model, sort_metric) = (evaluator.model, self.request.sort_metric.as_deref());
        if let Some(name) = sort_metric {
            let (_, metrics) = measurements.compute_metrics(model, |_| true);
            ensure!(
                find_metric(&metrics, name).is_some(),
                "--sort-by: there is no metric {name}; there are {}",
                Vec::from_iter(metrics.values.iter().map(|(name, _)| &**name)).join(", ")
            );
        }
        let transaction = self.destination.begin_transaction()?;
        let write_file = |name: &str, content: &[u8]| {
            fs::write(transaction.reserve_file(name)?, content)
                .with_context(|| format!("cannot write {name}"))
        };
        for (part, subset) in data.parts().iter().enumerate() {
            let stem = subset.name.replace('/', "%2F");
            let mut samples = measurements.compute_sample_metrics(model, part);
            samples.sort_by(|(_, a), (_, b)| compare_errors(model, sort_metric, b, a));
            let lines = samples
                .iter()
                .map(|(id, metrics)| format_line(&**data, *id, metrics));
            write_file(
                &format!("{stem}-errors.jsonl"),
                String::from_iter(lines).as_bytes(),
            )?;

            let worst_ids = samples
                .iter()
                .map(|&(id, _)| id)
                .take(self.request.worst_sample_count);
            if let Some(image) = evaluator.draw_samples(data, &Vec::from_iter(worst_ids))? {
                let name = format!("{stem}-worst.png");
                (image.save(transaction.reserve_file(&name)?))
                    .with_context(|| format!("cannot write {name}"))?;
            }
            let task_values = measurements.list_task_values(model, part);
            if let Some((name, content)) = model.task.create_submission(part, &task_values) {
                ensure!(
                    samples.len() == subset.len,
                    "{name} needs all {} samples of DATASETS.VAL.{}, but only {} are readable; `baton check` lists the others",
                    subset.len,
                    subset.name,
                    samples.len()
                );
                write_file(&format!("{stem}-{name}"), &content)?;
            }
        }
        write_file(METRICS_FILE, format!("{summary:#}\n").as_bytes())?;
        transaction.commit()
    }
}

fn find_metric(metrics: &Metrics, name: &str) -> Option<f64> {
    (metrics.values.iter())
        .find_map(|(known, value)| known.eq_ignore_ascii_case(name).then_some(*value))
}

/// Compares two samples by `metric` or else the score, then by the loss. One without the metric is the lesser.
fn compare_errors(model: &Model, metric: Option<&str>, a: &Metrics, b: &Metrics) -> Ordering {
    let list_errors = |metrics: &Metrics| {
        let error = metric.map_or(metrics.score, |name| {
            let is_higher_better =
                model.task.is_higher_better(&name.to_lowercase()) == Some(true) && name != "loss";
            find_metric(metrics, name).map(|value| if is_higher_better { -value } else { value })
        });
        [error, find_metric(metrics, "loss")].map(|error| error.unwrap_or(f64::NEG_INFINITY))
    };
    let ([a_error, a_loss], [b_error, b_loss]) = (list_errors(a), list_errors(b));
    a_error.total_cmp(&b_error).then(a_loss.total_cmp(&b_loss))
}

fn format_line(data: &dyn Dataset, id: SampleId, metrics: &Metrics) -> String {
    let mut record = json!({"index": id.index, "sample": data.describe(id)});
    for (name, value) in &metrics.values {
        record[name] = json!(value);
    }
    format!("{record}\n")
}
