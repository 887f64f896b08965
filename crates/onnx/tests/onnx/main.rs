//! Tests the contents of exported files. `scripts/tests/test_onnx.py` runs such files in ONNX Runtime.

mod errors;
mod files;
mod graphs;

use anyhow::Result;
use baton_models::{Builder, Pass};
use baton_onnx::{GraphOutput, MAX_FILE_BYTES, Model, Named, proto};
use burn::tensor::Tensor;
use prost::Message;

/// Records the layers that `declare` returns, on images of 32 x 32 pixels, with the one output `y`.
fn record_model<T: 'static, const D: usize>(
    declare: impl FnOnce(Builder) -> T,
    forward: impl Fn(&T, &Pass, Tensor<4>) -> Tensor<D>,
) -> Result<Model> {
    Model::record([32, 32], |builder, _| {
        let layers = declare(builder);
        Ok(Box::new(move |pass, images| {
            let y = Named::new("y", forward(&layers, pass, images));
            Ok(GraphOutput::Outputs(vec![y]))
        }))
    })
}

fn read_graph(path: &std::path::Path) -> proto::Graph {
    let model = proto::Model::decode(&std::fs::read(path).unwrap()[..]);
    model.unwrap().graph.unwrap()
}

/// The graph in the model's file, with its initial weights for the seed 0.
fn export_graph(model: &Model) -> proto::Graph {
    let directory = tempfile::tempdir().unwrap();
    let (weights, path) = (
        model.layout().create_initial_parameters(0),
        directory.path().join("model.onnx"),
    );
    let external = model.write(&weights, Vec::new(), &path, MAX_FILE_BYTES);
    assert_eq!(external.unwrap(), None);
    read_graph(&path)
}
