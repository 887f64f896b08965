//! Extreme crops: a box around one part of the body, which trains the model on truncation.
//!
//! It applies to a full body (shoulders, elbows, wrists, knees and ankles labeled) or an upper body (no
//! knee or ankle, and two of head, neck and shoulders). The box is unchanged if the part's confidences
//! sum to 1 or less, or if the new box would be under 4 pixels.

use baton_config::Augmentation;
use glam::Vec2;

use crate::Person;

/// Padding around the selected keypoints, in addition to each variant's margin.
const PADDING: f32 = 1.2;
const MIN_SIDE_PIXELS: f32 = 4.0;

/// A full body has a visible keypoint in each pair, which is one limb joint in both conventions.
#[rustfmt::skip]
const LIMB_JOINTS: [[usize; 2]; 10] =
    [[2, 33], [3, 32], [4, 31], [5, 34], [6, 35], [7, 36], [10, 26], [11, 25], [13, 29], [14, 30]];
const KNEES_AND_ANKLES: &[usize] = &[10, 11, 13, 14, 25, 26, 29, 30];
const HEAD_AND_SHOULDERS: &[usize] = &[0, 1, 15, 16, 17, 18, 33, 34, 37, 38, 42, 43];

struct Variant {
    keypoint_indices: &'static [usize],
    margin: f32,
    /// Probabilities in tenths, at level 0 and 1, for a full body and for an upper body.
    weights: [[usize; 2]; 2],
}

#[rustfmt::skip]
const VARIANTS: [Variant; 9] = [
    // Down to the hips, down to the shoulders, head, torso.
    Variant { margin: 1.1, weights: [[7, 0], [2, 0]], keypoint_indices: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 18, 27, 28, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43,
    ] },
    Variant { margin: 1.2, weights: [[2, 9], [1, 2]], keypoint_indices: &[0, 1, 2, 5, 15, 16, 17, 18, 33, 34, 37, 38, 42, 43] },
    Variant { margin: 1.3, weights: [[1, 1], [1, 2]], keypoint_indices: &[0, 1, 2, 5, 15, 16, 17, 18, 37, 38, 42, 43] },
    Variant { margin: 1.1, weights: [[0, 0], [1, 2]], keypoint_indices: &[1, 2, 5, 8, 9, 12, 27, 28, 33, 34, 37, 39, 40, 41] },
    // Right arm, left arm.
    Variant { margin: 1.1, weights: [[0, 0], [1, 2]], keypoint_indices: &[2, 3, 4, 31, 32, 33] },
    Variant { margin: 1.1, weights: [[0, 0], [1, 2]], keypoint_indices: &[5, 6, 7, 34, 35, 36] },
    // Both legs, right leg, left leg.
    Variant { margin: 1.1, weights: [[0, 0], [1, 0]], keypoint_indices: &[
        8, 9, 10, 11, 12, 13, 14, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 39,
    ] },
    Variant { margin: 1.1, weights: [[0, 0], [1, 0]], keypoint_indices: &[9, 10, 11, 22, 23, 24, 25, 26, 27] },
    Variant { margin: 1.1, weights: [[0, 0], [1, 0]], keypoint_indices: &[12, 13, 14, 19, 20, 21, 28, 29, 30] },
];

/// The center and side of the box that `decile`, uniform in `0..10`, selects, if `person` has the keypoints
/// for it. `person` is a body: the config rejects extreme crops for hands.
pub(crate) fn compute_extreme_box(
    person: &Person,
    config: &Augmentation,
    decile: usize,
) -> Option<(Vec2, f32)> {
    let keypoints = &person.keypoints_2d;
    let count_visible = |keypoint_indices: &[usize]| {
        keypoint_indices
            .iter()
            .filter(|&&keypoint_index| keypoints[keypoint_index][2] > 0.0)
            .count()
    };
    let is_full_body = LIMB_JOINTS.iter().all(|pair| count_visible(pair) > 0);
    let is_upper_body =
        count_visible(KNEES_AND_ANKLES) == 0 && count_visible(HEAD_AND_SHOULDERS) >= 2;
    if !is_full_body && !is_upper_body {
        return None;
    }
    let mut cumulative_weight = 0;
    let variant = VARIANTS.iter().find(|variant| {
        cumulative_weight +=
            variant.weights[config.extreme_crop_aug_level][usize::from(is_upper_body)];
        decile < cumulative_weight
    })?;

    let (mut low, mut high, mut total_confidence) = (Vec2::INFINITY, Vec2::NEG_INFINITY, 0.0);
    for [x, y, confidence] in variant
        .keypoint_indices
        .iter()
        .map(|&keypoint_index| keypoints[keypoint_index])
    {
        if confidence > 0.0 {
            (low, high) = (low.min(Vec2::new(x, y)), high.max(Vec2::new(x, y)));
            total_confidence += confidence;
        }
    }
    let side = PADDING * variant.margin * (high - low).max_element();
    (total_confidence > 1.0 && side >= MIN_SIDE_PIXELS).then(|| (low.midpoint(high), side))
}
