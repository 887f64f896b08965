//! Detects labels in a wrong unit, from medians over a sample of a dataset's rows.

use anyhow::{Result, ensure};
use glam::{Vec2, Vec3};

use crate::keypoints_3d::compute_extent;
use crate::{Person, Skeleton};

/// Coordinates below this are normalized, and not in pixels.
const MIN_COORDINATE_PIXELS: f32 = 2.0;
/// The distance from a box's center to its nearest 2D keypoint, in box sides. The edge is at 0.5.
const MAX_KEYPOINT_DISTANCE: f32 = 0.75;
/// Fitted rotations may exceed 2 pi slightly, and a pose in degrees exceeds this in some joint.
const MAX_ANGLE_RADIANS: f32 = 10.0;
/// Fewer 3D keypoints say little about the subject's size.
const MIN_KEYPOINT_COUNT_3D: usize = 3;

/// The upper median of the finite `values`, if there are any.
pub(crate) fn compute_median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<f32> = values.filter(|value| value.is_finite()).collect();
    let middle = values.len() / 2;
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(middle, f32::total_cmp).1)
}

fn list_labeled_points(person: &Person) -> impl Iterator<Item = Vec2> {
    (person.keypoints_2d.iter().filter(|point| point[2] > 0.0)).map(|point| Vec2::from_slice(point))
}

/// Fails if the median sample of `people` has boxes, keypoints or poses in a wrong unit.
pub(crate) fn check_units(people: &[Person], skeleton: &Skeleton) -> Result<()> {
    let compute_median_of = |measure: &dyn Fn(&Person) -> Option<f32>| {
        compute_median(people.iter().filter_map(measure))
    };

    if let Some(coordinate) =
        compute_median_of(&|person| Some(Vec2::from(person.center).abs().max_element()))
    {
        ensure!(
            coordinate >= MIN_COORDINATE_PIXELS,
            "the box's `center` has no coordinate above {coordinate} in the median sample, so it seems to be \
             normalized; convert it to pixels in the entry's DATASET_FILE or URLS"
        );
    }
    let compute_max_coordinate = |person: &Person| {
        list_labeled_points(person)
            .map(|point| point.abs().max_element())
            .reduce(f32::max)
    };
    if let Some(coordinate) = compute_median_of(&compute_max_coordinate) {
        ensure!(
            coordinate >= MIN_COORDINATE_PIXELS,
            "the 2D keypoints have no coordinate above {coordinate} in the median sample, so they seem to be \
             normalized; convert them to pixels in the entry's DATASET_FILE or URLS"
        );
    }
    let compute_min_distance = |person: &Person| {
        let offsets = list_labeled_points(person).map(|point| point - Vec2::from(person.center));
        offsets
            .map(|offset| offset.abs().max_element() / person.longer_side())
            .reduce(f32::min)
    };
    if let Some(distance) = compute_median_of(&compute_min_distance) {
        ensure!(
            distance <= MAX_KEYPOINT_DISTANCE,
            "all 2D keypoints of the median sample are outside its box, the nearest {distance:.1} box sides from \
             the center; convert keypoints and boxes to pixels of the same image in the entry's DATASET_FILE or URLS"
        );
    }
    let compute_max_angle = |person: &Person| {
        (person.pose.as_ref()?.iter())
            .map(|&rotation| Vec3::from(rotation).length())
            .reduce(f32::max)
    };
    if let Some(angle) = compute_median_of(&compute_max_angle) {
        ensure!(
            angle <= MAX_ANGLE_RADIANS,
            "the pose of the median sample rotates a joint by {angle:.0} radians, so it seems to be in degrees; \
             convert it to radians, or set the entry's USE_POSE=false"
        );
    }
    let compute_extent_3d = |person: &Person| {
        let labeled_count = person
            .keypoints_3d
            .iter()
            .filter(|point| point[3] > 0.0)
            .count();
        (labeled_count >= MIN_KEYPOINT_COUNT_3D).then(|| compute_extent(&person.keypoints_3d))
    };
    if let Some(extent) = compute_median_of(&compute_extent_3d) {
        ensure!(
            extent > 0.0,
            "all labeled 3D keypoints of the median sample are at one point; give unlabeled keypoints \
             confidence 0 in the entry's DATASET_FILE or URLS"
        );
        ensure!(
            extent >= skeleton.min_extent_meters,
            "the 3D keypoints of the median sample span {extent} m, expected at least {} for a {}; \
             set the entry's KEYPOINTS_3D_UNIT to their unit: `m`, `cm` or `mm`",
            skeleton.min_extent_meters,
            skeleton.name
        );
    }
    Ok(())
}
