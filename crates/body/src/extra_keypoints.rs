//! The regressor of a body's keypoints 25 to 43, for the bodies that Baton builds.

use crate::body::SparseRow;
use crate::joint::*;

/// The points that are not joints.
pub struct Landmarks {
    /// The left and the right hip, as annotated datasets label them.
    pub hips: [SparseRow; 2],
    pub head_top: usize,
    pub chin: usize,
    pub head_center: SparseRow,
}

/// `joints` is the joint regressor.
pub fn build_extra_regressor(joints: &[SparseRow], landmarks: Landmarks) -> Vec<SparseRow> {
    let get_row = |side: Side, joint_index: usize| joints[side.get_joint(joint_index)].clone();
    let average_sides = |joint_index: usize| {
        let terms = Side::BOTH
            .into_iter()
            .flat_map(|side| get_row(side, joint_index));
        terms
            .map(|(vertex, weight)| (vertex, 0.5 * weight))
            .collect()
    };
    let [left_hip, right_hip] = landmarks.hips;
    vec![
        get_row(Side::Right, ANKLE),
        get_row(Side::Right, KNEE),
        right_hip,
        left_hip,
        get_row(Side::Left, KNEE),
        get_row(Side::Left, ANKLE),
        get_row(Side::Right, WRIST),
        get_row(Side::Right, ELBOW),
        get_row(Side::Right, SHOULDER),
        get_row(Side::Left, SHOULDER),
        get_row(Side::Left, ELBOW),
        get_row(Side::Left, WRIST),
        joints[NECK].clone(),
        vec![(landmarks.head_top, 1.0)],
        average_sides(HIP),
        average_sides(SHOULDER),
        joints[SPINE_2].clone(),
        vec![(landmarks.chin, 1.0)],
        landmarks.head_center,
    ]
}
