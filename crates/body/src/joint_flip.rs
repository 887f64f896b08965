//! The left and right pairs among the joints of a custom body model.

use anyhow::{Result, ensure};
use baton_people::BODY;
use glam::Vec3;

use crate::joint::{SHARED_JOINT_COUNT, has_smpl_joints};

pub(crate) const JOINT_FLIP: &str = "joint_flip";

/// Pairs each joint with the child of its parent's counterpart that is nearest to its mirror image in
/// the plane x = 0. SMPL's joints keep their pairs.
pub(crate) fn match_mirrored_joints(parents: &[Option<usize>], rest_joints: &[Vec3]) -> Vec<usize> {
    let known_count = if has_smpl_joints(parents) {
        SHARED_JOINT_COUNT
    } else {
        1
    };
    let mut joint_flip = BODY.joint_flip[..known_count].to_vec();
    for joint in known_count..parents.len() {
        let mirror_image = rest_joints[joint] * Vec3::new(-1.0, 1.0, 1.0);
        let compute_distance = |other: &usize| rest_joints[*other].distance(mirror_image);
        let mirrored_parent = parents[joint].map(|parent| joint_flip[parent]);
        let counterpart = (0..parents.len())
            .filter(|&other| parents[other] == mirrored_parent)
            .min_by(|a, b| compute_distance(a).total_cmp(&compute_distance(b)));
        joint_flip.push(counterpart.unwrap_or(joint));
    }
    joint_flip
}

/// Fails unless `joint_flip` is its own inverse and maps the kinematic tree onto itself.
pub(crate) fn check_joint_flip(joint_flip: &[usize], parents: &[Option<usize>]) -> Result<()> {
    for (joint, &counterpart) in joint_flip.iter().enumerate() {
        ensure!(
            joint_flip[counterpart] == joint
                && parents[counterpart] == parents[joint].map(|parent| joint_flip[parent]),
            "joint {joint} has no mirror image in the kinematic tree (found joint {counterpart}); the array \
             `{JOINT_FLIP}` must give each joint's counterpart on the other side, or the joint itself"
        );
    }
    Ok(())
}
