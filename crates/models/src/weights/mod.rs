//! Loads third-party weights from safetensors, PyTorch and Lightning files.

mod adapter;
mod location;
mod model_config;
mod report;
mod source_file;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use baton_pickle::is_checkpoint;

use crate::files::{Mmap, TensorFile, get_pytorch_dims, map_file, release_pages};
use crate::{FlatParameters, ParameterInfo, ParameterLayout};
pub use adapter::{ResizedTensor, WeightAdapter};
pub use location::fetch_weight_files;
use location::with_tensors;
pub use model_config::ModelConfig;
pub use report::LoadReport;
pub use source_file::SourceFile;

/// The weight file in a directory or a hub repository.
const WEIGHTS_FILE: &str = "model.safetensors";
const BACKBONE_PREFIX: &str = "backbone.";
/// Buffers that no forward pass reads: those of batch norm, `AveragedModel` and the profiler thop.
const IGNORED_BUFFERS: [&str; 4] = [
    "num_batches_tracked",
    "n_averaged",
    "total_ops",
    "total_params",
];

/// Which parameters to load from a file. All of the backbone's are always required.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadScope {
    /// Only the backbone.
    Backbone,
    /// Also each other layer that the file has with the same shape. The rest keep their values.
    NonStrict,
    /// Every parameter that inference needs.
    Strict,
}

impl LoadScope {
    fn includes_parameter(self, parameter: &ParameterInfo) -> bool {
        self != Self::Backbone || parameter.name.starts_with(BACKBONE_PREFIX)
    }

    fn requires_parameter(self, parameter: &ParameterInfo) -> bool {
        parameter.name.starts_with(BACKBONE_PREFIX)
            || self == Self::Strict && !parameter.is_training_only
    }
}

/// A parameter, and the stored name of its tensor if the file has one.
type TensorMatch<'a> = (&'a ParameterInfo, Option<&'a str>);

/// Receives a parameter's values, in the flat buffer's layout.
pub type TensorConsumer<'a> = &'a mut dyn FnMut(&ParameterInfo, Vec<f32>) -> Result<()>;

/// Copies tensors into `buffers`. `location` is a safetensors or PyTorch file with any extension, a
/// checkpoint directory, `hf://OWNER/NAME[@REVISION]`, or a downloaded copy of such a repository.
pub fn load_weights(
    location: &str,
    layout: &ParameterLayout,
    scope: LoadScope,
    buffers: &mut FlatParameters<Vec<f32>>,
) -> Result<LoadReport> {
    stream_weights(location, layout, scope, &mut |parameter, values| {
        buffers[parameter.kind][parameter.range.clone()].copy_from_slice(&values);
        Ok(())
    })
}

/// Like [`load_weights`], with one tensor in memory at a time.
pub fn stream_weights(
    location: &str,
    layout: &ParameterLayout,
    scope: LoadScope,
    consume: TensorConsumer,
) -> Result<LoadReport> {
    let load_tensors = |tensors: &TensorFile, maps: &[Mmap]| {
        let file = SourceFile::new(tensors, scope)?;
        let (matches, mut report) = (match_tensors(&file, layout), LoadReport::new(location));
        check_required_tensors(&file, &matches)?;
        let mut consume = |parameter: &ParameterInfo, values| {
            maps.iter().try_for_each(release_pages)?;
            consume(parameter, values)
        };
        copy_tensors(&file, layout, &matches, &mut consume, &mut report)?;
        report.unused = list_unused_tensors(&file, layout, &matches)?;
        Ok(report)
    };
    with_tensors(location, load_tensors)
        .with_context(|| format!("cannot load weights from {location}"))
}

/// Whether `location` is a file of `torch.save`, a format that Baton never writes.
pub fn is_torch_file(location: &str) -> Result<bool> {
    if !Path::new(location).is_file() {
        return Ok(false);
    }
    let bytes = File::open(location).and_then(|file| map_file(&file));
    let bytes = bytes.with_context(|| format!("cannot read {location}"))?;
    Ok(is_checkpoint(&bytes))
}

fn match_tensors<'a>(file: &SourceFile<'a>, layout: &'a ParameterLayout) -> Vec<TensorMatch<'a>> {
    let find_tensor = |name: &str| {
        let alias =
            (layout.weight_adapters()).find_map(|adapter| adapter.rename_parameter(name, file));
        file.find_tensor(alias.as_deref().unwrap_or(name))
    };
    (layout.parameters().iter())
        .filter(|parameter| file.scope.includes_parameter(parameter))
        .map(|parameter| (parameter, find_tensor(&parameter.name)))
        .collect()
}

/// Fails unless `file` has a tensor for every required parameter, and for at least one parameter.
fn check_required_tensors(file: &SourceFile, matches: &[TensorMatch]) -> Result<()> {
    if matches.iter().all(|(_, stored_name)| stored_name.is_none()) {
        let parameter_name = matches
            .first()
            .map_or("none", |(parameter, _)| &parameter.name);
        let stored_name = file.tensors.names().next().unwrap_or("none");
        bail!(
            "none of its {} tensors matches the model (first tensor: {stored_name}; first parameter: {parameter_name})",
            file.tensors.names().count()
        );
    }
    let mut missing = matches.iter().filter(|(parameter, stored_name)| {
        stored_name.is_none() && file.scope.requires_parameter(parameter)
    });
    if let Some((parameter, _)) = missing.next() {
        bail!(
            "there is no tensor for {} and {} more parameters; is the file from another or a smaller network?",
            parameter.name,
            missing.count()
        );
    }
    Ok(())
}

fn copy_tensors(
    file: &SourceFile,
    layout: &ParameterLayout,
    matches: &[TensorMatch],
    consume: TensorConsumer,
    report: &mut LoadReport,
) -> Result<()> {
    // One mismatch skips the entire layer, whose bias may still have the expected shape.
    let mut skipped_layers = BTreeSet::new();
    for &(parameter, stored_name) in matches {
        let Some(stored_name) = stored_name.filter(|_| !file.scope.requires_parameter(parameter))
        else {
            continue;
        };
        let actual = file.tensors.get_array(stored_name)?.shape().to_vec();
        let expected = get_pytorch_dims(parameter);
        if actual != expected && skipped_layers.insert(get_layer_name(&parameter.name)) {
            report.shape_mismatches.push(format!(
                "{} is {actual:?} in the file and {expected:?} in the model",
                parameter.name
            ));
        }
    }
    for &(parameter, stored_name) in matches {
        let is_skipped = skipped_layers.contains(get_layer_name(&parameter.name));
        let Some(stored_name) = stored_name.filter(|_| !is_skipped) else {
            report.not_loaded.push(parameter.name.clone());
            continue;
        };
        let mut values = vec![0.0; parameter.range.len()];
        let resized = (layout.weight_adapters()).find_map(|adapter| {
            adapter
                .resize_tensor(parameter, file, stored_name)
                .transpose()
        });
        match resized.transpose()? {
            Some(resized) => {
                values.copy_from_slice(&resized.values);
                report.resampled.extend(resized.description);
            }
            None => file
                .tensors
                .read_parameter(stored_name, parameter, &mut values)?,
        }
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "tensor {stored_name} holds NaN or infinity"
        );
        for adapter in layout.weight_adapters() {
            adapter.convert_values(parameter, file, &mut values);
        }
        consume(parameter, values)?;
        report.loaded.push(parameter.name.clone());
    }
    Ok(())
}

/// The normalized names of the unmatched tensors. Fails if one is inside a required module: ResNet-34's
/// file has every tensor of ResNet-18, and only its extra tensors reveal the mismatch.
fn list_unused_tensors(
    file: &SourceFile,
    layout: &ParameterLayout,
    matches: &[TensorMatch],
) -> Result<Vec<String>> {
    let used_names: BTreeSet<_> = matches.iter().filter_map(|&(_, name)| name).collect();
    let required_modules: BTreeSet<_> = (matches.iter())
        .filter(|(parameter, _)| file.scope.requires_parameter(parameter))
        .filter_map(|&(_, name)| Some(get_module_name(file.get_normalized_name(name?))))
        .collect();
    let mut unused_names = Vec::new();
    for stored_name in file
        .tensors
        .names()
        .filter(|name| !used_names.contains(name))
    {
        let name = file.get_normalized_name(stored_name);
        let is_ignored = IGNORED_BUFFERS.contains(&name.rsplit('.').next().unwrap_or(name))
            || (layout.weight_adapters()).any(|adapter| adapter.is_ignored(name));
        if !is_ignored {
            ensure!(
                !required_modules.contains(get_module_name(name)),
                "the model has no parameter for tensor {stored_name}; is the file from a deeper network?"
            );
            unused_names.push(name.into());
        }
    }
    Ok(unused_names)
}

/// `head.fc1` for `head.fc1.weight`.
fn get_layer_name(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(layer, _)| layer)
}

/// A tensor's top-level module, or the backbone's direct child that has it: `head`, `backbone.layer1`.
fn get_module_name(name: &str) -> &str {
    let unprefixed_name = name.strip_prefix(BACKBONE_PREFIX).unwrap_or(name);
    (unprefixed_name.find('.')).map_or(name, |end| {
        &name[..name.len() - unprefixed_name.len() + end]
    })
}
