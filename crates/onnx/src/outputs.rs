//! The outputs of an exported graph.

use burn::tensor::Tensor;

/// A named output tensor of a network.
#[derive(Debug, Clone)]
#[doc(alias = "NamedOutput")]
pub struct Named {
    /// Its name in the file.
    pub name: &'static str,
    /// The shape without the batch axis.
    pub shape: Vec<usize>,
    /// `[batch, the product of shape]`, fp32.
    pub values: Tensor<2>,
}

impl Named {
    /// `values` has the batch as its first axis.
    pub fn new<const D: usize>(name: &'static str, values: Tensor<D>) -> Self {
        let dims = values.dims();
        Self {
            name,
            shape: dims[1..].into(),
            values: values.reshape([dims[0], dims[1..].iter().product()]),
        }
    }
}

/// The value of a node's attribute.
#[derive(Debug, Clone, PartialEq)]
pub enum Attribute {
    /// ONNX's `INT`.
    Int(i64),
    /// ONNX's `FLOAT`.
    Float(f32),
    /// ONNX's `STRING`.
    Text(String),
    /// ONNX's `INTS`.
    Ints(Vec<i64>),
}

/// A final node whose operator is not in the ONNX standard.
#[derive(Debug, Clone)]
pub struct CustomNode {
    /// The operator's name, in the default domain.
    pub op_type: &'static str,
    /// Its first inputs.
    pub inputs: Vec<Named>,
    /// Its constant inputs, which follow `inputs`: each one's name, shape and values.
    pub constants: Vec<(&'static str, Vec<usize>, Vec<f32>)>,
    /// Each attribute's name and value.
    pub attributes: Vec<(&'static str, Attribute)>,
    /// The name and the declared shape of its output, which is the graph's only one.
    pub output: (&'static str, Vec<usize>),
}

/// The outputs of an exported graph.
#[derive(Debug, Clone)]
pub enum GraphOutput {
    /// These tensors, computed with standard operators only.
    Outputs(Vec<Named>),
    /// The output of a runtime-specific node.
    Node(CustomNode),
}

impl GraphOutput {
    /// The last tensors that the network computes.
    pub(crate) fn results(&self) -> &[Named] {
        match self {
            Self::Outputs(outputs) => outputs,
            Self::Node(node) => &node.inputs,
        }
    }
}
