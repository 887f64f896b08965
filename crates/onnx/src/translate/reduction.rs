//! Reductions and sorting.

use anyhow::Result;
use burn::tensor::{BoolStore, DType};
use burn_ir::{NumericOperationIr, ScalarIr};

use super::{OperationContext, OutputViews, reject_operation};
use crate::dimension::Dim;
use crate::graph_builder::{ValueId, ValueSource};
use crate::view::{View, create_identity_order};

impl OperationContext<'_> {
    pub(super) fn translate_reduction(&self, operation: &NumericOperationIr) -> OutputViews {
        use NumericOperationIr::*;
        let builder = self.builder;
        let apply_reduction = |op_type, axes| {
            self.reduce_over_axes(axes, |x, axes| Ok(self.add_reduction(op_type, x, axes)))
        };
        let reduce_max_abs = |axes| {
            self.reduce_over_axes(axes, |x, axes| {
                Ok(self.add_reduction("ReduceMax", builder.add_op("Abs", &[x]), axes))
            })
        };
        match operation {
            Sum(_) => apply_reduction("ReduceSum", None),
            Mean(_) => apply_reduction("ReduceMean", None),
            Prod(_) => apply_reduction("ReduceProd", None),
            Max(_) => apply_reduction("ReduceMax", None),
            Min(_) => apply_reduction("ReduceMin", None),
            MaxAbs(_) => reduce_max_abs(None),
            SumDims(sum) => apply_reduction("ReduceSum", Some(sum.axes.clone())),
            SumDim(sum) => apply_reduction("ReduceSum", Some(vec![sum.axis])),
            MeanDim(mean) => apply_reduction("ReduceMean", Some(vec![mean.axis])),
            ProdDim(product) => apply_reduction("ReduceProd", Some(vec![product.axis])),
            MaxDim(max) => apply_reduction("ReduceMax", Some(vec![max.axis])),
            MinDim(min) => apply_reduction("ReduceMin", Some(vec![min.axis])),
            MaxAbsDim(max) => reduce_max_abs(Some(vec![max.axis])),
            ArgMax(max) => self.map_along_axis(max.axis, |x, axis| {
                Ok([self.add_arg_reduction("ArgMax", x, axis, 0)?])
            }),
            ArgMin(min) => self.map_along_axis(min.axis, |x, axis| {
                Ok([self.add_arg_reduction("ArgMin", x, axis, 0)?])
            }),
            MaxDimWithIndices(max) => {
                self.translate_extremum_with_indices(["ReduceMax", "ArgMax"], max.dim)
            }
            MinDimWithIndices(min) => {
                self.translate_extremum_with_indices(["ReduceMin", "ArgMin"], min.dim)
            }
            TopK(top) => self.translate_top_k(top.axis, true, [false]),
            ArgTopK(top) => self.translate_top_k(top.axis, true, [true]),
            TopKWithIndices(top) => self.translate_top_k(top.dim, true, [false, true]),
            Sort(sort) => self.translate_top_k(sort.dim, sort.descending, [false]),
            ArgSort(sort) => self.translate_top_k(sort.dim, sort.descending, [true]),
            SortWithIndices(sort) => self.translate_top_k(sort.dim, sort.descending, [false, true]),
            CumSum(sum) => self.map_along_axis(sum.axis, |x, axis| {
                let axis = builder.add_scalar(ScalarIr::Int(axis as i64), DType::I64);
                Ok([builder.add_op("CumSum", &[x[0], axis])])
            }),
            _ => reject_operation(),
        }
    }

    /// `all` or `any`, as the minimum or maximum of the input cast to 0 and 1.
    pub(super) fn translate_all_or_any(
        &self,
        op_type: &'static str,
        axis: Option<usize>,
    ) -> OutputViews {
        let (builder, bool_dtype) = (self.builder, DType::Bool(BoolStore::Native));
        self.reduce_over_axes(axis.map(|axis| vec![axis]), |x, axes| {
            let counts = builder.cast(
                builder.cast(x, self.dtype(), bool_dtype)?,
                bool_dtype,
                DType::I32,
            )?;
            builder.cast(
                self.add_reduction(op_type, counts, axes),
                DType::I32,
                bool_dtype,
            )
        })
    }

    /// A reduction that keeps each of `axes` with length 1, or a full reduction if `axes` is `None`.
    fn reduce_over_axes(
        &self,
        axes: Option<Vec<usize>>,
        add_nodes: impl FnOnce(ValueId, &[usize]) -> Result<ValueId>,
    ) -> OutputViews {
        let (input, order) = self.align_inputs();
        let Some(axes) = axes else {
            let scalar = add_nodes(input[0], &create_identity_order(order.len()))?;
            let view = View::contiguous(scalar, self.output_dtype(0), &vec![Dim::ONE; order.len()]);
            return Ok(vec![view.reshape(self.builder, &self.traced.shape)]);
        };
        let axes = Vec::from_iter(axes.iter().map(|&axis| order[axis]));
        Ok(self.wrap_outputs(&[add_nodes(input[0], &axes)?], order))
    }

    fn add_reduction(&self, op_type: &'static str, x: ValueId, axes: &[usize]) -> ValueId {
        let builder = self.builder;
        match op_type {
            _ if axes.is_empty() => x,
            "ReduceSum" => builder.add_op(
                op_type,
                &[
                    x,
                    builder.add_int_vector(axes.iter().map(|&axis| axis as i64)),
                ],
            ),
            _ => builder.add_node(op_type, &[x], &[("axes", axes.into())]),
        }
    }

    /// ArgMax or ArgMin, in the dtype of the output with the index `output`.
    fn add_arg_reduction(
        &self,
        op_type: &'static str,
        x: &[ValueId],
        axis: usize,
        output: usize,
    ) -> Result<ValueId> {
        let index = self.builder.add_node(op_type, x, &[("axis", axis.into())]);
        self.builder
            .cast(index, DType::I64, self.output_dtype(output))
    }

    fn translate_extremum_with_indices(
        &self,
        [value, index]: [&'static str; 2],
        axis: usize,
    ) -> OutputViews {
        self.map_along_axis(axis, |x, axis| {
            let index = self.add_arg_reduction(index, x, axis, 1)?;
            Ok([self.add_reduction(value, x[0], &[axis]), index])
        })
    }

    /// Top-k or sort. `is_index_output` selects indices or values for each output.
    fn translate_top_k<const N: usize>(
        &self,
        axis: usize,
        descending: bool,
        is_index_output: [bool; N],
    ) -> OutputViews {
        let (builder, count) = (
            self.builder,
            self.builder.add_dim_vector(&[self.traced.shape[axis]]),
        );
        self.map_along_axis(axis, |x, axis| {
            let largest = usize::from(descending);
            let attributes = [("axis", axis.into()), ("largest", largest.into())];
            let values = builder.add_node("TopK", &[x[0], count], &attributes);
            let mut outputs = [values; N];
            for output in (0..N).filter(|&output| is_index_output[output]) {
                let top_indices = builder.add_value(ValueSource::SecondOutput(values));
                outputs[output] =
                    builder.cast(top_indices, DType::I64, self.output_dtype(output))?;
            }
            Ok(outputs)
        })
    }
}
