//! The flow's additive coupling: half of the values and the image features predict a shift of the other half.

use baton_kernels::{Affine, LinearPrecision, RowBatchNormOptions};
use baton_models::{BatchNorm, Builder, Init, Linear, Param, ParameterKind, Pass};
use burn::tensor::Tensor;

/// The sizes of a coupling's network.
#[derive(Clone, Copy)]
pub struct CouplingSizes {
    /// Half of the flow's values.
    pub half: usize,
    pub context: usize,
    pub hidden: usize,
    pub blocks: usize,
}

struct Block {
    norms: [BatchNorm; 2],
    linears: [Linear; 2],
}

pub struct Coupling {
    /// 0 if the values at even indices pass unchanged, 1 if those at odd indices do.
    identity_parity: usize,
    sizes: CouplingSizes,
    /// The first layer, whose inputs are the unchanged values and then the context.
    initial_layer: (Param<2>, Param<1>),
    blocks: Vec<Block>,
    final_layer: Linear,
}

/// A coupling for one batch of images. The context's contribution to the first layer is computed once,
/// for all of an image's hypotheses and for every evaluation of the flow.
pub struct ConditionedCoupling<'a> {
    coupling: &'a Coupling,
    /// `[hidden, half]`
    weight: Tensor<2>,
    /// `[batch, 1, hidden]`
    context: Tensor<3>,
}

/// The masks that differ between the evaluations of the flow within a training step.
pub struct CouplingMasks {
    /// `[rows, 1]`: 1 for the rows that count in the batch statistics. Without it all do.
    pub mask: Option<Tensor<2>>,
    /// `[rows, blocks * hidden]`: the scaled dropout mask.
    pub dropout: Option<Tensor<2>>,
}

impl Coupling {
    pub fn new(mut builder: Builder, identity_parity: usize, sizes: CouplingSizes) -> Self {
        let CouplingSizes { half, hidden, .. } = sizes;
        // Only upstream reads these.
        for (name, parity) in [
            ("identity_features", identity_parity),
            ("transform_features", 1 - identity_parity),
        ] {
            let indices = (0..half).map(|pair| (2 * pair + parity) as f32).collect();
            builder.declare_tensor(name, [half], ParameterKind::Frozen, Init::Values(indices));
        }
        let mut net = builder.at("transform_net");
        let input_count = half + sizes.context;
        let init = Init::Uniform((input_count as f32).sqrt().recip());
        let create_uniform_linear = |builder: Builder, outputs, bound| {
            Linear::with_init(
                builder,
                hidden,
                outputs,
                Init::Uniform(bound),
                Some(Init::Uniform(bound)),
            )
        };
        let create_block = |mut builder: Builder| Block {
            norms: [0, 1].map(|index| {
                BatchNorm::new(builder.at(format!("batch_norm_layers.{index}")), hidden)
            }),
            linears: [
                Linear::new(builder.at("linear_layers.0"), hidden, hidden),
                create_uniform_linear(builder.at("linear_layers.1"), hidden, 1e-3),
            ],
        };
        Self {
            identity_parity,
            sizes,
            initial_layer: (
                net.declare_tensor(
                    "initial_layer.weight",
                    [hidden, input_count],
                    ParameterKind::Trainable,
                    init.clone(),
                ),
                net.declare_tensor(
                    "initial_layer.bias",
                    [hidden],
                    ParameterKind::Trainable,
                    init,
                ),
            ),
            blocks: (0..sizes.blocks)
                .map(|index| create_block(net.at(format!("blocks.{index}"))))
                .collect(),
            final_layer: create_uniform_linear(
                net.at("final_layer"),
                half,
                0.01 / (hidden as f32).sqrt(),
            ),
        }
    }

    /// `features` is `[batch, context]`.
    pub fn condition_on_features(
        &self,
        pass: &Pass,
        features: Tensor<2>,
    ) -> ConditionedCoupling<'_> {
        let (weight, half) = (pass.get_parameter(self.initial_layer.0), self.sizes.half);
        let layer = Affine {
            weight: weight.clone().narrow(1, half, self.sizes.context),
            bias: Some(pass.get_parameter(self.initial_layer.1)),
        };
        ConditionedCoupling {
            coupling: self,
            weight: weight.narrow(1, 0, half),
            context: pass
                .ops
                .linear(features, layer, LinearPrecision::Fp32)
                .unsqueeze_dim(1),
        }
    }
}

impl ConditionedCoupling<'_> {
    /// Applies the coupling, or its inverse, to `x`, `[rows, 2 * half]` with each image's rows contiguous.
    pub fn apply(
        &self,
        pass: &Pass,
        x: Tensor<2>,
        masks: &CouplingMasks,
        is_inverse: bool,
    ) -> Tensor<2> {
        let (identity_parity, [rows, len]) = (self.coupling.identity_parity, x.dims());
        let pairs = x.reshape([rows, len / 2, 2]);
        let mut halves = [0, 1].map(|parity| pairs.clone().narrow(2, parity, 1));
        let shift = self
            .compute_shift(pass, halves[identity_parity].clone().flatten(1, 2), masks)
            .unsqueeze_dim(2);
        halves[1 - identity_parity].inplace(|half| {
            if is_inverse {
                half - shift
            } else {
                half + shift
            }
        });
        Tensor::cat(halves.into(), 2).reshape([rows, len])
    }

    fn compute_shift(
        &self,
        pass: &Pass,
        identity_half: Tensor<2>,
        masks: &CouplingMasks,
    ) -> Tensor<2> {
        let (rows, [batch, _, hidden]) = (identity_half.dims()[0], self.context.dims());
        let layer = Affine {
            weight: self.weight.clone(),
            bias: None,
        };
        let projected = pass.ops.linear(identity_half, layer, LinearPrecision::Fp32);
        let mut x = (projected.reshape([batch, rows / batch, hidden]) + self.context.clone())
            .reshape([rows, hidden]);
        let apply_activation = |norm: &BatchNorm, x, dropout| {
            let options = RowBatchNormOptions {
                row_mask: masks.mask.clone(),
                relu: true,
                dropout,
            };
            norm.forward_with_options(pass, x, options)
        };
        for (index, Block { norms, linears }) in self.coupling.blocks.iter().enumerate() {
            let dropout =
                (masks.dropout.clone()).map(|mask| mask.narrow(1, index * hidden, hidden));
            let branch =
                linears[0].forward_fp32(pass, apply_activation(&norms[0], x.clone(), None));
            let branch = apply_activation(&norms[1], branch, dropout);
            x = x + linears[1].forward_fp32(pass, branch);
        }
        self.coupling.final_layer.forward_fp32(pass, x)
    }
}
