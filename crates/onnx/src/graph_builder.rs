//! The graph under construction: a table of values, each with its source.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::Result;
use burn::tensor::{DType, TensorData};
use burn_ir::ScalarIr;

use crate::constant::{Constant, ConstantSource};
use crate::dimension::Dim;
use crate::{Attribute, proto};

/// A value's index in the table. Nodes are in topological order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

#[derive(Debug, Clone)]
pub struct Node {
    pub op_type: &'static str,
    pub inputs: Vec<ValueId>,
    pub attributes: Vec<(&'static str, Attribute)>,
}

#[derive(Debug)]
pub enum ValueSource {
    /// The graph's input.
    Images,
    /// The graph's optional second input.
    Conditioning,
    /// An omitted optional input.
    Absent,
    Node(Node),
    /// The second output of a node.
    SecondOutput(ValueId),
    Constant(Constant),
}

/// Deduplicates values: adding the same node or constant twice returns the same [`ValueId`].
#[derive(Default)]
pub struct GraphBuilder {
    sources: RefCell<Vec<Rc<ValueSource>>>,
    ids_by_source: RefCell<HashMap<String, ValueId>>,
}

impl From<usize> for Attribute {
    fn from(value: usize) -> Self {
        Self::Int(value as i64)
    }
}

impl From<&[usize]> for Attribute {
    fn from(values: &[usize]) -> Self {
        Self::Ints(values.iter().map(|&value| value as i64).collect())
    }
}

impl From<&str> for Attribute {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl GraphBuilder {
    pub fn add_value(&self, source: ValueSource) -> ValueId {
        let (mut sources, mut ids_by_source) =
            (self.sources.borrow_mut(), self.ids_by_source.borrow_mut());
        *ids_by_source
            .entry(format!("{source:?}"))
            .or_insert_with(|| {
                sources.push(Rc::new(source));
                ValueId(sources.len() - 1)
            })
    }

    pub fn get_source(&self, id: ValueId) -> Rc<ValueSource> {
        self.sources.borrow()[id.0].clone()
    }

    pub fn add_node(
        &self,
        op_type: &'static str,
        inputs: &[ValueId],
        attributes: &[(&'static str, Attribute)],
    ) -> ValueId {
        self.add_value(ValueSource::Node(Node {
            op_type,
            inputs: inputs.into(),
            attributes: attributes.into(),
        }))
    }

    /// A node without attributes.
    pub fn add_op(&self, op_type: &'static str, inputs: &[ValueId]) -> ValueId {
        self.add_node(op_type, inputs, &[])
    }

    pub fn cast(&self, id: ValueId, from: DType, to: DType) -> Result<ValueId> {
        let (from, to) = (proto::encode_data_type(from)?, proto::encode_data_type(to)?);
        Ok(match from == to {
            true => id,
            false => self.add_node("Cast", &[id], &[("to", Attribute::Int(to.into()))]),
        })
    }

    /// `values` as a constant of the shape `dims`.
    pub fn add_constant(&self, values: &TensorData, dims: &[usize]) -> ValueId {
        self.add_value(ValueSource::Constant(Constant {
            dtype: values.dtype(),
            dims: dims.into(),
            source: ConstantSource::Data(values.as_bytes().into()),
        }))
    }

    pub fn add_scalar(&self, value: ScalarIr, dtype: DType) -> ValueId {
        self.add_constant(&TensorData::full_dtype([1], value, dtype), &[])
    }

    pub fn add_int_vector(&self, values: impl IntoIterator<Item = i64>) -> ValueId {
        let values = Vec::from_iter(values);
        let dims = [values.len()];
        self.add_constant(&TensorData::new(values, dims), &dims)
    }

    /// A vector of `dims`. Those that depend on the batch are computed from the input's shape.
    pub fn add_dim_vector(&self, dims: &[Dim]) -> ValueId {
        let add_part = |part: &[Dim]| {
            let Dim {
                batch_factor,
                offset,
            } = part[0];
            if batch_factor == 0 {
                return self.add_int_vector(part.iter().map(|dim| dim.offset));
            }
            let shape = self.add_op("Shape", &[self.add_value(ValueSource::Images)]);
            let mut dim = self.add_op("Gather", &[shape, self.add_int_vector([0])]);
            for (op_type, operand, identity) in [("Mul", batch_factor, 1), ("Add", offset, 0)] {
                if operand != identity {
                    dim = self.add_op(op_type, &[dim, self.add_int_vector([operand])]);
                }
            }
            dim
        };
        let parts = dims.chunk_by(|left, right| left.is_constant() && right.is_constant());
        self.concat(&Vec::from_iter(parts.map(add_part)), 0)
    }

    pub fn concat(&self, parts: &[ValueId], axis: usize) -> ValueId {
        match parts {
            [single_id] => *single_id,
            _ => self.add_node("Concat", parts, &[("axis", axis.into())]),
        }
    }

    /// `roots` and their transitive `inputs`.
    pub fn find_reachable(
        &self,
        roots: &[ValueId],
        inputs: impl Fn(&ValueSource) -> Vec<ValueId>,
    ) -> BTreeSet<ValueId> {
        let (mut visited, mut pending) = (BTreeSet::new(), roots.to_vec());
        while let Some(id) = pending.pop() {
            if visited.insert(id) {
                pending.extend(inputs(&self.get_source(id)));
            }
        }
        visited
    }

    /// The values that `outputs` depend on at inference time.
    pub fn find_live_values(&self, outputs: &[ValueId]) -> BTreeSet<ValueId> {
        self.find_reachable(outputs, ValueSource::inputs)
    }

    /// Fuses each constant bias that is added to a Conv or a Gemm into that node.
    pub fn fuse_biases(&self, outputs: &[ValueId]) {
        let (live, mut use_counts) = (self.find_live_values(outputs), HashMap::new());
        let inputs = live.iter().flat_map(|&id| self.get_source(id).inputs());
        for id in inputs.chain(outputs.iter().copied()) {
            *use_counts.entry(id).or_insert(0) += 1;
        }
        for id in live {
            if let ValueSource::Node(sum) = &*self.get_source(id)
                && let ("Add", &[producer, bias]) = (sum.op_type, &sum.inputs[..])
                && use_counts[&producer] == 1
                && let ValueSource::Node(producer) = &*self.get_source(producer)
                && let ("Conv" | "Gemm", &[_, weight]) = (producer.op_type, &producer.inputs[..])
                && let (Some(weight), Some(map_along_axis)) =
                    (self.get_constant_dims(weight), self.get_constant_dims(bias))
                && map_along_axis.get(1) == weight.first()
                && map_along_axis.iter().product::<usize>() == weight[0]
            {
                let mut node = producer.clone();
                node.inputs.push(self.reshape_constant(bias, &weight[..1]));
                self.sources.borrow_mut()[id.0] = Rc::new(ValueSource::Node(node));
            }
        }
    }
}

impl ValueSource {
    /// The values that it reads at inference time.
    pub fn inputs(&self) -> Vec<ValueId> {
        match self {
            Self::Node(node) => node.inputs.clone(),
            Self::SecondOutput(first) => vec![*first],
            Self::Images | Self::Conditioning | Self::Absent | Self::Constant(_) => Vec::new(),
        }
    }
}
