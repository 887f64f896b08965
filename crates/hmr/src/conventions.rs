//! The names, defaults and evaluation protocol that differ between bodies (HMR 2.0) and hands (HaMeR).

use std::ops::Range;
use std::path::Path;

use baton_config::Config;
use baton_people::{FIRST_EXTRA_KEYPOINT, HAND};

/// What the task must know of a kind of subject, beyond its [`Skeleton`](baton_people::Skeleton).
pub struct Conventions {
    /// The key of the list of subjects in a prediction.
    pub subjects_key: &'static str,
    /// The name of one subject, in a GLB file.
    pub subject_name: &'static str,
    /// The name of the pose without the root, as a loss term and in a prediction.
    pub pose_name: &'static str,
    /// The prefix of the transformer decoder's tensor names.
    pub decoder_prefix: &'static str,
    /// The config key of the transformer decoder's input width.
    pub context_dim_key: &'static str,
    /// The box padding of upstream's demo, if it differs from the skeleton's default.
    pub upstream_box_padding: Option<f64>,
    /// The config key of the mean parameter file, and its value.
    pub mean_params_key: &'static str,
    pub get_mean_params_path: fn(&Config) -> Option<&Path>,
    /// Whether only some joints of that file have interleaved 6D columns, and not all.
    pub has_mixed_6d_layout: bool,
    /// The weak-perspective scale of the mean camera, without that file.
    pub default_camera_scale: f32,
    /// Whether `TYPE: Synthetic` can render the subject.
    pub has_synthetic_dataset: bool,
    /// The keypoints of the 3D metrics, unless an entry has a `KEYPOINT_LIST`.
    pub evaluated_keypoints: Range<usize>,
    /// In units of the longer side of the dataset's box.
    pub pck_thresholds: &'static [f32],
    /// Whether an error equal to a PCK threshold counts as correct.
    pub is_pck_inclusive: bool,
}

pub const BODY_CONVENTIONS: Conventions = Conventions {
    subjects_key: "people",
    subject_name: "person",
    pose_name: "body_pose",
    decoder_prefix: "smpl_head",
    context_dim_key: "MODEL.SMPL_HEAD.TRANSFORMER_DECODER.CONTEXT_DIM",
    upstream_box_padding: Some(1.0),
    mean_params_key: "SMPL.MEAN_PARAMS",
    get_mean_params_path: |config| config.smpl.mean_params.as_deref(),
    has_mixed_6d_layout: false,
    default_camera_scale: 0.9,
    has_synthetic_dataset: true,
    // The 14 keypoints of LSP.
    evaluated_keypoints: FIRST_EXTRA_KEYPOINT..FIRST_EXTRA_KEYPOINT + 14,
    pck_thresholds: &[0.05, 0.1],
    is_pck_inclusive: false,
};

const HAND_CONVENTIONS: Conventions = Conventions {
    subjects_key: "hands",
    subject_name: "hand",
    pose_name: "hand_pose",
    decoder_prefix: "mano_head",
    context_dim_key: "MODEL.MANO_HEAD.TRANSFORMER_DECODER.CONTEXT_DIM",
    upstream_box_padding: None,
    mean_params_key: "MANO.MEAN_PARAMS",
    get_mean_params_path: |config| config.mano.mean_params.as_deref(),
    has_mixed_6d_layout: true,
    default_camera_scale: 4.0,
    has_synthetic_dataset: false,
    evaluated_keypoints: 0..HAND.keypoint_count(),
    pck_thresholds: &[0.05, 0.1, 0.15],
    is_pck_inclusive: true,
};

impl Conventions {
    pub fn from_config(config: &Config) -> &'static Self {
        match config.is_hand() {
            true => &HAND_CONVENTIONS,
            false => &BODY_CONVENTIONS,
        }
    }
}
