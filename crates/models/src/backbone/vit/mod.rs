//! The vision transformer, with the architecture and parameter names of timm and HMR 2.0.

mod resample;
#[cfg(test)]
mod tests;
mod weights;

use anyhow::{Context, Result};
use baton_config::{Config, VitArchitecture, VitImplementation, VitSettings};
use baton_kernels::{NextLayerNorm, ResidualStream, Window};
use burn::tensor::Tensor;

use super::{FeatureMapShape, ImageEncoder};
use crate::{Builder, Conv, DropPath, Init, LayerNorm, Linear, Mlp, Param, ParameterKind, Pass};
use weights::VitWeightAdapter;

const TOKEN_INIT: Init = Init::Normal(1e-6);
const LAYER_SCALE_INIT: Init = Init::Constant(1e-5);
const WEIGHT_INIT: Init = Init::Normal(0.02);
/// The ratio of an MLP's hidden width to the token width.
const MLP_RATIO: usize = 4;
/// The indices of a block's branches.
const ATTENTION_BRANCH: usize = 0;
const MLP_BRANCH: usize = 1;

/// A ViT without its classifier, for images of one size.
pub struct Vit {
    settings: VitSettings,
    /// Only in timm's implementation.
    class_token: Option<Param<3>>,
    /// They follow the class token.
    register_tokens: Option<Param<3>>,
    /// With registers, it has rows only for the patches. Otherwise row 0 is the class token's
    /// embedding, which is added to all other rows if there is no class token.
    position_embedding: Param<3>,
    patch_embedding: Conv,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    projection: Linear,
    mlp: Mlp,
    /// The factors of each branch's output.
    layer_scales: [Option<Param<1>>; 2],
    /// The stochastic depth of each branch.
    drop_paths: [Option<DropPath>; 2],
}

fn get_patch_window(settings: &VitSettings) -> Window {
    Window {
        size: settings.architecture.patch_size,
        stride: settings.architecture.patch_size,
        padding: if settings.implementation == VitImplementation::Hmr2 {
            2
        } else {
            0
        },
    }
}

/// The rows and columns of patches.
fn compute_patch_grid(settings: &VitSettings) -> [usize; 2] {
    let VitSettings { size, margin, .. } = *settings;
    [size.height, size.width - 2 * margin]
        .map(|side| get_patch_window(settings).compute_output_size(side))
}

impl Vit {
    /// Declares the parameters of the implementation that `settings` selects.
    pub fn new(mut builder: Builder, settings: VitSettings) -> Self {
        let VitArchitecture {
            depth,
            width,
            register_count,
            ..
        } = settings.architecture;
        let has_registers = register_count > 0;
        let ([rows, columns], is_timm) = (
            compute_patch_grid(&settings),
            settings.implementation == VitImplementation::Timm,
        );
        builder.register_weight_adapter(VitWeightAdapter {
            patch_grid: [rows, columns],
            has_class_token: is_timm,
            has_registers,
            has_layer_scale: settings.architecture.has_layer_scale,
        });
        let mut declare_tokens = |name, count, init| {
            builder.declare_tensor(name, [1, count, width], ParameterKind::Trainable, init)
        };
        Self {
            class_token: is_timm.then(|| declare_tokens("cls_token", 1, TOKEN_INIT)),
            register_tokens: has_registers
                .then(|| declare_tokens("reg_token", register_count, TOKEN_INIT)),
            position_embedding: declare_tokens(
                "pos_embed",
                usize::from(!has_registers) + rows * columns,
                WEIGHT_INIT,
            ),
            patch_embedding: Conv::new(
                builder.at("patch_embed.proj"),
                [3, width],
                get_patch_window(&settings),
            ),
            blocks: (0..depth)
                .map(|index| {
                    let rate = settings.drop_path_rate * index as f64 / (depth - 1).max(1) as f64;
                    Block::new(
                        builder.at_next_block(format!("blocks.{index}"), index),
                        settings.architecture,
                        rate,
                    )
                })
                .collect(),
            norm: LayerNorm::new(
                builder.at(if is_timm { "norm" } else { "last_norm" }),
                width,
                settings.architecture.norm_epsilon,
            ),
            settings,
        }
    }

    /// The ViT that `MODEL.BACKBONE` describes.
    pub fn from_config(builder: Builder, config: &Config) -> Result<Self> {
        let settings = config.vit().context("MODEL.BACKBONE.TYPE is not vit")?;
        Ok(Self::new(builder, settings))
    }

    /// The patches' tokens: fp32 `[batch, rows, columns, width]`.
    fn encode_patches(&self, pass: &Pass, images: Tensor<4>) -> Tensor<4> {
        let (tokens, [rows, columns]) = (
            self.encode_tokens(pass, images, false),
            compute_patch_grid(&self.settings),
        );
        let [batch, token_count, width] = tokens.dims();
        match self.class_token {
            Some(_) => tokens.narrow(1, token_count - rows * columns, rows * columns),
            None => tokens,
        }
        .reshape([batch, rows, columns, width])
    }

    /// `[batch, tokens, width]`, or `[batch, 1, width]` if `first_token_only`.
    fn encode_tokens(&self, pass: &Pass, images: Tensor<4>, first_token_only: bool) -> Tensor<3> {
        let x = self.embed_patches(pass, images);
        let [batch, token_count, width] = x.dims();
        let x = x.flatten::<2>(0, 1);
        // The first block's drop rate is 0.
        let mut normalized = self.blocks[0].norms[0].forward_compute_dtype(pass, x.clone());
        let mut stream = ResidualStream::from(x);
        for (index, block) in self.blocks.iter().enumerate() {
            let (ops, next_block) = (&pass.ops, self.blocks.get(index + 1));
            let mut attended = ops.self_attention(
                normalized,
                block.qkv.bind_parameters(pass),
                token_count,
                self.settings.architecture.head_count,
            );
            // After the last attention, no token depends on another.
            if first_token_only && next_block.is_none() {
                let sample_count = attended.dims()[0] / token_count;
                attended = attended
                    .reshape([sample_count, token_count * width])
                    .narrow(1, 0, width);
                stream = ops.keep_first_tokens(stream, token_count);
            }
            let (projection, norm) = (
                block.projection.bind_parameters(pass),
                block.bind_norm(pass, MLP_BRANCH),
            );
            let [attention_scale, mlp_scale] =
                (block.layer_scales).map(|scale| scale.map(|scale| pass.get_parameter(scale)));
            (stream, normalized) =
                ops.end_branch_with_linear(stream, attended, projection, attention_scale, norm);
            let norm = match next_block {
                Some(block) => block.bind_norm(pass, ATTENTION_BRANCH),
                None => self.norm.bind_parameters(pass, true, None),
            };
            (stream, normalized) = block
                .mlp
                .end_branch(pass, stream, normalized, mlp_scale, norm);
        }
        normalized.reshape([batch as i32, -1, width as i32])
    }

    /// The first block's input: `[batch, tokens, width]`.
    fn embed_patches(&self, pass: &Pass, images: Tensor<4>) -> Tensor<3> {
        let VitSettings { size, margin, .. } = self.settings;
        let width = self.settings.architecture.width;
        let [batch, height, columns, _] = images.dims();
        assert_eq!(
            [height, columns],
            [size.height, size.width],
            "the image size differs from the one that the ViT was built for"
        );
        let images = match margin {
            0 => images,
            _ => images.narrow(2, margin, columns - 2 * margin),
        };
        let patch_count = compute_patch_grid(&self.settings).iter().product();
        let patches =
            (self.patch_embedding.forward_flat(pass, images)).reshape([batch, patch_count, width]);
        let position_embedding = pass.get_parameter(self.position_embedding);
        let expand_tokens = |tokens: Param<3>| {
            pass.get_parameter(tokens)
                .expand([batch, tokens.dims[1], width])
        };
        match (self.class_token, self.register_tokens) {
            (Some(token), Some(registers)) => {
                let [token, registers] = [token, registers].map(expand_tokens);
                Tensor::cat(vec![token, registers, patches + position_embedding], 1)
            }
            (Some(token), None) => {
                Tensor::cat(vec![expand_tokens(token), patches], 1) + position_embedding
            }
            (None, _) => {
                patches
                    + (position_embedding.clone().narrow(1, 1, patch_count)
                        + position_embedding.narrow(1, 0, 1))
            }
        }
    }
}

impl ImageEncoder for Vit {
    fn list_feature_map_shapes(&self) -> Vec<FeatureMapShape> {
        vec![FeatureMapShape {
            channel_count: self.settings.architecture.width,
            stride: self.settings.architecture.patch_size,
        }]
    }

    fn forward_feature_maps(&self, pass: &Pass, images: Tensor<4>) -> Vec<Tensor<4>> {
        let dtype = images.dtype();
        vec![self.encode_patches(pass, images).cast(dtype)]
    }

    /// The class token if there is one, otherwise the mean of the tokens.
    fn forward_pooled(&self, pass: &Pass, images: Tensor<4>) -> Tensor<2> {
        match self.class_token {
            Some(_) => self.encode_tokens(pass, images, true).squeeze_dim(1),
            None => self
                .encode_tokens(pass, images, false)
                .mean_dim(1)
                .squeeze_dim(1),
        }
    }

    fn forward_tokens(&self, pass: &Pass, images: Tensor<4>) -> Tensor<4> {
        self.encode_patches(pass, images)
    }
}

impl Block {
    fn new(mut builder: Builder, architecture: VitArchitecture, drop_rate: f64) -> Self {
        let VitArchitecture {
            width,
            norm_epsilon,
            ..
        } = architecture;
        let declare_linear = |builder: Builder, inputs, outputs| {
            Linear::with_init(
                builder,
                inputs,
                outputs,
                WEIGHT_INIT,
                Some(Init::Constant(0.0)),
            )
        };
        Self {
            norms: ["norm1", "norm2"]
                .map(|name| LayerNorm::new(builder.at(name), width, norm_epsilon)),
            qkv: declare_linear(builder.at("attn.qkv"), width, 3 * width),
            projection: declare_linear(builder.at("attn.proj"), width, width),
            mlp: Mlp([
                declare_linear(builder.at("mlp.fc1"), width, MLP_RATIO * width),
                declare_linear(builder.at("mlp.fc2"), MLP_RATIO * width, width),
            ]),
            layer_scales: ["ls1.gamma", "ls2.gamma"].map(|name| {
                let kind = ParameterKind::Trainable;
                (architecture.has_layer_scale)
                    .then(|| builder.declare_tensor(name, [width], kind, LAYER_SCALE_INIT))
            }),
            drop_paths: [(); 2].map(|()| builder.declare_drop_path(drop_rate)),
        }
    }

    /// The norm that starts `branch`, with that branch's samples.
    fn bind_norm(&self, pass: &Pass, branch: usize) -> NextLayerNorm {
        let mask = self.drop_paths[branch].and_then(|drop_path| pass.get_drop_path_mask(drop_path));
        self.norms[branch].bind_parameters(pass, false, mask)
    }
}
