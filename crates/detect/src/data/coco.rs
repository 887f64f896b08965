//! Boxes from a file in COCO's JSON format.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_config::Size;
use baton_data::coco::{CocoFile, CocoImage, Flag, Id, Numbers};
use serde::Deserialize;

use super::{Annotations, enclose_rotated_box};
use crate::{Object, ObjectKind};

#[derive(Deserialize)]
struct Instance {
    image_id: Id,
    category_id: Id,
    bbox: Numbers,
    iscrowd: Option<Flag>,
    #[serde(default)]
    attributes: serde_json::Value,
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
    supercategory: Option<serde_json::Value>,
    keypoints: Option<serde::de::IgnoredAny>,
}

impl Category {
    fn get_parent_name(&self) -> Option<&str> {
        self.supercategory.as_ref()?.as_str()
    }
}

/// Reads every image, with or without boxes, and every category but a root.
pub fn read_annotations(path: &Path, directory: &Path) -> Result<Annotations> {
    let mut annotations = Annotations::new(path.into(), directory.into());
    annotations.has_coco_names = true;
    add_coco_file(annotations, CocoFile::read(path)?).with_context(|| path.display().to_string())
}

/// The categories that have no annotation and are the supercategory of another. Roboflow writes one.
fn find_root_ids(file: &CocoFile<Instance, Category>) -> HashSet<&Id> {
    let parent_names: HashSet<_> = file
        .categories
        .iter()
        .map(Category::get_parent_name)
        .collect();
    let is_parent = |category: &&Category| {
        let name = Some(category.name.as_str());
        // COCO's `person` is its own supercategory.
        category.get_parent_name() != name && parent_names.contains(&name)
    };
    let mut root_ids: HashSet<_> = (file.categories.iter().filter(is_parent))
        .map(|category| &category.id)
        .collect();
    for instance in &file.annotations {
        root_ids.remove(&instance.category_id);
    }
    root_ids
}

/// The category in which Label Studio puts keypoints, if the file has others for boxes.
fn find_keypoint_category_id(categories: &[Category]) -> Option<&Id> {
    let is_match =
        |category: &&Category| category.name == "default" && category.keypoints.is_some();
    let category = categories.iter().find(is_match)?;
    (categories.len() > 1).then_some(&category.id)
}

fn add_coco_file(
    mut annotations: Annotations,
    file: CocoFile<Instance, Category>,
) -> Result<Annotations> {
    let (mut classes, mut image_indices) = (HashMap::new(), HashMap::new());
    let root_ids = find_root_ids(&file);
    let keypoint_category_id = find_keypoint_category_id(&file.categories);
    for Category { id, name, .. } in &file.categories {
        if root_ids.contains(id) || Some(id) == keypoint_category_id {
            continue;
        }
        ensure!(
            !name.trim().is_empty(),
            "the category with the id {id} has no name"
        );
        let class = annotations.intern_class(name.trim());
        ensure!(
            classes.insert(id, class).unwrap_or(class) == class,
            "two categories have the id {id}"
        );
    }
    for (image_index, CocoImage { id, .. }) in file.images.iter().enumerate() {
        ensure!(
            image_indices.insert(id, image_index).is_none(),
            "two images have the id {id}"
        );
    }
    let mut objects = vec![Vec::new(); file.images.len()];
    for (index, instance) in file.annotations.iter().enumerate() {
        let Instance {
            image_id,
            category_id,
            bbox,
            iscrowd,
            attributes,
        } = instance;
        if Some(category_id) == keypoint_category_id {
            continue;
        }
        let degrees = attributes["rotation"].as_f64().unwrap_or(0.0) as f32;
        let convert_instance = || {
            let [x, y, width, height] = bbox.to_bbox()?;
            let class = *classes
                .get(category_id)
                .with_context(|| format!("no category has the id {category_id}"))?;
            let image_index = *image_indices
                .get(image_id)
                .with_context(|| format!("no image has the id {image_id}"))?;
            let kind = if iscrowd.is_some_and(Flag::is_set) {
                ObjectKind::Crowd
            } else {
                ObjectKind::Regular
            };
            anyhow::Ok((
                image_index,
                Object {
                    class,
                    kind,
                    corners: enclose_rotated_box([x, y, x + width, y + height], degrees),
                },
            ))
        };
        let (image_index, object) =
            convert_instance().with_context(|| format!("annotations[{index}]"))?;
        objects[image_index].push(object);
    }
    for (image, objects) in file.images.iter().zip(objects) {
        let [width, height] = image
            .size()
            .map_or([0; 2], |size| size.map(|side| side.get() as usize));
        annotations.push(Path::new(&image.file_name), Size { height, width }, objects);
    }
    Ok(annotations)
}
