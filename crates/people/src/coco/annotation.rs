//! The people or hands of one item of `annotations`.

use anyhow::{Context, Result, ensure};
use glam::Vec2;
use serde::Deserialize;
use serde_json::Value;

use crate::{HAND, Person, Skeleton};
use baton_data::coco::{Flag, Id, Numbers};

#[derive(Deserialize)]
pub struct Annotation {
    pub image_id: Id,
    pub category_id: Id,
    iscrowd: Option<Flag>,
    keypoints: Option<Numbers>,
    bbox: Option<Numbers>,
    /// `left` or `right`.
    pub hand_type: Option<String>,
    /// CVAT's custom attributes.
    #[serde(default)]
    pub attributes: Value,
    // COCO-WholeBody keeps both hands in the annotation of their person.
    lefthand_valid: Option<Flag>,
    lefthand_box: Option<Numbers>,
    lefthand_kpts: Option<Numbers>,
    righthand_valid: Option<Flag>,
    righthand_box: Option<Numbers>,
    righthand_kpts: Option<Numbers>,
}

impl Annotation {
    pub fn get_keypoint_values(&self) -> &[f32] {
        self.keypoints.as_ref().map_or(&[], |numbers| &numbers.0)
    }

    pub fn has_whole_body_hands(&self) -> bool {
        self.lefthand_kpts.is_some() || self.righthand_kpts.is_some()
    }

    /// The subject of `keypoints` and `bbox`.
    pub fn read_person(
        &self,
        keypoint_indices: &[Option<usize>],
        skeleton: &Skeleton,
    ) -> Result<Option<Person>> {
        self.build_person(
            self.get_keypoint_values(),
            self.bbox.as_ref(),
            keypoint_indices,
            skeleton,
        )
    }

    /// The valid hands of a COCO-WholeBody person, whose keypoints are in the order of [`HAND`].
    pub fn read_whole_body_hands(&self) -> Result<Vec<Person>> {
        let keypoint_indices: [_; HAND.keypoint_count()] = std::array::from_fn(Some);
        let mut hands = Vec::new();
        for (side, is_valid, bbox, keypoints) in [
            (
                "left",
                self.lefthand_valid,
                &self.lefthand_box,
                &self.lefthand_kpts,
            ),
            (
                "right",
                self.righthand_valid,
                &self.righthand_box,
                &self.righthand_kpts,
            ),
        ] {
            if let Some(keypoints) = keypoints
                .as_ref()
                .filter(|_| is_valid.is_none_or(Flag::is_set))
            {
                let hand =
                    (self.build_person(&keypoints.0, bbox.as_ref(), &keypoint_indices, &HAND))
                        .with_context(|| format!("the {side} hand"))?;
                hands.extend(hand.map(|hand| Person {
                    is_right: side == "right",
                    ..hand
                }));
            }
        }
        Ok(hands)
    }

    /// `None` for a crowd, and for a subject with no labeled keypoint or a box of less than a pixel.
    fn build_person(
        &self,
        values: &[f32],
        bbox: Option<&Numbers>,
        keypoint_indices: &[Option<usize>],
        skeleton: &Skeleton,
    ) -> Result<Option<Person>> {
        let is_crowd = self.iscrowd.is_some_and(Flag::is_set);
        if is_crowd || values.is_empty() || keypoint_indices.is_empty() {
            return Ok(None);
        }
        ensure!(
            values.len() == keypoint_indices.len() * 3,
            "`keypoints` has {} numbers, expected 3 for each of the category's {} names",
            values.len(),
            keypoint_indices.len()
        );
        let mut keypoints_2d = vec![[0.0; 3]; skeleton.keypoint_count()];
        let (mut low, mut high) = (Vec2::INFINITY, Vec2::NEG_INFINITY);
        for (&keypoint_index, &[x, y, visibility]) in
            keypoint_indices.iter().zip(values.as_chunks().0)
        {
            if let Some(keypoint_index) = keypoint_index
                && visibility > 0.0
            {
                keypoints_2d[keypoint_index] = [x, y, 1.0];
                (low, high) = (low.min(Vec2::new(x, y)), high.max(Vec2::new(x, y)));
            }
        }
        if keypoints_2d.iter().all(|point| point[2] == 0.0) {
            return Ok(None);
        }
        let bbox = bbox.filter(|bbox| !bbox.0.is_empty());
        let (corner, extent) = match bbox.map(Numbers::to_bbox).transpose()? {
            Some([x, y, width, height]) if width.max(height) >= 1.0 => {
                (Vec2::new(x, y), Vec2::new(width, height))
            }
            // Converters write `[0, 0, 0, 0]` for a missing box.
            _ => (low, high - low),
        };
        if extent.max_element() < 1.0 {
            return Ok(None);
        }
        let unlabeled_person = Person::unlabeled(
            skeleton,
            (corner + extent / 2.0).into(),
            (skeleton.box_padding * extent).into(),
        );
        let person = Person {
            keypoints_2d,
            ..unlabeled_person
        };
        person.check(skeleton)?;
        Ok(Some(person))
    }
}
