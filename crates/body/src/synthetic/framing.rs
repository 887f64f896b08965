//! The camera-frame translation at which a body fills its box.

use glam::{Vec2, Vec3};

/// A box's side over the longer side of the keypoints' tight box, as in the usual datasets.
pub const PADDING: f32 = 1.2;

/// The translation that centers the keypoints' projected bounds on the principal point and makes
/// their longer side `1 / PADDING` of the box. `focal_ratio` is the focal length in box sides.
pub fn fit_translation(keypoints: &[Vec3], focal_ratio: f32) -> Vec3 {
    let slope = 0.5 / (PADDING * focal_ratio);
    // The nearest depth at which a frustum with that slope contains every point, for x and for y.
    let compute_max_excess = |sign: f32| {
        let excesses = keypoints
            .iter()
            .map(|point| sign * point.truncate() - slope * point.z);
        excesses.fold(Vec2::NEG_INFINITY, Vec2::max)
    };
    let (high, low) = (compute_max_excess(1.0), compute_max_excess(-1.0));
    let depth = (high + low).max_element() / (2.0 * slope);

    // This shift is exact along the longer side. Along the other, perspective moves the two
    // outermost points at different rates, which Newton's method corrects in one or two iterations.
    let mut shift = (0.5 * (low - high)).extend(depth);
    for axis in 0..2 {
        for _ in 0..4 {
            let (mut min, mut max) = ((f32::INFINITY, 0.0), (f32::NEG_INFINITY, 0.0));
            for point in keypoints {
                let inverse_depth = (point.z + depth).recip();
                let projected = ((point[axis] + shift[axis]) * inverse_depth, inverse_depth);
                min = if projected.0 < min.0 { projected } else { min };
                max = if projected.0 > max.0 { projected } else { max };
            }
            shift[axis] -= (min.0 + max.0) / (min.1 + max.1);
        }
    }
    shift
}
