//! People and hands from a keypoint file in COCO's JSON layout.

mod annotation;
mod categories;
mod hands;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::{DatasetEntry, HandSide, Size};

use crate::files::{ImageFiles, get_dataset_file};
use crate::label_rules::get_expansion;
use crate::{Person, Skeleton};
use annotation::Annotation;
use baton_data::coco::{CocoFile, CocoImage, Id};
use baton_data::{Digester, Image, Source};
use categories::{Category, map_keypoints};
use hands::FingerOrderCheck;
use log::warn;

const MAX_VISIBILITY: f32 = 3.0;

/// Opens a `CocoKeypoints` entry, checking every person's labels.
///
/// Unknown keypoint names are skipped, with one warning.
pub fn open_coco(
    entry: &DatasetEntry,
    skeleton: &'static Skeleton,
) -> Result<Box<dyn Source<Person>>> {
    ensure!(
        skeleton.keypoint_count() <= u64::BITS as usize,
        "CocoKeypoints supports at most {} keypoints, and a {} has {}",
        u64::BITS,
        skeleton.name,
        skeleton.keypoint_count()
    );
    let path = get_dataset_file(entry)?;
    let mut source = CocoSource {
        path: path.to_owned(),
        skeleton,
        expansion: get_expansion(entry, skeleton, false),
        images: ImageFiles::new(entry)?,
        rows: Vec::new(),
        points: Vec::new(),
    };
    source
        .read_annotations(&CocoFile::read(path)?, entry)
        .with_context(|| path.display().to_string())?;
    Ok(Box::new(source))
}

struct Row {
    /// The index in the file's `annotations`.
    annotation_index: usize,
    /// The image's width and height, if the file gives them.
    size: Option<[NonZeroU32; 2]>,
    center: [f32; 2],
    extent: [f32; 2],
    is_right: bool,
    /// Bit `i` is set if keypoint `i` is labeled.
    labeled_mask: u64,
    /// The offset in [`CocoSource::points`] of the labeled keypoints, which are in index order.
    point_offset: usize,
}

struct CocoSource {
    path: PathBuf,
    skeleton: &'static Skeleton,
    expansion: Option<f32>,
    images: ImageFiles,
    rows: Vec<Row>,
    points: Vec<[f32; 2]>,
}

impl CocoSource {
    fn read_annotations(
        &mut self,
        file: &CocoFile<Annotation, Category>,
        entry: &DatasetEntry,
    ) -> Result<()> {
        let (skeleton, configured_names) = (self.skeleton, entry.keypoint_names.as_deref());
        let is_whole_body = skeleton.has_whole_body_fields
            && file
                .annotations
                .iter()
                .any(Annotation::has_whole_body_hands);
        let mut categories = match is_whole_body {
            true => HashMap::new(),
            false => map_keypoints(
                &file.categories,
                &file.annotations,
                configured_names,
                skeleton,
                &self.path,
            )?,
        };
        if configured_names.is_none() {
            drop_names_without_values(&mut categories, &file.annotations, &self.path);
        }
        let category_sides: HashMap<_, _> = (file.categories.iter())
            .filter_map(|category| Some((&category.id, hands::parse_side(&category.name)?)))
            .collect();
        let mut finger_order = FingerOrderCheck::default();
        let mut read_subjects = |annotation: &Annotation| {
            if is_whole_body {
                return annotation.read_whole_body_hands();
            }
            let category_id = &annotation.category_id;
            let keypoint_indices = (categories.get(category_id))
                .with_context(|| format!("no category has id {category_id}"))?;
            let Some(mut person) = annotation.read_person(keypoint_indices, skeleton)? else {
                return Ok(Vec::new());
            };
            if skeleton.is_one_sided {
                let side = (hands::read_side(annotation)?)
                    .or(category_sides.get(category_id).copied())
                    .or(entry.hand_side);
                // One hand cannot be a mixture of both sides.
                ensure!(
                    side.is_some() || file.annotations.len() == 1,
                    "neither `hand_type` nor the category's name specifies whether it is a left or a right hand; \
                     if all such hands have one side, set the entry's HAND_SIDE to `left` or `right`"
                );
                person.is_right = side != Some(HandSide::Left);
            }
            if let Some(thumb_keypoints) = skeleton.thumb_keypoints {
                finger_order.add_hand(&person, thumb_keypoints);
            }
            Ok(vec![person])
        };
        let mut images = HashMap::with_capacity(file.images.len());
        for image @ CocoImage { id, file_name, .. } in &file.images {
            let other = &images.insert(id, image).unwrap_or(image).file_name;
            ensure!(
                other == file_name,
                "images {other:?} and {file_name:?} have the same id {id}"
            );
        }
        for (index, annotation) in file.annotations.iter().enumerate() {
            if entry
                .num_samples
                .is_some_and(|count| self.rows.len() >= count)
            {
                break;
            }
            let mut add_annotation = || {
                let image_id = &annotation.image_id;
                for person in read_subjects(annotation)? {
                    let image = (images.get(image_id))
                        .with_context(|| format!("no image has id {image_id}"))?;
                    self.push_row(index, image, &person);
                }
                anyhow::Ok(())
            };
            add_annotation().with_context(|| format!("annotations[{index}]"))?;
        }
        if configured_names.is_none() {
            finger_order.finish()?;
        }
        ensure!(
            !self.rows.is_empty(),
            "none of its {} annotations is a person with a labeled keypoint",
            file.annotations.len()
        );
        Ok(())
    }

    fn build_person(&self, row: &Row) -> Person {
        let mut person = Person {
            expansion: self.expansion,
            is_right: row.is_right,
            ..Person::unlabeled(self.skeleton, row.center, row.extent)
        };
        let keypoint_indices = (0..self.skeleton.keypoint_count())
            .filter(|keypoint_index| row.labeled_mask >> keypoint_index & 1 == 1);
        for (keypoint_index, &[x, y]) in keypoint_indices.zip(&self.points[row.point_offset..]) {
            person.keypoints_2d[keypoint_index] = [x, y, 1.0];
        }
        person
    }

    fn push_row(&mut self, annotation_index: usize, image: &CocoImage, person: &Person) {
        let (point_offset, mut labeled_mask) = (self.points.len(), 0);
        for (keypoint_index, &[x, y, confidence]) in person.keypoints_2d.iter().enumerate() {
            if confidence > 0.0 {
                labeled_mask |= 1 << keypoint_index;
                self.points.push([x, y]);
            }
        }
        self.images.push(&image.file_name);
        self.rows.push(Row {
            annotation_index,
            size: image.size(),
            center: person.center,
            extent: person.extent,
            is_right: person.is_right,
            labeled_mask,
            point_offset,
        });
    }
}

impl Source<Person> for CocoSource {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn load(&self, index: usize, _size: Size) -> Result<(Image<'_>, Person)> {
        let (mut image, row) = (self.images.read(index)?, &self.rows[index]);
        if let Some(size) = row.size {
            let [width, height] = size.map(|side| side.get() as usize);
            image = image.with_expected_size(Size { height, width });
        }
        Ok((image, self.build_person(row)))
    }

    fn read_label(&self, index: usize) -> Option<Person> {
        Some(self.build_person(&self.rows[index]))
    }

    fn describe(&self, index: usize) -> String {
        let (path, image) = (self.path.display(), self.images.name(index));
        format!(
            "{path} annotations[{}] (image {image:?})",
            self.rows[index].annotation_index
        )
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("coco keypoints");
        self.images.add_to_digest(&mut digester);
        for row in &self.rows {
            digester
                .add_slice(&[row.center, row.extent])
                .add_integer(row.is_right.into())
                .add_integer(row.labeled_mask);
        }
        Some(digester.add_slice(&self.points).finish())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }
}

/// Shortens each category to the number of keypoints in its longest annotation. In Human-Art, the
/// remaining names belong to another field.
fn drop_names_without_values(
    categories: &mut HashMap<&Id, Vec<Option<usize>>>,
    annotations: &[Annotation],
    path: &Path,
) {
    let mut keypoint_counts = HashMap::new();
    for annotation in annotations {
        let values = annotation.get_keypoint_values();
        // Pairs of coordinates without visibilities must not be read as fewer triples.
        let has_visibilities =
            !(values.iter().skip(2).step_by(3)).any(|&value| value > MAX_VISIBILITY);
        let count = keypoint_counts.entry(&annotation.category_id).or_insert(0);
        *count = if has_visibilities {
            (values.len() / 3).max(*count)
        } else {
            usize::MAX
        };
    }
    for (id, keypoint_indices) in categories {
        if let Some(&count) = keypoint_counts.get(id)
            && (1..keypoint_indices.len()).contains(&count)
        {
            warn!(
                "{}: category {id} names {} keypoints and its annotations have {count}, so the first {count} names are used",
                path.display(),
                keypoint_indices.len()
            );
            keypoint_indices.truncate(count);
        }
    }
}
