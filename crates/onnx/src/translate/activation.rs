//! Activation functions.

use std::f64::consts::SQRT_2;

use burn_ir::ActivationOperationIr;

use super::{OperationContext, OutputViews, reject_operation};
use crate::Attribute;
use crate::graph_builder::ValueId;

impl OperationContext<'_> {
    pub(super) fn translate_activation(&self, operation: &ActivationOperationIr) -> OutputViews {
        use ActivationOperationIr::*;
        let builder = self.builder;
        let add_softmax = |op_type, x: ValueId, axis: usize| {
            Ok([builder.add_node(op_type, &[x], &[("axis", axis.into())])])
        };
        let add_negation = |x: ValueId| builder.add_op("Neg", &[x]);
        match operation {
            Relu(_) => self.apply_elementwise_op("Relu"),
            PRelu(_) => self.apply_elementwise_op("PRelu"),
            Sigmoid(_) => self.apply_elementwise_op("Sigmoid"),
            LogSigmoid(_) => self.map_elementwise(|x| {
                add_negation(builder.add_op("Softplus", &[add_negation(x[0])]))
            }),
            LeakyRelu(parameters) => {
                let slope = [("alpha", Attribute::Float(parameters.rhs.elem()))];
                self.map_elementwise(|x| builder.add_node("LeakyRelu", x, &slope))
            }
            HardSigmoid(parameters) => {
                let coefficients = [("alpha", parameters.alpha), ("beta", parameters.beta)];
                let coefficients =
                    coefficients.map(|(name, value)| (name, Attribute::Float(value.elem())));
                self.map_elementwise(|x| builder.add_node("HardSigmoid", x, &coefficients))
            }
            // Runtimes fuse exactly this pattern into GELU.
            Gelu(_) => self.map_elementwise(|x| {
                let erf = builder.add_op(
                    "Erf",
                    &[builder.add_op("Div", &[x[0], self.add_float(SQRT_2)])],
                );
                let doubled = builder.add_op(
                    "Mul",
                    &[x[0], builder.add_op("Add", &[erf, self.add_float(1.0)])],
                );
                builder.add_op("Mul", &[doubled, self.add_float(0.5)])
            }),
            Softmax(parameters) => self.map_along_axis(parameters.axis, |x, axis| {
                add_softmax("Softmax", x[0], axis)
            }),
            LogSoftmax(parameters) => self.map_along_axis(parameters.axis, |x, axis| {
                add_softmax("LogSoftmax", x[0], axis)
            }),
            Softmin(parameters) => self.map_along_axis(parameters.axis, |x, axis| {
                add_softmax("Softmax", add_negation(x[0]), axis)
            }),
            ReluBackward(_) | GeluBackward(_) | SigmoidBackward(_) | LogSigmoidBackward(_) => {
                reject_operation()
            }
        }
    }
}
