//! Writes what the CPU backend computes in fp32, for `scripts/tests/test_onnx.py` to compare with
//! ONNX Runtime.
//!
//! - `onnx_reference DIRECTORY CONFIG [KEY=VALUE ...]` runs the `infer` of a trained task.
//! - `onnx_reference DIRECTORY` runs a network of every operation that has a translation. It also
//!   exports it, as `inline.onnx` and as `external.onnx` with external weights.
//!
//! Both write `expected.json`: random images and the outputs for them, at batch sizes 1 and 3.

mod chains;
mod operations;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_collective::SingleProcessGroup;
use baton_config::Config;
use baton_kernels::{DeviceRequest, create_flat_tensor, create_tensor, read_values};
use baton_models::{Builder, FlatParameters, ParameterLayout, Pass};
use baton_onnx::{GraphOutput, MAX_FILE_BYTES, Model, Named, Network};
use baton_trainer::TrainedModel;
use burn::tensor::Device;
use serde_json::{Map, Value, json};

fn write_expected_outputs(
    directory: &Path,
    [height, width]: [usize; 2],
    build: impl FnOnce(Builder, &Device) -> Result<Network<'static>>,
    read: impl FnOnce(&ParameterLayout) -> Result<FlatParameters<Vec<f32>>>,
) -> Result<()> {
    let backend =
        baton_kernels::open_backend(DeviceRequest::default(), Arc::new(SingleProcessGroup))?;
    let (device, mut layout) = (backend.device(), ParameterLayout::default());
    let network = build(layout.builder(), &device)?;
    let weights = read(&layout)?.map(|values| create_flat_tensor(values, &device));
    let (mut rng, mut cases) = (fastrand::Rng::with_seed(0), Vec::new());
    for batch in [1, 3] {
        let dims = [batch, height, width, 3];
        let pixels = Vec::from_iter((0..dims.iter().product()).map(|_| 4.0 * rng.f32() - 2.0));
        let pass = Pass::new(backend.clone(), weights.clone(), None);
        let GraphOutput::Outputs(outputs) =
            network(&pass, create_tensor(pixels.clone(), dims, &device))?
        else {
            unreachable!("both networks have standard outputs");
        };
        let to_json_entry = |output: Named| {
            let shape = [&output.values.dims()[..1], &output.shape].concat();
            let array = json!({"shape": shape, "values": read_values(output.values)});
            (output.name.to_string(), array)
        };
        let outputs: Map<String, Value> = outputs.into_iter().map(to_json_entry).collect();
        cases.push(json!({"images": {"shape": dims, "values": pixels}, "outputs": outputs}));
    }
    let text = serde_json::to_string(&cases)?;
    Ok(std::fs::write(directory.join("expected.json"), text)?)
}

fn run_task(directory: &Path, config: &Path, overrides: &[String]) -> Result<()> {
    let trained = TrainedModel::find(&Config::load(config, overrides)?, None, overrides)?;
    let (config, size) = (&trained.config.clone(), trained.config.model.size());
    write_expected_outputs(
        directory,
        [size.height, size.width],
        |builder, device| {
            let task = baton::build_builtin_task(config, builder, device)?;
            Ok(Box::new(move |pass, images| {
                Ok(GraphOutput::Outputs(task.infer(pass, images)))
            }))
        },
        |layout| trained.read(layout),
    )
}

fn run_all_operations(directory: &Path) -> Result<()> {
    let model = Model::record(operations::SIZE, operations::build)?;
    let weights = model.layout().create_initial_parameters(0);
    for (name, max_bytes) in [("inline.onnx", MAX_FILE_BYTES), ("external.onnx", 0)] {
        model.write(&weights, Vec::new(), &directory.join(name), max_bytes)?;
    }
    write_expected_outputs(directory, operations::SIZE, operations::build, |_| {
        Ok(weights)
    })
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (directory, rest) = arguments
        .split_first()
        .context("expected an output directory as the first argument")?;
    match rest.split_first() {
        Some((config, overrides)) => run_task(directory.as_ref(), config.as_ref(), overrides),
        None => run_all_operations(directory.as_ref()),
    }
}
