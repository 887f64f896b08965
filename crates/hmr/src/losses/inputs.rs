//! The predictions and labels from which losses are computed.

use std::ops::Range;

use baton_config::Config;
use baton_kernels::{LabelColumns, Ops, PoseErrorInputs};
use baton_models::Pass;
use baton_people::LabelLayout;
use burn::tensor::Tensor;

use crate::camera::{BatchCamera, compute_focal_ratio};
use crate::heads::HeadOutput;
use crate::outputs::BodyModelOutput;
use crate::skinning::Skinning;

/// The errors of one hypothesis: 2D keypoints, 3D keypoints, root rotation, other rotations and betas.
pub const ERROR_COUNT: usize = 5;

/// The label rows of a batch.
pub struct Targets<'a> {
    /// `[batch, row length]`
    pub labels: Tensor<2>,
    pub layout: &'a LabelLayout,
}

impl Targets<'_> {
    pub fn get_columns(&self, columns: &Range<usize>) -> Tensor<2> {
        self.labels.clone().narrow(1, columns.start, columns.len())
    }

    /// Fills missing 3D keypoints from the pose and shape labels.
    pub fn with_posed_keypoints(self, skinning: &Skinning, ops: &Ops) -> Self {
        let (layout, batch_size) = (self.layout, self.labels.dims()[0]);
        let keypoint_count = layout.skeleton.keypoint_count();
        let labeled =
            (self.get_columns(&layout.keypoints_3d)).reshape([batch_size, keypoint_count, 4]);
        let confidence_sums = labeled.clone().narrow(2, 3, 1).sum_dim(1);
        let has_parameters =
            self.get_columns(&layout.has_pose) * self.get_columns(&layout.has_betas);
        let is_posed = (has_parameters.unsqueeze_dim::<3>(1))
            .mask_fill(confidence_sums.greater_elem(0.0), 0.0);
        let (rotations, betas) = (
            self.get_columns(&layout.rotations),
            self.get_columns(&layout.betas),
        );
        let points = skinning.compute_keypoints(ops, rotations, betas).reshape([
            batch_size,
            keypoint_count,
            3,
        ]);
        let confidences = points.clone().narrow(2, 0, 1).ones_like();
        // Unlabeled keypoints are zeros.
        let keypoints = labeled + Tensor::cat(vec![points, confidences], 2) * is_posed;
        let range = [0..batch_size, layout.keypoints_3d.clone()];
        Self {
            labels: self.labels.slice_assign(range, keypoints.flatten(1, 2)),
            layout,
        }
    }

    /// `[batch, hypotheses, ERROR_COUNT]`. A missing label has an error of 0.
    pub fn compute_errors(
        &self,
        config: &Config,
        ops: &Ops,
        output: &BodyModelOutput,
        translation: Tensor<2>,
    ) -> Tensor<3> {
        let (layout, [batch_size, hypothesis_count, _]) = (self.layout, output.betas.dims());
        // A ray's weight converts its error to crop sides, so one kernel serves both cameras.
        let (keypoints_2d, focal_ratio) = match config.has_full_image_camera() {
            true => (layout.keypoint_rays.start, 1.0),
            false => (layout.keypoints_2d.start, compute_focal_ratio(config)),
        };
        let inputs = PoseErrorInputs {
            labels: self.labels.clone(),
            columns: LabelColumns {
                keypoints_2d,
                keypoints_3d: layout.keypoints_3d.start,
                rotations: layout.rotations.start,
                has_pose: layout.has_pose.start,
                betas: layout.betas.start,
                has_betas: layout.has_betas.start,
            },
            pelvis_index: config.extra.pelvis_ind,
            focal_ratio,
        };
        let keypoint_dims = [
            batch_size * hypothesis_count,
            3 * layout.skeleton.keypoint_count(),
        ];
        let predictions = [
            output.keypoints_3d.clone().reshape(keypoint_dims),
            output.rotations.clone().flatten(0, 1),
            output.betas.clone().flatten(0, 1),
            translation,
        ];
        ops.compute_pose_errors(predictions, &inputs).reshape([
            batch_size,
            hypothesis_count,
            ERROR_COUNT,
        ])
    }
}

/// A batch's predictions and labels, as fp32 tensors on the device.
///
/// With the flow head, the predictions are those of the mode. 3D points are in meters, with x right,
/// y down and z forward. In 2D, the crop spans -0.5 to 0.5.
pub struct LossInputs<'a> {
    pub(crate) camera: &'a BatchCamera<'a>,
    pub(crate) skinning: &'a Skinning,
    pub(crate) pass: &'a Pass,
    pub(crate) targets: &'a Targets<'a>,
    pub(crate) head_output: &'a HeadOutput<'a>,
    /// `[batch, hypotheses, 6 * joints]`, before orthonormalization.
    pub(crate) poses_6d: Tensor<3>,
    /// All hypotheses in training, and the first chunk of them in evaluation.
    pub(crate) body_output: &'a BodyModelOutput,
    pub(crate) translation: Tensor<2>,
    /// The result of [`Targets::compute_errors`] for all hypotheses.
    pub(crate) errors: Tensor<3>,
}

impl LossInputs<'_> {
    /// The number of samples in this forward pass.
    pub fn batch_size(&self) -> usize {
        self.translation.dims()[0]
    }

    /// `[batch, joints, 3, 3]`: the predicted rotation matrices, the root's first.
    pub fn rotations(&self) -> Tensor<4> {
        (self.body_output.rotations.clone().narrow(1, 0, 1)).reshape(self.rotation_dims())
    }

    /// `[batch, betas]`: the predicted shape coefficients.
    pub fn betas(&self) -> Tensor<2> {
        self.body_output.betas.clone().narrow(1, 0, 1).flatten(1, 2)
    }

    /// `[batch, 3]`: the predicted position of the body model's origin in the frame of `MODEL.CAMERA`.
    pub fn translation(&self) -> Tensor<2> {
        self.translation.clone()
    }

    /// `[batch, keypoints, 3]`: the predicted keypoints, without the translation.
    pub fn keypoints_3d(&self) -> Tensor<3> {
        self.body_output
            .keypoints_3d
            .clone()
            .narrow(1, 0, 1)
            .flatten(0, 1)
    }

    /// `[batch, keypoints, 2]`: the predicted keypoints, projected into the crop.
    pub fn keypoints_2d(&self) -> Tensor<3> {
        self.camera.project(self.keypoints_3d(), self.translation())
    }

    /// `[batch, joints, 3, 3]`: the labeled rotations, or identities where [`has_pose`](Self::has_pose) is 0.
    pub fn target_rotations(&self) -> Tensor<4> {
        (self.targets.get_columns(&self.targets.layout.rotations)).reshape(self.rotation_dims())
    }

    /// `[batch, betas]`: the labeled shape, or zeros where [`has_betas`](Self::has_betas) is 0.
    pub fn target_betas(&self) -> Tensor<2> {
        self.targets.get_columns(&self.targets.layout.betas)
    }

    /// `[batch, keypoints, 4]`: the labeled (x, y, z, confidence), from the dataset's origin.
    pub fn target_keypoints_3d(&self) -> Tensor<3> {
        self.get_keypoint_labels(&self.targets.layout.keypoints_3d)
    }

    /// `[batch, keypoints, 3]`: the labeled (x, y, confidence). Confidence 0 means unlabeled.
    pub fn target_keypoints_2d(&self) -> Tensor<3> {
        self.get_keypoint_labels(&self.targets.layout.keypoints_2d)
    }

    /// `[batch, 1]`: 1 if the sample has a pose label, else 0.
    pub fn has_pose(&self) -> Tensor<2> {
        self.targets.get_columns(&self.targets.layout.has_pose)
    }

    /// `[batch, 1]`: 1 if the sample has a shape label, else 0.
    pub fn has_betas(&self) -> Tensor<2> {
        self.targets.get_columns(&self.targets.layout.has_betas)
    }

    fn rotation_dims(&self) -> [usize; 4] {
        [
            self.batch_size(),
            self.targets.layout.skeleton.joint_count(),
            3,
            3,
        ]
    }

    fn get_keypoint_labels(&self, columns: &Range<usize>) -> Tensor<3> {
        let keypoint_count = self.targets.layout.skeleton.keypoint_count();
        let dims = [
            self.batch_size(),
            keypoint_count,
            columns.len() / keypoint_count,
        ];
        self.targets.get_columns(columns).reshape(dims)
    }
}
