//! One validation of a run: which samples it takes, what it logs, and its score.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{BestMode, Split, is_path_key};
use baton_data::{
    Dataset, Digester, Part, SampleId, list_evenly_spaced_indices, select_evenly_spaced_samples,
};
use image::RgbImage;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Evaluator, Measurements};
use crate::checkpoint::Score;
use crate::model::Model;
use crate::stop::StopReason;
use crate::stop_conditions::StopConditions;

/// The result of a validation.
#[derive(Default)]
pub struct Validation {
    /// The metrics of all samples.
    pub metrics: Vec<(String, f64)>,
    /// Those of each validation set, by its name.
    pub dataset_metrics: Vec<(String, Vec<(String, f64)>)>,
    /// By tag, without `val/`. On rank 0 only.
    pub images: Vec<(String, RgbImage)>,
    /// Always that of the periodic samples, so that the last validation compares with the others.
    pub score: Option<Score>,
    /// Whether a sample of the score could not be loaded.
    pub has_failed_samples: bool,
    /// Why the result is invalid, if an output was not finite.
    pub non_finite_error: Option<anyhow::Error>,
}

/// A config error that only the first validation can detect.
#[derive(Debug)]
pub struct BestMetricError(String);

impl std::fmt::Display for BestMetricError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A periodic validation that did not fit into an entire launch.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct OversizedValidation {
    pub sample_count: usize,
    pub time_limit_seconds: f64,
}

impl OversizedValidation {
    /// Whether `other` would not fit either. Slurm's time limits vary with the jobs' startup times.
    pub fn implies(&self, other: &Self) -> bool {
        other.sample_count >= self.sample_count
            && other.time_limit_seconds <= 1.1 * self.time_limit_seconds
    }
}

/// Validates on `DATASETS.VAL`.
pub struct Validator {
    data: Arc<dyn Dataset>,
    /// The samples of a periodic validation, in order.
    periodic_ids: Vec<SampleId>,
    /// The dataset index and the metric of `GENERAL.BEST_METRIC`.
    best_dataset: Option<usize>,
    best_metric: Option<String>,
    /// The result of [`Task::prepare_validation`](crate::Task::prepare_validation), for the datasets of the score.
    task_digests: Vec<String>,
}

impl Validator {
    /// Returns `None` if there is no validation set. `batch_size` is that of all ranks together.
    pub fn new(
        model: &Model,
        data: Option<&Arc<dyn Dataset>>,
        batch_size: usize,
    ) -> Result<Option<Self>> {
        let general = &model.config.general;
        let Some(data) = data else {
            ensure!(
                general.best_metric.is_none() && general.early_stop_validations == 0,
                "GENERAL.BEST_METRIC and GENERAL.EARLY_STOP_VALIDATIONS need DATASETS.VAL"
            );
            return Ok(None);
        };
        ensure!(
            general.early_stop_validations == 0 || general.val_steps > 0,
            "GENERAL.EARLY_STOP_VALIDATIONS needs GENERAL.VAL_STEPS above 0"
        );
        ensure!(
            general.best_mode == BestMode::Auto || general.best_metric.is_some(),
            "GENERAL.BEST_MODE needs GENERAL.BEST_METRIC"
        );
        let tag = general
            .best_metric
            .as_deref()
            .map(|tag| tag.strip_prefix("val/").unwrap_or(tag));
        let (best_dataset, best_metric) = match tag.and_then(|tag| tag.rsplit_once('/')) {
            Some((name, metric)) => {
                let names: Vec<_> = data.parts().iter().map(|part| &*part.name).collect();
                let index = names
                    .iter()
                    .position(|known| known.eq_ignore_ascii_case(name))
                    .with_context(|| {
                        format!(
                            "GENERAL.BEST_METRIC: DATASETS.VAL has no {name}; it has {}",
                            names.join(", ")
                        )
                    })?;
                (Some(index), Some(metric))
            }
            None => (None, tag),
        };
        let limit = general
            .val_batches
            .map_or(usize::MAX, |count| count.saturating_mul(batch_size));
        let task_digests = model
            .task
            .prepare_validation(&**data)?
            .into_iter()
            .enumerate();
        Ok(Some(Self {
            task_digests: task_digests
                .filter(|&(index, _)| best_dataset.is_none_or(|best| best == index))
                .filter_map(|(_, digest)| digest)
                .collect(),
            periodic_ids: select_samples(data.parts(), limit, batch_size),
            data: data.clone(),
            best_dataset,
            best_metric: best_metric.map(Into::into),
        }))
    }

    /// Whether the score depends on inputs of the task, which no score of Baton 0.2.0 did.
    pub fn has_task_inputs(&self) -> bool {
        !self.task_digests.is_empty()
    }

    pub fn get_periodic_count(&self) -> usize {
        self.periodic_ids.len()
    }

    /// Whether a periodic validation takes every sample.
    pub fn is_periodic_full(&self) -> bool {
        self.periodic_ids.len() == self.data.parts().iter().map(|part| part.len).sum::<usize>()
    }

    /// Collective. Validates on all samples if `is_full`, else on the periodic ones.
    pub fn validate(
        &self,
        mut evaluator: Evaluator,
        is_full: bool,
        stop_conditions: &StopConditions,
    ) -> Result<ControlFlow<StopReason, Validation>> {
        let (model, data) = (evaluator.model, &self.data);
        let all_ids = is_full.then(|| select_evenly_spaced_samples(data.parts(), usize::MAX));
        let ids = all_ids.as_ref().unwrap_or(&self.periodic_ids);
        let measurements =
            match evaluator.measure_samples(data, Split::Val, ids, stop_conditions)? {
                ControlFlow::Continue(measurements) => measurements,
                ControlFlow::Break(stop) => return Ok(ControlFlow::Break(stop)),
            };
        if let Err(error) = measurements.check_failed_counts(&model.config.general, &**data) {
            return Ok(ControlFlow::Break(StopReason::DataError(error)));
        }
        let mut validation = Validation {
            metrics: measurements.compute_metrics(model, |_| true).1.values,
            non_finite_error: measurements.check_finite(&**data).err(),
            has_failed_samples: measurements.list_failed().any(|id| self.is_scored(id)),
            ..Validation::default()
        };
        if validation.non_finite_error.is_none() {
            validation.score = self.compute_score(model, &measurements)?;
        }
        if model.group().rank() > 0 {
            return Ok(ControlFlow::Continue(validation));
        }
        let has_several_sets = data.parts().len() > 1;
        for (index, part) in data.parts().iter().enumerate() {
            let metrics = match has_several_sets {
                true => {
                    measurements
                        .compute_metrics(model, |id| id.part == index)
                        .1
                        .values
                }
                false => validation.metrics.clone(),
            };
            validation
                .dataset_metrics
                .push((part.name.clone(), metrics));
            let ids = self
                .periodic_ids
                .iter()
                .copied()
                .filter(|id| id.part == index);
            let Some(image) = evaluator.visualize(data, ids, stop_conditions)? else {
                continue;
            };
            if validation.images.is_empty() {
                validation
                    .images
                    .push(("predictions".into(), image.clone()));
            }
            if has_several_sets {
                validation
                    .images
                    .push((format!("{}/predictions", part.name), image));
            }
        }
        Ok(ControlFlow::Continue(validation))
    }

    fn is_scored(&self, id: SampleId) -> bool {
        self.best_dataset.is_none_or(|index| index == id.part)
            && self.periodic_ids.binary_search(&id).is_ok()
    }

    fn compute_score(&self, model: &Model, measurements: &Measurements) -> Result<Option<Score>> {
        let (sample_count, metrics) = measurements.compute_metrics(model, |id| self.is_scored(id));
        let names: Vec<_> = metrics
            .values
            .iter()
            .map(|(name, _)| &**name)
            .filter(|&name| name != "unreadable")
            .collect();
        let (name, value) = match (self.best_metric.as_deref(), metrics.score) {
            _ if sample_count == 0 => return Ok(None),
            // A task selects its main metric by which ones it could compute.
            (None, Some(score)) => (names.join(" "), score),
            (name, _) => {
                let name = name.unwrap_or("loss");
                let index = names
                    .iter()
                    .position(|known| known.eq_ignore_ascii_case(name))
                    .with_context(|| {
                        BestMetricError(format!(
                            "GENERAL.BEST_METRIC: the validation has no metric {name}; it has {}",
                            names.join(", ")
                        ))
                    })?;
                let (name, value) = &metrics.values[index];
                match is_higher_better(model, name)? {
                    true => (format!("-{name}"), -value),
                    false => (name.clone(), *value),
                }
            }
        };

        let mut basis = Digester::new("score basis");
        basis.add_bytes(&name).add_integer(sample_count as u64);
        for digest in &self.task_digests {
            basis.add_bytes(digest);
        }
        let digests = self.data.get_digests();
        for (index, part) in self.data.parts().iter().enumerate() {
            if self.best_dataset.is_none_or(|best| best == index) {
                let entry = model
                    .config
                    .get::<Value>("DATASETS.VAL")?
                    .and_then(|mut sets| sets.get_mut(&part.name).map(Value::take));
                let mut entry = entry.unwrap_or_default();
                if let (Some(digest), Some(keys)) = (&digests[index], entry.as_object_mut()) {
                    keys.retain(|key, _| !is_path_key(key));
                    basis.add_bytes(digest);
                }
                basis
                    .add_integer(part.len as u64)
                    .add_bytes(entry.to_string());
            }
        }
        for id in measurements.list_failed().filter(|&id| self.is_scored(id)) {
            basis.add_slice(&[id.part, id.index]);
        }
        basis.add_bytes(
            model
                .config
                .get::<Value>("DETECT")?
                .unwrap_or_default()
                .to_string(),
        );
        if name.trim_start_matches('-') == "loss" {
            basis.add_slice(
                &model
                    .loss_terms
                    .iter()
                    .map(|term| term.weight)
                    .collect::<Vec<_>>(),
            );
        }
        Ok(value.is_finite().then(|| Score {
            value,
            basis: basis.finish(),
        }))
    }
}

fn is_higher_better(model: &Model, metric: &str) -> Result<bool> {
    match model.config.general.best_mode {
        BestMode::Auto if metric == "loss" => Ok(false),
        BestMode::Auto => (model.task.is_higher_better(metric)).with_context(|| {
            BestMetricError(format!(
                "GENERAL.BEST_MODE: set it to min or max for the metric {metric}"
            ))
        }),
        mode => Ok(mode == BestMode::Max),
    }
}

/// `limit` samples, evenly spaced over `parts`, increased to at least `min_count` of each part.
fn select_samples(parts: &[Part], limit: usize, min_count: usize) -> Vec<SampleId> {
    let mut ids = select_evenly_spaced_samples(parts, limit);
    for (part, len) in parts.iter().map(|part| part.len).enumerate() {
        let count = min_count.min(len);
        if ids.iter().filter(|id| id.part == part).count() < count {
            ids.retain(|id| id.part != part);
            ids.extend(
                list_evenly_spaced_indices(len, count).map(|index| SampleId { part, index }),
            );
        }
    }
    ids.sort_unstable();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selection_is_evenly_spaced_and_covers_small_datasets() {
        let parts = [96, 3, 1].map(|len| Part {
            name: len.to_string(),
            len,
            weight: None,
        });
        let select_pairs = |limit, min_count| -> Vec<_> {
            let ids = select_samples(&parts, limit, min_count).into_iter();
            ids.map(|id| (id.part, id.index)).collect()
        };
        let evenly_spaced = [(0, 0), (0, 25), (0, 50), (0, 75)];
        assert_eq!(select_pairs(4, 0), evenly_spaced);
        assert_eq!(
            select_pairs(4, 2),
            [&evenly_spaced[..], &[(1, 0), (1, 1), (2, 0)]].concat()
        );
        assert_eq!(select_pairs(usize::MAX, 2).len(), 100);
    }
}
