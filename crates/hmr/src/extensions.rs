//! The datasets and loss terms that a user's program adds to the task.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{Config, DatasetEntry, Split};
use baton_data::Source;
use baton_people::Person;
use baton_trainer::Term;
use burn::tensor::{Device, Tensor};

use crate::losses::{Loss, LossInputs};

type DatasetFactory =
    dyn Fn(&Config, Split, &DatasetEntry) -> Result<Box<dyn Source<Person>>> + Send + Sync;
type LossFn = dyn Fn(&LossInputs) -> Tensor<2> + Send + Sync;
type LossFnFactory = dyn Fn(&Config, &Device) -> Result<Box<LossFn>> + Send + Sync;

/// A builder of additions to the HMR task. The default adds nothing.
#[derive(Clone, Default)]
pub struct Extensions {
    pub(crate) open_dataset: Option<Arc<DatasetFactory>>,
    loss_terms: Vec<(&'static str, Arc<LossFnFactory>)>,
}

impl Extensions {
    /// Sets the function that opens each dataset entry of `TYPE: Custom`.
    ///
    /// The task validates the labels, and crops and augments the images. `betas` must be in the shape
    /// space of the config's body model. With `DATASETS.PACKS`, the function may not be called.
    pub fn with_dataset(
        mut self,
        open_dataset: impl Fn(&Config, Split, &DatasetEntry) -> Result<Box<dyn Source<Person>>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.open_dataset = Some(Arc::new(open_dataset));
        self
    }

    /// Adds the loss term `name`, whose weight is the config key `LOSS_WEIGHTS.<NAME>`. If that key is
    /// unset or 0, the term is omitted.
    ///
    /// `create_loss` runs once per model. It may read config keys and upload constants, and returns
    /// the function that computes each sample's unweighted loss, `[batch, 1]`. That function must
    /// neither upload nor download a tensor, since a CUDA graph captures it once and replays it.
    pub fn with_loss_term<F>(
        mut self,
        name: &'static str,
        create_loss: impl Fn(&Config, &Device) -> Result<F> + Send + Sync + 'static,
    ) -> Self
    where
        F: Fn(&LossInputs) -> Tensor<2> + Send + Sync + 'static,
    {
        let create_boxed_loss = move |config: &Config, device: &Device| {
            Ok(Box::new(create_loss(config, device)?) as Box<LossFn>)
        };
        self.loss_terms.push((name, Arc::new(create_boxed_loss)));
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open_dataset.is_none() && self.loss_terms.is_empty()
    }

    /// Appends the terms that have a nonzero weight in `config` to `losses`.
    pub(crate) fn append_losses(
        &self,
        losses: &mut Vec<Box<dyn Loss>>,
        config: &Config,
        device: &Device,
    ) -> Result<()> {
        for &(name, ref create_loss) in &self.loss_terms {
            let mut existing_terms = losses.iter().flat_map(|loss| loss.list_terms());
            ensure!(
                !existing_terms.any(|term| term.name.eq_ignore_ascii_case(name)),
                "with_loss_term: the task already has a loss term named {name:?}"
            );
            let key = format!("LOSS_WEIGHTS.{}", name.to_uppercase());
            let weight: f64 = config.get(&key)?.unwrap_or(0.0);
            ensure!(
                weight.is_finite() && weight >= 0.0,
                "{key} is {weight}; expected a finite number of at least 0"
            );
            if weight > 0.0 {
                let loss_fn = create_loss(config, device).context(key)?;
                losses.push(Box::new(CustomLoss {
                    name,
                    weight,
                    loss_fn,
                }));
            }
        }
        Ok(())
    }
}

struct CustomLoss {
    name: &'static str,
    weight: f64,
    loss_fn: Box<LossFn>,
}

impl Loss for CustomLoss {
    fn list_terms(&self) -> Vec<Term> {
        vec![Term::new(self.name, self.weight)]
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        let losses = (self.loss_fn)(inputs);
        assert_eq!(
            losses.dims(),
            [inputs.batch_size(), 1],
            "the loss term {:?} must return one value per sample, [batch, 1]",
            self.name
        );
        vec![losses]
    }
}
