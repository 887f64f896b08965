//! The network: a backbone, and the head that the config selects.

mod decoder;
mod decoder_layer;
pub mod flow;
mod iterative_readout;
mod mean_params;
mod regressor;
mod token_coordinates;

use anyhow::Result;
use baton_config::{Config, HeadKind};
use baton_models::{Backbone, Builder, Pass};
use baton_people::Skeleton;
use burn::tensor::{Device, Tensor};

use decoder::Decoder;
use flow::Flow;
use regressor::Regressor;

use crate::camera::BOX_CONDITIONING_LEN;
use crate::context_width::warn_about_context_width;
use crate::conventions::Conventions;
use crate::geometry::rotate_root_to_image_camera;

/// The maximum number of hypotheses, summed over the batch, that evaluation processes at once.
const MAX_CHUNK_ROW_COUNT: usize = 2048;

/// The number of hypotheses per image to process at once. A training step processes all.
pub fn get_hypothesis_chunk_len(pass: &Pass, batch: usize) -> usize {
    match pass.is_training() {
        true => u32::MAX as usize,
        false => MAX_CHUNK_ROW_COUNT.div_ceil(batch),
    }
}

#[expect(clippy::large_enum_variant, reason = "a run has one")]
enum Head {
    Regressor(Regressor),
    Decoder(Decoder),
    Flow(Flow),
}

pub struct Network {
    backbone: Backbone,
    head: Head,
}

/// The network's output for a batch of images.
#[expect(clippy::large_enum_variant, reason = "a pass has one")]
pub enum HeadOutput<'a> {
    /// The 6D pose, the betas and the camera's (scale, x, y), each `[batch, len]`.
    Deterministic([Tensor<2>; 3]),
    /// A distribution of poses.
    Distribution(flow::ConditionedFlow<'a>),
}

impl Network {
    pub fn new(
        builder: &mut Builder,
        config: &Config,
        skeleton: &Skeleton,
        device: &Device,
    ) -> Result<Self> {
        let backbone = Backbone::new(builder, config)?;
        let (feature_count, mean_params) = (
            backbone.feature_count(),
            mean_params::load_mean_params(config, skeleton)?,
        );
        warn_about_context_width(config, feature_count);
        let conditioning_len = usize::from(config.has_full_image_camera()) * BOX_CONDITIONING_LEN;
        let head = match config.model.head_kind() {
            HeadKind::Regressor => Head::Regressor(Regressor::new(
                builder.at("head"),
                &config.model.head,
                feature_count + conditioning_len,
                mean_params,
            )),
            HeadKind::Decoder(head_config) => {
                let conventions = Conventions::from_config(config);
                let (prefix, pose_tensor_name) = (
                    conventions.decoder_prefix,
                    &format!("init_{}", conventions.pose_name),
                );
                let stride = backbone
                    .list_feature_map_shapes()
                    .pop()
                    .expect("every backbone has a map")
                    .stride;
                let sizes = config.train_sizes().into_iter();
                let token_counts =
                    sizes.map(|size| size.height.div_ceil(stride) * size.width.div_ceil(stride));
                let token_dims = [token_counts.max().unwrap_or(1), feature_count];
                Head::Decoder(Decoder::new(
                    builder.at(prefix),
                    head_config,
                    token_dims,
                    conditioning_len,
                    mean_params,
                    pose_tensor_name,
                    device,
                )?)
            }
            HeadKind::Flow(head_config) => Head::Flow(Flow::new(
                builder,
                head_config,
                config,
                feature_count + conditioning_len,
                mean_params,
                device,
            )),
        };
        Ok(Self { backbone, head })
    }

    pub fn flow(&self) -> Option<&Flow> {
        match &self.head {
            Head::Flow(flow) => Some(flow),
            _ => None,
        }
    }

    /// `images` is standardized `[batch, height, width, 3]`. With the full-image camera,
    /// `box_conditioning` is `[batch, 3]`.
    pub fn forward<'a>(
        &'a self,
        pass: &'a Pass,
        images: Tensor<4>,
        box_conditioning: Option<Tensor<2>>,
    ) -> HeadOutput<'a> {
        let compute_features = |images| {
            let features = self.backbone.forward_pooled(pass, images);
            match box_conditioning.clone() {
                Some(conditioning) => Tensor::cat(vec![features, conditioning], 1),
                None => features,
            }
        };
        match &self.head {
            Head::Regressor(head) => {
                let [mut pose, betas, camera] = head.forward(pass, compute_features(images));
                // The regressor is linear, so it cannot learn to compose two rotations.
                if let Some(conditioning) = box_conditioning {
                    pose = rotate_root_to_image_camera(pose, conditioning);
                }
                HeadOutput::Deterministic([pose, betas, camera])
            }
            Head::Decoder(head) => {
                let tokens = self.backbone.forward_tokens(pass, images);
                HeadOutput::Deterministic(head.forward(pass, tokens, box_conditioning))
            }
            Head::Flow(head) => {
                HeadOutput::Distribution(head.condition_on_features(pass, compute_features(images)))
            }
        }
    }
}
