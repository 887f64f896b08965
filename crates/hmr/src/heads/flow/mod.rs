//! ProHMR's head: a normalizing flow over poses, conditioned on the image. All of it is fp32.
//!
//! The forward transform maps a 6D pose to a standard normal latent, which gives its likelihood. The
//! inverse maps random latents to hypotheses, and zero to the mode.

mod conditioned;
mod coupling;
mod linear_transforms;

use anyhow::Result;

use baton_config::Config;
use baton_data::random::Rng;
use baton_kernels::create_tensor;
use baton_models::{Builder, Dropout, FlatParameters, Init, Linear, Noise, Param, ParameterKind};
use burn::tensor::{Device, Tensor};

use super::mean_params::MeanParams;
pub use conditioned::ConditionedFlow;
use coupling::{Coupling, CouplingSizes};
use linear_transforms::LinearTransforms;

const DROPOUT: f32 = 0.5;
/// The standard deviation around the mean pose, if there are no labeled poses to initialize from.
const DEFAULT_STD: f32 = 0.25;
/// The minimum standard deviation that ActNorm divides by.
const MIN_STD: f32 = 1e-3;
/// ActNorm's initialization takes complete batches until it has this many poses, or
/// `MAX_INIT_BATCH_COUNT` batches.
const MIN_INIT_POSE_COUNT: usize = 16;
const MAX_INIT_BATCH_COUNT: usize = 16;

pub struct Flow {
    linear_transforms: LinearTransforms,
    couplings: Vec<Coupling>,
    /// The layers that predict the betas and the camera, and the means that they add to.
    readout: [Linear; 2],
    means: [Param<3>; 2],
    /// Upstream's flag for the entire model.
    initialized: Param<0>,
    /// The latents of a training step's random hypotheses, if it has any.
    latents: Option<Noise>,
    /// `[1, hypotheses - 1, values]`: the latents for evaluation, the same for every image.
    test_latents: Option<Tensor<3>>,
    /// The noise on labeled poses, and its standard deviation.
    pose_noise: (Noise, f32),
    /// For each random hypothesis, the mode and the likelihood: each layer's hidden features.
    dropout: Dropout,
    pose_len: usize,
    /// The length of one layer's dropout mask.
    dropout_len: usize,
    beta_count: usize,
}

impl Flow {
    /// `builder` has no name prefix. An image has `context` features.
    pub fn new(
        builder: &mut Builder,
        flow_config: &baton_config::Flow,
        config: &Config,
        context: usize,
        [pose, betas, camera]: MeanParams,
        device: &Device,
    ) -> Self {
        let (train, pose_len, hidden) =
            (&config.train, pose.len(), flow_config.layer_hidden_features);
        let sizes = CouplingSizes {
            half: pose_len / 2,
            context,
            hidden,
            blocks: flow_config.layer_depth,
        };
        let mut transforms = builder.at("flow.flow._transform._transforms");
        let linear_transforms = LinearTransforms::new(
            &mut transforms,
            flow_config.num_layers,
            &pose,
            DEFAULT_STD,
            device,
        );
        let couplings = (0..flow_config.num_layers)
            .map(|layer| Coupling::new(transforms.at(3 * layer + 2), layer % 2, sizes))
            .collect();
        let (mut fc, width) = (
            builder.at("flow.fc_head"),
            config.model.fc_head.num_features,
        );
        let (train_sample_count, test_sample_count) =
            (train.num_train_samples - 1, train.num_test_samples - 1);
        let beta_count = betas.len();
        let dropout_len = flow_config.layer_depth * hidden;
        Self {
            linear_transforms,
            couplings,
            readout: [
                Linear::new(fc.at("layers.0"), context, width),
                Linear::with_xavier_init(fc.at("layers.2"), width, beta_count + 3, 0.02),
            ],
            means: [("init_betas", betas), ("init_cam", camera)].map(|(name, mean)| {
                fc.declare_tensor(
                    name,
                    [1, 1, mean.len()],
                    ParameterKind::Frozen,
                    Init::Values(mean),
                )
            }),
            initialized: builder.declare_tensor(
                "initialized",
                [],
                ParameterKind::Frozen,
                Init::Constant(0.0),
            ),
            latents: (train_sample_count > 0)
                .then(|| builder.declare_noise(train_sample_count * pose_len)),
            test_latents: (test_sample_count > 0).then(|| {
                let mut rng = Rng::new(config.general.seed, "latents", 0, 0);
                let samples = (0..test_sample_count * pose_len).map(|_| rng.normal());
                create_tensor(samples.collect(), [1, test_sample_count, pose_len], device)
            }),
            pose_noise: (
                builder.declare_noise(pose_len),
                train.smpl_param_noise_ratio as f32,
            ),
            dropout: Dropout::new(
                builder,
                (train_sample_count + 2) * flow_config.num_layers * dropout_len,
                if dropout_len > 0 { DROPOUT } else { 0.0 },
            ),
            pose_len,
            dropout_len,
            beta_count,
        }
    }

    /// Initializes the first ActNorm from the labeled poses of the first `batches` and their noise,
    /// unless `weights` are flagged as initialized. The later transforms start close to the identity,
    /// so their ActNorms already get standardized inputs.
    pub fn initialize(
        &self,
        weights: &mut FlatParameters<Vec<f32>>,
        batches: impl Iterator<Item = Result<Vec<Vec<f32>>>>,
    ) -> Result<()> {
        let is_initialized = self.linear_transforms.get_initialized_flags(weights)[0] != 0.0
            || self.initialized.get_values_mut(weights)[0] != 0.0;
        self.linear_transforms
            .get_initialized_flags(weights)
            .fill(1.0);
        self.initialized.get_values_mut(weights).fill(1.0);
        let (mut batches, mut poses) = (batches.take(MAX_INIT_BATCH_COUNT), Vec::new());
        while !is_initialized
            && poses.len() < MIN_INIT_POSE_COUNT
            && let Some(batch) = batches.next()
        {
            poses.extend(batch?);
        }
        if poses.len() < 2 {
            return Ok(());
        }
        let compute_moments = |index: usize| {
            let (column, count) = (poses.iter().map(|pose| pose[index]), poses.len() as f32);
            let mean = column.clone().sum::<f32>() / count;
            let variance = column.map(|value| (value - mean).powi(2)).sum::<f32>() / (count - 1.0);
            (mean, variance.sqrt().hypot(self.pose_noise.1).max(MIN_STD))
        };
        let (means, stds): (Vec<_>, Vec<_>) = (0..self.pose_len).map(compute_moments).unzip();
        self.linear_transforms
            .initialize_first_actnorm(weights, &means, &stds);
        Ok(())
    }
}
