//! The `MODEL.BACKBONE` section.

use super::Violation;
use crate::VitArchitecture;
use crate::schema::{choice, section};
use crate::{Settings, Size, Task};

choice! {
    /// The family of the image encoder.
    pub enum BackboneKind {
        /// A residual network, with timm's layout.
        Resnet = "resnet",
        /// A vision transformer.
        Vit = "vit",
    }
}

choice! {
    /// The standard sizes of a ViT.
    pub enum VitVariant {
        /// 12 blocks of width 384.
        Small = "small" | "s",
        /// 12 blocks of width 768.
        Base = "base" | "b",
        /// 24 blocks of width 1024.
        Large = "large" | "l",
        /// 32 blocks of width 1280.
        Huge = "huge" | "h",
    }
}

choice! {
    /// The implementation whose patch embedding and pooling a ViT uses.
    pub enum VitImplementation {
        /// That of HMR 2.0, HaMeR and ViTPose: no class token, and patches padded by 2 pixels.
        Hmr2 = "hmr2",
        /// With a class token, which represents the image.
        Timm = "timm",
    }
}

section! {
    /// The `MODEL.BACKBONE` section.
    pub struct Backbone {
        /// The family of the network. A hub model or a checkpoint supplies this key and those of the
        /// architecture below, unless they are set.
        kind: BackboneKind = "resnet", Any, Fixed;
        /// A ResNet's depth. A ViT ignores it, as HMR 2.0 does.
        num_layers: usize = "50", Predicate("18, 34, 50, 101 or 152", |n| matches!(n as u64, 18 | 34 | 50 | 101 | 152)), Fixed;
        /// A ViT's size. Unset, `huge` for the `hmr` task and `base` for the others.
        variant: Option<VitVariant> = "null", Any, Fixed;
        /// A ViT's implementation. Unset, `hmr2` for the `hmr` task, where its input is the central 3/4 of a
        /// crop's columns, and `timm` for the others, with `LAYER_SCALE` or registers, and where weights supply `TYPE`.
        form: Option<VitImplementation> = "null", Any, Fixed;
        /// A ViT's number of blocks. Unset, that of its variant.
        depth: Option<usize> = "null", Between(1, 256), Fixed;
        /// A ViT's embedding dimension. Unset, that of its variant.
        embed_dim: Option<usize> = "null", Between(1, 16384), Fixed;
        /// A ViT's number of attention heads. Unset, that of its variant.
        num_heads: Option<usize> = "null", Between(1, 256), Fixed;
        /// The side of a ViT's patches, in pixels.
        patch_size: usize = "16", Between(8, 64), Fixed;
        /// Multiply each branch of a ViT by a learned vector, which starts at 1e-5, as DINOv2 does.
        layer_scale: bool = "false", Any, Fixed;
        /// A ViT's number of register tokens. They need `FORM: timm`.
        num_registers: usize = "0", Between(0, 256), Fixed;
        /// The epsilon of a ViT's layer norms.
        norm_epsilon: f64 = "1e-6", PositiveFraction, Fixed;
        /// The stochastic depth rate of a ViT's last block; it decreases linearly to 0 at the first. Unset,
        /// 0 for `timm`, and for `hmr2` 0.1, 0.3, 0.5 or 0.55 from `small` to `huge`.
        drop_path_rate: Option<f64> = "null", Fraction, Fixed;
        /// Freeze the backbone's weights, and train only the head.
        freeze: bool = "false", Any, Fixed;
        /// Freeze this many of the first blocks, and with them the stem or the embeddings. As with `FREEZE`,
        /// they use batch norm's running statistics and no stochastic depth.
        freeze_blocks: usize = "0", Between(0, 256), Fixed;
        /// OpenMMLab's form of `FREEZE_BLOCKS`: the stem, and this many stages of a ResNet or blocks of a
        /// ViT. -1 freezes nothing.
        frozen_stages: i64 = "-1", Between(-1, 256), Fixed;
        /// Train only the head in this many first steps. As with PyTorch's `requires_grad_(False)`, batch norm
        /// and stochastic depth stay in training mode, and the backbone's optimizer state starts afterwards.
        freeze_steps: u64 = "0", AtLeast(0), Fixed;
        /// Initial weights of timm, `transformers` or ViTPose: a safetensors or PyTorch file, a directory, or `hf://facebook/dinov2-small`.
        pretrained_weights: Option<String> = "null", Any, Free;
    }
}

impl Backbone {
    pub(super) fn find_freezing_violation(&self) -> Violation {
        (self.freeze_blocks > 0 && self.frozen_stages >= 0).then_some((
            "MODEL.BACKBONE.FREEZE_BLOCKS",
            "conflicts with MODEL.BACKBONE.FROZEN_STAGES; set that to -1, or this to 0",
        ))
    }
}

/// A ViT with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VitSettings {
    /// The patch embedding and pooling.
    pub implementation: VitImplementation,
    /// The properties that the weights depend on.
    pub architecture: VitArchitecture,
    /// The rate of stochastic depth in the last block.
    pub drop_path_rate: f64,
    /// The size of the input images.
    pub size: Size,
    /// The number of image columns that are cropped on each side.
    pub margin: usize,
}

impl VitVariant {
    /// The depth, the width, the head count, and HMR 2.0's drop path rate.
    pub(crate) fn get_defaults(self) -> (usize, usize, usize, f64) {
        match self {
            Self::Small => (12, 384, 6, 0.1),
            Self::Base => (12, 768, 12, 0.3),
            Self::Large => (24, 1024, 16, 0.5),
            Self::Huge => (32, 1280, 16, 0.55),
        }
    }
}

impl Settings {
    /// The backbone, if it is a ViT.
    pub fn vit(&self) -> Option<VitSettings> {
        let (keys, size) = (&self.model.backbone, self.model.size());
        let is_hmr = self.model.task == Task::Hmr;
        let is_plain = !keys.layer_scale && keys.num_registers == 0;
        let (variant, implementation) = match (is_hmr, is_plain) {
            (true, true) => (VitVariant::Huge, VitImplementation::Hmr2),
            (true, false) => (VitVariant::Huge, VitImplementation::Timm),
            (false, _) => (VitVariant::Base, VitImplementation::Timm),
        };
        let implementation = keys.form.unwrap_or(implementation);
        let (depth, width, head_count, drop_path_rate) =
            keys.variant.unwrap_or(variant).get_defaults();
        let is_hmr2 = implementation == VitImplementation::Hmr2;
        (keys.kind == BackboneKind::Vit).then_some(VitSettings {
            implementation,
            architecture: VitArchitecture {
                depth: keys.depth.unwrap_or(depth),
                width: keys.embed_dim.unwrap_or(width),
                head_count: keys.num_heads.unwrap_or(head_count),
                patch_size: keys.patch_size,
                has_layer_scale: keys.layer_scale,
                register_count: keys.num_registers,
                norm_epsilon: keys.norm_epsilon,
            },
            drop_path_rate: match keys.freeze {
                true => 0.0,
                false => keys
                    .drop_path_rate
                    .unwrap_or(if is_hmr2 { drop_path_rate } else { 0.0 }),
            },
            size,
            margin: if is_hmr && is_hmr2 { size.width / 8 } else { 0 },
        })
    }

    pub(super) fn find_backbone_violation(&self) -> Violation {
        let Some(vit) = self.vit() else {
            return self.model.backbone.variant.map(|_| {
                (
                    "MODEL.BACKBONE.VARIANT",
                    "only a ViT has one; set MODEL.BACKBONE.TYPE to vit, or choose a ResNet by NUM_LAYERS",
                )
            });
        };
        let architecture = vit.architecture;
        // Initial weights may supply another patch size, after which `Config::check_backbone` runs.
        let defers_grid_check = self.model.initial_weights().is_some()
            && vit.size.height.min(vit.size.width) >= architecture.patch_size;
        if !architecture.width.is_multiple_of(architecture.head_count) {
            Some((
                match self.model.backbone.num_heads {
                    Some(_) => "MODEL.BACKBONE.NUM_HEADS",
                    None => "MODEL.BACKBONE.EMBED_DIM",
                },
                "expected an EMBED_DIM that is a multiple of NUM_HEADS",
            ))
        } else if architecture.register_count > 0 && vit.implementation == VitImplementation::Hmr2 {
            Some((
                "MODEL.BACKBONE.FORM",
                "hmr2 has no register tokens; set it to timm, or MODEL.BACKBONE.NUM_REGISTERS to 0",
            ))
        } else if self.train.multi_scale.0.n_scale > 0 {
            Some((
                "TRAIN.MULTI_SCALE",
                "a ViT learns position embeddings for one image size; disable this, or use a ResNet",
            ))
        } else {
            self.find_patch_grid_violation()
                .filter(|_| !defers_grid_check)
        }
    }

    pub(crate) fn find_patch_grid_violation(&self) -> Violation {
        let (vit, model) = (self.vit()?, &self.model);
        let patch_size = vit.architecture.patch_size;
        let is_valid_side = |side: usize| side.is_multiple_of(patch_size) && side >= 2 * patch_size;
        let key = match (
            is_valid_side(vit.size.height),
            is_valid_side(vit.size.width),
        ) {
            (true, true) => return None,
            (false, _) if model.resize_height.is_some() => "MODEL.RESIZE_HEIGHT",
            (true, false) if model.resize_width.is_some() => "MODEL.RESIZE_WIDTH",
            _ => "MODEL.IMAGE_SIZE",
        };
        Some((
            key,
            "a ViT needs each side to be a multiple of MODEL.BACKBONE.PATCH_SIZE (16 by default), and at least 2 patches",
        ))
    }
}
