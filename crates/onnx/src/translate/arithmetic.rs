//! Element-wise arithmetic and logic, and matrix multiplication.

use std::f64::consts::PI;

use burn_ir::{
    BoolOperationIr, FloatOperationIr, IntOperationIr, NumericOperationIr, PadModeIr, PadOpIr,
};

use super::{OperationContext, OutputViews, reject_operation};
use crate::graph_builder::ValueId;
use crate::view::scatter_by_order;

impl OperationContext<'_> {
    pub(super) fn translate_numeric(&self, operation: &NumericOperationIr) -> OutputViews {
        use NumericOperationIr::*;
        let builder = self.builder;
        match operation {
            Full(full) => self.fill_output(full.value),
            Abs(_) => self.apply_elementwise_op("Abs"),
            Neg(_) => self.apply_elementwise_op("Neg"),
            Sign(_) => self.apply_elementwise_op("Sign"),
            Add(_) => self.apply_elementwise_op("Add"),
            Sub(_) => self.apply_elementwise_op("Sub"),
            Mul(_) => self.apply_elementwise_op("Mul"),
            Div(_) => self.apply_elementwise_op("Div"),
            Powi(_) => self.apply_elementwise_op("Pow"),
            Greater(_) => self.apply_elementwise_op("Greater"),
            GreaterEqual(_) => self.apply_elementwise_op("GreaterOrEqual"),
            Lower(_) => self.apply_elementwise_op("Less"),
            LowerEqual(_) => self.apply_elementwise_op("LessOrEqual"),
            AddScalar(operation) => self.apply_scalar_op("Add", operation.rhs),
            SubScalar(operation) => self.apply_scalar_op("Sub", operation.rhs),
            MulScalar(operation) => self.apply_scalar_op("Mul", operation.rhs),
            DivScalar(operation) => self.apply_scalar_op("Div", operation.rhs),
            PowiScalar(operation) => self.apply_scalar_op("Pow", operation.rhs),
            GreaterElem(operation) => self.apply_scalar_op("Greater", operation.rhs),
            GreaterEqualElem(operation) => self.apply_scalar_op("GreaterOrEqual", operation.rhs),
            LowerElem(operation) => self.apply_scalar_op("Less", operation.rhs),
            LowerEqualElem(operation) => self.apply_scalar_op("LessOrEqual", operation.rhs),
            ClampMin(operation) => self.apply_scalar_op("Max", operation.rhs),
            ClampMax(operation) => self.apply_scalar_op("Min", operation.rhs),
            Clamp(clamp) => {
                let [min, max] = [clamp.min, clamp.max].map(|bound| self.add_scalar(bound));
                self.map_elementwise(|x| builder.add_op("Clip", &[x[0], min, max]))
            }
            Rem(_) => self.map_elementwise(|x| self.add_remainder(x[0], x[1])),
            RemScalar(operation) => {
                self.map_elementwise(|x| self.add_remainder(x[0], self.add_scalar(operation.rhs)))
            }
            Pad(pad) => self.translate_pad(pad),
            other => self.translate_reduction(other),
        }
    }

    pub(super) fn translate_float(&self, operation: &FloatOperationIr) -> OutputViews {
        use FloatOperationIr::*;
        let builder = self.builder;
        match operation {
            Exp(_) => self.apply_elementwise_op("Exp"),
            Log(_) => self.apply_elementwise_op("Log"),
            Erf(_) => self.apply_elementwise_op("Erf"),
            Sqrt(_) => self.apply_elementwise_op("Sqrt"),
            Recip(_) => self.apply_elementwise_op("Reciprocal"),
            Cos(_) => self.apply_elementwise_op("Cos"),
            Sin(_) => self.apply_elementwise_op("Sin"),
            Tan(_) => self.apply_elementwise_op("Tan"),
            Cosh(_) => self.apply_elementwise_op("Cosh"),
            Sinh(_) => self.apply_elementwise_op("Sinh"),
            Tanh(_) => self.apply_elementwise_op("Tanh"),
            ArcCos(_) => self.apply_elementwise_op("Acos"),
            ArcSin(_) => self.apply_elementwise_op("Asin"),
            ArcTan(_) => self.apply_elementwise_op("Atan"),
            ArcCosh(_) => self.apply_elementwise_op("Acosh"),
            ArcSinh(_) => self.apply_elementwise_op("Asinh"),
            ArcTanh(_) => self.apply_elementwise_op("Atanh"),
            Round(_) => self.apply_elementwise_op("Round"),
            Floor(_) => self.apply_elementwise_op("Floor"),
            Ceil(_) => self.apply_elementwise_op("Ceil"),
            IsNan(_) => self.apply_elementwise_op("IsNaN"),
            IsInf(_) => self.apply_elementwise_op("IsInf"),
            Powf(_) => self.apply_elementwise_op("Pow"),
            PowfScalar(operation) => self.apply_scalar_op("Pow", operation.rhs),
            IntoInt(_) => self.cast_input(),
            Log1p(_) => self.map_elementwise(|x| {
                builder.add_op(
                    "Log",
                    &[builder.add_op("Add", &[x[0], self.add_float(1.0)])],
                )
            }),
            Trunc(_) => self.map_elementwise(|x| {
                let magnitude = builder.add_op("Floor", &[builder.add_op("Abs", x)]);
                builder.add_op("Mul", &[magnitude, builder.add_op("Sign", x)])
            }),
            Hypot(_) => self.map_elementwise(|x| {
                let squares = [x[0], x[1]].map(|side| builder.add_op("Mul", &[side, side]));
                builder.add_op("Sqrt", &[builder.add_op("Add", &squares)])
            }),
            ArcTan2(_) => self.map_elementwise(|x| self.add_atan2(x[0], x[1])),
            Matmul(_) => self.wrap_output(self.add_matmul()),
            Cross(cross) => self.map_along_axis(cross.dim, |x, axis| {
                let add_roll = |x, shift: i64| {
                    let indices = builder.add_int_vector((shift..shift + 3).map(|index| index % 3));
                    builder.add_node("Gather", &[x, indices], &[("axis", axis.into())])
                };
                let terms = [1, 2].map(|shift| {
                    builder.add_op("Mul", &[add_roll(x[0], shift), add_roll(x[1], 3 - shift)])
                });
                Ok([builder.add_op("Sub", &terms)])
            }),
            GridSample2d(sample) => self.translate_grid_sample(&sample.options),
            Random(_) | Quantize(_) | Dequantize(_) => reject_operation(),
        }
    }

    pub(super) fn translate_int(&self, operation: &IntOperationIr) -> OutputViews {
        match operation {
            IntOperationIr::IntoFloat(_) => self.cast_input(),
            IntOperationIr::Matmul(_) => self.wrap_output(self.add_matmul()),
            // The bitwise operations came with a later operator set.
            _ => reject_operation(),
        }
    }

    pub(super) fn translate_logic(&self, operation: &BoolOperationIr) -> OutputViews {
        match operation {
            BoolOperationIr::IntoFloat(_) | BoolOperationIr::IntoInt(_) => self.cast_input(),
            BoolOperationIr::Not(_) => self.apply_elementwise_op("Not"),
            BoolOperationIr::And(_) => self.apply_elementwise_op("And"),
            BoolOperationIr::Or(_) => self.apply_elementwise_op("Or"),
            BoolOperationIr::Xor(_) => self.apply_elementwise_op("Xor"),
        }
    }

    /// The matmul of the first two inputs. Gemm with `transB` keeps a linear layer's weight in
    /// PyTorch's layout.
    pub(super) fn add_matmul(&self) -> ValueId {
        let (builder, right) = (self.builder, &self.inputs[1]);
        if self.traced.shape.len() == 2
            && right.dtype.is_float()
            && builder.get_constant_dims(right.id).is_some()
        {
            let inputs = [
                self.materialize_input(0),
                right.swap_axes(0, 1).materialize(builder),
            ];
            return builder.add_node("Gemm", &inputs, &[("transB", 1.into())]);
        }
        builder.add_op(
            "MatMul",
            &[self.materialize_input(0), self.materialize_input(1)],
        )
    }

    /// The remainder with the sign of the divisor, which Mod gives for integers only.
    fn add_remainder(&self, x: ValueId, divisor: ValueId) -> ValueId {
        let builder = self.builder;
        if !self.dtype().is_float() {
            return builder.add_op("Mod", &[x, divisor]);
        }
        let quotient = builder.add_op("Floor", &[builder.add_op("Div", &[x, divisor])]);
        builder.add_op("Sub", &[x, builder.add_op("Mul", &[quotient, divisor])])
    }

    /// `atan2(y, x)`, which is 0 at the origin.
    fn add_atan2(&self, y: ValueId, x: ValueId) -> ValueId {
        let (builder, zero) = (self.builder, self.add_float(0.0));
        let select_if_negative = |x, if_true, if_false| {
            builder.add_op(
                "Where",
                &[builder.add_op("Less", &[x, zero]), if_true, if_false],
            )
        };
        let slope = builder.add_op("Div", &[y, builder.add_op("Abs", &[x])]);
        let slope = builder.add_op("Where", &[builder.add_op("Equal", &[y, zero]), zero, slope]);
        let right_half_angle = builder.add_op("Atan", &[slope]);
        let signed_pi = select_if_negative(y, self.add_float(-PI), self.add_float(PI));
        select_if_negative(
            x,
            builder.add_op("Sub", &[signed_pi, right_half_angle]),
            right_half_angle,
        )
    }

    fn translate_pad(&self, pad: &PadOpIr) -> OutputViews {
        let (mut inputs, order) = self.align_inputs();
        let padding = scatter_by_order(&pad.padding, &order);
        let (before, after): (Vec<_>, Vec<_>) = padding.into_iter().unzip();
        let pads = before.into_iter().chain(after).map(|len| len as i64);
        inputs.push(self.builder.add_int_vector(pads));
        let mode = match pad.mode {
            PadModeIr::Constant(value) => {
                inputs.push(self.add_scalar(value));
                "constant"
            }
            PadModeIr::Reflect => "reflect",
            PadModeIr::Edge => "edge",
        };
        let padded = self
            .builder
            .add_node("Pad", &inputs, &[("mode", mode.into())]);
        Ok(self.wrap_outputs(&[padded], order))
    }
}
