//! The `LOSS_WEIGHT` of each training set.

use anyhow::{Context, Result, ensure};
use baton_config::{DatasetLossWeight, Split};
use baton_data::{Part, SampleId};

use crate::model::Model;

/// For each subset of the training data, the factor on each loss term. `None` if no dataset has one.
pub struct DatasetLossWeights(Option<Vec<Vec<f32>>>);

impl DatasetLossWeights {
    pub fn new(model: &Model, subsets: &[Part]) -> Result<Self> {
        let term_names: Vec<_> = model.loss_terms.iter().map(|term| term.name).collect();
        let mut rows = None;
        for entry in &model.config.datasets.train {
            let Some(weight) = (entry.loss_weight.as_ref()).filter(|_| entry.is_used(Split::Train))
            else {
                continue;
            };
            let key = format!("DATASETS.TRAIN.{}.LOSS_WEIGHT", entry.name);
            if let DatasetLossWeight::ByTerm(factors) = weight {
                for (name, _) in factors {
                    ensure!(
                        term_names
                            .iter()
                            .any(|term| term.eq_ignore_ascii_case(name)),
                        "{key}.{name}: the task has no such loss term; its terms are {}",
                        term_names.join(", ")
                    );
                }
            }
            let subset_index = (subsets.iter().position(|subset| subset.name == entry.name))
                .with_context(|| {
                    format!("{key}: the task's `Dataset::parts` has no subset of this name")
                })?;
            let rows = rows.get_or_insert_with(|| vec![vec![1.0; term_names.len()]; subsets.len()]);
            rows[subset_index] =
                (term_names.iter().map(|name| weight.get_factor(name) as f32)).collect();
        }
        Ok(Self(rows))
    }

    /// `[samples, terms]`: the factors of the samples `ids`.
    pub fn gather_rows(&self, ids: &[SampleId]) -> Option<Vec<f32>> {
        let rows = self.0.as_ref()?;
        Some(ids.iter().flat_map(|id| &rows[id.part]).copied().collect())
    }
}
