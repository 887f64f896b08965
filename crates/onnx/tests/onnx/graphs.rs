use std::collections::BTreeMap;

use baton_kernels::Window;
use baton_models::files::{TensorFile, serialize_model};
use baton_models::{Conv, ImageEncoder, Init, LayerNorm, Linear, ParameterKind, ResNet};
use baton_onnx::proto::Graph;

use crate::{export_graph, record_model};

fn list_op_types(graph: &Graph) -> Vec<&str> {
    graph.node.iter().map(|node| &*node.op_type).collect()
}

fn decode_f32(bytes: &[u8]) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(bytes)
}

#[test]
fn resnet_exports_as_nchw_with_checkpoint_tensors() {
    let model = record_model(
        |builder| ResNet::new(builder, 18).unwrap(),
        ResNet::forward_pooled,
    )
    .unwrap();
    let (graph, mut counts) = (export_graph(&model), BTreeMap::new());
    for op_type in list_op_types(&graph) {
        *counts.entry(op_type).or_insert(0) += 1;
    }
    let expected = [
        ("Add", 8),
        ("BatchNormalization", 20),
        ("Conv", 20),
        ("GlobalAveragePool", 1),
        ("MaxPool", 1),
        ("Relu", 17),
        ("Reshape", 1),
    ];
    assert_eq!(counts, expected.into());

    let checkpoint =
        serialize_model(model.layout(), &model.layout().create_initial_parameters(0)).unwrap();
    let checkpoint = TensorFile::parse(&checkpoint).unwrap();
    let weights = Vec::from_iter(
        graph
            .initializer
            .iter()
            .filter(|tensor| tensor.data_type == 1),
    );
    assert_eq!(weights.len(), model.layout().parameters().len());
    for weight in weights {
        let dims = weight.dims.iter().map(|&len| len as usize).collect();
        let is_equal =
            checkpoint.read_f32(&weight.name).unwrap() == (dims, decode_f32(&weight.raw_data));
        assert!(is_equal, "{}", weight.name);
    }
}

#[test]
fn each_layer_is_one_node_and_used_weights_are_stored_once() {
    let model = record_model(
        |mut builder| {
            Linear::new(builder.at("unused"), 9, 9);
            (
                Conv::new(builder.at("conv"), [3, 4], Window::centred(3, 1)),
                LayerNorm::new(builder.at("norm"), 4, 1e-6),
                Linear::new(builder.at("fc"), 4, 4),
            )
        },
        |(conv, norm, fc), pass, images| {
            let x = pass.ops.mean_pool(conv.forward(pass, images, true));
            let _unused = x.clone().cumprod(1);
            fc.forward(pass, fc.forward(pass, norm.forward(pass, x)))
        },
    );
    let graph = export_graph(&model.unwrap());
    assert_eq!(
        list_op_types(&graph).join(" "),
        "Conv Relu GlobalAveragePool Reshape LayerNormalization Gemm Gemm"
    );
    let weights = graph
        .initializer
        .iter()
        .filter(|tensor| tensor.data_type == 1);
    let mut names = Vec::from_iter(weights.map(|weight| &*weight.name));
    names.sort();
    assert_eq!(
        names.join(" "),
        "conv.bias conv.weight fc.bias fc.weight norm.bias norm.weight"
    );
}

#[test]
fn weight_only_expressions_are_constant_folded() {
    let values = Init::Values(vec![1.0, 2.0, 3.0]);
    let model = record_model(
        |mut builder| builder.declare_tensor("scale", [3], ParameterKind::Frozen, values),
        |scale, pass, images| images * (pass.get_parameter(*scale) + 1).cumprod(0).unsqueeze(),
    );
    let graph = export_graph(&model.unwrap());
    assert_eq!(list_op_types(&graph), ["Mul", "Transpose"]);
    let [scale] = &graph.initializer[..] else {
        panic!("{:?}", graph.initializer);
    };
    assert_eq!(scale.dims, [1, 3, 1, 1]);
    assert_eq!(decode_f32(&scale.raw_data), [2.0, 6.0, 24.0]);
}
