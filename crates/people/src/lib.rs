//! Datasets of bodies and hands: their labels, the file formats, and the crop transform.
//!
//! Each format is a [`Source`](baton_data::Source) of [`Person`]s. [`PersonTransform`] crops them, and
//! writes their labels as rows whose [`LabelLayout`] follows from the [`Skeleton`].
#![warn(missing_docs)]

mod bedlam;
mod camera;
mod coco;
mod crop;
mod extreme_crop;
mod files;
mod human_data;
mod keypoint_names;
mod keypoints_3d;
mod label_rules;
mod labels;
mod mocap;
mod npz_camera;
mod npz_layout;
mod npz_source;
mod plausibility;
mod shards;
mod skeleton;
mod stored_person;
mod table;
mod transform;

use anyhow::{Result, ensure};
use baton_config::{Gender, Size};
use serde::{Deserialize, Serialize};

pub use camera::Intrinsics;
pub use coco::open_coco;
pub use crop::Crop;
pub use keypoint_names::find_keypoint_index;
pub use label_rules::{BUILTIN_BETAS_MARKER, LabelRules, LabelSummary, ShapeSpace};
pub use labels::{LabelLayout, Labels};
pub use mocap::Mocap;
pub use npz_layout::{NpzLayout, ParameterArray};
pub use npz_source::open_npz;
pub use shards::ShardReader;
pub use skeleton::{BODY, FIRST_EXTRA_KEYPOINT, HAND, SMPL_H, SMPL_X, Skeleton};
pub use transform::PersonTransform;

/// No label is this large in pixels, meters or radians, and anything smaller is safe to square.
const MAX_MAGNITUDE: f32 = 1e7;
/// The pixels in one unit of `scale`, in SPIN's files and in tar shards.
const SCALE_PIXELS: f32 = 200.0;
/// The side of a hand's crop over the longer side of its annotated box, as in HaMeR.
pub const HAND_EXPANSION: f32 = 2.0;
/// The factor from a tight box around a body to the padded box of upstream's datasets.
pub const BODY_PADDING: f32 = 1.2;

/// The labels of one body or hand, in the coordinates of the full image. Integer coordinates are pixel
/// centers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    from = "stored_person::StoredPerson",
    into = "stored_person::StoredPerson"
)]
pub struct Person {
    /// Center (x, y) of the box, in pixels.
    pub center: [f32; 2],
    /// Width and height of the box in pixels, padding included.
    pub extent: [f32; 2],
    /// The crop's side over the box's longer side, where the dataset fixes it.
    pub expansion: Option<f32>,
    /// False for a left hand, which is always mirrored.
    pub is_right: bool,
    /// (x, y, confidence) in pixels, for each keypoint. Confidence 0 is unlabeled.
    pub keypoints_2d: Vec<[f32; 3]>,
    /// (x right, y down, z forward, confidence) in meters from any origin, for each keypoint.
    pub keypoints_3d: Vec<[f32; 4]>,
    /// Each joint's axis-angle rotation in radians. The root comes first and is in the camera's frame.
    pub pose: Option<Vec<[f32; 3]>>,
    /// [`Skeleton::beta_count`] shape coefficients.
    pub betas: Option<Vec<f32>>,
    /// The body model that `pose` and `betas` were fitted with, if the dataset states it.
    pub gender: Option<Gender>,
    /// The camera that took the image.
    pub intrinsics: Option<Intrinsics>,
    /// The offset in meters from the posed body model to the camera's frame.
    pub translation: Option<[f32; 3]>,
}

impl Person {
    /// A box with no labels.
    pub fn unlabeled(skeleton: &Skeleton, center: [f32; 2], extent: [f32; 2]) -> Self {
        Self {
            center,
            extent,
            expansion: None,
            is_right: true,
            keypoints_2d: vec![[0.0; 3]; skeleton.keypoint_count()],
            keypoints_3d: vec![[0.0; 4]; skeleton.keypoint_count()],
            pose: None,
            betas: None,
            gender: None,
            intrinsics: None,
            translation: None,
        }
    }

    /// The box's longer side, in pixels.
    pub fn longer_side(&self) -> f32 {
        self.extent[0].max(self.extent[1])
    }

    /// Fails unless the box overlaps an image of `image_size`.
    fn check_overlap(&self, image_size: Size) -> Result<()> {
        let Size { height, width } = image_size;
        let overlaps = |axis: usize, len: usize| {
            let image_center = (len as f32 - 1.0) / 2.0;
            2.0 * (self.center[axis] - image_center).abs() < self.longer_side() + len as f32
        };
        ensure!(
            overlaps(0, width) && overlaps(1, height),
            "the box of {} pixels around {:?} is outside the image, which is {width} pixels wide \
             and {height} high; does IMG_DIR hold resized images?",
            self.longer_side(),
            self.center
        );
        Ok(())
    }

    /// Rejects labels that are not finite or out of range. A keypoint of confidence 0 may have any
    /// coordinates.
    pub fn check(&self, skeleton: &Skeleton) -> Result<()> {
        let is_in_range = |values: &[f32]| values.iter().all(|value| value.abs() < MAX_MAGNITUDE);
        let problem = "is not finite or out of range";
        ensure!(
            [self.keypoints_2d.len(), self.keypoints_3d.len()] == [skeleton.keypoint_count(); 2],
            "labels with {} keypoints are not those of a {}",
            self.keypoints_2d.len(),
            skeleton.name
        );
        for (name, actual, expected) in [
            (
                "joints",
                self.pose.as_ref().map(Vec::len),
                skeleton.joint_count(),
            ),
            (
                "betas",
                self.betas.as_ref().map(Vec::len),
                skeleton.beta_count,
            ),
        ] {
            let actual = actual.unwrap_or(expected);
            ensure!(
                actual == expected,
                "the labels have {actual} {name}, and the {} model has {expected}; if they are from \
                 DATASETS.PACKS, run `baton pack` with this config",
                skeleton.name
            );
        }
        ensure!(
            is_in_range(&self.center),
            "the box's center {:?} {problem}",
            self.center
        );
        ensure!(
            is_in_range(&self.extent) && self.longer_side() >= 1.0,
            "the box's scale makes it {:?} pixels in size, expected 1 to {MAX_MAGNITUDE}",
            self.extent
        );
        for (keypoint_index, name) in skeleton.keypoint_names.iter().enumerate() {
            for point in [
                &self.keypoints_2d[keypoint_index][..],
                &self.keypoints_3d[keypoint_index],
            ] {
                let axes = point.len() - 1;
                ensure!(
                    point[axes] == 0.0 || (point[axes] > 0.0 && is_in_range(point)),
                    "{axes}D keypoint {keypoint_index} ({name}) {point:?} {problem}; give it confidence 0 if it is unlabeled"
                );
            }
        }
        keypoints_3d::check_extent(&self.keypoints_3d)?;
        ensure!(
            self.pose
                .iter()
                .all(|pose| is_in_range(pose.as_flattened())),
            "the pose {problem}"
        );
        ensure!(
            self.betas.iter().all(|betas| is_in_range(betas)),
            "the shape (betas) {problem}"
        );
        ensure!(
            self.translation.iter().all(|offset| is_in_range(offset)),
            "the translation {problem}"
        );
        self.intrinsics.as_ref().map_or(Ok(()), Intrinsics::check)
    }
}
