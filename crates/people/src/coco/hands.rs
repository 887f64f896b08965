//! The side and the keypoint order of hands, which COCO's layout does not define.

use anyhow::{Result, bail, ensure};
use baton_config::HandSide;
use glam::Vec2;

use super::annotation::Annotation;
use crate::Person;

/// The names of CVAT attributes that hold a side.
const SIDE_ATTRIBUTES: [&str; 4] = ["hand_type", "handedness", "hand", "side"];

/// The side that `name` contains, as in `Left hand`, `left_hand` and `leftHand`.
pub fn parse_side(name: &str) -> Option<HandSide> {
    let name = name.to_lowercase();
    match (name.contains("left"), name.contains("right")) {
        (true, false) => Some(HandSide::Left),
        (false, true) => Some(HandSide::Right),
        _ => None,
    }
}

/// The side that `annotation` itself states.
pub fn read_side(annotation: &Annotation) -> Result<Option<HandSide>> {
    if let Some(text) = &annotation.hand_type {
        let Some(side) = parse_side(text) else {
            bail!("`hand_type` is {text:?}, expected \"left\" or \"right\"");
        };
        return Ok(Some(side));
    }
    let mut attributes = annotation.attributes.as_object().into_iter().flatten();
    Ok(attributes.find_map(|(name, value)| {
        let is_side = SIDE_ATTRIBUTES
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name));
        parse_side(value.as_str().filter(|_| is_side)?)
    }))
}

/// Detects finger keypoints that are ordered from tip to base while their names are from base to tip, as in
/// MMPose's file of RHD.
#[derive(Default)]
pub struct FingerOrderCheck {
    thumb_count: usize,
    reversed_count: usize,
}

impl FingerOrderCheck {
    pub fn add_hand(&mut self, hand: &Person, thumb_keypoints: [usize; 3]) {
        let points = thumb_keypoints.map(|keypoint_index| hand.keypoints_2d[keypoint_index]);
        if points.iter().all(|point| point[2] > 0.0) {
            let [wrist, base, tip] = points.map(|point| Vec2::from_slice(&point));
            self.thumb_count += 1;
            self.reversed_count += usize::from(wrist.distance(tip) < wrist.distance(base));
        }
    }

    pub fn finish(self) -> Result<()> {
        let Self {
            thumb_count,
            reversed_count,
        } = self;
        ensure!(
            2 * reversed_count <= thumb_count,
            "in {reversed_count} of {thumb_count} hands, `thumb4` (the tip) is closer to the wrist than `thumb1`, \
             so the names seem to be in another order than the keypoints; list them in the entry's KEYPOINT_NAMES"
        );
        Ok(())
    }
}
