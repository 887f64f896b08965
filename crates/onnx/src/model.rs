//! An ONNX graph with named values.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use baton_models::{Builder, ParameterLayout};
use burn::tensor::{DType, Device, TensorData};

use crate::dimension::{Dim, create_constant_shape};
use crate::graph_builder::{GraphBuilder, ValueId, ValueSource};
use crate::record::Recording;
use crate::translate::translate;
use crate::view::View;
use crate::{ConditionedNetwork, CustomNode, GraphOutput, Network, proto};

/// The name of the graph's input.
const INPUT_NAME: &str = "images";

/// A network as an ONNX graph, without the values of its weights.
pub struct Model {
    layout: ParameterLayout,
    pub(crate) builder: GraphBuilder,
    /// Without its initializers.
    pub(crate) graph: proto::Graph,
    /// The constants that the graph reads, by their names.
    pub(crate) initializers: Vec<(String, ValueId)>,
}

/// Assigns unique names to values.
#[derive(Default)]
struct NameTable {
    by_id: HashMap<ValueId, String>,
    used: HashSet<String>,
}

impl NameTable {
    /// Assigns `name` to `id`, or to an `Identity` of it if it already has a name. Returns the named
    /// value.
    fn assign_exact_name(
        &mut self,
        builder: &GraphBuilder,
        mut id: ValueId,
        name: &str,
    ) -> Result<ValueId> {
        ensure!(
            !name.is_empty() && self.used.insert(name.into()),
            "the name `{name}` is empty or a duplicate"
        );
        while self.by_id.contains_key(&id) {
            id = builder.add_op("Identity", &[id]);
        }
        self.by_id.insert(id, name.into());
        Ok(id)
    }

    /// Assigns `name` to `id` unless it already has one. A duplicate `name` gets a numeric suffix.
    fn assign_unique_name(&mut self, id: ValueId, name: &str) {
        self.by_id.entry(id).or_insert_with(|| {
            let mut unique_name = name.to_string();
            while !self.used.insert(unique_name.clone()) {
                unique_name += &format!("_{}", id.0);
            }
            unique_name
        });
    }
}

fn create_value_info(name: &str, dtype: DType, shape: &[Dim]) -> Result<proto::ValueInfo> {
    let convert_dim = |dim: &Dim| proto::Dimension {
        dim_value: dim.is_constant().then_some(dim.offset),
        dim_param: (*dim == Dim::BATCH).then(|| "batch".into()),
    };
    let tensor_type = proto::TensorType {
        elem_type: proto::encode_data_type(dtype)?,
        shape: proto::Shape {
            dim: shape.iter().map(convert_dim).collect(),
        },
    };
    Ok(proto::ValueInfo {
        name: name.into(),
        kind: proto::Type { tensor_type },
    })
}

/// Adds `node` after its first `inputs`, and returns its output.
fn append_custom_node(
    builder: &GraphBuilder,
    names: &mut NameTable,
    node: &CustomNode,
    mut inputs: Vec<ValueId>,
) -> Result<ValueId> {
    for (name, dims, values) in &node.constants {
        let constant = builder.add_constant(&TensorData::new(values.clone(), dims.clone()), dims);
        inputs.push(names.assign_exact_name(builder, constant, name)?);
    }
    let output = builder.add_node(node.op_type, &inputs, &node.attributes);
    names.assign_exact_name(builder, output, node.output.0)
}

impl Model {
    /// Records the network that `build` declares, for images of `[height, width]`.
    pub fn record<'a>(
        size: [usize; 2],
        build: impl FnOnce(Builder, &Device) -> Result<Network<'a>>,
    ) -> Result<Self> {
        Self::record_conditioned(size, |builder, device| {
            let network = build(builder, device)?;
            Ok(ConditionedNetwork {
                conditioning: None,
                forward: Box::new(move |pass, images, _| network(pass, images)),
            })
        })
    }

    /// [`record`](Self::record) for a network that may have a second input.
    pub fn record_conditioned<'a>(
        size: [usize; 2],
        build: impl FnOnce(Builder, &Device) -> Result<ConditionedNetwork<'a>>,
    ) -> Result<Self> {
        let recording = Recording::new(size, build)?;
        let (builder, mut names) = (GraphBuilder::default(), NameTable::default());
        let image_shape = vec![Dim::BATCH, 3.into(), size[0].into(), size[1].into()];
        let mut inputs = vec![(INPUT_NAME, ValueSource::Images, image_shape)];
        inputs.extend(recording.conditioning.as_ref().map(|input| {
            let shape = vec![Dim::BATCH, input.example.len().into()];
            (input.name, ValueSource::Conditioning, shape)
        }));
        let (mut input_views, mut input_infos) = (Vec::new(), Vec::new());
        for (name, source, shape) in inputs {
            let id = names.assign_exact_name(&builder, builder.add_value(source), name)?;
            input_views.push(View::contiguous(id, DType::F32, &shape));
            input_infos.push(create_value_info(name, DType::F32, &shape)?);
        }
        let results = translate(&builder, &recording, input_views)?;

        let graph_output = &recording.passes[0].output;
        let (mut outputs, mut output_infos) = (Vec::new(), Vec::new());
        for (result, view) in graph_output.results().iter().zip(results) {
            let shape = [&view.shape[..1], &create_constant_shape(&result.shape)].concat();
            let id = view.reshape(&builder, &shape).materialize(&builder);
            outputs.push(names.assign_exact_name(&builder, id, result.name)?);
            output_infos.push(create_value_info(result.name, view.dtype, &shape)?);
        }
        if let GraphOutput::Node(node) = graph_output {
            let (name, dims) = &node.output;
            outputs = vec![append_custom_node(&builder, &mut names, node, outputs)?];
            output_infos = vec![create_value_info(
                name,
                DType::F32,
                &create_constant_shape(dims),
            )?];
        }
        builder.fuse_biases(&outputs);

        let mut model = Self {
            layout: recording.layout,
            builder,
            graph: proto::Graph {
                name: "baton".into(),
                input: input_infos,
                output: output_infos,
                ..Default::default()
            },
            initializers: Vec::new(),
        };
        model.populate_graph(&outputs, names);
        Ok(model)
    }

    /// The parameters that the network declared.
    pub fn layout(&self) -> &ParameterLayout {
        &self.layout
    }

    /// Lists the nodes and the initializers that `outputs` need.
    fn populate_graph(&mut self, outputs: &[ValueId], mut names: NameTable) {
        let (builder, mut second_outputs) = (&self.builder, HashMap::new());
        let live_values = builder.find_live_values(outputs);
        for &id in &live_values {
            let name = match &*builder.get_source(id) {
                ValueSource::Images | ValueSource::Conditioning | ValueSource::Absent => continue,
                ValueSource::Node(node) => format!("{}_{}", node.op_type, id.0),
                ValueSource::SecondOutput(first) => {
                    second_outputs.insert(*first, id);
                    format!("indices_{}", id.0)
                }
                ValueSource::Constant(_) => (builder.find_parameter_name(id, &self.layout))
                    .map_or_else(|| format!("constant_{}", id.0), String::from),
            };
            names.assign_unique_name(id, &name);
        }
        let get_name = |id: &ValueId| names.by_id.get(id).cloned().unwrap_or_default();
        for id in &live_values {
            match &*builder.get_source(*id) {
                ValueSource::Constant(_) => self.initializers.push((get_name(id), *id)),
                ValueSource::Node(node) => {
                    let mut output = vec![get_name(id)];
                    output.extend(second_outputs.get(id).map(get_name));
                    // TopK's indices output is not optional.
                    if node.op_type == "TopK" && output.len() == 1 {
                        output.push(format!("{}_indices", get_name(id)));
                    }
                    self.graph.node.push(proto::Node {
                        input: node.inputs.iter().map(get_name).collect(),
                        output,
                        name: get_name(id),
                        op_type: node.op_type.into(),
                        attribute: node.attributes.iter().map(Into::into).collect(),
                    });
                }
                _ => {}
            }
        }
    }
}
