//! Collects the subjects of all images into an npz file, with one row per subject.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_body::export::NpzWriter;
use baton_trainer::PredictionTable;
use baton_trainer::tools::compare_paths_naturally;
use serde_json::{Map, Value};

use crate::Hmr;

/// One float field of all subjects, in the order in which they were added.
struct Column {
    name: &'static str,
    /// The shape of one subject's value.
    shape: Vec<usize>,
    values: Vec<f32>,
}

struct Frame {
    path: PathBuf,
    /// Its rows in each column, or `None` if its prediction failed.
    rows: Option<std::ops::Range<usize>>,
}

pub struct SubjectTable {
    subjects_key: &'static str,
    frames: Vec<Frame>,
    columns: Vec<Column>,
    row_count: usize,
    /// For a one-sided model, each row's `right`.
    is_right: Option<Vec<bool>>,
}

impl SubjectTable {
    pub fn new(task: &Hmr) -> Self {
        let skeleton = task.body.skeleton;
        let keypoint_count = skeleton.keypoint_count();
        let mut shapes = vec![
            ("box", vec![4]),
            ("score", vec![]),
            ("global_orient", vec![3]),
            ("betas", vec![skeleton.beta_count]),
            ("camera", vec![3]),
            ("translation", vec![3]),
            ("focal_length", vec![]),
            ("principal_point", vec![2]),
            ("keypoints_3d", vec![keypoint_count, 3]),
            ("keypoints_2d", vec![keypoint_count, 2]),
        ];
        shapes.extend((skeleton.pose_parts.iter()).map(|&(name, count)| (name, vec![count, 3])));
        if !task.config.has_full_image_camera() {
            shapes.push(("crop_camera_keypoints_2d", vec![keypoint_count, 2]));
        }
        let create_column = |(name, shape)| Column {
            name,
            shape,
            values: Vec::new(),
        };
        Self {
            subjects_key: task.conventions.subjects_key,
            frames: Vec::new(),
            columns: shapes.into_iter().map(create_column).collect(),
            row_count: 0,
            is_right: skeleton.is_one_sided.then(Vec::new),
        }
    }
}

/// Appends the numbers of `value` in row-major order. A missing number is NaN.
fn append_numbers(numbers: &mut Vec<f32>, value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| append_numbers(numbers, item)),
        _ => numbers.push(value.as_f64().map_or(f32::NAN, |number| number as f32)),
    }
}

impl PredictionTable for SubjectTable {
    fn add_image(&mut self, path: &Path, fields: Option<&Map<String, Value>>) {
        let subjects = fields.and_then(|fields| fields.get(self.subjects_key)?.as_array());
        let first_row = self.row_count;
        for subject in subjects.into_iter().flatten() {
            for column in &mut self.columns {
                append_numbers(&mut column.values, &subject[column.name]);
            }
            if let Some(is_right) = &mut self.is_right {
                is_right.push(subject["right"] == true);
            }
            self.row_count += 1;
        }
        self.frames.push(Frame {
            path: path.into(),
            rows: subjects.map(|_| first_row..self.row_count),
        });
    }

    fn write_file(&mut self, path: &Path) -> Result<()> {
        // A shell expands `*.jpg` in lexicographic order.
        (self.frames).sort_by(|a, b| compare_paths_naturally(&a.path, &b.path));
        let (mut rows, mut frame_indices, mut person_indices) = (vec![], vec![], vec![]);
        for (frame_index, frame) in (0i64..).zip(&self.frames) {
            for (person_index, row) in (0i64..).zip(frame.rows.clone().unwrap_or_default()) {
                rows.push(row);
                frame_indices.push(frame_index);
                person_indices.push(person_index);
            }
        }
        let names: Vec<_> = (self.frames.iter())
            .map(|frame| frame.path.to_string_lossy().into_owned())
            .collect();
        let failures = self.frames.iter().map(|frame| frame.rows.is_none());

        let mut file = NpzWriter::create(path)?;
        file.write_strings("frame_names", &names)?;
        file.write_array("frame_failed", &[names.len()], failures)?;
        file.write_array("frame_index", &[rows.len()], frame_indices)?;
        file.write_array("person_index", &[rows.len()], person_indices)?;
        for column in &self.columns {
            let len: usize = column.shape.iter().product();
            let values = (rows.iter()).flat_map(|&row| &column.values[row * len..][..len]);
            let shape = [&[rows.len()], &column.shape[..]].concat();
            file.write_array(column.name, &shape, values.copied())?;
        }
        if let Some(is_right) = &self.is_right {
            let values = rows.iter().map(|&row| is_right[row]);
            file.write_array("right", &[rows.len()], values)?;
        }
        file.finish()
    }
}
