//! The adversarial term of the model, and the loss of the discriminator.

use baton_config::{Config, HeadKind};
use baton_models::Builder;
use baton_people::LabelLayout;
use baton_trainer::Term;
use burn::tensor::Tensor;

use super::{Loss, LossInputs};
use crate::discriminator::Discriminator;

struct AdversarialLoss {
    config: Config,
    discriminator: Discriminator,
}

pub fn create_loss(
    config: &Config,
    layout: &LabelLayout,
    builder: &mut Builder,
) -> Option<Box<dyn Loss>> {
    (config.loss_weights.adversarial > 0.0).then(|| {
        let builder = builder.declare_discriminator("discriminator");
        Box::new(AdversarialLoss {
            config: config.clone(),
            discriminator: Discriminator::new(builder, layout.skeleton),
        }) as _
    })
}

/// HMR 2.0 and HaMeR sum their other terms over a GPU's batch, and average the adversarial one.
fn get_adversarial_divisor(config: &Config) -> f64 {
    match (config.model.head_kind(), config.train.summed_batch_size) {
        (HeadKind::Decoder(_), Some(batch_size)) => batch_size as f64,
        _ => 1.0,
    }
}

impl Loss for AdversarialLoss {
    fn list_terms(&self) -> Vec<Term> {
        let weight = self.config.loss_weights.adversarial;
        vec![
            Term::new(
                "adversarial",
                weight / get_adversarial_divisor(&self.config),
            ),
            Term {
                trains_discriminator: true,
                ..Term::new("discriminator", weight)
            },
        ]
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        let (pass, batch) = (inputs.pass, inputs.batch_size());
        if !pass.is_training() {
            return vec![Tensor::zeros([batch, 2], &inputs.translation.device())];
        }
        // A body is its rotations without the root rotation, followed by its betas.
        let (output, layout) = (inputs.body_output, inputs.targets.layout);
        let joint_rotations = output.rotations.clone().slice_dim(2, 9..);
        let fake = Tensor::cat(vec![joint_rotations, output.betas.clone()], 2);
        let real_count = layout.mocap_sample_count;
        let real = (inputs.targets.get_columns(&layout.mocap)).reshape([
            batch,
            real_count,
            layout.mocap.len() / real_count,
        ]);
        vec![self.discriminator.compute_losses(pass, fake, real)]
    }
}
