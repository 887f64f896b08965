//! One row of a batch's labels, in the coordinates of the crop.

use std::borrow::Cow;
use std::ops::Range;

use baton_config::{Config, DatasetEntry, Gender};
use glam::{Mat3, Quat, Vec3};

use crate::{BODY, Person, Skeleton};

/// The gender of each value of [`LabelLayout::gender`].
const GENDERS: [Option<Gender>; 4] = [
    None,
    Some(Gender::Neutral),
    Some(Gender::Male),
    Some(Gender::Female),
];

/// Which columns of a row hold each field of [`Labels`].
#[derive(Clone, Debug, PartialEq)]
pub struct LabelLayout {
    /// The skeleton that determines the field sizes.
    pub skeleton: &'static Skeleton,
    /// `[keypoints, 3]`
    pub keypoints_2d: Range<usize>,
    /// `[keypoints, 4]`
    pub keypoints_3d: Range<usize>,
    /// `[joints, 3, 3]`
    pub rotations: Range<usize>,
    /// `[betas]`
    pub betas: Range<usize>,
    /// `[1]`
    pub has_pose: Range<usize>,
    /// `[1]`
    pub has_betas: Range<usize>,
    /// `[1]`
    pub expansion: Range<usize>,
    /// `[1]`. Zero for training.
    pub gender: Range<usize>,
    /// `[1 + 24 * 9 + 10]` if a validation set's `PROTOCOL` has SMPL's parameters as labels, otherwise
    /// empty: 1 if the sample has them, then its rotations and betas. Zeros for training.
    pub smpl_parameters: Range<usize>,
    /// `[3]`
    pub box_conditioning: Range<usize>,
    /// `[2, 2]`
    pub focal_matrix: Range<usize>,
    /// `[keypoints, 3]`
    pub keypoint_rays: Range<usize>,
    /// `[3]`
    pub translation: Range<usize>,
    /// `[1]`
    pub has_translation: Range<usize>,
    /// `[mocap_sample_count, (joints - 1) * 9 + betas]`, which ends the row: motion capture poses, as row-major
    /// matrices without the root, each followed by its betas. Zeros for evaluation.
    pub mocap: Range<usize>,
    /// The number of motion capture poses in a row, which is 0 without a discriminator.
    pub mocap_sample_count: usize,
}

/// The labels in a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Labels<'a> {
    /// (x, y, confidence). The crop spans -0.5 to 0.5, and points outside keep their confidence.
    pub keypoints_2d: &'a [[f32; 3]],
    /// (x, y, z, confidence) in meters.
    pub keypoints_3d: &'a [[f32; 4]],
    /// Row-major rotation matrices, root first. Identities when there is no pose.
    pub rotations: &'a [[f32; 9]],
    /// Shape values. Zeros when there are none.
    pub betas: &'a [f32],
    /// 1 if `rotations` is a label, else 0.
    pub has_pose: f32,
    /// 1 if `betas` is a label, else 0.
    pub has_betas: f32,
    /// The crop's side over the longer side of the dataset's box, in which PCK is measured.
    pub expansion: f32,
    /// The body model that the pose and shape are for, if the dataset states it.
    pub gender: Option<Gender>,
    /// SMPL's rotations and betas, whichever body model is trained. See [`LabelLayout::smpl_parameters`].
    pub smpl_parameters: Option<&'a [f32]>,
    /// The ray through the crop's center as (x / z, y / z), and the crop's side over the focal length.
    pub box_conditioning: [f32; 3],
    /// The symmetric matrix from a ray minus that of the center to a position in the crop.
    pub focal_matrix: [f32; 4],
    /// `keypoints_2d` as rays. The third value is the confidence times the focal length in crop sides.
    pub keypoint_rays: &'a [[f32; 3]],
    /// [`Person::translation`](crate::Person::translation) in the crop's axes. As it rotates about the
    /// camera and `rotations` about the root joint, they match only in a crop that is not rotated.
    pub translation: Option<Vec3>,
}

impl LabelLayout {
    /// The layout of both splits of `config`, whose body model has `skeleton`.
    pub fn from_config(config: &Config, skeleton: &'static Skeleton) -> Self {
        let is_adversarial =
            config.datasets.mocap.is_some() && config.loss_weights.adversarial > 0.0;
        let mocap_sample_count = usize::from(is_adversarial) * config.train.num_train_samples;
        let has_smpl_labels = (config.datasets.val.iter()).any(DatasetEntry::has_smpl_labels);
        Self::allocate(skeleton, mocap_sample_count, has_smpl_labels)
    }

    /// A layout that ends in `mocap_sample_count` motion capture poses.
    pub fn new(skeleton: &'static Skeleton, mocap_sample_count: usize) -> Self {
        Self::allocate(skeleton, mocap_sample_count, false)
    }

    fn allocate(
        skeleton: &'static Skeleton,
        mocap_sample_count: usize,
        has_smpl_labels: bool,
    ) -> Self {
        let mut end = 0;
        let mut allocate_columns = |len: usize| {
            end += len;
            end - len..end
        };
        Self {
            skeleton,
            keypoints_2d: allocate_columns(3 * skeleton.keypoint_count()),
            keypoints_3d: allocate_columns(4 * skeleton.keypoint_count()),
            rotations: allocate_columns(9 * skeleton.joint_count()),
            betas: allocate_columns(skeleton.beta_count),
            has_pose: allocate_columns(1),
            has_betas: allocate_columns(1),
            expansion: allocate_columns(1),
            gender: allocate_columns(1),
            smpl_parameters: allocate_columns(
                usize::from(has_smpl_labels) * (1 + 9 * BODY.joint_count() + BODY.beta_count),
            ),
            box_conditioning: allocate_columns(3),
            focal_matrix: allocate_columns(4),
            keypoint_rays: allocate_columns(3 * skeleton.keypoint_count()),
            translation: allocate_columns(3),
            has_translation: allocate_columns(1),
            mocap: allocate_columns(
                mocap_sample_count * (skeleton.pose_feature_count() + skeleton.beta_count),
            ),
            mocap_sample_count,
        }
    }

    /// The number of values in a row.
    pub fn row_len(&self) -> usize {
        self.mocap.end
    }

    /// The labels in `row`.
    pub fn view<'a>(&self, row: &'a [f32]) -> Labels<'a> {
        Labels {
            keypoints_2d: row[self.keypoints_2d.clone()].as_chunks().0,
            keypoints_3d: row[self.keypoints_3d.clone()].as_chunks().0,
            rotations: row[self.rotations.clone()].as_chunks().0,
            betas: &row[self.betas.clone()],
            has_pose: row[self.has_pose.start],
            has_betas: row[self.has_betas.start],
            expansion: row[self.expansion.start],
            box_conditioning: row[self.box_conditioning.clone()].as_chunks().0[0],
            focal_matrix: row[self.focal_matrix.clone()].as_chunks().0[0],
            keypoint_rays: row[self.keypoint_rays.clone()].as_chunks().0,
            translation: (row[self.has_translation.start] > 0.0)
                .then(|| Vec3::from_slice(&row[self.translation.clone()])),
            gender: GENDERS[row[self.gender.start] as usize],
            smpl_parameters: row[self.smpl_parameters.clone()].strip_prefix(&[1.0]),
        }
    }

    /// Writes the columns that only metrics read, into a zeroed `row`. Returns `person`, without any
    /// parameters that are SMPL's and not the trained model's.
    pub(crate) fn write_evaluation_labels<'a>(
        &self,
        person: &'a Person,
        row: &mut [f32],
    ) -> Cow<'a, Person> {
        let gender_index = GENDERS.iter().position(|&gender| gender == person.gender);
        row[self.gender.start] = gender_index.unwrap_or(0) as f32;
        if self.smpl_parameters.is_empty() || person.check(&BODY).is_err() {
            return Cow::Borrowed(person);
        }
        if let (Some(pose), Some(betas)) = (&person.pose, &person.betas) {
            let rotations = (pose.iter())
                .flat_map(|&axis_angle| to_row_major(axis_angle_to_matrix(axis_angle.into())));
            let values = [1.0].into_iter().chain(rotations).chain(betas.clone());
            for (column, value) in row[self.smpl_parameters.clone()].iter_mut().zip(values) {
                *column = value;
            }
        }
        match *self.skeleton == BODY {
            true => Cow::Borrowed(person),
            false => Cow::Owned(Person {
                pose: None,
                betas: None,
                translation: None,
                ..person.clone()
            }),
        }
    }
}

pub(crate) fn axis_angle_to_matrix(axis_angle: Vec3) -> Mat3 {
    Mat3::from_quat(Quat::from_scaled_axis(axis_angle))
}

pub(crate) fn to_row_major(matrix: Mat3) -> [f32; 9] {
    matrix.transpose().to_cols_array()
}
