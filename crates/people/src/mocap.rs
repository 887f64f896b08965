//! Motion capture poses and shapes, without images, for the discriminator and for synthetic people.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::labels::{axis_angle_to_matrix, to_row_major};
use crate::table::Table;
use crate::{MAX_MAGNITUDE, Skeleton};
use baton_data::npz::Npz;
use baton_data::random::Rng;

/// A set of real poses.
pub struct Mocap {
    skeleton: &'static Skeleton,
    row_count: usize,
    /// `[rows, joints, 3]`, axis-angle. An npz file's may lack the root.
    poses: Vec<f32>,
    /// `[rows, betas]`, for an npz file.
    betas: Option<Vec<f32>>,
}

impl Mocap {
    /// Poses without shapes, `[rows, joints, 3]` in axis-angle, with the root in a frame with y up. Each is
    /// also drawn mirrored, and with standard normal betas.
    pub fn from_poses(poses: Vec<f32>, skeleton: &'static Skeleton) -> Self {
        let row_count = poses.len() / (3 * skeleton.joint_count());
        Self {
            skeleton,
            row_count,
            poses,
            betas: None,
        }
    }

    /// Reads an npz file of poses and shapes.
    pub fn open(path: &Path, skeleton: &'static Skeleton) -> Result<Self> {
        let npz = Npz::open(path)?;
        // The first name is the one that an error reports.
        let find_name = |names: &[&str]| {
            let name = names.iter().find(|name| npz.contains(name));
            name.unwrap_or(&names[0]).to_string()
        };
        let pose_name = find_name(&[&format!("{}_pose", skeleton.name), "pose", "poses"]);
        let betas_name = find_name(&["betas", "shape"]);
        let row_count = npz.read_shape(&pose_name)?.first().copied().unwrap_or(0);
        ensure!(row_count > 0, "{} has no rows", path.display());
        let table = Table {
            npz,
            row_count,
            used_row_count: row_count,
        };
        let lacks_root = table.lacks_root(&pose_name, skeleton.joint_count())?;
        let poses =
            table.read_rotations(&pose_name, skeleton.joint_count() - usize::from(lacks_root))?;
        let betas = table.read_betas(&betas_name, skeleton)?;
        for (name, values) in [(pose_name, &poses), (betas_name, &betas)] {
            let is_in_range = |value: &f32| value.abs() < MAX_MAGNITUDE;
            if let Some(index) = values.iter().position(|value| !is_in_range(value)) {
                bail!(
                    "{}: row {} of `{name}` is not finite or out of range",
                    path.display(),
                    index / (values.len() / row_count)
                );
            }
        }
        Ok(Self {
            skeleton,
            row_count,
            poses,
            betas: Some(betas),
        })
    }

    /// A random row, and the axis-angle rotation of each of its joints. The root's is zero for an npz
    /// file, whose frame is unknown.
    pub fn sample_pose(&self, rng: &mut Rng) -> (usize, Vec<[f32; 3]>) {
        let (row, joint_count) = (rng.below(self.row_count), self.skeleton.joint_count());
        let stored_joint_count = self.poses.len() / (3 * self.row_count);
        let stored =
            &self.poses.as_chunks::<3>().0[row * stored_joint_count..][..stored_joint_count];
        let mirror = |&joint: &usize| [stored[joint][0], -stored[joint][1], -stored[joint][2]];
        let pose = match self.betas {
            Some(_) => [&[[0.0; 3]], &stored[stored_joint_count + 1 - joint_count..]].concat(),
            None if rng.random_bool(0.5) => self.skeleton.joint_flip.iter().map(mirror).collect(),
            None => stored.into(),
        };
        (row, pose)
    }

    /// Fills the columns [`LabelLayout::mocap`](crate::LabelLayout::mocap) with rows drawn at random.
    pub(crate) fn sample_into(&self, rng: &mut Rng, columns: &mut [f32]) {
        let (feature_count, beta_count) =
            (self.skeleton.pose_feature_count(), self.skeleton.beta_count);
        for sample in columns.chunks_exact_mut(feature_count + beta_count) {
            let (row, pose) = self.sample_pose(rng);
            let (matrices, betas) = sample.split_at_mut(feature_count);
            for (matrix, &axis_angle) in matrices.as_chunks_mut().0.iter_mut().zip(&pose[1..]) {
                *matrix = to_row_major(axis_angle_to_matrix(axis_angle.into()));
            }
            match &self.betas {
                Some(stored) => betas.copy_from_slice(&stored[row * beta_count..][..beta_count]),
                None => betas.fill_with(|| rng.normal()),
            }
        }
    }
}
