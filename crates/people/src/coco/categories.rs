//! Selects the categories of a COCO file that hold subjects, and maps their keypoint names to indices.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::annotation::Annotation;
use crate::{Skeleton, find_keypoint_index};
use baton_data::coco::Id;
use log::warn;

#[derive(Deserialize)]
pub struct Category {
    pub id: Id,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    supercategory: serde_json::Value,
    #[serde(default)]
    keypoints: Vec<String>,
}

/// The IDs of the categories that hold subjects of `skeleton`.
///
/// Animals have noses and knees too. So if [`Skeleton::coco_category`] has keypoints, a category is
/// excluded unless it is related to that one or has the same keypoint names.
fn find_subject_ids<'a>(
    categories: &'a [Category],
    annotations: &[Annotation],
    skeleton: &Skeleton,
    path: &Path,
) -> HashSet<&'a Id> {
    let is_named = |category: &Category, name: &str| category.name.eq_ignore_ascii_case(name);
    let subject_name = (skeleton.coco_category)
        .filter(|name| categories.iter().any(|category| is_named(category, name)));
    // Label Studio puts all keypoints in `default`.
    let is_related = |category: &Category| {
        subject_name.is_some_and(|subject_name| {
            (category.supercategory.as_str())
                .is_some_and(|name| name.eq_ignore_ascii_case(subject_name))
                || is_named(category, subject_name)
                || is_named(category, "default")
        })
    };
    let annotated_ids: HashSet<&Id> = (annotations.iter())
        .filter(|annotation| !annotation.get_keypoint_values().is_empty())
        .map(|annotation| &annotation.category_id)
        .collect();
    // In CVAT, `person` may label boxes only, and the skeleton has another name.
    let references: Vec<&Category> = (categories.iter())
        .filter(|category| {
            is_related(category)
                && (!category.keypoints.is_empty() || annotated_ids.contains(&category.id))
        })
        .collect();
    let (subjects, excluded): (Vec<&Category>, _) = categories.iter().partition(|category| {
        let has_same_names = |reference: &&Category| {
            !category.keypoints.is_empty() && reference.keypoints == category.keypoints
        };
        references.is_empty() || is_related(category) || references.iter().any(has_same_names)
    });
    let excluded_names: Vec<_> = (excluded.iter())
        .filter(|category| annotated_ids.contains(&category.id))
        .map(|category| &category.name)
        .collect();
    if let Some(reference) = references.first()
        && !excluded_names.is_empty()
    {
        warn!(
            "{}: the categories {excluded_names:?} are skipped, because their keypoint names differ from those of {:?}",
            path.display(),
            reference.name
        );
    }
    subjects.iter().map(|category| &category.id).collect()
}

/// The skeleton's index for each keypoint of each category. Categories of other subjects have no keypoints.
/// `configured_names` is `KEYPOINT_NAMES`.
pub fn map_keypoints<'a>(
    categories: &'a [Category],
    annotations: &[Annotation],
    configured_names: Option<&[String]>,
    skeleton: &Skeleton,
    path: &Path,
) -> Result<HashMap<&'a Id, Vec<Option<usize>>>> {
    let subject_ids = find_subject_ids(categories, annotations, skeleton, path);
    let (mut indices_by_category, mut unknown_names) = (HashMap::new(), Vec::new());
    for category in categories {
        let names = if subject_ids.contains(&category.id) {
            configured_names.unwrap_or(&category.keypoints)
        } else {
            &[]
        };
        let mut keypoint_indices = Vec::new();
        for name in names {
            let keypoint_index = find_keypoint_index(skeleton, name);
            if keypoint_index.is_none() {
                unknown_names.push(name);
            } else if let Some(index) = keypoint_indices
                .iter()
                .position(|&other| other == keypoint_index)
            {
                bail!(
                    "category {}: {:?} and {name:?} are the same keypoint",
                    category.id,
                    names[index]
                );
            }
            keypoint_indices.push(keypoint_index);
        }
        ensure!(
            indices_by_category
                .get(&category.id)
                .is_none_or(|other| *other == keypoint_indices),
            "two categories have the id {}",
            category.id
        );
        indices_by_category.insert(&category.id, keypoint_indices);
    }
    ensure!(
        indices_by_category.values().flatten().any(Option::is_some),
        "`categories` names no known `keypoints` of a {}: found {unknown_names:?}, expected some of {:?}; \
         list their names in the entry's KEYPOINT_NAMES",
        skeleton.name,
        skeleton.keypoint_names
    );
    if !unknown_names.is_empty() {
        warn!(
            "{}: these keypoints match no known keypoint and are not used: {unknown_names:?}",
            path.display()
        );
    }
    Ok(indices_by_category)
}
