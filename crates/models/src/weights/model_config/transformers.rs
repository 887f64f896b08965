//! The `config.json` and the `preprocessor_config.json` of `transformers`. An absent key has the
//! default of that library's config class.

use anyhow::{Result, bail, ensure};
use baton_config::{Architecture, VitArchitecture};
use serde_json::{Value, json};

use super::{
    Normalization, check_fields, find_resnet_layer_count, parse_field, parse_patch_size, read_json,
};

const PREPROCESSOR_FILE: &str = "preprocessor_config.json";
const IMAGENET_NORMALIZATION: Normalization = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

pub fn parse_architecture(config: &Value) -> Result<Architecture> {
    check_fields(config, &[("num_channels", json!(3))])?;
    let model_type: String = parse_field(config, "model_type")?.unwrap_or_default();
    let (patch_size, register_count, norm_epsilon) = match model_type.as_str() {
        "resnet" => return parse_resnet(config),
        "vit" => (16, 0, 1e-12),
        "dinov2" => (14, 0, 1e-6),
        "dinov2_with_registers" => {
            let register_count = parse_field(config, "num_register_tokens")?.unwrap_or(4);
            (16, register_count, 1e-6)
        }
        _ => bail!("its model_type is {model_type}"),
    };
    let vit = VitArchitecture {
        depth: parse_field(config, "num_hidden_layers")?.unwrap_or(12),
        width: parse_field(config, "hidden_size")?.unwrap_or(768),
        head_count: parse_field(config, "num_attention_heads")?.unwrap_or(12),
        patch_size: parse_patch_size(config)?.unwrap_or(patch_size),
        has_layer_scale: model_type != "vit",
        register_count,
        norm_epsilon: parse_field(config, "layer_norm_eps")?.unwrap_or(norm_epsilon),
    };
    let mlp_size = match vit.has_layer_scale {
        true => ("mlp_ratio", json!(4)),
        false => ("intermediate_size", json!(vit.width.saturating_mul(4))),
    };
    let fixed_values = [
        ("use_swiglu_ffn", json!(false)),
        ("hidden_act", json!("gelu")),
        ("qkv_bias", json!(true)),
        mlp_size,
    ];
    check_fields(config, &fixed_values)?;
    Ok(Architecture::Vit(vit))
}

fn parse_resnet(config: &Value) -> Result<Architecture> {
    let is_bottleneck = config["layer_type"] != "basic";
    let stage_widths = [64, 128, 256, 512].map(|width| width * if is_bottleneck { 4 } else { 1 });
    let fixed_values = [
        ("embedding_size", json!(64)),
        ("hidden_sizes", json!(stage_widths)),
        ("hidden_act", json!("relu")),
        ("downsample_in_first_stage", json!(false)),
        ("downsample_in_bottleneck", json!(false)),
    ];
    check_fields(config, &fixed_values)?;
    let block_counts = parse_field(config, "depths")?.unwrap_or_else(|| vec![3, 4, 6, 3]);
    find_resnet_layer_count(is_bottleneck, &block_counts).map(Architecture::Resnet)
}

/// A model that was saved without its image processor has the normalization of the published ones.
pub fn read_normalization(config: &Value, location: &str) -> Result<Option<Normalization>> {
    let [default_mean, default_std] = match config["model_type"] == "vit" {
        true => [[0.5; 3]; 2],
        false => IMAGENET_NORMALIZATION,
    };
    let processor: Value = read_json(location, PREPROCESSOR_FILE)?.unwrap_or_default();
    check_fields(&processor, &[("do_rescale", json!(true))])?;
    if let Some(factor) = parse_field::<f64>(&processor, "rescale_factor")? {
        ensure!(
            (factor * 255.0 - 1.0).abs() < 1e-6,
            "its rescale_factor is {factor}, expected 1/255"
        );
    }
    if processor["do_normalize"] == false {
        return Ok(Some([[0.0; 3], [1.0; 3]]));
    }
    let parse_channels = |key: &str| match processor[key].as_f64() {
        Some(value) => Ok(Some([value; 3])),
        None => parse_field(&processor, key),
    };
    Ok(Some([
        parse_channels("image_mean")?.unwrap_or(default_mean),
        parse_channels("image_std")?.unwrap_or(default_std),
    ]))
}
