//! Reads the arrays of an npz file of labels as columns.

use anyhow::{Context, Result, bail, ensure};
use baton_config::Gender;
use glam::{Mat3, Quat};

use crate::npz_layout::{KeypointFormats, ParameterArray};
use crate::{BUILTIN_BETAS_MARKER, SMPL_X, ShapeSpace, Skeleton};
use baton_data::npz::Npz;

const ROOT_ARRAY: &str = "global_orient";
const GENDER_ARRAY: &str = "gender";
/// A fit of SMPL-X without these arrays was made with the joints at rest, which is the default of `smplx`.
const FACE_ARRAYS: [&str; 3] = ["jaw_pose", "leye_pose", "reye_pose"];

/// An npz file whose arrays all have `row_count` rows, of which the first `used_row_count` are read.
pub(crate) struct Table {
    pub npz: Npz,
    pub row_count: usize,
    pub used_row_count: usize,
}

impl Table {
    /// An array of `[rows, ..row_shape]`. Its rows may also be stored flat.
    pub fn read_column(&self, name: &str, row_shape: &[usize]) -> Result<Vec<f32>> {
        let row_len = row_shape.iter().product();
        let is_flat =
            row_shape.len() > 1 && self.npz.read_shape(name)? == [self.row_count, row_len];
        let row_shape = if is_flat { &[row_len] } else { row_shape };
        let shape = Vec::from_iter([self.row_count].iter().chain(row_shape).copied().map(Some));
        let mut values = self.npz.read_floats(name, &shape)?.values;
        values.truncate(self.used_row_count * row_len);
        values.shrink_to_fit();
        Ok(values)
    }

    /// The stored shape of one row of an array, without axes of length 1.
    pub fn get_row_shape(&self, name: &str) -> Result<Vec<usize>> {
        let axes = self.npz.read_shape(name)?.into_iter().skip(1);
        Ok(axes.filter(|&len| len != 1).collect())
    }

    /// Each row's `scale` as (width, height).
    pub fn read_scales(&self) -> Result<Vec<f32>> {
        if !self.get_row_shape("scale")?.is_empty() {
            return self.read_column("scale", &[2]);
        }
        let sides = self.read_column("scale", &[])?;
        Ok(sides.iter().flat_map(|&side| [side; 2]).collect())
    }

    /// `[rows, joint_count, 3]`: axis-angle rotations, from those or from rotation matrices.
    pub fn read_rotations(&self, name: &str, joint_count: usize) -> Result<Vec<f32>> {
        let row_shape = self.get_row_shape(name)?;
        if row_shape.ends_with(&[3, 3]) {
            let matrices = self.read_column(name, &[joint_count, 3, 3])?;
            let to_axis_angle = |matrix: &[f32; 9]| {
                let rotation = Quat::from_mat3(&Mat3::from_cols_array(matrix).transpose());
                match *matrix == [0.0; 9] {
                    true => [0.0; 3],
                    false => rotation.normalize().to_scaled_axis().to_array(),
                }
            };
            return Ok(matrices
                .as_chunks()
                .0
                .iter()
                .flat_map(to_axis_angle)
                .collect());
        }
        match row_shape.len() {
            1 => self.read_column(name, &[joint_count * 3]),
            _ => self.read_column(name, &[joint_count, 3]),
        }
    }

    /// Whether the poses in `name` have one joint fewer than `joint_count`, as those of `smplx` do.
    pub fn lacks_root(&self, name: &str, joint_count: usize) -> Result<bool> {
        let row_len: usize = self.get_row_shape(name)?.iter().product();
        Ok([3, 9].map(|len| len * (joint_count - 1)).contains(&row_len))
    }

    /// `[rows, joints, 3]`. The root's rotation may be stored separately, in `global_orient`, and so may
    /// each of the skeleton's [`pose_parts`](Skeleton::pose_parts) after the first.
    pub fn read_poses(&self, name: &str, skeleton: &Skeleton) -> Result<Vec<f32>> {
        let joint_count = skeleton.joint_count();
        let (first_part_count, other_parts) = (skeleton.pose_parts[0].1, &skeleton.pose_parts[1..]);
        let has_root_array = self.npz.contains(ROOT_ARRAY);
        let mut parts = vec![(name, joint_count)];
        if has_root_array && self.lacks_root(name, joint_count)? {
            parts = vec![(ROOT_ARRAY, 1), (name, joint_count - 1)];
        } else if has_root_array && self.lacks_root(name, 1 + first_part_count)? {
            parts = [&[(ROOT_ARRAY, 1), (name, first_part_count)], other_parts].concat();
        }
        let mut poses = vec![0.0; self.used_row_count * joint_count * 3];
        let mut offset = 0;
        for (name, part_joint_count) in parts {
            let len = 3 * part_joint_count;
            if self.npz.contains(name) || !FACE_ARRAYS.contains(&name) {
                let values = self.read_rotations(name, part_joint_count).with_context(|| {
                    format!(
                        "cannot read the poses of a model with {joint_count} joints; set the entry's \
                         USE_POSE=false to drop them"
                    )
                })?;
                let rows = poses.chunks_exact_mut(3 * joint_count);
                for (pose, part) in rows.zip(values.chunks_exact(len)) {
                    pose[offset..][..len].copy_from_slice(part);
                }
            }
            offset += len;
        }
        Ok(poses)
    }

    /// `[rows, betas]`, truncated or padded with zeros to the skeleton's count.
    pub fn read_betas(&self, name: &str, skeleton: &Skeleton) -> Result<Vec<f32>> {
        match self.get_row_shape(name)?[..] {
            [width] if skeleton.accepts_beta_count(width) => {
                let resize_row = |row: &[f32]| {
                    let mut row = row.to_vec();
                    row.resize(skeleton.beta_count, 0.0);
                    row
                };
                let values = self.read_column(name, &[width])?;
                Ok(values.chunks_exact(width).flat_map(resize_row).collect())
            }
            _ => self.read_column(name, &[skeleton.beta_count]),
        }
    }

    /// The body model that the file's betas are for. `pose_arrays` are the arrays that may hold its poses.
    pub fn find_shape_space(&self, pose_arrays: &[ParameterArray]) -> ShapeSpace {
        let has_smplx_joints = |array: &ParameterArray| {
            let is_match = |joint_count| self.lacks_root(array.name, joint_count).unwrap_or(false);
            is_match(SMPL_X.joint_count()) || is_match(SMPL_X.joint_count() + 1)
        };
        if self.npz.contains(BUILTIN_BETAS_MARKER) {
            ShapeSpace::Builtin
        } else if self.npz.contains(FACE_ARRAYS[0]) || pose_arrays.iter().any(has_smplx_joints) {
            ShapeSpace::SmplX
        } else {
            ShapeSpace::Smpl
        }
    }

    /// Each row's gender, or no rows if the file states none.
    pub fn read_genders(&self) -> Result<Vec<Gender>> {
        if !self.npz.contains(GENDER_ARRAY) {
            return Ok(Vec::new());
        }
        let names = self.npz.read_strings(GENDER_ARRAY)?;
        ensure!(
            names.len() == self.row_count,
            "`{GENDER_ARRAY}` has {} rows, expected {}",
            names.len(),
            self.row_count
        );
        let parse_gender = |(row, name): (usize, &String)| match &*name.trim().to_lowercase() {
            "m" | "male" => Ok(Gender::Male),
            "f" | "female" => Ok(Gender::Female),
            "n" | "neutral" => Ok(Gender::Neutral),
            _ => bail!(
                "row {row} of `{GENDER_ARRAY}` is {name:?}, expected `m`, `f`, `male`, `female` or `neutral`"
            ),
        };
        (names[..self.used_row_count].iter().enumerate())
            .map(parse_gender)
            .collect()
    }

    /// The arrays of the first of `formats` that has any labels.
    pub fn read_keypoints(&self, width: usize, formats: KeypointFormats) -> Result<Vec<Keypoints>> {
        let mut labeled_arrays = Vec::new();
        for arrays in formats {
            for &(name, keypoint_indices) in
                arrays.iter().filter(|(name, _)| self.npz.contains(name))
            {
                let values = self.read_column(name, &[keypoint_indices.len(), width])?;
                // Converters fill entire arrays with zeros for labels that a dataset lacks.
                if values
                    .chunks_exact(width)
                    .any(|point| point[width - 1] != 0.0)
                {
                    labeled_arrays.push(Keypoints {
                        keypoint_indices,
                        values,
                    });
                }
            }
            if !labeled_arrays.is_empty() {
                break;
            }
        }
        Ok(labeled_arrays)
    }

    /// The first of `arrays` that has a labeled row, unless `is_used` is false. A row is labeled if no
    /// flag rejects it. Without any flags, a row of zeros is a converter's placeholder.
    pub fn read_parameters(
        &self,
        is_used: Option<bool>,
        arrays: &[ParameterArray],
        read_values: impl Fn(&str) -> Result<Vec<f32>>,
    ) -> Result<Option<Parameters>> {
        for array in arrays.iter().filter(|_| is_used != Some(false)) {
            let has_flags = self.npz.contains(array.flag_name);
            // `has_smpl` serves both `pose` and `shape`, and a file may have only one of them.
            if !(self.npz.contains(array.name) || (has_flags && array.requires_flags)) {
                continue;
            }
            let mut flag_names = vec![
                if has_flags {
                    array.flag_name
                } else {
                    "has_smpl"
                },
                "valid_fit",
            ];
            flag_names.retain(|name| self.npz.contains(name));
            let mut is_row_labeled = vec![true; self.used_row_count];
            for name in &flag_names {
                for (is_labeled, flag) in
                    is_row_labeled.iter_mut().zip(self.read_column(name, &[])?)
                {
                    *is_labeled &= flag > 0.0;
                }
            }
            if !is_row_labeled.contains(&true) {
                continue;
            }
            let values = read_values(array.name)?;
            if flag_names.is_empty() {
                let rows = values.chunks_exact(values.len() / self.used_row_count);
                is_row_labeled = rows
                    .map(|row| row.iter().any(|&value| value != 0.0))
                    .collect();
            }
            if is_row_labeled.contains(&true) {
                let is_ambiguous = array.requires_flags && flag_names.is_empty();
                return Ok(Some(Parameters {
                    values,
                    is_row_labeled,
                    missing_flag_name: is_ambiguous.then_some(array.flag_name),
                }));
            }
        }
        Ok(None)
    }
}

/// `[rows, keypoint_indices.len(), width]`, the last value of each point being its confidence.
pub(crate) struct Keypoints {
    keypoint_indices: &'static [usize],
    values: Vec<f32>,
}

impl Keypoints {
    pub fn merge<const WIDTH: usize>(arrays: &[Self], row: usize, merged: &mut [[f32; WIDTH]]) {
        for Self {
            keypoint_indices,
            values,
        } in arrays
        {
            for (&keypoint_index, point) in keypoint_indices
                .iter()
                .zip(&values.as_chunks::<WIDTH>().0[row * keypoint_indices.len()..])
            {
                if point[WIDTH - 1] != 0.0 {
                    merged[keypoint_index] = *point;
                }
            }
        }
    }
}

/// `[rows, width]`, with a flag for each row.
pub(crate) struct Parameters {
    values: Vec<f32>,
    is_row_labeled: Vec<bool>,
    /// The array of flags that the layout requires and the file lacks.
    pub missing_flag_name: Option<&'static str>,
}

impl Parameters {
    pub fn has_nonzero_label(&self) -> bool {
        let rows = (0..self.is_row_labeled.len()).filter_map(|row| self.get_row(row));
        rows.flatten().any(|&value| value != 0.0)
    }

    pub fn get_row(&self, row: usize) -> Option<&[f32]> {
        let width = self.values.len() / self.is_row_labeled.len();
        self.is_row_labeled[row].then(|| &self.values[row * width..][..width])
    }
}
