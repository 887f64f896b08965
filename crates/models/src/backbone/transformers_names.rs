//! Finds a backbone's tensors in a file of `transformers`, which has other names than timm, and
//! separate query, key and value projections.

use anyhow::{Context, Result, ensure};

use crate::ParameterInfo;
use crate::files::{ResizedTensor, SourceFile, WeightAdapter};

/// The attribute under which a model with a task head holds its backbone.
const MODEL_PREFIXES: [&str; 5] = ["", "vit.", "dinov2.", "dinov2_with_registers.", "resnet."];
/// The names of the query, key and value projections: in files, and in version 5's `state_dict()`.
const PROJECTION_NAMES: [[&str; 3]; 2] =
    [["query", "key", "value"], ["q_proj", "k_proj", "v_proj"]];

/// The names that a module of a ViT's block has in `ViTModel` and `Dinov2Model`. For the packed
/// projection, they are those of the query.
fn list_block_module_names(module: &str) -> &'static [&'static str] {
    match module {
        "norm1" => &["layernorm_before", "norm1"],
        "norm2" => &["layernorm_after", "norm2"],
        "attn.qkv" => &["attention.attention.query", "attention.q_proj"],
        "attn.proj" => &["attention.output.dense", "attention.o_proj"],
        "mlp.fc1" => &["intermediate.dense", "mlp.fc1"],
        "mlp.fc2" => &["output.dense", "mlp.fc2"],
        "ls1" => &["layer_scale1"],
        "ls2" => &["layer_scale2"],
        _ => &[],
    }
}

/// The name of a ResNet's convolution or batch norm, such as `layer2.0.conv1` or `bn1`.
fn convert_resnet_module_name(module: &str) -> Option<String> {
    let split_layer = |name: &str| {
        let (kind, number) = match name.strip_prefix("conv") {
            Some(number) => ("convolution", number),
            None => ("normalization", name.strip_prefix("bn")?),
        };
        Some((kind, number.parse::<usize>().ok()?.checked_sub(1)?))
    };
    let Some(path) = module.strip_prefix("layer") else {
        return Some(format!("embedder.embedder.{}", split_layer(module)?.0));
    };
    let (stage_number, path) = path.split_once('.')?;
    let (block_index, layer) = path.split_once('.')?;
    let layer = match layer {
        "downsample.0" => "shortcut.convolution".into(),
        "downsample.1" => "shortcut.normalization".into(),
        _ => split_layer(layer).map(|(kind, index)| format!("layer.{index}.{kind}"))?,
    };
    let stage_index = stage_number.parse::<usize>().ok()?.checked_sub(1)?;
    Some(format!(
        "encoder.stages.{stage_index}.layers.{block_index}.{layer}"
    ))
}

/// The names that timm's tensor `name` may have in `transformers`.
fn list_tensor_names(name: &str) -> Vec<String> {
    let Some((module, tensor)) = name.rsplit_once('.') else {
        let tensor = match name {
            "pos_embed" => "position_embeddings",
            "reg_token" => "register_tokens",
            _ => name,
        };
        return vec![format!("embeddings.{tensor}")];
    };
    let block_module = (module.strip_prefix("blocks.")).and_then(|path| path.split_once('.'));
    let modules = match (module, block_module) {
        (_, Some((index, module))) => (list_block_module_names(module).iter())
            .flat_map(|module| {
                ["encoder.layer", "layers"].map(|blocks| format!("{blocks}.{index}.{module}"))
            })
            .collect(),
        ("patch_embed.proj", _) => vec!["embeddings.patch_embeddings.projection".into()],
        ("norm" | "last_norm", _) => vec!["layernorm".into()],
        _ => Vec::from_iter(convert_resnet_module_name(module)),
    };
    let tensor = if tensor == "gamma" { "lambda1" } else { tensor };
    (modules.iter().map(|module| format!("{module}.{tensor}"))).collect()
}

/// The name to look up in `file` for the backbone's parameter `name`, if `transformers` wrote it.
pub fn find_transformers_name(name: &str, file: &SourceFile) -> Option<String> {
    let names = list_tensor_names(name.strip_prefix("backbone.")?);
    (names.iter())
        .flat_map(|name| MODEL_PREFIXES.map(|prefix| format!("backbone.{prefix}{name}")))
        .find(|name| file.find_tensor(name).is_some())
}

/// Has no effect on the files of other libraries.
#[derive(Debug)]
pub struct TransformersWeightAdapter;

impl WeightAdapter for TransformersWeightAdapter {
    fn rename_parameter(&self, name: &str, file: &SourceFile) -> Option<String> {
        find_transformers_name(name, file)
    }

    /// Concatenates the query, key and value projections.
    fn resize_tensor(
        &self,
        parameter: &ParameterInfo,
        file: &SourceFile,
        stored_name: &str,
    ) -> Result<Option<ResizedTensor>> {
        let split_name = PROJECTION_NAMES
            .into_iter()
            .find_map(|names| Some((names, stored_name.rsplit_once(&format!(".{}.", names[0]))?)));
        let Some((names, (module, tensor))) =
            split_name.filter(|_| parameter.name.contains(".attn.qkv."))
        else {
            return Ok(None);
        };
        let (mut values, mut expected_dims) = (Vec::new(), parameter.dims.clone());
        expected_dims[0] /= names.len();
        for name in names.map(|name| format!("{module}.{name}.{tensor}")) {
            let (dims, part) = (file.tensors.read_f32(&name)).context(parameter.name.clone())?;
            ensure!(
                dims == expected_dims,
                "tensor {name} has the shape {dims:?}, expected {expected_dims:?}"
            );
            values.extend(part);
        }
        Ok(Some(ResizedTensor {
            values,
            description: None,
        }))
    }

    /// Keys and values are read with their queries. The backbones use neither the mask token of
    /// pretraining nor `ViTModel`'s pooler.
    fn is_ignored(&self, name: &str) -> bool {
        let is_key_or_value =
            |module: &str| (PROJECTION_NAMES.iter()).any(|names| names[1..].contains(&module));
        match Vec::from_iter(name.split('.'))[..] {
            [.., "attention", module, _] => is_key_or_value(module),
            [.., "mask_token"] | [.., "pooler", "dense", _] => true,
            _ => false,
        }
    }
}
