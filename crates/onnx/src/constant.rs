//! Constant folding: values that depend only on the weights. They are evaluated when the file is
//! written.

use std::borrow::Cow;

use anyhow::{Context, Result};
use baton_models::{FlatParameters, ParameterKind, ParameterLayout};
use burn::backend::{Flex, FlexDevice, try_read_sync};
use burn::tensor::{DType, TensorData};
use burn_ir::{
    BaseOperationIr, OperationIr, PermuteOpIr, ShapeOpIr, TensorId, TensorIr, TensorStatus,
};
use burn_router::TensorInterpreter;

use crate::backend::NHWC_TO_NCHW;
use crate::graph_builder::{GraphBuilder, ValueId, ValueSource};
use crate::trace::update_tensors;

#[derive(Debug, Clone)]
pub struct Constant {
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub source: ConstantSource,
}

#[derive(Debug, Clone)]
pub enum ConstantSource {
    /// A range of a flat parameter buffer, at this offset.
    Weights(ParameterKind, usize),
    Data(Vec<u8>),
    /// The output with this index of an operation on other constants. Its input ids are their
    /// [`ValueId`]s, and its output ids come from [`to_output_id`].
    Folded(Box<OperationIr>, usize),
}

fn to_input_id(id: ValueId) -> TensorId {
    TensorId::new(id.0 as u64)
}

fn to_output_id(output: usize) -> TensorId {
    TensorId::new(u64::MAX - output as u64)
}

impl Constant {
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    fn list_operands(&self) -> Vec<ValueId> {
        let ConstantSource::Folded(operation, _) = &self.source else {
            return Vec::new();
        };
        Vec::from_iter((operation.inputs()).map(|input| ValueId(input.id.value() as usize)))
    }

    fn as_input(&self, id: ValueId) -> TensorIr {
        TensorIr {
            id: to_input_id(id),
            shape: self.dims.clone().into(),
            status: TensorStatus::ReadOnly,
            dtype: self.dtype,
        }
    }

    /// Its bytes, unless they have to be computed.
    fn get_stored_bytes<'a>(&'a self, weights: &'a FlatParameters<Vec<f32>>) -> Option<&'a [u8]> {
        match &self.source {
            ConstantSource::Weights(kind, offset) => Some(bytemuck::cast_slice(
                &weights[*kind][*offset..][..self.len()],
            )),
            ConstantSource::Data(bytes) => Some(bytes),
            ConstantSource::Folded(..) => None,
        }
    }
}

impl GraphBuilder {
    pub fn get_constant(&self, id: ValueId) -> Option<Constant> {
        match &*self.get_source(id) {
            ValueSource::Constant(constant) => Some(constant.clone()),
            _ => None,
        }
    }

    /// The shape of a constant.
    pub fn get_constant_dims(&self, id: ValueId) -> Option<Vec<usize>> {
        self.get_constant(id).map(|constant| constant.dims)
    }

    /// The outputs of `operation`, with its inputs replaced by the constants `inputs`.
    pub fn fold(&self, operation: &OperationIr, inputs: &[ValueId]) -> Vec<ValueId> {
        let original_ids = Vec::from_iter(operation.nodes().into_iter().map(|tensor| tensor.id));
        let mut operation = operation.clone();
        update_tensors(&mut operation, |tensor| {
            let index = original_ids.iter().position(|&id| id == tensor.id);
            match index.expect("the tensor is a node of the operation") {
                index if index >= inputs.len() => tensor.id = to_output_id(index - inputs.len()),
                index => {
                    tensor.id = to_input_id(inputs[index]);
                    tensor.status = TensorStatus::ReadOnly;
                }
            }
        });
        let add_output = |(index, output): (usize, &TensorIr)| {
            self.add_value(ValueSource::Constant(Constant {
                dtype: output.dtype,
                dims: output.shape.to_vec(),
                source: ConstantSource::Folded(operation.clone().into(), index),
            }))
        };
        operation.outputs().enumerate().map(add_output).collect()
    }

    /// Folds a reshape or transpose, which `operation` creates from its input and output.
    fn fold_rearrangement(
        &self,
        id: ValueId,
        dims: Vec<usize>,
        operation: impl FnOnce(TensorIr, TensorIr) -> BaseOperationIr,
    ) -> ValueId {
        let constant = self.get_constant(id).expect("the value is a constant");
        let output = TensorIr::uninit(to_output_id(0), dims.into(), constant.dtype);
        let wrap_operation = match constant.dtype {
            dtype if dtype.is_float() => OperationIr::BaseFloat,
            dtype if dtype.is_bool() => OperationIr::BaseBool,
            _ => OperationIr::BaseInt,
        };
        self.fold(
            &wrap_operation(operation(constant.as_input(id), output)),
            &[id],
        )[0]
    }

    pub fn reshape_constant(&self, id: ValueId, dims: &[usize]) -> ValueId {
        let (constant, dims) = (
            self.get_constant(id).expect("the value is a constant"),
            dims.into(),
        );
        match constant.source {
            ConstantSource::Folded(..) => self.fold_rearrangement(id, dims, |input, out| {
                BaseOperationIr::Reshape(ShapeOpIr { input, out })
            }),
            _ => self.add_value(ValueSource::Constant(Constant { dims, ..constant })),
        }
    }

    /// `dims` is the result's shape.
    pub fn transpose_constant(&self, id: ValueId, axes: Vec<usize>, dims: Vec<usize>) -> ValueId {
        self.fold_rearrangement(id, dims, |input, out| {
            BaseOperationIr::Permute(PermuteOpIr { input, out, axes })
        })
    }

    /// The values of `constant`, which is the tensor `id`. Burn's CPU backend computes folded ones.
    pub fn evaluate<'a>(
        &self,
        id: ValueId,
        constant: &'a Constant,
        weights: &'a FlatParameters<Vec<f32>>,
    ) -> Result<Cow<'a, [u8]>> {
        if let Some(bytes) = constant.get_stored_bytes(weights) {
            return Ok(bytes.into());
        }
        let mut interpreter = TensorInterpreter::<Flex>::new(FlexDevice);
        let dependencies = self.find_reachable(&[id], |source| match source {
            ValueSource::Constant(constant) => constant.list_operands(),
            _ => Vec::new(),
        });
        for id in dependencies {
            let dependency = self
                .get_constant(id)
                .expect("a constant's operands are constants");
            if let Some(bytes) = dependency.get_stored_bytes(weights).map(Vec::from) {
                let data = TensorData::from_bytes_vec(bytes, dependency.dims, dependency.dtype);
                interpreter.register_tensor_data_id(to_input_id(id), data);
            } else if let ConstantSource::Folded(operation, output) = dependency.source {
                interpreter.register_op(*operation);
                interpreter.register_alias(to_input_id(id), to_output_id(output));
            }
        }
        let values = try_read_sync(interpreter.read_tensor_async(constant.as_input(id)));
        let values =
            values.context("the CPU backend did not return the values synchronously")??;
        Ok(values
            .convert_dtype(constant.dtype)
            .as_bytes()
            .to_vec()
            .into())
    }

    /// The name of the parameter that the constant `id` equals, if it is in PyTorch's memory layout.
    pub fn find_parameter_name<'a>(
        &self,
        id: ValueId,
        layout: &'a ParameterLayout,
    ) -> Option<&'a str> {
        let mut constant = self.get_constant(id)?;
        let mut permuted_dims = None;
        if let ConstantSource::Folded(operation, _) = &constant.source
            && let OperationIr::BaseFloat(BaseOperationIr::Permute(permute)) = &**operation
            && permute.axes == NHWC_TO_NCHW
        {
            constant = self.get_constant(constant.list_operands()[0])?;
            permuted_dims = Some(&constant.dims);
        }
        let ConstantSource::Weights(kind, offset) = constant.source else {
            return None;
        };
        let location = (kind, &(offset..offset + constant.len()));
        let parameter = (layout.parameters().iter())
            .find(|parameter| (parameter.kind, &parameter.range) == location)?;
        let is_pytorch_order = match (permuted_dims, &parameter.dims[..]) {
            (Some(dims), _) => dims == &parameter.dims,
            (None, &[_, height, width, inputs]) => height * width == 1 || inputs == 1,
            (None, _) => true,
        };
        is_pytorch_order.then_some(&parameter.name)
    }
}
