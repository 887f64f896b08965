//! Motion capture from BVH files, retargeted to a body.

mod joint_map;
mod parse;
mod retarget;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::is_bvh_source;
use baton_data::Digester;
use baton_data::walk::walk_files;
use glam::Quat;
use rayon::prelude::*;

use crate::Body;
use crate::joint::{SHARED_JOINT_COUNT, has_smpl_joints};
use parse::Clip;
use retarget::retarget_clip;

/// A frame is kept once a joint has turned this far since the last kept one, so that a pose's share
/// does not grow with the time for which it is held. In degrees.
const MIN_POSE_CHANGE: f32 = 10.0;

fn list_bvh_files(source: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = match source.is_dir() {
        true => walk_files(source)?.collect::<Result<Vec<PathBuf>>>()?,
        false => vec![source.into()],
    };
    paths.retain(|path| is_bvh_source(path));
    ensure!(!paths.is_empty(), "{source:?} contains no .bvh file");
    Ok(paths)
}

/// The digest of the files that [`Body::read_bvh_poses`] reads, whatever their line ends.
pub fn compute_bvh_digest(source: &Path) -> Result<String> {
    let digest_file = |path: &PathBuf| {
        let mut digester = Digester::new("bvh file");
        for line in baton_data::text::read(path)?.lines() {
            digester.add_bytes(line);
        }
        Ok(digester.finish())
    };
    let digests: Result<Vec<_>> = list_bvh_files(source)?
        .par_iter()
        .map(digest_file)
        .collect();
    Ok(Digester::new("bvh files")
        .add_bytes(digests?.concat())
        .finish())
}

impl Body {
    /// The distinct poses of a BVH file, or of all under a directory, as axis-angle rotations
    /// `[poses, joints, 3]`. The root's is in a frame with y up. Fingers and the face stay at rest.
    pub fn read_bvh_poses(&self, source: &Path) -> Result<Vec<f32>> {
        let paths = list_bvh_files(source)?;
        let read_file = |path: &PathBuf| {
            let text = baton_data::text::read(path)?;
            self.parse_bvh_poses(&text)
                .with_context(|| path.display().to_string())
        };
        // Collected first, so that the error is always that of the first malformed file.
        let clips: Vec<_> = paths.par_iter().map(read_file).collect();
        Ok(clips.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// [`Self::read_bvh_poses`] for the text of one file.
    pub fn parse_bvh_poses(&self, text: &str) -> Result<Vec<f32>> {
        ensure!(
            has_smpl_joints(&self.parents),
            "BVH files need a body whose first {SHARED_JOINT_COUNT} joints are SMPL's"
        );
        let frames = retarget_clip(&Clip::parse(text)?, &self.compute_rest_joints(&[]))?;
        let (mut poses, mut last_kept) = (Vec::new(), Vec::new());
        for world_rotations in frames {
            let get_local_rotation = |(joint, parent): (usize, &Option<usize>)| match (
                world_rotations.get(joint),
                parent,
            ) {
                (Some(&rotation), &Some(parent)) => world_rotations[parent].inverse() * rotation,
                (rotation, _) => rotation.copied().unwrap_or(Quat::IDENTITY),
            };
            let rotations: Vec<_> = self
                .parents
                .iter()
                .enumerate()
                .map(get_local_rotation)
                .collect();
            let has_turned = |(rotation, last): (&Quat, &Quat)| {
                rotation.angle_between(*last) >= MIN_POSE_CHANGE.to_radians()
            };
            if last_kept.is_empty() || rotations.iter().zip(&last_kept).any(has_turned) {
                poses.extend(
                    rotations
                        .iter()
                        .flat_map(|&rotation| crate::rotation::to_axis_angle(rotation)),
                );
                last_kept = rotations;
            }
        }
        Ok(poses)
    }
}
