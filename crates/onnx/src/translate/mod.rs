//! Translates Burn's operations to ONNX nodes.

mod activation;
mod arithmetic;
mod indexing;
mod layers;
mod reduction;

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use baton_models::ParameterKind;
use burn::tensor::DType;
use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarIr};

use crate::constant::{Constant, ConstantSource};
use crate::dimension::{Dim, create_constant_shape, to_constant_dims};
use crate::graph_builder::{GraphBuilder, ValueId, ValueSource};
use crate::record::Recording;
use crate::trace::{self, AxisSlice, TracedOperation};
use crate::view::{AxisOrder, View, create_identity_order};

/// An operation's outputs.
type OutputViews = Result<Vec<View>>;

fn reject_operation<T>() -> Result<T> {
    bail!("unsupported in ONNX export")
}

/// Adds the recorded network to `builder`, and returns its results as [`Named::values`](crate::Named::values).
/// `inputs` are the images, and then any conditioning.
pub fn translate(builder: &GraphBuilder, recording: &Recording, inputs: Vec<View>) -> OutputViews {
    let pass = &recording.passes[0];
    let mut views = HashMap::<_, _>::from_iter(
        [pass.images]
            .into_iter()
            .chain(pass.conditioning)
            .zip(inputs),
    );
    for kind in [
        ParameterKind::Trainable,
        ParameterKind::RunningStats,
        ParameterKind::Frozen,
    ] {
        let len = recording.layout.buffer_lengths()[kind].max(1);
        views.insert(
            recording.buffers[kind],
            add_parameter_view(builder, kind, 0, vec![len]),
        );
    }
    for traced in trace::merge_passes(recording)? {
        let operation = traced.operation;
        let inputs = operation.inputs().map(|input| views[&input.id].clone());
        let context = OperationContext {
            builder,
            inputs: inputs.collect(),
            traced: &traced,
        };
        let outputs = context.translate(recording).with_context(|| {
            format!("Burn's operation {}", trace::get_operation_name(operation))
        })?;
        views.extend(operation.outputs().map(|output| output.id).zip(outputs));
    }
    Ok(pass.results.iter().map(|id| views[id].clone()).collect())
}

fn add_parameter_view(
    builder: &GraphBuilder,
    kind: ParameterKind,
    offset: usize,
    dims: Vec<usize>,
) -> View {
    let (dtype, shape) = (DType::F32, create_constant_shape(&dims));
    let id = builder.add_value(ValueSource::Constant(Constant {
        dtype,
        dims,
        source: ConstantSource::Weights(kind, offset),
    }));
    View::contiguous(id, dtype, &shape)
}

/// One operation with its inputs, in the order of [`OperationIr::inputs`].
struct OperationContext<'a> {
    builder: &'a GraphBuilder,
    inputs: Vec<View>,
    traced: &'a TracedOperation<'a>,
}

impl OperationContext<'_> {
    fn translate(&self, recording: &Recording) -> OutputViews {
        use OperationIr::*;
        let operation = self.traced.operation;
        if let BaseFloat(base) | BaseInt(base) | BaseBool(base) = operation
            && let Some(view) = self.as_view(base)
        {
            return Ok(vec![view]);
        }
        match operation {
            Init(init) => {
                let values = &recording.data[&init.out.id];
                self.wrap_output(self.builder.add_constant(values, values.shape()))
            }
            // These can be neither folded nor translated.
            Custom(_)
            | Drop(_)
            | Distributed(_)
            | NumericInt(_, NumericOperationIr::IntRandom(_))
            | Float(
                _,
                FloatOperationIr::Random(_)
                | FloatOperationIr::Quantize(_)
                | FloatOperationIr::Dequantize(_),
            ) => reject_operation(),
            _ if self.is_foldable() => {
                let outputs = self.builder.fold(operation, &self.materialize_inputs());
                Ok(self.wrap_outputs(&outputs, create_identity_order(self.traced.shape.len())))
            }
            BaseFloat(base) | BaseInt(base) | BaseBool(base) => self.translate_base(base),
            NumericFloat(_, numeric) | NumericInt(_, numeric) => self.translate_numeric(numeric),
            Float(_, float) => self.translate_float(float),
            Int(int) => self.translate_int(int),
            Bool(logic) => self.translate_logic(logic),
            Activation(activation) => self.translate_activation(activation),
            Module(layer) => self.translate_layer(layer),
        }
    }

    /// The result of an operation that needs no node.
    fn as_view(&self, base: &BaseOperationIr) -> Option<View> {
        let (input, shape) = (self.inputs.first()?, &self.traced.shape);
        match base {
            BaseOperationIr::Reshape(_) => Some(input.reshape(self.builder, shape)),
            BaseOperationIr::Permute(permute) => Some(input.permute(&permute.axes)),
            BaseOperationIr::SwapDims(swap) => Some(input.swap_axes(swap.dim1, swap.dim2)),
            BaseOperationIr::Cast(cast) if cast.out.dtype == input.dtype => Some(input.clone()),
            BaseOperationIr::Expand(_) if *shape == input.shape => Some(input.clone()),
            BaseOperationIr::Slice(_) => self.slice_parameter_buffer(),
            _ => None,
        }
    }

    /// The view for a slice that is a contiguous range of a flat buffer, as every parameter is.
    fn slice_parameter_buffer(&self) -> Option<View> {
        let (input, dims) = (&self.inputs[0], to_constant_dims(&self.traced.shape)?);
        self.builder.get_constant_dims(input.id)?;
        let ConstantSource::Weights(kind, offset) =
            self.builder.get_constant(self.materialize_input(0))?.source
        else {
            return None;
        };
        let (rows, other_slices) = self.traced.slices.split_first()?;
        let is_full_axis = |(slice, &len): (&AxisSlice, &Dim)| slice.is_full_range(len);
        let row_offset = rows.start.to_constant().ok()? * dims[1..].iter().product::<usize>();
        (rows.step == 1 && other_slices.iter().zip(&input.shape[1..]).all(is_full_axis))
            .then(|| add_parameter_view(self.builder, kind, offset + row_offset, dims))
    }

    fn is_foldable(&self) -> bool {
        let slices = self
            .traced
            .slices
            .iter()
            .flat_map(|slice| [&slice.start, &slice.end]);
        self.traced.shape.iter().chain(slices).all(Dim::is_constant)
            && (self.inputs.iter()).all(|input| self.builder.get_constant_dims(input.id).is_some())
    }

    /// The dtype of the first input.
    fn dtype(&self) -> DType {
        self.inputs[0].dtype
    }

    /// The dtype of the output at `index`.
    fn output_dtype(&self, index: usize) -> DType {
        let output = self.traced.operation.outputs().nth(index);
        output.expect("the operation has that output").dtype
    }

    /// A scalar constant in the dtype of the first input.
    fn add_scalar(&self, value: ScalarIr) -> ValueId {
        self.builder.add_scalar(value, self.dtype())
    }

    fn add_float(&self, value: f64) -> ValueId {
        self.add_scalar(ScalarIr::Float(value))
    }

    /// The input with the index `input`, in its logical shape.
    fn materialize_input(&self, input: usize) -> ValueId {
        self.inputs[input].materialize(self.builder)
    }

    fn materialize_inputs(&self) -> Vec<ValueId> {
        Vec::from_iter((0..self.inputs.len()).map(|input| self.materialize_input(input)))
    }

    /// All inputs, which have the same rank, in the axis order of the first non-constant one.
    fn align_inputs(&self) -> (Vec<ValueId>, AxisOrder) {
        let first_dynamic_input =
            (self.inputs.iter()).find(|input| self.builder.get_constant_dims(input.id).is_none());
        let order = first_dynamic_input.unwrap_or(&self.inputs[0]).order.clone();
        let inputs =
            (self.inputs.iter()).map(|input| input.materialize_in_order(self.builder, &order));
        (inputs.collect(), order)
    }

    fn wrap_outputs(&self, ids: &[ValueId], order: AxisOrder) -> Vec<View> {
        let create_view = |(index, &id): (usize, &ValueId)| {
            let dtype = self.output_dtype(index);
            View::new(id, dtype, &self.traced.shape, order.clone())
        };
        ids.iter().enumerate().map(create_view).collect()
    }

    /// The only output, from a value in its logical shape.
    fn wrap_output(&self, id: ValueId) -> OutputViews {
        Ok(self.wrap_outputs(&[id], create_identity_order(self.traced.shape.len())))
    }

    /// An element-wise operation, which accepts any axis order.
    fn map_elementwise(&self, add_nodes: impl FnOnce(&[ValueId]) -> ValueId) -> OutputViews {
        self.map_along_axis(0, |inputs, _| Ok([add_nodes(inputs)]))
    }

    /// An operation along the logical `axis`. `add_nodes` receives the physical axis.
    fn map_along_axis<const N: usize>(
        &self,
        axis: usize,
        add_nodes: impl FnOnce(&[ValueId], usize) -> Result<[ValueId; N]>,
    ) -> OutputViews {
        let (inputs, order) = self.align_inputs();
        Ok(self.wrap_outputs(&add_nodes(&inputs, order[axis])?, order))
    }

    /// A single element-wise node.
    fn apply_elementwise_op(&self, op_type: &'static str) -> OutputViews {
        self.map_elementwise(|inputs| self.builder.add_op(op_type, inputs))
    }

    /// A single element-wise node with a scalar operand.
    fn apply_scalar_op(&self, op_type: &'static str, value: ScalarIr) -> OutputViews {
        self.map_elementwise(|x| {
            self.builder
                .add_op(op_type, &[x[0], self.add_scalar(value)])
        })
    }

    /// Casts the input to the output's dtype.
    fn cast_input(&self) -> OutputViews {
        let (from, to) = (self.dtype(), self.output_dtype(0));
        self.map_along_axis(0, |x, _| Ok([self.builder.cast(x[0], from, to)?]))
    }

    /// An output filled with `value`.
    fn fill_output(&self, value: ScalarIr) -> OutputViews {
        let (builder, dtype) = (self.builder, self.output_dtype(0));
        let inputs = [
            builder.add_scalar(value, dtype),
            builder.add_dim_vector(&self.traced.shape),
        ];
        self.wrap_output(builder.add_op("Expand", &inputs))
    }
}
