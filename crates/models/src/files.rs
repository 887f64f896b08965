//! Writes flat buffers as safetensors, and reads safetensors and PyTorch files. Files have PyTorch's
//! names and memory layouts.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use baton_pickle::{Array, ElementType, Pickle, Value};
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors, View};

pub(crate) use crate::pytorch_layout::get_pytorch_dims;
pub use crate::pytorch_layout::{
    convert_from_pytorch_layout, convert_to_pytorch_layout, expand_to_convertible_range,
    has_pytorch_layout,
};
pub use crate::weights::{
    LoadReport, LoadScope, ModelConfig, ResizedTensor, SourceFile, TensorConsumer, WeightAdapter,
    fetch_weight_files, is_torch_file, load_weights, stream_weights,
};
use crate::{FlatParameters, ParameterInfo, ParameterLayout};
pub use memmap2::Mmap;

/// Memory-maps a weight file, so that all ranks on a node share its pages and only the used ones are
/// read.
#[allow(unsafe_code)]
pub fn map_file(file: &File) -> std::io::Result<Mmap> {
    // SAFETY: a map is kept only until its tensors are copied, and weights are not rewritten in place.
    unsafe { Mmap::map(file) }
}

/// Removes the pages of `map` from the process's resident memory. They stay in the page cache.
#[allow(unsafe_code)]
pub(crate) fn release_pages(map: &Mmap) -> std::io::Result<()> {
    // SAFETY: the map is shared and read-only, so a later access reads the same bytes from its file.
    unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }
}

struct ParameterView<'a> {
    parameter: &'a ParameterInfo,
    dims: Vec<usize>,
    values: &'a [f32],
}

impl View for ParameterView<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.dims
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match convert_to_pytorch_layout(self.parameter, self.values) {
            Cow::Borrowed(values) => bytemuck::cast_slice(values).into(),
            Cow::Owned(values) => bytemuck::cast_slice(&values).to_vec().into(),
        }
    }

    fn data_len(&self) -> usize {
        size_of_val(self.values)
    }
}

/// Serializes to safetensors. Each item is a tensor's name, its parameter and the flat buffer that
/// contains it.
pub fn serialize_tensors<'a>(
    tensors: impl IntoIterator<Item = (String, &'a ParameterInfo, &'a [f32])>,
) -> Result<Vec<u8>> {
    let views = tensors.into_iter().map(|(name, parameter, buffer)| {
        (
            name,
            ParameterView {
                parameter,
                dims: get_pytorch_dims(parameter),
                values: &buffer[parameter.range.clone()],
            },
        )
    });
    Ok(safetensors::serialize(views, create_file_metadata())?)
}

fn create_file_metadata() -> Option<HashMap<String, String>> {
    Some([("format".into(), "pt".into())].into())
}

/// The bytes that precede the values in a safetensors file of `tensors`, which are names with their
/// parameters, in file order. [`serialize_tensors`] sorts them by name.
pub fn serialize_header<'a>(
    tensors: impl IntoIterator<Item = (&'a str, &'a ParameterInfo)>,
) -> Result<Vec<u8>> {
    let mut end = 0;
    let describe_tensor = |(name, parameter): (&str, &ParameterInfo)| {
        let start = end;
        end += parameter.range.len() * size_of::<f32>();
        let info = TensorInfo {
            dtype: Dtype::F32,
            shape: get_pytorch_dims(parameter),
            data_offsets: (start, end),
        };
        (name.to_owned(), info)
    };
    let tensors = tensors.into_iter().map(describe_tensor).collect();
    let mut json = serde_json::to_vec(&Metadata::new(create_file_metadata(), tensors)?)?;
    json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// Serializes all parameters of a model to safetensors.
pub fn serialize_model(
    layout: &ParameterLayout,
    buffers: &FlatParameters<Vec<f32>>,
) -> Result<Vec<u8>> {
    serialize_tensors(layout.parameters().iter().map(|parameter| {
        (
            parameter.name.clone(),
            parameter,
            &buffers[parameter.kind][..],
        )
    }))
}

/// The named tensors of a safetensors file or a PyTorch checkpoint.
#[derive(Default)]
pub struct TensorFile<'a>(BTreeMap<Cow<'a, str>, StoredTensor<'a>>);

enum StoredTensor<'a> {
    Safetensors(TensorView<'a>),
    Torch(Value<'a>),
}

/// The keys under which training scripts commonly save a state dict.
const STATE_DICT_KEYS: [&str; 6] = [
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
];
/// The longest name of a checkpoint's tensor, in bytes.
const MAX_NAME_BYTES: usize = 1024;

impl<'a> TensorFile<'a> {
    /// Parses a safetensors file.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes).context("invalid safetensors file")?;
        let tensors = file.tensors().into_iter();
        Ok(Self(
            tensors
                .map(|(name, view)| (name.into(), StoredTensor::Safetensors(view)))
                .collect(),
        ))
    }

    /// Finds the state dict in what `torch.save` wrote.
    pub(crate) fn from_checkpoint(pickle: &'a Pickle) -> Result<Self> {
        let find_nested_state = |outer: &Value<'a>| {
            let mut candidates = STATE_DICT_KEYS.iter().filter_map(|key| outer.get(key));
            candidates.find(|inner| inner.entries().is_ok() && !inner.is_tensor())
        };
        let levels = std::iter::successors(Some(pickle.root()), find_nested_state).take(4);
        let state = levels.last().unwrap_or(pickle.root());
        ensure!(
            state.get("_modules").is_none(),
            "the file contains a pickled nn.Module; save the module's `state_dict()` instead"
        );
        let mut tensors = BTreeMap::new();
        for (name, value) in state.entries()?.filter(|(_, value)| value.is_tensor()) {
            let name = name.as_str().filter(|name| name.len() <= MAX_NAME_BYTES);
            let name = name.with_context(|| {
                format!("a tensor's name is not a string of at most {MAX_NAME_BYTES} bytes")
            })?;
            tensors.insert(name.into(), StoredTensor::Torch(value));
        }
        ensure!(
            !tensors.is_empty(),
            "the file has no tensors at the top level or under {}",
            STATE_DICT_KEYS.join(", ")
        );
        Ok(Self(tensors))
    }

    /// Adds the tensors of another file of the same model.
    pub(crate) fn append(&mut self, shard: Self) -> Result<()> {
        if let Some(name) = shard.names().find(|&name| self.0.contains_key(name)) {
            bail!("tensor {name} is also in an earlier file");
        }
        self.0.extend(shard.0);
        Ok(())
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(Cow::as_ref)
    }

    pub(crate) fn get_array(&self, name: &str) -> Result<Array<'a>> {
        let view = match self.0.get(name) {
            Some(StoredTensor::Safetensors(view)) => view,
            Some(StoredTensor::Torch(value)) => {
                return value.to_array().with_context(|| format!("tensor {name}"));
            }
            None => bail!(
                "there is no tensor {name} among the file's {} tensors (the first is {})",
                self.0.len(),
                self.names().next().unwrap_or("none")
            ),
        };
        let element = match view.dtype() {
            Dtype::F32 => ElementType::F32,
            Dtype::F64 => ElementType::F64,
            Dtype::F16 => ElementType::F16,
            Dtype::BF16 => ElementType::Bf16,
            Dtype::I64 => ElementType::I64,
            Dtype::I32 => ElementType::I32,
            Dtype::BOOL => ElementType::U8,
            other => bail!("tensor {name} has the unsupported dtype {other}"),
        };
        Array::new(element, view.shape().into(), view.data())
    }

    /// The shape of the tensor `name`, and its values converted to fp32.
    pub fn read_f32(&self, name: &str) -> Result<(Vec<usize>, Vec<f32>)> {
        self.get_array(name)
            .map(|array| (array.shape().into(), array.to_f32_vec()))
    }

    /// Copies the tensor `name` to `destination`, which is `parameter`'s slice of a flat buffer.
    pub(crate) fn read_parameter(
        &self,
        name: &str,
        parameter: &ParameterInfo,
        destination: &mut [f32],
    ) -> Result<()> {
        let (dims, values) = self.read_f32(name)?;
        check_dims(name, &dims, parameter)?;
        destination.copy_from_slice(&convert_from_pytorch_layout(parameter, &values));
        Ok(())
    }

    /// The bytes of the fp32 tensor `name` in a safetensors file, if it has the shape of `parameter`.
    pub fn get_f32_bytes(&self, name: &str, parameter: &ParameterInfo) -> Result<&'a [u8]> {
        check_dims(name, self.get_array(name)?.shape(), parameter)?;
        match &self.0[name] {
            StoredTensor::Safetensors(view) if view.dtype() == Dtype::F32 => Ok(view.data()),
            _ => bail!("tensor {name} is not stored as F32"),
        }
    }

    /// Reads every parameter under its exact name, in parallel.
    pub fn read_model(
        &self,
        layout: &ParameterLayout,
        buffers: &mut FlatParameters<Vec<f32>>,
    ) -> Result<()> {
        let read_tensor = |(parameter, destination): (&ParameterInfo, _)| {
            self.read_parameter(&parameter.name, parameter, destination)
        };
        // Collecting first makes the error deterministic: it is that of the first invalid tensor.
        let tensors = layout.split_buffers(buffers).into_par_iter();
        let results: Vec<_> = tensors.map(read_tensor).collect();
        results.into_iter().collect::<Result<()>>()?;
        self.check_unused_tensors(layout)
    }

    /// Extra tensors in the file are allowed only outside the model's top-level modules. Inside one,
    /// they indicate a deeper network.
    pub fn check_unused_tensors(&self, layout: &ParameterLayout) -> Result<()> {
        let names: BTreeSet<_> = layout
            .parameters()
            .iter()
            .map(|parameter| parameter.name.as_str())
            .collect();
        let modules: BTreeSet<_> = names.iter().map(|name| name.split('.').next()).collect();
        let mut unused = self.names().filter(|name| !names.contains(name));
        match unused.find(|name| modules.contains(&name.split('.').next())) {
            Some(name) => bail!(
                "the model has no parameter for tensor {name}; is the file from a deeper network?"
            ),
            None => Ok(()),
        }
    }
}

fn check_dims(name: &str, dims: &[usize], parameter: &ParameterInfo) -> Result<()> {
    let expected = get_pytorch_dims(parameter);
    ensure!(
        dims == expected,
        "tensor {name} has the shape {dims:?}, expected {expected:?}"
    );
    Ok(())
}
