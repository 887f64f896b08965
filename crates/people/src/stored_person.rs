//! The serialized form of a [`Person`] in packs.
//!
//! postcard stores fields in order and variants by index, without names. The fields of [`StoredPerson`]
//! are therefore fixed. To store another label, add a variant at the end of [`OptionalLabel`].

use baton_config::Gender;
use serde::{Deserialize, Serialize};

use crate::{Intrinsics, Person};

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredPerson {
    center: [f32; 2],
    extent: [f32; 2],
    expansion: Option<f32>,
    is_right: bool,
    keypoints_2d: Vec<[f32; 3]>,
    keypoints_3d: Vec<[f32; 4]>,
    pose: Option<Vec<[f32; 3]>>,
    optional_labels: OptionalLabels,
}

/// The first two variants have the bytes of `Option<[f32; 10]>`, which ends the records of Baton 0.2.0.
#[derive(Serialize, Deserialize)]
enum OptionalLabels {
    None,
    TenBetas([f32; 10]),
    List(Vec<OptionalLabel>),
}

#[derive(Serialize, Deserialize)]
enum OptionalLabel {
    Betas(Vec<f32>),
    Gender(Gender),
    Intrinsics(Intrinsics),
    Translation([f32; 3]),
}

impl From<Person> for StoredPerson {
    fn from(person: Person) -> Self {
        let labels = [
            person.betas.map(OptionalLabel::Betas),
            person.gender.map(OptionalLabel::Gender),
            person.intrinsics.map(OptionalLabel::Intrinsics),
            person.translation.map(OptionalLabel::Translation),
        ];
        Self {
            center: person.center,
            extent: person.extent,
            expansion: person.expansion,
            is_right: person.is_right,
            keypoints_2d: person.keypoints_2d,
            keypoints_3d: person.keypoints_3d,
            pose: person.pose,
            optional_labels: OptionalLabels::List(labels.into_iter().flatten().collect()),
        }
    }
}

impl From<StoredPerson> for Person {
    fn from(stored: StoredPerson) -> Self {
        let mut person = Self {
            center: stored.center,
            extent: stored.extent,
            expansion: stored.expansion,
            is_right: stored.is_right,
            keypoints_2d: stored.keypoints_2d,
            keypoints_3d: stored.keypoints_3d,
            pose: stored.pose,
            betas: None,
            gender: None,
            intrinsics: None,
            translation: None,
        };
        let labels = match stored.optional_labels {
            OptionalLabels::None => Vec::new(),
            OptionalLabels::TenBetas(betas) => vec![OptionalLabel::Betas(betas.into())],
            OptionalLabels::List(labels) => labels,
        };
        for label in labels {
            match label {
                OptionalLabel::Betas(betas) => person.betas = Some(betas),
                OptionalLabel::Gender(gender) => person.gender = Some(gender),
                OptionalLabel::Intrinsics(intrinsics) => person.intrinsics = Some(intrinsics),
                OptionalLabel::Translation(offset) => person.translation = Some(offset),
            }
        }
        person
    }
}
