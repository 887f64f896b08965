//! The box annotations of a dataset of image files, independent of the file format.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{Config, Size};
use baton_data::coco::locate_image;
use baton_data::{Digester, Image, Names, Source, escape_name};
use log::warn;

use crate::Object;
use crate::boxes::{has_area, intersect_boxes};
use crate::transform::{check_object_count, get_extent};

/// Images and their objects, in pixels and with the dataset's class indices.
#[derive(Default)]
pub struct Annotations {
    /// The label file or directory, for messages.
    label_source: PathBuf,
    directory: PathBuf,
    /// The files and directories that the labels were read from.
    pub label_paths: Vec<PathBuf>,
    /// Whether `files` are the `file_name`s of a COCO file, and not the names in a directory.
    pub has_coco_names: bool,
    files: Names,
    /// Each image's stated size, and the end of its range in `objects`.
    images: Vec<(Option<Size>, usize)>,
    objects: Vec<Object>,
    /// The index of each class.
    pub classes: HashMap<String, usize>,
    /// The number of boxes skipped for having no area, and the image of the first.
    empty_boxes: Option<(usize, String)>,
}

impl Annotations {
    pub fn new(label_source: PathBuf, directory: PathBuf) -> Self {
        Self {
            label_paths: vec![label_source.clone()],
            label_source,
            directory,
            ..Self::default()
        }
    }

    /// The index of a class, which is added if it is new.
    pub fn intern_class(&mut self, name: &str) -> usize {
        let next_index = self.classes.len();
        *self.classes.entry(name.into()).or_insert(next_index)
    }

    /// Adds an image. A stated side of 0 means that the size is unknown.
    pub fn push(&mut self, file: &Path, size: Size, objects: impl IntoIterator<Item = Object>) {
        let size = Some(size).filter(|size| size.height > 0 && size.width > 0);
        for object in objects {
            if has_area(object.corners) {
                self.objects.push(object);
            } else {
                self.empty_boxes
                    .get_or_insert_with(|| (0, escape_name(file)))
                    .0 += 1;
            }
        }
        self.files.push_path(file);
        self.images.push((size, self.objects.len()));
    }

    /// Fails if there is no box and `allow_unlabeled` is false, or if the boxes are not in pixels.
    pub fn check_boxes(&self, allow_unlabeled: bool) -> Result<()> {
        let label_source = self.label_source.display();
        ensure!(
            allow_unlabeled || !self.objects.is_empty(),
            "{label_source} has no box; set the entry's ALLOW_UNLABELED=true if its images are all background"
        );
        // VOC's corners were moved by 1, and the margin allows for a center in place of a corner.
        let is_normalized = |object: &Object| object.corners.iter().all(|value| value.abs() <= 2.0);
        ensure!(
            self.objects.is_empty() || !self.objects.iter().all(is_normalized),
            "all boxes of {label_source} lie within 2 pixels of the corner; expected pixels, not fractions of the image size"
        );
        Ok(())
    }

    /// The class names, in index order.
    fn list_class_names(&self) -> Vec<&String> {
        let mut names = Vec::from_iter(self.classes.keys());
        names.sort_unstable_by_key(|&name| self.classes[name]);
        names
    }

    fn get_objects(&self, image_index: usize) -> &[Object] {
        let start = image_index
            .checked_sub(1)
            .map_or(0, |previous| self.images[previous].1);
        &self.objects[start..self.images[image_index].1]
    }
}

/// A `Source` over annotations, with their classes mapped to the model's classes.
pub struct AnnotatedImages {
    config: Config,
    annotations: Arc<Annotations>,
    /// The model's class index for each class of `annotations`.
    classes: Vec<Option<usize>>,
}

impl AnnotatedImages {
    /// Objects whose class `find_class_index` does not find are skipped, with a warning.
    pub fn new(
        annotations: Arc<Annotations>,
        find_class_index: impl Fn(&str) -> Option<usize>,
        config: &Config,
    ) -> Result<Self> {
        let names = annotations.list_class_names();
        let source = Self {
            config: config.clone(),
            classes: names.iter().map(|name| find_class_index(name)).collect(),
            annotations: annotations.clone(),
        };
        let (label_source, len) = (annotations.label_source.display(), source.len());
        for index in 0..len {
            check_object_count(
                source.list_objects(index).count(),
                config.detect.max_objects,
            )
            .with_context(|| source.describe(index))?;
        }

        let mut unknown_counts = BTreeMap::<_, usize>::new();
        for object in annotations
            .objects
            .iter()
            .filter(|object| source.classes[object.class].is_none())
        {
            *unknown_counts.entry(names[object.class]).or_default() += 1;
        }
        if !unknown_counts.is_empty() {
            let count: usize = unknown_counts.values().sum();
            let mut name_list: Vec<_> = unknown_counts
                .keys()
                .take(10)
                .map(|name| format!("{name:?}"))
                .collect();
            name_list.extend((unknown_counts.len() > 10).then(|| "...".into()));
            let name_list = name_list.join(", ");
            ensure!(
                count < annotations.objects.len(),
                "{label_source} has no object of MODEL.CLASSES, only of {name_list}"
            );
            warn!(
                "{label_source}: MODEL.CLASSES lacks {name_list}, so their objects are skipped ({count} in total)"
            );
        }
        if let Some((count, first_image)) = &annotations.empty_boxes {
            warn!(
                "{label_source}: boxes with no area are skipped ({count} in total, the first in {first_image})"
            );
        }
        Ok(source)
    }

    fn list_objects(&self, image_index: usize) -> impl Iterator<Item = Object> {
        let map_class =
            |object: &Object| self.classes[object.class].map(|class| Object { class, ..*object });
        self.annotations
            .get_objects(image_index)
            .iter()
            .filter_map(map_class)
    }
}

impl Source<Vec<Object>> for AnnotatedImages {
    fn len(&self) -> usize {
        self.annotations.images.len()
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, Vec<Object>)> {
        let (directory, name) = (
            &self.annotations.directory,
            self.annotations.files.get_path(index),
        );
        let image = Image::open(
            &match name.to_str().filter(|_| self.annotations.has_coco_names) {
                Some(name) => locate_image(directory, name),
                None => directory.join(name),
            },
        )?;
        let stated_size = self.annotations.images[index].0;
        let image = match stated_size {
            Some(size) => image.with_expected_size(size),
            // Applies the EXIF orientation, which can swap width and height.
            None => image.apply_config(&self.config)?,
        };
        let image_size = stated_size.unwrap_or(image.size());
        let [width, height] = get_extent(image_size);
        for Object { corners, .. } in self.list_objects(index) {
            ensure!(
                has_area(intersect_boxes(corners, [0.0, 0.0, width, height])),
                "the box with the corners {corners:?} is outside the image of {image_size}; does IMG_DIR contain resized images?"
            );
        }
        Ok((image, self.list_objects(index).collect()))
    }

    fn describe(&self, index: usize) -> String {
        format!(
            "image {:?} of {}",
            &self.annotations.files[index],
            self.annotations.label_source.display()
        )
    }

    fn compute_digest(&self) -> Option<String> {
        let annotations = &self.annotations;
        let mut digester = Digester::new("boxes");
        annotations.files.add_to_digest(&mut digester);
        for &(_, object_end) in &annotations.images {
            digester.add_integer(object_end as u64);
        }
        let class_names = annotations.list_class_names();
        for object in &annotations.objects {
            digester
                .add_bytes(class_names[object.class])
                .add_integer(object.kind as u64)
                .add_slice(&object.corners);
        }
        Some(digester.finish())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        self.annotations.label_paths.clone()
    }
}
