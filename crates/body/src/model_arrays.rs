//! Reads and validates the arrays of a model file.

use anyhow::{Context, Result, ensure};
use baton_data::npz::Array;
use baton_people::{BODY, HAND, SMPL_X, Skeleton};
use glam::Vec3;

use crate::array_file::ArrayFile;
use crate::body::SparseRow;
use crate::joint::has_smpl_joints;
use crate::joint_flip::{JOINT_FLIP, check_joint_flip, match_mirrored_joints};
use crate::rig::{EXTRA_KEYPOINT_COUNT, Rig, SPIN_EXTRA_KEYPOINT_COUNT};
use crate::{BETA_COUNT, Regressor};

pub(crate) const EXTRA_REGRESSOR: &str = "joint_regressor_extra";
pub(crate) const KEYPOINT_JOINTS: &str = "keypoint_joints";
/// A joint's index is stored in one byte.
const MAX_JOINT_COUNT: usize = 255;
/// A model with more shape directions than this is used with [`BETA_COUNT`] of them by default.
const MAX_DEFAULT_BETA_COUNT: usize = 16;

impl ArrayFile<'_> {
    /// Indices of `len` vertices or joints.
    pub fn read_indices(
        &self,
        name: &str,
        shape: &[Option<usize>],
        len: usize,
    ) -> Result<Vec<usize>> {
        let check_index = |(element, value): (usize, f32)| {
            let describe_location = || self.describe_array(name);
            ensure!(
                is_index(value, len),
                "{}: element {element} is {value}, expected an index from 0 to {}",
                describe_location(),
                len - 1
            );
            Ok(value as usize)
        };
        self.read_array(name, shape)?
            .values
            .into_iter()
            .enumerate()
            .map(check_index)
            .collect()
    }

    /// `[vertices, 3, betas]`. `beta_count` is `SMPL.NUM_BETAS`.
    pub fn read_shape_dirs(
        &self,
        vertex_count: usize,
        skeleton: &Skeleton,
        beta_count: Option<usize>,
    ) -> Result<Vec<f32>> {
        let array = self.read_array("shapedirs", &[Some(vertex_count), Some(3), None])?;
        let direction_count = array.shape[2];
        // The last directions of SMPL-X are facial expressions: 10 in version 1.0, and 100 in 1.1.
        let available_count = match (*skeleton == SMPL_X, direction_count) {
            (true, 20) => 10,
            (true, 400) => 300,
            _ => direction_count,
        };
        let uses_all =
            available_count <= MAX_DEFAULT_BETA_COUNT && ![BODY, HAND].contains(skeleton);
        let default_count = if uses_all {
            available_count
        } else {
            available_count.min(BETA_COUNT)
        };
        let used_count = beta_count.unwrap_or(default_count).max(1);
        ensure!(
            used_count <= available_count,
            "{}: found {available_count} shape directions, expected at least {used_count} (SMPL.NUM_BETAS)",
            self.describe_array("shapedirs")
        );
        Ok(array
            .values
            .chunks_exact(direction_count)
            .flat_map(|dirs| &dirs[..used_count])
            .copied()
            .collect())
    }

    pub fn read_pose_dirs(
        &self,
        vertex_count: usize,
        skeleton: &Skeleton,
    ) -> Result<Option<Vec<f32>>> {
        let array = self.read_array(
            "posedirs",
            &[
                Some(vertex_count),
                Some(3),
                Some(skeleton.pose_feature_count()),
            ],
        )?;
        Ok(Some(array.values).filter(|dirs| dirs.iter().any(|&dir| dir != 0.0)))
    }

    pub fn read_weights(&self, vertex_count: usize, joint_count: usize) -> Result<Vec<Vec<f32>>> {
        let array = self.read_array("weights", &[Some(vertex_count), Some(joint_count)])?;
        let weights: Vec<_> = array
            .values
            .chunks_exact(joint_count)
            .map(<[f32]>::to_vec)
            .collect();
        for (vertex, row) in weights.iter().enumerate() {
            let sum: f32 = row.iter().sum();
            ensure!(
                (sum - 1.0).abs() < 0.01,
                "{}: row {vertex} sums to {sum}, expected 1",
                self.describe_array("weights")
            );
        }
        Ok(weights)
    }

    /// The root's entry is not read: files encode "no parent" as -1 or as 4294967295.
    pub fn read_parents(&self, joint_count: Option<usize>) -> Result<Vec<Option<usize>>> {
        let table = self.read_array("kintree_table", &[Some(2), joint_count])?;
        let joint_count = table.shape[1];
        ensure!(
            (2..=MAX_JOINT_COUNT).contains(&joint_count),
            "{}: found {joint_count} joints, expected 2 to {MAX_JOINT_COUNT}",
            self.describe_array("kintree_table")
        );
        let mut parents = vec![None; joint_count];
        for (joint, &parent) in table.values[..joint_count].iter().enumerate().skip(1) {
            ensure!(
                is_index(parent, joint),
                "{}: the parent of joint {joint} is {parent}, expected an earlier joint",
                self.describe_array("kintree_table")
            );
            parents[joint] = Some(parent as usize);
        }
        Ok(parents)
    }

    /// The skeleton of a body whose joints are not those of a known family.
    pub fn read_custom_skeleton(
        &self,
        parents: &[Option<usize>],
        rest_joints: &[Vec3],
    ) -> Result<&'static Skeleton> {
        let joint_flip = match self.contains_array(JOINT_FLIP) {
            true => self.read_indices(JOINT_FLIP, &[Some(parents.len())], parents.len())?,
            false => match_mirrored_joints(parents, rest_joints),
        };
        check_joint_flip(&joint_flip, parents).with_context(|| self.path.display().to_string())?;
        Ok(Skeleton::create_custom_body(joint_flip))
    }

    /// The joint of each of the rig's joint keypoints, for a custom skeleton.
    pub fn read_keypoint_joints(&self, parents: &[Option<usize>], rig: &Rig) -> Result<Vec<usize>> {
        if self.contains_array(KEYPOINT_JOINTS) {
            return self.read_indices(
                KEYPOINT_JOINTS,
                &[Some(rig.joint_keypoints.len())],
                parents.len(),
            );
        }
        let names = (rig.joint_keypoints.iter())
            .map(|&(keypoint, _)| rig.skeleton.keypoint_names[keypoint]);
        ensure!(
            has_smpl_joints(parents),
            "{}: `kintree_table` does not start with SMPL's 22 body joints, so the model needs an array \
             `{KEYPOINT_JOINTS}` with the joint of each of {:?}",
            self.path.display(),
            names.collect::<Vec<_>>()
        );
        Ok(rig.list_keypoint_joints())
    }

    pub fn read_keypoint_vertices(&self, vertex_count: usize, rig: &Rig) -> Result<Vec<usize>> {
        let (keypoints, default_vertices): (Vec<usize>, Vec<_>) =
            rig.vertex_keypoints.iter().copied().unzip();
        if self.contains_array("keypoint_vertices") {
            return self.read_indices(
                "keypoint_vertices",
                &[Some(default_vertices.len())],
                vertex_count,
            );
        }
        let names = keypoints
            .iter()
            .map(|&keypoint| rig.skeleton.keypoint_names[keypoint]);
        ensure!(
            vertex_count == rig.vertex_count,
            "{}: the mesh has {vertex_count} vertices where {} has {}, so it needs an array `keypoint_vertices` \
             with the vertex of each of {:?}",
            self.path.display(),
            rig.name,
            rig.vertex_count,
            names.collect::<Vec<_>>()
        );
        Ok(default_vertices)
    }

    /// The regressor may be for SMPL's vertices, if `to_smpl_vertices` maps the model's to those.
    pub fn read_extra_regressor(
        &self,
        vertex_count: usize,
        to_smpl_vertices: Option<&Regressor>,
    ) -> Result<Vec<SparseRow>> {
        let regressor = self.read_named_or_only_array(EXTRA_REGRESSOR, &[None, None])?;
        let (row_count, column_count) = (regressor.shape[0], regressor.shape[1]);
        ensure!(
            [EXTRA_KEYPOINT_COUNT, SPIN_EXTRA_KEYPOINT_COUNT].contains(&row_count),
            "{}: the extra regressor has {row_count} rows, expected {EXTRA_KEYPOINT_COUNT}, or SPIN's {SPIN_EXTRA_KEYPOINT_COUNT}",
            self.path.display()
        );
        if column_count == vertex_count {
            return Ok(to_sparse_rows(&regressor));
        }
        let map = to_smpl_vertices.filter(|map| map.rows.len() == column_count).with_context(|| {
            format!(
                "{}: the extra regressor has {column_count} columns, and the model {vertex_count} vertices; to use \
                 SMPL's regressor with SMPL-X, set SMPL.SMPLX_TO_SMPL to smplx2smpl.pkl",
                self.path.display()
            )
        })?;
        Ok(to_sparse_rows(&regressor)
            .iter()
            .map(|row| map.compose(row))
            .collect())
    }
}

fn is_index(value: f32, len: usize) -> bool {
    value.fract() == 0.0 && (0.0..len as f32).contains(&value)
}

pub(crate) fn to_sparse_rows(matrix: &Array) -> Vec<SparseRow> {
    let to_sparse_row = |row: &[f32]| {
        row.iter()
            .copied()
            .enumerate()
            .filter(|&(_, weight)| weight != 0.0)
            .collect()
    };
    matrix
        .values
        .chunks_exact(matrix.shape[1].max(1))
        .map(to_sparse_row)
        .collect()
}
