//! The model's outputs: on the device for the losses, and on the host for metrics and visualizations.

use baton_body::{Body, PosedBody};
use baton_kernels::Ops;
use baton_people::Skeleton;
use burn::tensor::Tensor;
use glam::{Mat3, Vec3};

use crate::Hmr;
use crate::camera::BatchCamera;

/// The posed hypotheses of a batch, in the camera's axes and in meters.
pub struct BodyModelOutput {
    /// `[batch, hypotheses, 9 * joints]`: row-major matrices, the root first.
    pub rotations: Tensor<3>,
    /// `[batch, hypotheses, betas]`
    pub betas: Tensor<3>,
    /// `[batch, hypotheses, keypoints, 3]`, without the translation.
    pub keypoints_3d: Tensor<4>,
}

impl BodyModelOutput {
    /// `poses` is `[batch, hypotheses, 6 * joints]`. An image's hypotheses share its row of `betas`.
    pub fn new(task: &Hmr, ops: &Ops, poses: Tensor<3>, betas: Tensor<2>) -> Self {
        let ([batch, hypothesis_count, _], skeleton) = (poses.dims(), task.body.skeleton);
        let rotations = ops.convert_6d_rotations(poses.flatten(0, 1));
        let betas =
            betas
                .unsqueeze_dim::<3>(1)
                .expand([batch, hypothesis_count, skeleton.beta_count]);
        let keypoints =
            (task.skinning).compute_keypoints(ops, rotations.clone(), betas.clone().flatten(0, 1));
        Self {
            rotations: rotations.reshape([batch, hypothesis_count, 9 * skeleton.joint_count()]),
            betas,
            keypoints_3d: keypoints.reshape([
                batch,
                hypothesis_count,
                skeleton.keypoint_count(),
                3,
            ]),
        }
    }
}

/// A pose and a shape on the host.
#[derive(Clone, Copy)]
pub struct BodyParameters<'a> {
    /// Row-major.
    pub rotations: &'a [[f32; 9]],
    pub betas: &'a [f32],
}

impl<'a> BodyParameters<'a> {
    /// Returns the parameters at the start of `row`, and the rest of the row.
    pub fn split_row(row: &'a [f32], skeleton: &Skeleton) -> (Self, &'a [f32]) {
        let (rotations, rest) = row.split_at(9 * skeleton.joint_count());
        let (rotations, (betas, rest)) =
            (rotations.as_chunks().0, rest.split_at(skeleton.beta_count));
        (Self { rotations, betas }, rest)
    }

    pub fn iter_rotations(&self) -> impl Iterator<Item = Mat3> {
        (self.rotations.iter()).map(|rows| Mat3::from_cols_array(rows).transpose())
    }

    pub fn apply_to(&self, body: &Body) -> PosedBody {
        body.pose(&self.iter_rotations().collect::<Vec<_>>(), self.betas)
    }
}

/// One evaluated sample.
pub struct Prediction<'a> {
    /// The parameters of the first hypothesis, which is the flow's mode.
    pub parameters: BodyParameters<'a>,
    /// The position of the body model's origin.
    pub translation: Vec3,
    /// The projected keypoints of the first hypothesis.
    pub keypoints_2d: &'a [[f32; 2]],
    /// Each hypothesis's keypoints, without the translation.
    pub hypotheses: Vec<&'a [[f32; 3]]>,
}

impl<'a> Prediction<'a> {
    /// The columns of each sample's prediction row. `keypoints_3d` is `[batch, hypotheses, keypoints, 3]`.
    pub fn create_columns(
        first_chunk: BodyModelOutput,
        translation: Tensor<2>,
        keypoints_3d: Tensor<4>,
        camera: &BatchCamera,
    ) -> Vec<Tensor<2>> {
        let keypoints_2d = camera.project(
            first_chunk.keypoints_3d.narrow(1, 0, 1).flatten(0, 1),
            translation.clone(),
        );
        vec![
            first_chunk.rotations.narrow(1, 0, 1).flatten(1, 2),
            first_chunk.betas.narrow(1, 0, 1).flatten(1, 2),
            translation,
            keypoints_2d.flatten(1, 2),
            keypoints_3d.flatten(1, 3),
        ]
    }

    /// Reads a row of [`create_columns`](Self::create_columns).
    pub fn from_row(row: &'a [f32], skeleton: &Skeleton) -> Self {
        let (parameters, rest) = BodyParameters::split_row(row, skeleton);
        let (keypoints_2d, keypoints_3d) = rest[3..].split_at(2 * skeleton.keypoint_count());
        Self {
            parameters,
            translation: Vec3::from_slice(rest),
            keypoints_2d: keypoints_2d.as_chunks().0,
            hypotheses: keypoints_3d
                .as_chunks()
                .0
                .chunks(skeleton.keypoint_count())
                .collect(),
        }
    }
}
