//! The unit and the origin of 3D keypoints.

use anyhow::{Result, ensure};
use baton_config::LengthUnit;
use glam::Vec3;

/// No body is this large, and no hand in centimeters is this small.
const MAX_EXTENT_METERS: f32 = 5.0;
const PELVIS_INDEX: usize = 39;
const HIP_INDICES: [usize; 2] = [27, 28];

/// Converts `keypoints` from `unit`, which is meters if `None`.
pub(crate) fn convert_to_meters(keypoints: &mut [[f32; 4]], unit: Option<LengthUnit>) {
    let units_per_meter = match unit {
        None | Some(LengthUnit::Meters) => return,
        Some(LengthUnit::Centimeters) => 100.0,
        Some(LengthUnit::Millimeters) => 1000.0,
    };
    for coordinate in keypoints.iter_mut().flat_map(|point| &mut point[..3]) {
        *coordinate /= units_per_meter;
    }
}

/// The longest side of the bounding box of the labeled `keypoints`.
pub(crate) fn compute_extent(keypoints: &[[f32; 4]]) -> f32 {
    let (low, high) = (keypoints.iter().filter(|point| point[3] > 0.0))
        .map(|point| Vec3::from_slice(point))
        .fold(
            (Vec3::INFINITY, Vec3::NEG_INFINITY),
            |(low, high), point| (low.min(point), high.max(point)),
        );
    (high - low).max_element()
}

/// Fails if the labeled `keypoints` are too far apart to be in meters.
pub(crate) fn check_extent(keypoints: &[[f32; 4]]) -> Result<()> {
    let extent = compute_extent(keypoints);
    ensure!(
        extent <= MAX_EXTENT_METERS,
        "the 3D keypoints span {extent} m, expected at most {MAX_EXTENT_METERS}; \
         set the entry's KEYPOINTS_3D_UNIT to their unit: `m`, `cm` or `mm`"
    );
    Ok(())
}

/// The position of keypoint `root_index`, which the loss and MPJPE subtract from all others. An
/// unlabeled pelvis is the midpoint of the hips.
pub(crate) fn find_root(keypoints: &[[f32; 4]], root_index: usize) -> Option<Vec3> {
    let get_position = |index: usize| {
        let point = keypoints.get(index).filter(|point| point[3] > 0.0)?;
        Some(Vec3::from_slice(point))
    };
    get_position(root_index).or_else(|| {
        let [right_hip, left_hip] = HIP_INDICES.map(get_position);
        (root_index == PELVIS_INDEX).then_some(right_hip?.midpoint(left_hip?))
    })
}

/// Writes the root's position without labeling it. Without a root the other keypoints have no
/// origin, so they become unlabeled.
pub(crate) fn write_root(keypoints: &mut [[f32; 4]], root_index: usize) {
    match find_root(keypoints, root_index) {
        Some(root) => root.write_to_slice(&mut keypoints[root_index]),
        None => keypoints.fill([0.0; 4]),
    }
}
