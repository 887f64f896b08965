//! Transfers a clip's poses to a body with another rest pose and other bone lengths.
//!
//! A body joint's world rotation is its source joint's, times a constant that aligns the two rest
//! poses. The trunk and the head keep the body's own curvature. Each limb bone points exactly along
//! the source's, and is twisted so that the knee or the elbow bends about the body's hinge.

use anyhow::{Result, ensure};
use glam::{Quat, Vec3};

use super::joint_map::map_joints;
use super::parse::{Clip, JointPose};
use crate::joint::*;
use crate::rotation::{align_frames, swing_toward};

/// The rate at which frames are considered, in Hz.
const MAX_FRAME_RATE: f32 = 30.0;
/// The weight of the rest pose's hinge axis, against a mean sine of the bend angle in the clip.
const REST_HINGE_WEIGHT: f32 = 0.02;

/// Each joint's world rotation, in a frame with y up.
pub type WorldRotations = [Quat; SHARED_JOINT_COUNT];

/// The poses of `clip` on a body with these `rest_joints`. The first frame is left out unless it is the
/// only one, since converters put a calibration pose there.
pub fn retarget_clip(clip: &Clip, rest_joints: &[Vec3]) -> Result<Vec<WorldRotations>> {
    let map = map_joints(&clip.joints)?;
    let compute_pose = |frame| {
        let pose = clip.compute_pose(frame);
        map.map(|joint| pose[joint])
    };
    let stride = ((clip.frame_time * MAX_FRAME_RATE).recip().round() as usize).max(1);
    let frames = (usize::from(clip.frame_count > 1)..clip.frame_count).step_by(stride);
    let poses: Vec<_> = frames.map(Some).map(compute_pose).collect();
    let source_joints = compute_pose(None).map(|pose| pose.position);
    let body_to_source = find_axes(&source_joints)?;

    let mut alignments = [body_to_source; SHARED_JOINT_COUNT];
    let limbs = Side::BOTH.into_iter().flat_map(|side| {
        [
            ([HIP, KNEE, ANKLE], Vec3::NEG_Z),
            ([SHOULDER, ELBOW, WRIST], Vec3::Z),
        ]
        .map(|(joints, bend_direction)| (joints.map(|joint| side.get_joint(joint)), bend_direction))
    });
    let limbs: Vec<_> = limbs.collect();
    for &([upper, middle, end], bend_direction) in &limbs {
        for (joint, child) in [(upper, middle), (middle, end)] {
            let (bone, source_bone) = (
                rest_joints[child] - rest_joints[joint],
                source_joints[child] - source_joints[joint],
            );
            ensure!(
                source_bone.length() > 1e-6,
                "the joint {} has the offset 0",
                clip.joints[map[child]].name
            );
            let swing = swing_toward(body_to_source, bone, source_bone);
            let hinge = bone.cross(bend_direction).normalize();
            let measure_hinge = |pose: &[JointPose; SHARED_JOINT_COUNT]| {
                let [first, second] = [(upper, middle), (middle, end)]
                    .map(|(joint, child)| get_direction(pose, joint, child));
                pose[joint].rotation.inverse() * first.cross(second)
            };
            let mean_hinge = poses.iter().map(measure_hinge).sum::<Vec3>() / poses.len() as f32;
            // A joint that is only overextended in this clip has its hinge axis reversed.
            let rest_hinge = swing * hinge;
            let source_hinge =
                mean_hinge * mean_hinge.dot(rest_hinge).signum() + REST_HINGE_WEIGHT * rest_hinge;
            alignments[joint] = align_frames([bone, hinge], [source_bone, source_hinge]);
            // A hand or a foot has the rest orientation that follows from its limb's.
            alignments[end] = swing;
        }
    }
    for side in Side::BOTH {
        alignments[side.get_joint(FOOT)] = alignments[side.get_joint(ANKLE)];
    }

    let retarget_pose = |pose: &[JointPose; SHARED_JOINT_COUNT]| {
        let mut rotations: WorldRotations =
            std::array::from_fn(|joint| pose[joint].rotation * alignments[joint]);
        // Twist joints and position channels move a bone's end relative to its joint.
        for &([upper, middle, end], _) in &limbs {
            for (joint, child) in [(upper, middle), (middle, end)] {
                let bone = rest_joints[child] - rest_joints[joint];
                rotations[joint] =
                    swing_toward(rotations[joint], bone, get_direction(pose, joint, child));
            }
        }
        ensure!(
            rotations.iter().all(|rotation| rotation.is_finite()),
            "a position channel gives a limb the length 0"
        );
        Ok(rotations.map(|rotation| (body_to_source.inverse() * rotation).normalize()))
    };
    poses.iter().map(retarget_pose).collect()
}

fn get_direction(pose: &[JointPose], joint: usize, child: usize) -> Vec3 {
    (pose[child].position - pose[joint].position).normalize_or_zero()
}

/// The rotation from the body's axes to those of a skeleton whose rest pose has these `joints`.
fn find_axes(joints: &[Vec3]) -> Result<Quat> {
    let get_middle = |left_joint: usize| joints[left_joint].midpoint(joints[left_joint + 1]);
    let find_nearest_axis = |vector: Vec3| {
        let axis = Vec3::AXES[vector.abs().max_position()];
        axis * vector.dot(axis).signum()
    };
    let (trunk, legs) = (
        get_middle(SHOULDER) - get_middle(HIP),
        get_middle(HIP) - get_middle(ANKLE),
    );
    let (up, left) = (
        find_nearest_axis(trunk),
        find_nearest_axis(joints[HIP] - joints[HIP + 1]),
    );
    ensure!(
        up == find_nearest_axis(legs)
            && up.dot(left) == 0.0
            && left.dot(joints[SHOULDER] - joints[SHOULDER + 1]) > 0.0,
        "the offsets do not form a standing person; export the clip with a T-pose or an A-pose as its rest pose"
    );
    Ok(align_frames([Vec3::Y, Vec3::X], [up, left]))
}
