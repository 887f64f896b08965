//! Exports a trained model as an ONNX file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::Config;
use baton_onnx::{ConditionedNetwork, GraphOutput, MAX_FILE_BYTES, Model};
use serde_json::{Value, json};

use crate::outputs::Destination;
use crate::tools::Predictor;
use crate::{TaskFactory, TrainedModel};

/// The outputs of an exported file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExportOutputs {
    /// Those of [`Task::infer`](crate::Task::infer).
    Network,
    /// Those, and the ones of [`Task::infer_mesh`](crate::Task::infer_mesh).
    NetworkAndMesh,
    /// That of the task's [`CustomNode`](crate::CustomNode).
    CustomNode,
}

/// Writes the network of `task_factory`'s task to `output_path`. Returns the path of the external data
/// file, if the weights exceed ONNX's size limit.
pub fn export(
    trained: TrainedModel,
    task_factory: TaskFactory,
    selection: ExportOutputs,
    output_path: &Path,
) -> Result<Option<PathBuf>> {
    let mut destination = Destination::open("export", output_path)?;
    destination.set_run_identity(&trained.get_run_identity())?;
    let config = &trained.config.clone();
    let (size, mut classes, mut crop) = (config.model.size(), Vec::new(), None);
    let mut faces = None;
    let model = Model::record_conditioned([size.height, size.width], |builder, device| {
        let task = task_factory(config, builder, device)?;
        trained.check_task(&*task)?;
        (classes, crop) = (task.classes().into(), task.describe_crop());
        let includes_mesh = selection == ExportOutputs::NetworkAndMesh;
        if includes_mesh {
            let triangles = task.list_mesh_faces();
            faces = Some(json!(triangles.context("--mesh is for the hmr task only")?));
        }
        Ok(ConditionedNetwork {
            conditioning: task.describe_conditioning(),
            forward: Box::new(move |pass, images, conditioning| {
                if selection == ExportOutputs::CustomNode {
                    let node = task.infer_into_node(pass, images).map(GraphOutput::Node);
                    return node.context("--detection-output is for detectors only");
                }
                let mut outputs = task.infer_conditioned(pass, images, conditioning);
                ensure!(!outputs.is_empty(), "the task has no `infer`");
                if includes_mesh {
                    let mesh_outputs = task.infer_mesh(pass, &outputs);
                    outputs.extend(mesh_outputs);
                }
                Ok(GraphOutput::Outputs(outputs))
            }),
        })
    });
    let model = model.with_context(|| format!("cannot export the model of {}", config.source()))?;
    let weights_name = trained.to_string();
    let weights = trained.read(model.layout())?;
    let transaction = destination.begin_transaction()?;
    let (metadata, staged_path) = (
        create_metadata(config, &classes, crop, faces),
        transaction.staged_primary_path(),
    );
    let data_path = model.write(&weights, metadata, &staged_path, MAX_FILE_BYTES)?;
    // The weights of a diverged run can be finite, and still overflow on every input.
    Predictor::check_weights(config, task_factory, weights)
        .with_context(|| format!("cannot export {weights_name}"))?;
    transaction.commit()?;
    Ok(data_path.and_then(|path| Some(output_path.with_file_name(path.file_name()?))))
}

/// The ONNX metadata that describes the preprocessing and the outputs.
fn create_metadata(
    config: &Config,
    classes: &[String],
    crop: Option<Value>,
    faces: Option<Value>,
) -> Vec<(&'static str, String)> {
    let normalizes_per_image = config.train.normalize_per_image;
    let mut properties = vec![
        ("task", config.model.task.to_string()),
        ("color_format", config.model.color_format.to_string()),
        ("normalize_per_image", normalizes_per_image.to_string()),
    ];
    if !normalizes_per_image {
        let (mean, std) = config.model.standardization();
        properties.push(("mean", json!(mean).to_string()));
        properties.push(("std", json!(std).to_string()));
    }
    properties.extend(crop.map(|crop| ("crop", crop.to_string())));
    properties.extend(faces.map(|faces| ("faces", faces.to_string())));
    if !classes.is_empty() {
        properties.push(("classes", json!(classes).to_string()));
    }
    properties
}
