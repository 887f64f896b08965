//! ResNet, with the architecture and parameter names of timm and torchvision.

use anyhow::{Context, Result};
use baton_kernels::Window;
use burn::tensor::Tensor;

use super::{FeatureMapShape, ImageEncoder};
use crate::{Builder, ConvNorm, Pass};

/// Each depth, whether it has bottleneck blocks, and the block count of each stage.
pub const RESNET_VARIANTS: [(usize, bool, [usize; 4]); 5] = [
    (18, false, [2, 2, 2, 2]),
    (34, false, [3, 4, 6, 3]),
    (50, true, [3, 4, 6, 3]),
    (101, true, [3, 4, 23, 3]),
    (152, true, [3, 8, 36, 3]),
];

/// ResNet-18, -34, -50, -101 or -152, without its classifier. The feature maps are the outputs of
/// the last three stages.
pub struct ResNet {
    stem: ConvNorm,
    stages: Vec<Stage>,
}

struct Stage {
    blocks: Vec<ResidualBlock>,
    output_shape: FeatureMapShape,
}

struct ResidualBlock {
    hidden_layers: Vec<ConvNorm>,
    output_layer: ConvNorm,
    downsample: Option<ConvNorm>,
}

/// A convolution's output channel count and geometry.
type ConvSpec = (usize, Window);

impl ResNet {
    /// Fails unless `depth` is 18, 34, 50, 101 or 152.
    pub fn new(mut builder: Builder, depth: usize) -> Result<Self> {
        let variant = RESNET_VARIANTS
            .into_iter()
            .find(|variant| variant.0 == depth);
        let (_, is_bottleneck, block_counts) = variant.with_context(|| {
            format!("unsupported ResNet depth {depth}, expected 18, 34, 50, 101 or 152")
        })?;
        let mut channel_count = 64;
        let stem = ConvNorm::new(
            &mut builder,
            ["conv1", "bn1"],
            [3, channel_count],
            Window::centred(7, 2),
            1.0,
        );
        let mut stages = Vec::new();
        for (stage_index, block_count) in block_counts.into_iter().enumerate() {
            let (width, mut blocks) = (64 << stage_index, Vec::new());
            for block_index in 0..block_count {
                let is_downsampling = stage_index > 0 && block_index == 0;
                let stride = if is_downsampling { 2 } else { 1 };
                let spatial_spec = (width, Window::centred(3, stride));
                let (hidden_specs, output_spec) = match is_bottleneck {
                    true => (
                        vec![(width, Window::POINTWISE), spatial_spec],
                        (4 * width, Window::POINTWISE),
                    ),
                    false => (vec![spatial_spec], (width, Window::centred(3, 1))),
                };
                blocks.push(ResidualBlock::new(
                    builder.at_next_block(
                        format!("layer{}.{block_index}", stage_index + 1),
                        stage_index,
                    ),
                    channel_count,
                    &hidden_specs,
                    output_spec,
                    stride,
                ));
                channel_count = output_spec.0;
            }
            stages.push(Stage {
                blocks,
                output_shape: FeatureMapShape {
                    channel_count,
                    stride: 4 << stage_index,
                },
            });
        }
        Ok(Self { stem, stages })
    }
}

impl ImageEncoder for ResNet {
    fn list_feature_map_shapes(&self) -> Vec<FeatureMapShape> {
        let stages = self.stages[1..].iter();
        stages.map(|stage| stage.output_shape).collect()
    }

    fn forward_feature_maps(&self, pass: &Pass, images: Tensor<4>) -> Vec<Tensor<4>> {
        let mut x = pass.ops.max_pool(
            self.stem.forward(pass, images, None, true),
            Window::centred(3, 2),
        );
        let mut feature_maps = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            x = (stage.blocks.iter()).fold(x, |x, block| block.forward(pass, x));
            feature_maps.extend((index > 0).then(|| x.clone()));
        }
        feature_maps
    }

    fn classifier_name(&self) -> &'static str {
        "fc"
    }
}

impl ResidualBlock {
    fn new(
        mut builder: Builder,
        in_channels: usize,
        hidden_specs: &[ConvSpec],
        output_spec: ConvSpec,
        stride: usize,
    ) -> Self {
        let (mut channel_count, mut layer_number) = (in_channels, 0);
        let mut declare_layer = |(out_channels, window), gamma| {
            layer_number += 1;
            ConvNorm::new(
                &mut builder,
                [&format!("conv{layer_number}"), &format!("bn{layer_number}")],
                [
                    std::mem::replace(&mut channel_count, out_channels),
                    out_channels,
                ],
                window,
                gamma,
            )
        };
        Self {
            hidden_layers: (hidden_specs.iter())
                .map(|&spec| declare_layer(spec, 1.0))
                .collect(),
            // A zero gamma initializes the block to the identity.
            output_layer: declare_layer(output_spec, 0.0),
            downsample: (stride > 1 || in_channels != output_spec.0).then(|| {
                ConvNorm::new(
                    &mut builder.at("downsample"),
                    ["0", "1"],
                    [in_channels, output_spec.0],
                    Window::centred(1, stride),
                    1.0,
                )
            }),
        }
    }

    fn forward(&self, pass: &Pass, x: Tensor<4>) -> Tensor<4> {
        let y = (self.hidden_layers.iter())
            .fold(x.clone(), |y, layer| layer.forward(pass, y, None, true));
        let shortcut = match &self.downsample {
            Some(layer) => layer.forward(pass, x, None, false),
            None => x,
        };
        self.output_layer.forward(pass, y, Some(shortcut), true)
    }
}
