//! The part of ONNX's protobuf schema (`onnx/onnx.proto`) that the exporter writes.
//!
//! Members of a `oneof` are optional fields here: the bytes are the same, and a zero is written.
#![expect(
    missing_docs,
    reason = "the schema describes them under the same names"
)]

use anyhow::{Result, bail};
use burn::tensor::{BoolStore, DType};
use prost::Message;

/// The first operator set with LayerNormalization.
pub(crate) const OPSET: i64 = 17;
/// The version of the format that came with that operator set.
pub(crate) const IR_VERSION: i64 = 8;
pub(crate) const LOCATION_EXTERNAL: i32 = 1;

/// The tags of [`Model::graph`], [`Graph::initializer`] and [`Tensor::raw_data`].
pub(crate) const GRAPH_TAG: u8 = 7;
pub(crate) const INITIALIZER_TAG: u8 = 5;
pub(crate) const RAW_DATA_TAG: u8 = 9;

/// ONNX's `TensorProto.DataType` for `dtype`.
pub(crate) fn encode_data_type(dtype: DType) -> Result<i32> {
    Ok(match dtype {
        DType::F32 | DType::Flex32 => 1,
        DType::U8 => 2,
        DType::I8 => 3,
        DType::U16 => 4,
        DType::I16 => 5,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool(BoolStore::Native | BoolStore::U8) => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::U32 => 12,
        DType::U64 => 13,
        DType::BF16 => 16,
        other => bail!("ONNX has no type {other:?}"),
    })
}

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer_name: String,
    #[prost(string, tag = "3")]
    pub producer_version: String,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSet>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Property>,
}

/// An operator set of the default domain.
#[derive(Clone, Message)]
pub struct OperatorSet {
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, Message)]
pub struct Property {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

impl From<(&str, String)> for Property {
    fn from((key, value): (&str, String)) -> Self {
        let key = key.into();
        Self { key, value }
    }
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub input: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub output: Vec<ValueInfo>,
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Attribute>,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(string, optional, tag = "4")]
    pub s: Option<String>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    pub ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    pub kind: i32,
}

impl From<&(&str, crate::Attribute)> for Attribute {
    fn from((name, value): &(&str, crate::Attribute)) -> Self {
        let mut field = Self {
            name: name.to_string(),
            ..Self::default()
        };
        match value.clone() {
            crate::Attribute::Float(value) => (field.kind, field.f) = (1, Some(value)),
            crate::Attribute::Int(value) => (field.kind, field.i) = (2, Some(value)),
            crate::Attribute::Text(value) => (field.kind, field.s) = (3, Some(value)),
            crate::Attribute::Ints(values) => (field.kind, field.ints) = (7, values),
        }
        field
    }
}

#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "vec", tag = "9")]
    pub raw_data: Vec<u8>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Property>,
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

#[derive(Clone, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub kind: Type,
}

#[derive(Clone, Message)]
pub struct Type {
    #[prost(message, required, tag = "1")]
    pub tensor_type: TensorType,
}

#[derive(Clone, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, required, tag = "2")]
    pub shape: Shape,
}

#[derive(Clone, Message)]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Clone, Message)]
pub struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, optional, tag = "2")]
    pub dim_param: Option<String>,
}
