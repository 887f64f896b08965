//! The array names of the npz files of SPIN, ProHMR, HMR 2.0 and HaMeR.

use std::ops::RangeInclusive;

use baton_data::npz::{Array, MemoryArray};

pub(crate) const SPIN_ARRAYS: [&str; 6] = ["part", "openpose", "S", "pose", "shape", "has_smpl"];
#[rustfmt::skip]
pub(crate) const PROHMR_ARRAYS: [&str; 8] = [
    "body_keypoints_2d", "extra_keypoints_2d", "body_keypoints_3d", "extra_keypoints_3d",
    "body_pose", "has_body_pose", "betas", "has_betas",
];
const BODY_ARRAYS: &[&[&str]] = &[PROHMR_ARRAYS.split_at(5).0, SPIN_ARRAYS.split_at(4).0];
const HAND_ARRAYS: &[&[&str]] = &[&["hand_pose", "hand_keypoints_2d", "hand_keypoints_3d"]];

/// The keypoint index of each column of an array.
#[rustfmt::skip]
const OPENPOSE_INDICES: &[usize] =
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24];
#[rustfmt::skip]
const SPIN_INDICES: &[usize] =
    &[25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 0, 16, 15, 18, 17];
const EXTRA_INDICES: &[usize] = SPIN_INDICES.split_at(19).0;
const HAND_INDICES: &[usize] = OPENPOSE_INDICES.split_at(21).0;

/// The column of each of OpenPose's keypoints among the joints that the `smplx` package gives for SMPL-X.
#[rustfmt::skip]
pub(crate) const SMPLX_OPENPOSE_COLUMNS: [usize; 25] =
    [55, 12, 17, 19, 21, 16, 18, 20, 0, 2, 5, 8, 1, 4, 7, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65];

/// `[rows, columns.len(), axis_count + 1]` from `[rows, any, axis_count or one more]`. A missing column
/// is unlabeled, and a missing confidence is 1.
pub(crate) fn select_keypoints(
    keypoints: &Array,
    columns: &[Option<usize>],
    axis_count: usize,
) -> MemoryArray {
    let [row_count, count, width] = [0, 1, 2].map(|axis| keypoints.shape[axis]);
    let shape = vec![row_count, columns.len(), axis_count + 1];
    let mut values = vec![0.0; shape.iter().product()];
    for (index, point) in values.chunks_exact_mut(axis_count + 1).enumerate() {
        if let Some(column) = columns[index % columns.len()] {
            let offset = (index / columns.len() * count + column) * width;
            point[axis_count] = 1.0;
            point[..width].copy_from_slice(&keypoints.values[offset..][..width]);
        }
    }
    MemoryArray::Floats(Array { shape, values })
}

/// Alternative sets of arrays. Each array has a name, and the keypoint index of each of its columns.
pub(crate) type KeypointFormats = &'static [&'static [(&'static str, &'static [usize])]];

/// The arrays that hold the labels of one [`Skeleton`](crate::Skeleton).
#[derive(Debug, PartialEq)]
pub struct NpzLayout {
    /// The first set of arrays that has a label is used. Within it, a later array overrides an earlier one.
    pub keypoints_2d: KeypointFormats,
    /// As `keypoints_2d`.
    pub keypoints_3d: KeypointFormats,
    /// The first array that has a labeled row is used.
    pub pose: &'static [ParameterArray],
    /// As `pose`.
    pub betas: &'static [ParameterArray],
    /// Arrays that show a file to be for this skeleton.
    pub identifying_arrays: &'static [&'static [&'static str]],
    /// Arrays that show a file to be for another skeleton.
    pub incompatible_arrays: &'static [&'static [&'static str]],
    /// The error message that follows the name of an incompatible array.
    pub incompatibility_message: &'static str,
    /// Whether `SCALE_UNIT: auto` means pixels, whichever arrays a file has.
    pub is_scale_in_pixels: bool,
    /// The accepted median box side under `SCALE_UNIT: auto`, in pixels.
    pub median_side_range: RangeInclusive<f32>,
}

/// An array of poses or betas, and the array that flags its labeled rows.
#[derive(Debug, PartialEq)]
pub struct ParameterArray {
    /// The name of the array of values.
    pub name: &'static str,
    /// The name of the array of flags.
    pub flag_name: &'static str,
    /// Whether upstream discards the values if the flags are missing.
    pub requires_flags: bool,
}

#[rustfmt::skip]
pub(crate) const BODY_LAYOUT: NpzLayout = NpzLayout {
    keypoints_2d: &[
        &[("body_keypoints_2d", OPENPOSE_INDICES), ("extra_keypoints_2d", EXTRA_INDICES)],
        // SPIN's annotated face keypoints override OpenPose's detected ones.
        &[("openpose", OPENPOSE_INDICES), ("part", SPIN_INDICES)],
    ],
    keypoints_3d: &[
        &[("body_keypoints_3d", OPENPOSE_INDICES), ("extra_keypoints_3d", EXTRA_INDICES)],
        &[("S", SPIN_INDICES)],
    ],
    pose: &[
        ParameterArray { name: "body_pose", flag_name: "has_body_pose", requires_flags: true },
        ParameterArray { name: "pose", flag_name: "has_smpl", requires_flags: false },
    ],
    betas: &[
        ParameterArray { name: "betas", flag_name: "has_betas", requires_flags: true },
        ParameterArray { name: "shape", flag_name: "has_smpl", requires_flags: false },
    ],
    identifying_arrays: BODY_ARRAYS,
    incompatible_arrays: HAND_ARRAYS,
    incompatibility_message: "labels hands, but the config has no MANO model",
    is_scale_in_pixels: false,
    median_side_range: 16.0..=6_000.0,
};

#[rustfmt::skip]
pub(crate) const HAND_LAYOUT: NpzLayout = NpzLayout {
    keypoints_2d: &[&[("hand_keypoints_2d", HAND_INDICES)]],
    keypoints_3d: &[&[("hand_keypoints_3d", HAND_INDICES)]],
    pose: &[ParameterArray { name: "hand_pose", flag_name: "has_hand_pose", requires_flags: true }],
    betas: BODY_LAYOUT.betas,
    identifying_arrays: HAND_ARRAYS,
    incompatible_arrays: BODY_ARRAYS,
    incompatibility_message: "labels bodies, but the config's model is MANO",
    is_scale_in_pixels: true,
    median_side_range: 8.0..=6_000.0,
};
