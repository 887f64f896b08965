//! The backbone architecture that pretrained weights state, and the keys that it determines.

use serde_json::{Value, json};

use crate::{BackboneKind, Config, Error, VitVariant};

/// The key that selects the backbone's family.
pub(crate) const TYPE_KEY: &str = "MODEL.BACKBONE.TYPE";
const VARIANT_KEY: &str = "MODEL.BACKBONE.VARIANT";
const FORM_KEY: &str = "MODEL.BACKBONE.FORM";
const DEPTH_KEY: &str = "MODEL.BACKBONE.DEPTH";
const WIDTH_KEY: &str = "MODEL.BACKBONE.EMBED_DIM";
const HEAD_COUNT_KEY: &str = "MODEL.BACKBONE.NUM_HEADS";
const LAYER_COUNT_KEY: &str = "MODEL.BACKBONE.NUM_LAYERS";
const PATCH_SIZE_KEY: &str = "MODEL.BACKBONE.PATCH_SIZE";
const LAYER_SCALE_KEY: &str = "MODEL.BACKBONE.LAYER_SCALE";
const REGISTER_COUNT_KEY: &str = "MODEL.BACKBONE.NUM_REGISTERS";
const NORM_EPSILON_KEY: &str = "MODEL.BACKBONE.NORM_EPSILON";

/// The keys that [`Config::with_architecture`] may set.
pub const ARCHITECTURE_KEYS: [&str; 11] = [
    TYPE_KEY,
    LAYER_COUNT_KEY,
    VARIANT_KEY,
    FORM_KEY,
    DEPTH_KEY,
    WIDTH_KEY,
    HEAD_COUNT_KEY,
    PATCH_SIZE_KEY,
    LAYER_SCALE_KEY,
    REGISTER_COUNT_KEY,
    NORM_EPSILON_KEY,
];
/// The keys of the input's mean and standard deviation.
pub const NORMALIZATION_KEYS: [&str; 2] = ["MODEL.IMAGE_MEAN", "MODEL.IMAGE_STD"];

/// The properties of a backbone that its weights depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    /// A ResNet with this `NUM_LAYERS`.
    Resnet(usize),
    /// A vision transformer.
    Vit(VitArchitecture),
}

/// The properties of a ViT that its weights depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VitArchitecture {
    /// The number of blocks.
    pub depth: usize,
    /// The embedding dimension.
    pub width: usize,
    /// The number of attention heads.
    pub head_count: usize,
    /// The side of a patch, in pixels.
    pub patch_size: usize,
    /// Whether each branch's output is multiplied by a learned vector.
    pub has_layer_scale: bool,
    /// The number of register tokens.
    pub register_count: usize,
    /// The epsilon of the layer norms.
    pub norm_epsilon: f64,
}

impl Architecture {
    /// `TYPE` is first.
    fn list_key_values(self) -> Vec<(&'static str, Value)> {
        match self {
            Self::Resnet(layer_count) => vec![
                (TYPE_KEY, json!(BackboneKind::Resnet.as_str())),
                (LAYER_COUNT_KEY, json!(layer_count)),
            ],
            Self::Vit(vit) => vec![
                (TYPE_KEY, json!(BackboneKind::Vit.as_str())),
                (DEPTH_KEY, json!(vit.depth)),
                (WIDTH_KEY, json!(vit.width)),
                (HEAD_COUNT_KEY, json!(vit.head_count)),
                (PATCH_SIZE_KEY, json!(vit.patch_size)),
                (LAYER_SCALE_KEY, json!(vit.has_layer_scale)),
                (REGISTER_COUNT_KEY, json!(vit.register_count)),
                (NORM_EPSILON_KEY, json!(vit.norm_epsilon)),
            ],
        }
    }
}

impl Config {
    /// This config with its unset keys taken from `architecture`, which is that of the weights at
    /// `location`. Fails if a key that is set contradicts it.
    pub fn with_architecture(
        &self,
        architecture: Architecture,
        location: &str,
    ) -> Result<Self, Error> {
        let mut values = architecture.list_key_values();
        for (key, expected) in &values {
            let actual = self.get_json(key);
            // `as_f64` also equates 1 and 1.0.
            let is_equal =
                actual == *expected || actual.is_number() && actual.as_f64() == expected.as_f64();
            if self.is_set(key) && !is_equal {
                let message =
                    format!("is {actual}, but {location} has {expected}, which it takes if unset");
                return Err(self.build_error(key, &message));
            }
        }
        values.retain(|(key, _)| !self.is_set(key));
        if let Architecture::Vit(vit) = architecture {
            let keys = &self.model.backbone;
            let has_size = |variant: &VitVariant| {
                let (depth, width, ..) = variant.get_defaults();
                (keys.depth.unwrap_or(depth), keys.embed_dim.unwrap_or(width))
                    == (vit.depth, vit.width)
            };
            if let Some(variant) = keys.variant.filter(|variant| !has_size(variant)) {
                let message = format!(
                    "is {variant}, but {location} has {} blocks of width {}; unset the key",
                    vit.depth, vit.width
                );
                return Err(self.build_error(VARIANT_KEY, &message));
            }
            // The variant also selects the default drop path rate.
            if keys.variant.is_none() && keys.depth.or(keys.embed_dim).is_none() {
                use VitVariant::{Base, Huge, Large, Small};
                let variant = [Small, Base, Large, Huge].into_iter().find(has_size);
                values.extend(variant.map(|variant| (VARIANT_KEY, json!(variant.as_str()))));
            }
            // With `TYPE: vit`, the `hmr` task converts a plain ViT's weights to HMR 2.0's form.
            if !self.is_set(TYPE_KEY) && !self.is_set(FORM_KEY) {
                values.push((FORM_KEY, json!("timm")));
            }
        }
        self.with_values(values)
    }

    /// This config with the values of `source` for those of `keys` that it leaves unset.
    pub fn inherit_keys(&self, source: &Self, keys: &[&str]) -> Result<Self, Error> {
        let values = keys.iter().map(|&key| (key, source.get_json(key)));
        let values =
            values.filter(|(key, value)| !self.is_set(key) && *value != self.get_json(key));
        self.with_values(values.collect())
    }

    /// This config with the architecture keys that it leaves unset taken from `saved`, the config
    /// of a checkpoint. It takes none if its own keys select another family or size.
    pub fn inherit_architecture(&self, saved: &Self) -> Result<Self, Error> {
        let is_same_network = [TYPE_KEY, VARIANT_KEY, WIDTH_KEY]
            .iter()
            .all(|key| !self.is_set(key) || self.get_json(key) == saved.get_json(key));
        let mut keys = ARCHITECTURE_KEYS.to_vec();
        keys.retain(|&key| is_same_network && (key != FORM_KEY || !self.is_set(TYPE_KEY)));
        self.inherit_keys(saved, &keys)
    }

    /// This config with the keys that no tensor's shape reveals taken from `saved`, unless it sets
    /// them: the normalization, and the head count of a ViT of the same width.
    pub fn inherit_shapeless_keys(&self, saved: &Self) -> Result<Self, Error> {
        let get_width = |config: &Self| config.vit().map(|vit| vit.architecture.width);
        let mut keys = NORMALIZATION_KEYS.to_vec();
        if get_width(self) == get_width(saved) {
            keys.extend([HEAD_COUNT_KEY, NORM_EPSILON_KEY]);
        }
        self.inherit_keys(saved, &keys)
    }
}
