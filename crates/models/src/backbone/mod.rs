//! The image encoders. To add one, implement [`ImageEncoder`] in a module of this directory, add
//! its name to `BackboneKind`, and construct it in [`Backbone::new`].

mod resnet;
mod transformers_names;
mod vit;

use std::ops::Deref;

use anyhow::Result;
use baton_config::{BackboneKind, Config};
use burn::tensor::Tensor;

use crate::{Builder, Pass};
pub(crate) use resnet::RESNET_VARIANTS;
pub use resnet::ResNet;
use transformers_names::TransformersWeightAdapter;
pub use vit::Vit;

/// The shape of a feature map, independent of the image size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeatureMapShape {
    /// The size of the last axis.
    pub channel_count: usize,
    /// The distance between adjacent cells, in image pixels.
    pub stride: usize,
}

/// A network from normalized images, `[batch, height, width, 3]`, to features.
pub trait ImageEncoder: Send + Sync {
    /// The shape of each output of [`forward_feature_maps`](Self::forward_feature_maps). Not empty.
    fn list_feature_map_shapes(&self) -> Vec<FeatureMapShape>;

    /// Feature maps from fine to coarse, each `[batch, height, width, channels]` in the dtype of `images`.
    fn forward_feature_maps(&self, pass: &Pass, images: Tensor<4>) -> Vec<Tensor<4>>;

    /// The last axis of [`forward_pooled`](Self::forward_pooled) and [`forward_tokens`](Self::forward_tokens).
    fn feature_count(&self) -> usize {
        let shape = self.list_feature_map_shapes().pop();
        shape.expect("an encoder has a feature map").channel_count
    }

    /// fp32 `[batch, features]`. By default, the global average pool of the last feature map.
    fn forward_pooled(&self, pass: &Pass, images: Tensor<4>) -> Tensor<2> {
        let feature_map = self.forward_feature_maps(pass, images).pop();
        pass.ops
            .mean_pool(feature_map.expect("an encoder has a feature map"))
    }

    /// The last feature map as `[batch, rows, columns, features]`, in fp32 or the dtype of `images`.
    fn forward_tokens(&self, pass: &Pass, images: Tensor<4>) -> Tensor<4> {
        let feature_map = self.forward_feature_maps(pass, images).pop();
        feature_map.expect("an encoder has a feature map")
    }

    /// The name of this architecture's classifier layer in timm.
    fn classifier_name(&self) -> &'static str {
        "head"
    }
}

/// The [`ImageEncoder`] that `MODEL.BACKBONE.TYPE` selects.
pub struct Backbone(Box<dyn ImageEncoder>);

impl Backbone {
    /// Declares the parameters of `MODEL.BACKBONE` under the prefix `backbone`.
    pub fn new(builder: &mut Builder, config: &Config) -> Result<Self> {
        let keys = &config.model.backbone;
        builder.register_weight_adapter(TransformersWeightAdapter);
        // No wildcard arm: a `BackboneKind` without a constructor must not compile.
        builder.declare_backbone(config, |builder| {
            Ok(Self(match keys.kind {
                BackboneKind::Resnet => Box::new(ResNet::new(builder, keys.num_layers)?),
                BackboneKind::Vit => Box::new(Vit::from_config(builder, config)?),
            }))
        })
    }
}

impl Deref for Backbone {
    type Target = dyn ImageEncoder;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}
