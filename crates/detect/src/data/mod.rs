//! Finds the model's classes, and opens the datasets that a config lists.

mod annotations;
mod coco;
mod synthetic;
mod voc;
mod voc_xml;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Config, DatasetEntry, DatasetKind, Split};
use baton_data::{Source, read_packed_classes};

use crate::{Corners, Object};
use annotations::{AnnotatedImages, Annotations};
use synthetic::{PERSON, SyntheticScenes};

/// The bounding box of `corners` after a rotation about its center, which CVAT stores as an attribute.
fn enclose_rotated_box(corners: Corners, degrees: f32) -> Corners {
    if degrees == 0.0 {
        return corners;
    }
    let [left, top, right, bottom] = corners;
    let (sin, cos) = degrees.to_radians().sin_cos();
    let (width, height) = (right - left, bottom - top);
    let margin_x = (width * cos.abs() + height * sin.abs() - width) / 2.0;
    let margin_y = (width * sin.abs() + height * cos.abs() - height) / 2.0;
    [
        left - margin_x,
        top - margin_y,
        right + margin_x,
        bottom + margin_y,
    ]
}

pub struct SourceFactory {
    config: Config,
    pub classes: Arc<[String]>,
    /// The training entries by name, if they were read to determine the classes.
    annotation_cache: HashMap<String, Arc<Annotations>>,
}

fn read_annotations(entry: &DatasetEntry) -> Result<Arc<Annotations>> {
    let annotations = match (entry.kind, &entry.dataset_file, &entry.img_dir) {
        (DatasetKind::Voc, _, Some(directory)) => voc::read_annotations(entry, directory),
        (DatasetKind::CocoBoxes, Some(file), Some(directory)) => {
            coco::read_annotations(file, directory)
        }
        (kind, ..) => {
            bail!("TYPE {kind} has no boxes; the detect task reads Voc, CocoBoxes and Synthetic")
        }
    };
    let annotations = annotations?;
    annotations.check_boxes(entry.allow_unlabeled)?;
    Ok(Arc::new(annotations))
}

impl SourceFactory {
    /// Reads the training labels only if neither the config nor the packs name the classes.
    pub fn new(config: &Config) -> Result<Self> {
        let mut annotation_cache = HashMap::new();
        let classes = match config.model.classes.clone() {
            configured if !configured.is_empty() => configured,
            _ => read_packed_classes(config)?
                .map_or_else(|| find_classes(config, &mut annotation_cache), Ok)?,
        };
        let mut seen = BTreeSet::new();
        if let Some(duplicate) = classes.iter().find(|name| !seen.insert(*name)) {
            bail!("MODEL.CLASSES has {duplicate:?} twice");
        }
        Ok(Self {
            config: config.clone(),
            classes: classes.into(),
            annotation_cache,
        })
    }

    /// The index of the class `name`, with a case-insensitive match as the fallback.
    fn find_class_index(&self, name: &str) -> Option<usize> {
        let find_by = |is_equal: fn(&str, &str) -> bool| {
            self.classes.iter().position(|class| is_equal(class, name))
        };
        find_by(str::eq).or_else(|| find_by(str::eq_ignore_ascii_case))
    }

    pub fn open(&self, entry: &DatasetEntry, split: Split) -> Result<Box<dyn Source<Vec<Object>>>> {
        if entry.kind == DatasetKind::Synthetic {
            let class = self.find_class_index(PERSON).with_context(|| {
                format!("TYPE Synthetic renders people, but the model has no class {PERSON:?}")
            })?;
            return Ok(Box::new(SyntheticScenes::new(
                &self.config,
                entry,
                split,
                class,
            )));
        }
        let cached = self
            .annotation_cache
            .get(&entry.name)
            .filter(|_| split == Split::Train);
        let annotations = cached
            .cloned()
            .map_or_else(|| read_annotations(entry), Ok)?;
        let unknown = annotations
            .classes
            .keys()
            .filter(|name| self.find_class_index(name).is_none())
            .min();
        if let Some(name) = unknown.filter(|_| self.config.model.classes.is_empty()) {
            bail!(
                "the class {name:?} is not in the training data; list the classes to learn in MODEL.CLASSES"
            );
        }
        Ok(Box::new(AnnotatedImages::new(
            annotations,
            |name| self.find_class_index(name),
            &self.config,
        )?))
    }
}

/// The sorted classes of all training entries, whose annotations are stored in `annotation_cache`.
fn find_classes(
    config: &Config,
    annotation_cache: &mut HashMap<String, Arc<Annotations>>,
) -> Result<Vec<String>> {
    let mut classes = BTreeSet::new();
    for entry in config.datasets.list_used(Split::Train) {
        if entry.kind == DatasetKind::Synthetic {
            classes.insert(PERSON.to_owned());
            continue;
        }
        let annotations =
            read_annotations(entry).with_context(|| format!("DATASETS.TRAIN.{}", entry.name))?;
        classes.extend(annotations.classes.keys().cloned());
        annotation_cache.insert(entry.name.clone(), annotations);
    }
    ensure!(
        !classes.is_empty(),
        "MODEL.CLASSES is unset, and DATASETS.TRAIN has no object to take classes from"
    );
    let mut spellings = HashMap::new();
    for name in &classes {
        if let Some(other) = spellings.insert(name.to_ascii_lowercase(), name) {
            bail!(
                "the training data has the classes {other:?} and {name:?}; list one in MODEL.CLASSES to merge them, or both to keep them distinct"
            );
        }
    }
    Ok(classes.into_iter().collect())
}
