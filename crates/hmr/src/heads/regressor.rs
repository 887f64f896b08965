//! The iterative regressor of HMR and SPIN.

use baton_models::{Builder, Dropout, Linear, Pass};
use burn::tensor::Tensor;

use super::iterative_readout::IterativeReadout;
use super::mean_params::MeanParams;

/// Starts from the mean parameters and refines them several times, with shared weights.
pub struct Regressor {
    hidden: [Linear; 2],
    readout: IterativeReadout,
    /// One for each hidden layer of each iteration.
    dropouts: Vec<[Dropout; 2]>,
}

impl Regressor {
    pub fn new(
        mut builder: Builder,
        config: &baton_config::Head,
        feature_count: usize,
        means: MeanParams,
    ) -> Self {
        let width = config.hidden_features;
        let input_count = feature_count + means.iter().map(Vec::len).sum::<usize>();
        Self {
            hidden: [
                Linear::new(builder.at("fc1"), input_count, width),
                Linear::new(builder.at("fc2"), width, width),
            ],
            readout: IterativeReadout::new(
                &mut builder,
                width,
                true,
                means,
                ["init_pose", "init_shape", "init_cam"],
            ),
            dropouts: (0..config.iterations)
                .map(|_| [(); 2].map(|()| Dropout::new(&mut builder, width, config.dropout as f32)))
                .collect(),
        }
    }

    /// From `[batch, features]` to the pose, betas and camera, each `[batch, len]`.
    pub fn forward(&self, pass: &Pass, features: Tensor<2>) -> [Tensor<2>; 3] {
        let mut estimate = self.readout.get_initial_estimate(pass, features.dims()[0]);
        for dropouts in &self.dropouts {
            let input = [features.clone()].into_iter().chain(estimate.clone());
            // As in upstream, there is no activation between the layers.
            let hidden = (self.hidden.iter().zip(dropouts))
                .fold(Tensor::cat(input.collect(), 1), |x, (layer, dropout)| {
                    dropout.forward(pass, layer.forward(pass, x))
                });
            estimate = self.readout.refine(pass, estimate, hidden);
        }
        estimate
    }
}
