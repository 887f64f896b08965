//! timm's `config.json`. It has an architecture's name, and the arguments that differ from the
//! ones that the name implies.

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Architecture, VitArchitecture};
use serde_json::{Value, json};

use super::{Normalization, check_fields, parse_field, parse_patch_size};
use crate::backbone::RESNET_VARIANTS;

/// The depth, the width and the head count of each size in a ViT's name.
const VIT_SIZES: [(&str, [usize; 3]); 5] = [
    ("tiny", [12, 192, 3]),
    ("small", [12, 384, 6]),
    ("base", [12, 768, 12]),
    ("large", [24, 1024, 16]),
    ("huge", [32, 1280, 16]),
];
/// The suffixes with which older versions of timm named a ViT's pretraining.
const PRETRAINING_SUFFIXES: [&str; 4] = ["in21k", "dino", "sam", "mae"];
/// Arguments that affect neither the weights' meaning nor inference at the run's image size.
const IGNORED_ARGUMENTS: [&str; 6] = [
    "num_classes",
    "img_size",
    "dynamic_img_size",
    "weight_init",
    "fix_init",
    "zero_init_last",
];
const VIT_ARGUMENTS: [&str; 7] = [
    "depth",
    "embed_dim",
    "num_heads",
    "patch_size",
    "init_values",
    "reg_tokens",
    "no_embed_class",
];

pub fn parse_normalization(config: &Value) -> Result<Option<Normalization>> {
    // Older versions of timm wrote these keys at the top level.
    let values = config.get("pretrained_cfg").unwrap_or(config);
    let (mean, std) = (parse_field(values, "mean")?, parse_field(values, "std")?);
    Ok(mean.zip(std).map(|(mean, std)| [mean, std]))
}

pub fn parse_architecture(config: &Value) -> Result<Architecture> {
    let name: String = parse_field(config, "architecture")?.unwrap_or_default();
    let mut layer_counts = RESNET_VARIANTS.into_iter().map(|(count, ..)| count);
    if let Some(layer_count) = layer_counts.find(|count| name == format!("resnet{count}")) {
        let fixed_arguments = [("output_stride", json!(32)), ("global_pool", json!("avg"))];
        check_arguments(config, &[], &fixed_arguments)?;
        return Ok(Architecture::Resnet(layer_count));
    }
    let defaults = parse_vit_name(&name).with_context(|| format!("its architecture is {name}"))?;
    let fixed_arguments = [
        ("global_pool", json!("token")),
        ("class_token", json!(true)),
        ("mlp_ratio", json!(4)),
        ("qkv_bias", json!(true)),
    ];
    check_arguments(config, &VIT_ARGUMENTS, &fixed_arguments)?;
    let arguments = &config["model_args"];
    let vit = VitArchitecture {
        depth: parse_field(arguments, "depth")?.unwrap_or(defaults.depth),
        width: parse_field(arguments, "embed_dim")?.unwrap_or(defaults.width),
        head_count: parse_field(arguments, "num_heads")?.unwrap_or(defaults.head_count),
        patch_size: parse_patch_size(arguments)?.unwrap_or(defaults.patch_size),
        has_layer_scale: (arguments.get("init_values")).map_or(defaults.has_layer_scale, |value| {
            value.as_f64().is_some_and(|value| value != 0.0)
        }),
        register_count: parse_field(arguments, "reg_tokens")?.unwrap_or(defaults.register_count),
        ..defaults
    };
    let embeds_only_patches =
        parse_field(arguments, "no_embed_class")?.unwrap_or(defaults.register_count > 0);
    ensure!(
        embeds_only_patches == (vit.register_count > 0),
        "its no_embed_class is {embeds_only_patches} with {} reg_tokens, expected it to be true only with registers",
        vit.register_count
    );
    Ok(Architecture::Vit(vit))
}

/// Parses a name such as `vit_small_patch16_224` or `vit_base_patch14_reg4_dinov2`.
fn parse_vit_name(name: &str) -> Option<VitArchitecture> {
    let ["vit" | "deit", size, patch, ref suffixes @ ..] = Vec::from_iter(name.split('_'))[..]
    else {
        return None;
    };
    let (_, [depth, width, head_count]) = VIT_SIZES.into_iter().find(|(name, _)| *name == size)?;
    let is_ignored_suffix =
        |suffix: &&str| suffix.parse::<usize>().is_ok() || PRETRAINING_SUFFIXES.contains(suffix);
    let (has_layer_scale, register_count) = match suffixes {
        ["dinov2"] => (true, 0),
        ["reg4", "dinov2"] => (true, 4),
        _ if suffixes.iter().all(is_ignored_suffix) => (false, 0),
        _ => return None,
    };
    Some(VitArchitecture {
        depth,
        width,
        head_count,
        patch_size: patch.strip_prefix("patch")?.parse().ok()?,
        has_layer_scale,
        register_count,
        norm_epsilon: 1e-6,
    })
}

/// Fails if the model was built with an argument that is neither among `supported_names` nor has
/// its value in `fixed_arguments`.
fn check_arguments(
    config: &Value,
    supported_names: &[&str],
    fixed_arguments: &[(&str, Value)],
) -> Result<()> {
    let fixed_arguments = [fixed_arguments, &[("in_chans", json!(3))]].concat();
    // An empty `global_pool` only removes the pooling layer.
    for values in [config, &config["model_args"]] {
        let mut expected_values = fixed_arguments.clone();
        expected_values.retain(|(key, _)| *key != "global_pool" || values[*key] != "");
        check_fields(values, &expected_values)?;
    }
    for (name, value) in config["model_args"].as_object().into_iter().flatten() {
        let is_known = supported_names.contains(&name.as_str())
            || fixed_arguments.iter().any(|(key, _)| key == name)
            || IGNORED_ARGUMENTS.contains(&name.as_str())
            // Dropout and stochastic depth.
            || name.ends_with("_rate");
        if !is_known {
            bail!("its model_args have {name}: {value}");
        }
    }
    Ok(())
}
