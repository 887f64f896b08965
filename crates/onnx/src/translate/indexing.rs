//! Creation, slicing, gather, scatter and comparison, for tensors of any dtype.

use anyhow::{Result, ensure};
use burn::tensor::{DType, IndexingUpdateOp, TensorData};
use burn_ir::{BaseOperationIr, ScalarIr, UnfoldOpIr};

use super::{OperationContext, OutputViews};
use crate::Attribute;
use crate::dimension::Dim;
use crate::graph_builder::{GraphBuilder, ValueId};
use crate::trace::AxisSlice;
use crate::view::{create_identity_order, scatter_by_order};

/// Slices `id`, whose shape is `shape`. `slices` yields each axis with its range.
fn add_slice(
    builder: &GraphBuilder,
    id: ValueId,
    shape: &[Dim],
    slices: impl IntoIterator<Item = (usize, AxisSlice)>,
) -> ValueId {
    let mut columns: [Vec<Dim>; 4] = Default::default();
    for (axis, slice) in slices {
        if slice.is_full_range(shape[axis]) {
            continue;
        }
        // A reversed slice may end before index 0, which only a negative index can express.
        let [start, end] = match slice.step > 0 {
            true => [slice.start, slice.end],
            false => [slice.end - Dim::ONE, slice.start - Dim::ONE - shape[axis]],
        };
        let row = [start, end, axis.into(), Dim::constant(slice.step)];
        (columns.iter_mut().zip(row)).for_each(|(column, value)| column.push(value));
    }
    if columns[0].is_empty() {
        return id;
    }
    let [starts, ends, axes, steps] = columns.map(|column| builder.add_dim_vector(&column));
    builder.add_op("Slice", &[id, starts, ends, axes, steps])
}

/// `id` with the region `slices` replaced by `value`. The axes before `axis` are already sliced.
fn add_slice_assign(
    builder: &GraphBuilder,
    id: ValueId,
    shape: &[Dim],
    slices: &[AxisSlice],
    axis: usize,
    value: ValueId,
) -> ValueId {
    let Some(&slice) = slices.get(axis) else {
        return value;
    };
    let slice_axis = |slice| add_slice(builder, id, shape, [(axis, slice)]);
    let [before, after] = [
        AxisSlice::new(0, slice.start),
        AxisSlice::new(slice.end, shape[axis]),
    ]
    .map(|outer_slice| (outer_slice.start != outer_slice.end).then(|| slice_axis(outer_slice)));
    let updated_slice =
        add_slice_assign(builder, slice_axis(slice), shape, slices, axis + 1, value);
    let parts = [before, Some(updated_slice), after].into_iter().flatten();
    builder.concat(&Vec::from_iter(parts), axis)
}

impl OperationContext<'_> {
    pub(super) fn translate_base(&self, operation: &BaseOperationIr) -> OutputViews {
        use BaseOperationIr::*;
        let (builder, shape) = (self.builder, &self.traced.shape);
        let create_axis_attribute = |axis: usize| [("axis", axis.into())];
        let add_not_equal =
            |left, right| builder.add_op("Not", &[builder.add_op("Equal", &[left, right])]);
        match operation {
            Reshape(_) | Permute(_) | SwapDims(_) => unreachable!("these are views"),
            Empty(_) | Zeros(_) => self.fill_output(ScalarIr::Int(0)),
            Ones(_) => self.fill_output(ScalarIr::Int(1)),
            Cast(_) => self.cast_input(),
            Expand(_) => {
                let input_dims = self.inputs[0].shape.iter().rev();
                let mut dims = shape.clone();
                for (len, _) in (dims.iter_mut().rev().zip(input_dims))
                    .filter(|(len, input_dim)| *len == *input_dim)
                {
                    *len = Dim::ONE;
                }
                self.wrap_output(builder.add_op(
                    "Expand",
                    &[self.materialize_input(0), builder.add_dim_vector(&dims)],
                ))
            }
            RepeatDim(repeat) => {
                let (input_dim, output_dim) = (self.inputs[0].shape[repeat.dim], shape[repeat.dim]);
                let mut repeats = vec![Dim::ONE; shape.len()];
                repeats[repeat.dim] = match input_dim.is_constant() {
                    true => Dim {
                        batch_factor: output_dim.batch_factor / input_dim.offset,
                        offset: output_dim.offset / input_dim.offset,
                    },
                    false => repeat.times.into(),
                };
                self.wrap_output(builder.add_op(
                    "Tile",
                    &[self.materialize_input(0), builder.add_dim_vector(&repeats)],
                ))
            }
            Cat(cat) => {
                self.map_along_axis(cat.dim, |parts, axis| Ok([builder.concat(parts, axis)]))
            }
            Slice(_) => self.translate_slice(self.traced.slices.iter().copied().enumerate()),
            Flip(flip) => self.translate_slice(flip.axes.iter().map(|&axis| {
                let full_range = AxisSlice::new(0, shape[axis]);
                (
                    axis,
                    AxisSlice {
                        step: -1,
                        ..full_range
                    },
                )
            })),
            SliceAssign(_) => {
                let slices = &self.traced.slices;
                ensure!(
                    slices.iter().all(|slice| slice.step == 1),
                    "slice assignment has the steps {:?}; expected a step of 1 on each axis",
                    Vec::from_iter(slices.iter().map(|slice| slice.step))
                );
                self.wrap_output(add_slice_assign(
                    builder,
                    self.materialize_input(0),
                    shape,
                    slices,
                    0,
                    self.materialize_input(1),
                ))
            }
            Unfold(unfold) => self.translate_unfold(unfold),
            Select(select) => self.translate_gather("Gather", &create_axis_attribute(select.dim)),
            Gather(gather) => {
                self.translate_gather("GatherElements", &create_axis_attribute(gather.dim))
            }
            GatherNd(_) => self.translate_gather("GatherND", &[]),
            Scatter(scatter) => self.translate_scatter(
                "ScatterElements",
                self.cast_indices()?,
                scatter.update,
                &create_axis_attribute(scatter.dim),
            ),
            ScatterNd(scatter) => {
                self.translate_scatter("ScatterND", self.cast_indices()?, scatter.reduction, &[])
            }
            SelectAssign(scatter) => {
                let dims = (0..shape.len()).map(|axis| if axis == scatter.dim { -1 } else { 1 });
                let column = builder.add_op(
                    "Reshape",
                    &[self.cast_indices()?, builder.add_int_vector(dims)],
                );
                let indices = builder.add_op(
                    "Expand",
                    &[column, builder.add_dim_vector(&self.inputs[2].shape)],
                );
                self.translate_scatter(
                    "ScatterElements",
                    indices,
                    scatter.update,
                    &create_axis_attribute(scatter.dim),
                )
            }
            MaskWhere(_) => self.map_elementwise(|x| self.add_where(x[1], x[2], x[0])),
            MaskFill(fill) => {
                self.map_elementwise(|x| self.add_where(x[1], self.add_scalar(fill.value), x[0]))
            }
            Equal(_) => self.apply_elementwise_op("Equal"),
            EqualElem(equal) => self.apply_scalar_op("Equal", equal.rhs),
            NotEqual(_) => self.map_elementwise(|x| add_not_equal(x[0], x[1])),
            NotEqualElem(equal) => {
                self.map_elementwise(|x| add_not_equal(x[0], self.add_scalar(equal.rhs)))
            }
            All(_) => self.translate_all_or_any("ReduceMin", None),
            Any(_) => self.translate_all_or_any("ReduceMax", None),
            AllDim(all) => self.translate_all_or_any("ReduceMin", Some(all.axis)),
            AnyDim(any) => self.translate_all_or_any("ReduceMax", Some(any.axis)),
        }
    }

    fn translate_slice(&self, slices: impl Iterator<Item = (usize, AxisSlice)>) -> OutputViews {
        let (input, order) = self.align_inputs();
        let shape = scatter_by_order(&self.inputs[0].shape, &order);
        let slices = slices.map(|(axis, slice)| (order[axis], slice));
        Ok(self.wrap_outputs(&[add_slice(self.builder, input[0], &shape, slices)], order))
    }

    /// Gathers each window, then moves the axis within a window to the end.
    fn translate_unfold(&self, unfold: &UnfoldOpIr) -> OutputViews {
        let &UnfoldOpIr {
            dim, size, step, ..
        } = unfold;
        let (builder, dims) = (self.builder, [self.traced.shape[dim].to_constant()?, size]);
        let indices = (0..dims[0] * size).map(|index| (index / size * step + index % size) as i64);
        let indices = builder.add_constant(&TensorData::new(indices.collect(), dims), &dims);
        let windows = builder.add_node(
            "Gather",
            &[self.materialize_input(0), indices],
            &[("axis", dim.into())],
        );
        let mut order = create_identity_order(self.traced.shape.len());
        order[dim + 1..].rotate_left(1);
        Ok(self.wrap_outputs(&[windows], order))
    }

    /// The second input as int64, which every operator accepts for indices.
    fn cast_indices(&self) -> Result<ValueId> {
        (self.builder).cast(self.materialize_input(1), self.inputs[1].dtype, DType::I64)
    }

    pub(super) fn translate_gather(
        &self,
        op_type: &'static str,
        attributes: &[(&'static str, Attribute)],
    ) -> OutputViews {
        let inputs = [self.materialize_input(0), self.cast_indices()?];
        self.wrap_output(self.builder.add_node(op_type, &inputs, attributes))
    }

    fn translate_scatter(
        &self,
        op_type: &'static str,
        indices: ValueId,
        update: IndexingUpdateOp,
        attributes: &[(&'static str, Attribute)],
    ) -> OutputViews {
        let reduction = match update {
            IndexingUpdateOp::Assign => "none",
            IndexingUpdateOp::Add => "add",
            IndexingUpdateOp::Mul => "mul",
            IndexingUpdateOp::Min | IndexingUpdateOp::Max => return super::reject_operation(),
        };
        let attributes = [attributes, &[("reduction", reduction.into())]].concat();
        let inputs = [
            self.materialize_input(0),
            indices,
            self.materialize_input(2),
        ];
        self.wrap_output(self.builder.add_node(op_type, &inputs, &attributes))
    }

    /// `Where`, or its logical equivalent for booleans, which ONNX Runtime does not support.
    fn add_where(&self, mask: ValueId, if_true: ValueId, if_false: ValueId) -> ValueId {
        let builder = self.builder;
        if !self.dtype().is_bool() {
            return builder.add_op("Where", &[mask, if_true, if_false]);
        }
        let cases = [[mask, if_true], [builder.add_op("Not", &[mask]), if_false]];
        builder.add_op("Or", &cases.map(|case| builder.add_op("And", &case)))
    }
}
