//! SMPL's joints by name. A paired name is the left joint; the right one has the next index.

use baton_people::BODY;

pub const JOINT_COUNT: usize = BODY.joint_count();

pub const PELVIS: usize = 0;
pub const HIP: usize = 1;
pub const SPINE_1: usize = 3;
/// The left knee's index.
pub const KNEE: usize = 4;
pub const SPINE_2: usize = 6;
pub const ANKLE: usize = 7;
pub const SPINE_3: usize = 9;
pub const FOOT: usize = 10;
pub const NECK: usize = 12;
pub const COLLAR: usize = 13;
pub const HEAD: usize = 15;
pub const SHOULDER: usize = 16;
/// The left elbow's index.
pub const ELBOW: usize = 18;
pub const WRIST: usize = 20;
pub const HAND: usize = 22;

/// The parents of joints 1..24.
pub const PARENTS: [usize; JOINT_COUNT - 1] = [
    0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21,
];

/// The number of joints up to the wrists, which SMPL+H and SMPL-X share with SMPL.
pub const SHARED_JOINT_COUNT: usize = HAND;

/// Whether the kinematic tree of `parents` starts with the joints that SMPL shares.
pub fn has_smpl_joints(parents: &[Option<usize>]) -> bool {
    parents[1..].starts_with(&PARENTS.map(Some)[..SHARED_JOINT_COUNT - 1])
}

/// The person's own left or right.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Left,
    Right,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Left, Self::Right];

    /// This side's counterpart of a left joint. Joints on the midline map to themselves.
    pub fn get_joint(self, left_joint: usize) -> usize {
        let is_paired = matches!(
            left_joint,
            HIP | KNEE | ANKLE | FOOT | COLLAR | SHOULDER | ELBOW | WRIST | HAND
        );
        left_joint + usize::from(is_paired && self == Self::Right)
    }
}
