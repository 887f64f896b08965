//! Runs a config's body model on poses from a file.

use std::path::PathBuf;

use anyhow::Result;
use baton_body::Body;
use baton_body::export::NpzWriter;
use baton_config::{Config, is_bvh_source};
use baton_data::npz::Npz;
use clap::Parser;
use glam::{Mat3, Quat, Vec3};

/// Write the vertices and keypoints that a config's body model gives for some poses.
#[derive(Parser)]
struct Arguments {
    config: PathBuf,
    /// An npz file of `pose` [N, joints, 3], axis-angle with the root first, and `betas` [N, betas]; or BVH files
    input: PathBuf,
    /// The npz file to write, with `pose`, and `vertices` and `keypoints` in meters
    output: PathBuf,
}

fn main() -> Result<()> {
    let Arguments {
        config,
        input,
        output,
    } = Arguments::parse();
    let body = Body::open(&Config::load(&config, &[])?)?;
    let (joint_count, beta_count) = (body.skeleton.joint_count(), body.skeleton.beta_count);
    let (poses, betas) = if is_bvh_source(&input) {
        let poses = body.read_bvh_poses(&input)?;
        let betas = vec![0.0; poses.len() / (3 * joint_count) * beta_count];
        (poses, betas)
    } else {
        let input = Npz::open(input)?;
        let poses = input.read_floats("pose", &[None, Some(joint_count), Some(3)])?;
        let betas = input.read_floats("betas", &[Some(poses.shape[0]), Some(beta_count)])?;
        (poses.values, betas.values)
    };
    let pose_count = betas.len() / beta_count;

    let to_rotation = |vector| Mat3::from_quat(Quat::from_scaled_axis(Vec3::from_slice(vector)));
    let rotations: Vec<_> = poses.chunks(3).map(to_rotation).collect();
    let (mut vertices, mut keypoints) = (Vec::new(), Vec::new());
    for (rotations, betas) in rotations.chunks(joint_count).zip(betas.chunks(beta_count)) {
        let posed_body = body.pose(rotations, betas);
        vertices.extend(posed_body.vertices.iter().flat_map(Vec3::to_array));
        keypoints.extend(posed_body.keypoints.iter().flat_map(Vec3::to_array));
    }
    let mut file = NpzWriter::create(&output)?;
    file.write_array("pose", &[pose_count, joint_count, 3], poses)?;
    file.write_array("vertices", &[pose_count, body.template.len(), 3], vertices)?;
    file.write_array(
        "keypoints",
        &[pose_count, body.skeleton.keypoint_count(), 3],
        keypoints,
    )?;
    file.finish()
}
