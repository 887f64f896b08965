//! HMR's discriminator, which distinguishes predicted poses and shapes from those of motion capture.

use baton_kernels::{Affine, LinearPrecision};
use baton_models::{Builder, Init, Linear, Param, ParameterKind, Pass};
use baton_people::Skeleton;
use burn::tensor::Tensor;
use burn::tensor::activation::relu;

/// The number of features per joint.
const JOINT_FEATURE_COUNT: usize = 32;
/// The width of the network over all joints.
const HIDDEN_FEATURE_COUNT: usize = 1024;

/// Scores each joint but the root, the shape, and the full pose: 1 is real and 0 is fake.
pub struct Discriminator {
    /// The weights and biases of the 1x1 convolutions that all joints share.
    shared: [(Param<2>, Param<1>); 2],
    /// A separate last layer for each joint: `[joints, channels]` and `[joints, 1]`.
    per_joint: [Param<2>; 2],
    shape: [Linear; 3],
    full_pose: [Linear; 3],
    beta_count: usize,
}

fn create_mlp(builder: &mut Builder, prefix: &str, widths: [usize; 4]) -> [Linear; 3] {
    [(0, "fc1"), (1, "fc2"), (2, "out")].map(|(layer, name)| {
        let (inputs, outputs) = (widths[layer], widths[layer + 1]);
        Linear::with_init(
            builder.at(format!("{prefix}_{name}")),
            inputs,
            outputs,
            Init::xavier_uniform(inputs, outputs, 1.0),
            Some(Init::Constant(0.0)),
        )
    })
}

fn forward_mlp([first, second, last]: &[Linear; 3], pass: &Pass, x: Tensor<2>) -> Tensor<2> {
    let hidden = relu(second.forward(pass, relu(first.forward(pass, x))));
    last.forward(pass, hidden)
}

impl Discriminator {
    pub fn new(mut builder: Builder, skeleton: &Skeleton) -> Self {
        // The root is not scored.
        let (joint_count, beta_count) = (skeleton.joint_count() - 1, skeleton.beta_count);
        let zero_init = || Init::Constant(0.0);
        let shared = [("D_conv1", 9), ("D_conv2", JOINT_FEATURE_COUNT)].map(|(name, inputs)| {
            let weight = [(
                format!("{name}.weight"),
                Init::xavier_uniform(inputs, JOINT_FEATURE_COUNT, 1.0),
            )];
            (
                builder.declare_stacked_tensors(
                    weight,
                    [JOINT_FEATURE_COUNT, 1, 1, inputs],
                    ParameterKind::Trainable,
                ),
                builder.declare_tensor(
                    &format!("{name}.bias"),
                    [JOINT_FEATURE_COUNT],
                    ParameterKind::Trainable,
                    zero_init(),
                ),
            )
        });
        let list_joint_tensors = |name: &'static str, init: Init| {
            (0..joint_count).map(move |joint| (format!("pose_out.{joint}.{name}"), init.clone()))
        };
        Self {
            beta_count,
            shared,
            per_joint: [
                builder.declare_stacked_tensors(
                    list_joint_tensors("weight", Init::xavier_uniform(JOINT_FEATURE_COUNT, 1, 1.0)),
                    [1, JOINT_FEATURE_COUNT],
                    ParameterKind::Trainable,
                ),
                builder.declare_stacked_tensors(
                    list_joint_tensors("bias", zero_init()),
                    [1],
                    ParameterKind::Trainable,
                ),
            ],
            shape: create_mlp(&mut builder, "betas", [beta_count, 10, 5, 1]),
            full_pose: create_mlp(
                &mut builder,
                "D_alljoints",
                [
                    JOINT_FEATURE_COUNT * joint_count,
                    HIDDEN_FEATURE_COUNT,
                    HIDDEN_FEATURE_COUNT,
                    1,
                ],
            ),
        }
    }

    /// From `[rows, 9 * joints + betas]`, rotations and then betas, to `[rows, joints + 2]`.
    fn compute_scores(&self, pass: &Pass, bodies: Tensor<2>) -> Tensor<2> {
        let [row_count, len] = bodies.dims();
        let joint_count = (len - self.beta_count) / 9;
        let rotations = bodies.clone().narrow(1, 0, 9 * joint_count);
        let apply_convolution = |x: Tensor<2>, &(weight, bias)| {
            let layer = Affine {
                weight: pass
                    .get_autocast_weight(weight)
                    .reshape([JOINT_FEATURE_COUNT, x.dims()[1]]),
                bias: Some(pass.get_parameter(bias)),
            };
            relu(pass.ops.linear(x, layer, LinearPrecision::Fp32Output))
        };
        let features = (self.shared.iter())
            .fold(
                rotations.reshape([row_count * joint_count, 9]),
                apply_convolution,
            )
            .reshape([row_count, joint_count, JOINT_FEATURE_COUNT]);
        let [weights, biases] = self
            .per_joint
            .map(|param| pass.get_parameter(param).unsqueeze::<3>());
        let scores = vec![
            ((features.clone() * weights).sum_dim(2) + biases).flatten(1, 2),
            forward_mlp(
                &self.shape,
                pass,
                bodies.narrow(1, 9 * joint_count, self.beta_count),
            ),
            forward_mlp(
                &self.full_pose,
                pass,
                features.swap_dims(1, 2).flatten(1, 2),
            ),
        ];
        Tensor::cat(scores, 1)
    }

    /// `[batch, 2]`: each sample's least-squares loss for the model, then for the discriminator.
    /// `fake` and `real` are `[batch, any, 9 * joints + betas]`.
    ///
    /// The first gives gradients only to `fake` and the second only to the weights, so one backward
    /// pass replaces upstream's two.
    pub fn compute_losses(&self, pass: &Pass, fake: Tensor<3>, real: Tensor<3>) -> Tensor<2> {
        let [batch, fake_count, _] = fake.dims();
        let score_bodies = |bodies: Tensor<3>| {
            let count = bodies.dims()[1];
            let scores = self.compute_scores(pass, bodies.flatten(0, 1));
            let len = count * scores.dims()[1];
            scores.reshape([batch, len])
        };
        let generator_scores = pass.with_constant_weights(|| score_bodies(fake.clone()));
        let discriminator_scores =
            score_bodies(Tensor::cat(vec![fake.without_autodiff(), real], 1));
        let real_offset = generator_scores.dims()[1];
        let residuals = vec![
            discriminator_scores.clone().slice_dim(1, ..real_offset),
            discriminator_scores.slice_dim(1, real_offset..) - 1.0,
        ];
        let columns = vec![
            (generator_scores - 1.0).square().sum_dim(1),
            Tensor::cat(residuals, 1).square().sum_dim(1) / fake_count as f32,
        ];
        Tensor::cat(columns, 1)
    }
}
