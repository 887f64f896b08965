//! The SSD network: a backbone, extra feature maps, and a box head and a class head on each map.

use anyhow::Result;
use baton_kernels::Window;
use baton_models::{Backbone, Builder, Conv, Init, Pass};
use burn::tensor::Tensor;

use crate::feature_maps::FeatureMapSpec;

pub struct Network {
    backbone: Backbone,
    /// The 1 x 1 and the 3 x 3 convolution of each extra map. They have no batch norm, since the last
    /// maps have few cells.
    extras: Vec<[Conv; 2]>,
    /// The box head and the class head of each feature map.
    heads: Vec<[Conv; 2]>,
}

impl Network {
    /// `output_counts` are the numbers of offsets and of logits per prior.
    pub fn new(
        builder: &mut Builder,
        backbone: Backbone,
        spec: &FeatureMapSpec,
        output_counts: [usize; 2],
    ) -> Result<Self> {
        let mut create_conv = |name: String, channels, window, std_dev| {
            Conv::with_init(
                builder.at(name),
                channels,
                window,
                Init::Normal(std_dev),
                Init::Constant(0.0),
            )
        };
        let mut channels: Vec<_> = backbone
            .list_feature_map_shapes()
            .iter()
            .map(|shape| shape.channel_count)
            .collect();
        let mut extras = Vec::new();
        for (index, &window) in spec.extra_convs.iter().enumerate() {
            let (input_channels, output_channels) = (
                channels[channels.len() - 1],
                if index == 0 { 512 } else { 256 },
            );
            let layers = [
                (
                    "reduce",
                    [input_channels, output_channels / 2],
                    Window::POINTWISE,
                ),
                ("conv", [output_channels / 2, output_channels], window),
            ];
            extras.push(layers.map(|(name, channels, window)| {
                let kaiming_std = (2.0 / (channels[0] * window.size * window.size) as f32).sqrt();
                create_conv(
                    format!("extras.{index}.{name}"),
                    channels,
                    window,
                    kaiming_std,
                )
            }));
            channels.push(output_channels);
        }
        let mut heads = Vec::new();
        for (index, (input_channels, priors_per_cell)) in channels
            .into_iter()
            .zip(spec.count_priors_per_cell()?)
            .enumerate()
        {
            heads.push([("loc", output_counts[0]), ("conf", output_counts[1])].map(
                |(name, value_count)| {
                    create_conv(
                        format!("heads.{index}.{name}"),
                        [input_channels, priors_per_cell * value_count],
                        Window::centred(3, 1),
                        0.01,
                    )
                },
            ));
        }
        Ok(Self {
            backbone,
            extras,
            heads,
        })
    }

    /// The offsets and the logits, each fp32 `[batch, priors * values per prior]`.
    pub fn forward(&self, pass: &Pass, images: Tensor<4>) -> [Tensor<2>; 2] {
        let mut maps = self.backbone.forward_feature_maps(pass, images);
        for layers in &self.extras {
            let last_map = maps[maps.len() - 1].clone();
            maps.push(
                layers
                    .iter()
                    .fold(last_map, |x, layer| layer.forward(pass, x, true)),
            );
        }
        [0, 1].map(|head_index| {
            let maps_with_heads = maps.iter().zip(&self.heads);
            Tensor::cat(
                maps_with_heads
                    .map(|(map, head)| head[head_index].forward_flat(pass, map.clone()))
                    .collect(),
                1,
            )
        })
    }
}
