//! The per-sample values of a validation, and the metrics of any subset of them.

use anyhow::{Result, bail, ensure};
use baton_collective::Collective;
use baton_config::{General, Split};
use baton_data::{Dataset, SampleId};

use crate::failed_samples::check_failed_count;
use crate::gather::all_gather_variable;
use crate::model::Model;
use crate::{Metrics, Sample};

/// The measurements of many samples, in the order of their ids.
#[derive(Default)]
pub struct Measurements {
    /// Each sample's dataset index, its index in that, and the length of its row.
    samples: Vec<[usize; 3]>,
    /// Each row holds the loss terms, their normalizers, and the task's measurements.
    rows: Vec<f32>,
    /// The ids of the samples that could not be loaded.
    failed: Vec<[usize; 2]>,
    /// The ids of the samples with a non-finite loss or prediction.
    non_finite: Vec<[usize; 2]>,
}

fn to_id(&[part, index]: &[usize; 2]) -> SampleId {
    SampleId { part, index }
}

impl Measurements {
    /// Adds a batch of `samples`, each with its loss terms in `losses`.
    pub fn push_batch(
        &mut self,
        model: &Model,
        split: Split,
        samples: &[Sample],
        losses: &[&[f32]],
    ) {
        // `Task::measure` expects the ids of validation samples.
        let task_values = match split {
            Split::Val => model.task.measure_batch(samples),
            Split::Train => vec![Vec::new(); samples.len()],
        };
        for ((sample, &losses), task_values) in samples.iter().zip(losses).zip(task_values) {
            let (start, SampleId { part, index }) = (self.rows.len(), sample.id);
            self.rows.extend(losses);
            let counts = (model.loss_terms.iter())
                .map(|term| term.per_label.map_or(1.0, |column| sample.labels[column]));
            self.rows.extend(counts.chain(task_values));
            self.samples.push([part, index, self.rows.len() - start]);
            if !losses
                .iter()
                .chain(sample.prediction)
                .all(|value| value.is_finite())
            {
                self.non_finite.push([part, index]);
            }
        }
    }

    pub fn record_failure(&mut self, id: SampleId) {
        self.failed.push([id.part, id.index]);
    }

    /// Collective. The measurements of all ranks.
    pub fn gather(self, group: &dyn Collective) -> Result<Self> {
        Ok(Self {
            samples: all_gather_variable(group, self.samples)?,
            rows: all_gather_variable(group, self.rows)?,
            failed: all_gather_variable(group, self.failed)?,
            non_finite: all_gather_variable(group, self.non_finite)?,
        })
    }

    /// The samples that could not be loaded.
    pub fn list_failed(&self) -> impl Iterator<Item = SampleId> {
        self.failed.iter().map(to_id)
    }

    pub fn count_non_finite(&self) -> usize {
        self.non_finite.len()
    }

    /// Fails if too many samples of one of the validation sets in `data` could not be loaded.
    pub fn check_failed_counts(&self, general: &General, data: &dyn Dataset) -> Result<()> {
        for (index, part) in data.parts().iter().enumerate() {
            let failed_count = self.list_failed().filter(|id| id.part == index).count();
            let measured_count = self
                .samples
                .iter()
                .filter(|sample| sample[0] == index)
                .count();
            let dataset = format!("DATASETS.VAL.{}", part.name);
            if let Some(error) = check_failed_count(
                general,
                &dataset,
                failed_count,
                failed_count + measured_count,
            ) {
                return Err(error);
            }
            ensure!(
                failed_count == 0 || measured_count > 0,
                "no sample of {dataset} is readable"
            );
        }
        Ok(())
    }

    /// Fails if the model's output or loss for a sample of `data` is not finite.
    pub fn check_finite(&self, data: &dyn Dataset) -> Result<()> {
        if let Some(first) = self.non_finite.first() {
            bail!(
                "the model's output or loss is not finite for {} of {} samples, such as {}",
                self.non_finite.len(),
                self.samples.len(),
                data.describe(to_id(first))
            );
        }
        Ok(())
    }

    fn iter_rows(&self) -> impl Iterator<Item = (SampleId, &[f32])> {
        let mut rest = &self.rows[..];
        self.samples.iter().map(move |&[part, index, len]| {
            let row;
            (row, rest) = rest.split_at(len);
            (SampleId { part, index }, row)
        })
    }

    /// The task's values for each measured sample of the dataset `part`.
    pub fn list_task_values(&self, model: &Model, part: usize) -> Vec<&[f32]> {
        let rows = self.iter_rows().filter(|(id, _)| id.part == part);
        rows.map(|(_, row)| &row[2 * model.loss_terms.len()..])
            .collect()
    }

    /// The metrics of each measured sample of the dataset `part`, as if it were the only one.
    pub fn compute_sample_metrics(&self, model: &Model, part: usize) -> Vec<(SampleId, Metrics)> {
        let rows = self.iter_rows().filter(|(id, _)| id.part == part);
        rows.map(|(id, row)| (id, aggregate_rows(model, &[row])))
            .collect()
    }

    /// The number of measured samples that `filter` selects, and their metrics.
    pub fn compute_metrics(
        &self,
        model: &Model,
        filter: impl Fn(SampleId) -> bool,
    ) -> (usize, Metrics) {
        let rows = Vec::from_iter(
            self.iter_rows()
                .filter_map(|(id, row)| filter(id).then_some(row)),
        );
        let mut metrics = match rows.is_empty() {
            true => Metrics::default(),
            false => aggregate_rows(model, &rows),
        };
        let failed_count = self.list_failed().filter(|&id| filter(id)).count();
        metrics
            .values
            .extend((failed_count > 0).then(|| ("unreadable".into(), failed_count as f64)));
        (rows.len(), metrics)
    }
}

/// The task's metrics and the loss.
fn aggregate_rows(model: &Model, rows: &[&[f32]]) -> Metrics {
    let term_count = model.loss_terms.len();
    let sum_column = |column: usize| rows.iter().map(|row| f64::from(row[column])).sum::<f64>();
    let means = (0..term_count)
        .map(|term| (sum_column(term) / sum_column(term_count + term).max(1.0)) as f32);
    let mut metrics = (model.task).metrics(&Vec::from_iter(
        rows.iter().map(|row| &row[2 * term_count..]),
    ));
    let loss = model.compute_total_loss(&means.collect::<Vec<_>>());
    metrics.values.push(("loss".into(), loss));
    metrics
}
