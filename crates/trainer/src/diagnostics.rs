//! The report of a non-finite step.

use std::fmt;

use baton_data::{Dataset, SampleId};

use crate::Term;
use crate::step_io::StepMetrics;

/// The number of samples that a report names.
const MAX_NAMED_SAMPLES: usize = 4;

/// A report of a step's non-finite values, from this rank's data.
pub struct NonFiniteReport<'a> {
    pub loss_terms: &'a [Term],
    pub dataset: &'a dyn Dataset,
    pub metrics: &'a StepMetrics,
    /// This rank's samples of the step.
    pub ids: &'a [SampleId],
    pub has_other_ranks: bool,
}

impl NonFiniteReport<'_> {
    /// This rank's samples with a non-finite loss. No other rank can identify them.
    pub fn list_non_finite_samples(&self) -> Vec<SampleId> {
        let rows = self
            .ids
            .iter()
            .zip(self.metrics.losses.chunks(self.loss_terms.len()));
        rows.filter(|(_, losses)| losses.iter().any(|loss| !loss.is_finite()))
            .map(|(id, _)| *id)
            .collect()
    }

    fn format_samples(&self, ids: &[SampleId]) -> String {
        let names: Vec<_> = ids
            .iter()
            .take(MAX_NAMED_SAMPLES)
            .map(|&id| self.dataset.describe(id))
            .collect();
        names.join("; ") + if ids.len() > names.len() { "; ..." } else { "" }
    }
}

impl fmt::Display for NonFiniteReport<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = (self.loss_terms.iter().zip(&self.metrics.terms))
            .filter(|(_, value)| !value.is_finite())
            .map(|(term, value)| format!("the loss term {} was {value}", term.name))
            .collect::<Vec<_>>()
            .join(", ");
        let samples = self.list_non_finite_samples();
        if !samples.is_empty() {
            write!(
                formatter,
                "{terms}, from {} of the samples: {}",
                samples.len(),
                self.format_samples(&samples)
            )
        } else if !terms.is_empty() && self.has_other_ranks {
            write!(
                formatter,
                "{terms}, from samples that another rank's warning names"
            )
        } else {
            let cause = match terms.is_empty() {
                true => "the weighted loss, the gradient or a batch-norm statistic was not finite",
                false => &terms,
            };
            write!(
                formatter,
                "{cause}, in the batch of {}",
                self.format_samples(self.ids)
            )
        }
    }
}
