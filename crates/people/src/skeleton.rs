//! The keypoints, joints and label conventions of a body and of a hand. Left and right are the subject's.

use baton_config::Config;

use crate::npz_layout::{BODY_LAYOUT, HAND_LAYOUT};
use crate::{BODY_PADDING, HAND_EXPANSION, NpzLayout};

/// The index of the first of a body's extra keypoints. The 14 of LSP start here.
pub const FIRST_EXTRA_KEYPOINT: usize = 25;

/// What the labels and the body model of one kind of subject have in common.
#[derive(Clone, Debug, PartialEq)]
pub struct Skeleton {
    /// `body` or `hand`, as in the arrays `body_pose` and `hand_pose`.
    pub name: &'static str,
    /// The name of each keypoint.
    pub keypoint_names: &'static [&'static str],
    /// A horizontal flip moves keypoint `keypoint_flip[i]` to index `i`.
    pub keypoint_flip: &'static [usize],
    /// A horizontal flip moves joint `joint_flip[i]` to index `i`.
    pub joint_flip: &'static [usize],
    /// The joints after the root as named runs of joints, which are the arguments of the `smplx` package.
    pub pose_parts: &'static [(&'static str, usize)],
    /// Pairs of keypoints to connect in visualizations, if both are labeled.
    pub edges: &'static [[usize; 2]],
    /// The number of shape coefficients.
    pub beta_count: usize,
    /// The minimum plausible extent of the 3D keypoints. It exceeds a tenth of the usual extent.
    pub min_extent_meters: f32,
    /// Whether the model is of the right side only. Labels then state a side, a left subject is
    /// always flipped, and no subject is flipped at random.
    pub is_one_sided: bool,
    /// The factor from the tight box of a COCO annotation to [`Person::extent`](crate::Person::extent).
    pub box_padding: f32,
    /// The [`Person::expansion`](crate::Person::expansion) of a dataset without `PADDED_BOXES`.
    pub tight_box_expansion: Option<f32>,
    /// The name of the COCO category that excludes unrelated categories from its file.
    pub coco_category: Option<&'static str>,
    /// Whether COCO-WholeBody's `lefthand_kpts` and `righthand_kpts` hold these keypoints.
    pub has_whole_body_fields: bool,
    /// The indices of the wrist, the thumb's base and the thumb's tip, to verify the keypoint order.
    pub thumb_keypoints: Option<[usize; 3]>,
    /// Whether `DATASETS.POSE_HISTOGRAM` applies to these joints.
    pub has_pose_histogram: bool,
    /// The arrays of its npz files.
    pub npz_layout: &'static NpzLayout,
}

impl Skeleton {
    /// The skeleton of SMPL or MANO, which has the keypoints that `config` trains. The joints and
    /// betas of the config's own body model may differ.
    pub fn from_config(config: &Config) -> &'static Self {
        if config.is_hand() { &HAND } else { &BODY }
    }

    /// This skeleton with `beta_count` shape coefficients. A new skeleton is never freed.
    pub fn with_beta_count(&'static self, beta_count: usize) -> &'static Self {
        match beta_count == self.beta_count {
            true => self,
            false => Box::leak(Box::new(Self {
                beta_count,
                ..*self
            })),
        }
    }

    /// A body with one joint for each index of `joint_flip`. It is never freed.
    pub fn create_custom_body(joint_flip: Vec<usize>) -> &'static Self {
        Box::leak(Box::new(Self {
            pose_parts: vec![("body_pose", joint_flip.len() - 1)].leak(),
            joint_flip: joint_flip.leak(),
            has_pose_histogram: false,
            ..BODY
        }))
    }

    /// Whether a label with `label_count` betas is a shape of this model. Extra values are dropped. A
    /// shape that was fitted with 10 or more is the same shape with zeros appended.
    pub(crate) fn accepts_beta_count(&self, label_count: usize) -> bool {
        label_count >= self.beta_count.min(BODY.beta_count)
    }

    /// The number of keypoints.
    pub const fn keypoint_count(&self) -> usize {
        self.keypoint_names.len()
    }

    /// The number of the body model's joints, the root included.
    pub const fn joint_count(&self) -> usize {
        self.joint_flip.len()
    }

    /// The number of values in the rotation matrices of all joints but the root.
    pub const fn pose_feature_count(&self) -> usize {
        9 * (self.joint_count() - 1)
    }
}

/// SMPL's 24 joints, and the 44 keypoints of ProHMR and HMR 2.0: 25 of OpenPose, then 19 extra.
/// `op_` marks OpenPose's version of a keypoint that the extra set also has.
#[rustfmt::skip]
pub const BODY: Skeleton = Skeleton {
    name: "body",
    keypoint_names: &[
        "nose", "op_neck",
        "op_right_shoulder", "op_right_elbow", "op_right_wrist",
        "op_left_shoulder", "op_left_elbow", "op_left_wrist",
        "mid_hip",
        "op_right_hip", "op_right_knee", "op_right_ankle",
        "op_left_hip", "op_left_knee", "op_left_ankle",
        "right_eye", "left_eye", "right_ear", "left_ear",
        "left_big_toe", "left_small_toe", "left_heel",
        "right_big_toe", "right_small_toe", "right_heel",
        "right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle",
        "right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow", "left_wrist",
        "neck", "head_top", "pelvis", "thorax", "spine", "jaw", "head",
    ],
    keypoint_flip: &[
        0, 1, 5, 6, 7, 2, 3, 4, 8, 12, 13, 14, 9, 10, 11, 16, 15, 18, 17, 22, 23, 24, 19, 20, 21,
        30, 29, 28, 27, 26, 25, 36, 35, 34, 33, 32, 31, 37, 38, 39, 40, 41, 42, 43,
    ],
    joint_flip: &[0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20, 23, 22],
    pose_parts: &[("body_pose", 23)],
    edges: &[
        // OpenPose: trunk, arms, legs, face, feet.
        [0, 1], [1, 8],
        [1, 2], [2, 3], [3, 4], [1, 5], [5, 6], [6, 7],
        [8, 9], [9, 10], [10, 11], [8, 12], [12, 13], [13, 14],
        [0, 15], [15, 17], [0, 16], [16, 18],
        [14, 19], [19, 20], [14, 21], [11, 22], [22, 23], [11, 24],
        // Extra: legs, arms, trunk, head.
        [25, 26], [26, 27], [28, 29], [29, 30],
        [31, 32], [32, 33], [34, 35], [35, 36],
        [27, 28], [27, 33], [28, 34], [33, 34],
        [37, 38],
    ],
    beta_count: 10,
    min_extent_meters: 0.2,
    is_one_sided: false,
    box_padding: BODY_PADDING,
    tight_box_expansion: None,
    coco_category: Some("person"),
    has_whole_body_fields: false,
    thumb_keypoints: None,
    has_pose_histogram: true,
    npz_layout: &BODY_LAYOUT,
};

/// SMPL+H's 52 joints: SMPL's first 22, then 15 for each hand.
#[rustfmt::skip]
pub const SMPL_H: Skeleton = Skeleton {
    joint_flip: &[
        0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20,
        37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51,
        22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36,
    ],
    pose_parts: &[("body_pose", 21), ("left_hand_pose", 15), ("right_hand_pose", 15)],
    has_pose_histogram: false,
    ..BODY
};

/// SMPL-X's 55 joints: SMPL's first 22, the jaw and the eyes, then 15 for each hand.
#[rustfmt::skip]
pub const SMPL_X: Skeleton = Skeleton {
    joint_flip: &[
        0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20,
        22, 24, 23,
        40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54,
        25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39,
    ],
    pose_parts: &[
        ("body_pose", 21), ("jaw_pose", 1), ("leye_pose", 1), ("reye_pose", 1),
        ("left_hand_pose", 15), ("right_hand_pose", 15),
    ],
    has_pose_histogram: false,
    ..BODY
};

/// MANO's 16 joints, and HaMeR's 21 keypoints: the wrist, then each finger from base to tip.
#[rustfmt::skip]
pub const HAND: Skeleton = Skeleton {
    name: "hand",
    keypoint_names: &[
        "wrist",
        "thumb_1", "thumb_2", "thumb_3", "thumb_4",
        "index_1", "index_2", "index_3", "index_4",
        "middle_1", "middle_2", "middle_3", "middle_4",
        "ring_1", "ring_2", "ring_3", "ring_4",
        "pinky_1", "pinky_2", "pinky_3", "pinky_4",
    ],
    keypoint_flip: &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20],
    joint_flip: &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15],
    pose_parts: &[("hand_pose", 15)],
    edges: &[
        [0, 1], [1, 2], [2, 3], [3, 4],
        [0, 5], [5, 6], [6, 7], [7, 8],
        [0, 9], [9, 10], [10, 11], [11, 12],
        [0, 13], [13, 14], [14, 15], [15, 16],
        [0, 17], [17, 18], [18, 19], [19, 20],
    ],
    beta_count: 10,
    min_extent_meters: 0.025,
    is_one_sided: true,
    box_padding: 1.0,
    tight_box_expansion: Some(HAND_EXPANSION),
    coco_category: None,
    has_whole_body_fields: true,
    thumb_keypoints: Some([0, 1, 4]),
    has_pose_histogram: false,
    npz_layout: &HAND_LAYOUT,
};
