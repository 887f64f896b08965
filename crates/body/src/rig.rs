//! Maps a skeleton's keypoints to the joints and vertices of a body model.

use baton_config::BodyModelType;
use baton_people::{BODY, FIRST_EXTRA_KEYPOINT, HAND, Skeleton};

use crate::body::{Point, SparseRow};

/// The keypoint mapping of one model family.
#[derive(Debug, PartialEq)]
pub(crate) struct Rig {
    /// The prefix of the family's file names.
    pub name: &'static str,
    pub skeleton: &'static Skeleton,
    /// The vertex count of the family's standard mesh.
    pub vertex_count: usize,
    /// `(keypoint, vertex)` on that mesh, for each keypoint that is a single vertex.
    pub vertex_keypoints: &'static [(usize, usize)],
    /// `(keypoint, joint)` for each keypoint that is a joint.
    pub joint_keypoints: &'static [(usize, usize)],
}

#[rustfmt::skip]
pub(crate) const SMPL: Rig = Rig {
    name: "SMPL",
    skeleton: &BODY,
    vertex_count: 6890,
    vertex_keypoints: &[
        (0, 332), (15, 6260), (16, 2800), (17, 4071), (18, 583),
        (19, 3216), (20, 3226), (21, 3387), (22, 6617), (23, 6624), (24, 6787),
    ],
    joint_keypoints: &[
        (1, 12), (2, 17), (3, 19), (4, 21), (5, 16), (6, 18), (7, 20),
        (8, 0), (9, 2), (10, 5), (11, 8), (12, 1), (13, 4), (14, 7),
    ],
};

const SMPL_H: Rig = Rig {
    name: "SMPLH",
    skeleton: &baton_people::SMPL_H,
    ..SMPL
};

#[rustfmt::skip]
pub(crate) const SMPL_X: Rig = Rig {
    name: "SMPLX",
    skeleton: &baton_people::SMPL_X,
    vertex_count: 10475,
    vertex_keypoints: &[
        (0, 9120), (15, 9929), (16, 9448), (17, 616), (18, 6),
        (19, 5770), (20, 5780), (21, 8846), (22, 8463), (23, 8474), (24, 8635),
    ],
    ..SMPL
};

/// The families of bodies, in the order in which a directory is searched for them.
pub(crate) const BODY_RIGS: [(BodyModelType, &Rig); 3] = [
    (BodyModelType::Smpl, &SMPL),
    (BodyModelType::SmplX, &SMPL_X),
    (BodyModelType::SmplH, &SMPL_H),
];

#[rustfmt::skip]
pub(crate) const MANO: Rig = Rig {
    name: "MANO",
    skeleton: &HAND,
    vertex_count: 778,
    vertex_keypoints: &[(4, 744), (8, 320), (12, 443), (16, 554), (20, 671)],
    joint_keypoints: &[
        (0, 0), (1, 13), (2, 14), (3, 15), (5, 1), (6, 2), (7, 3), (9, 4), (10, 5), (11, 6),
        (13, 10), (14, 11), (15, 12), (17, 7), (18, 8), (19, 9),
    ],
};

/// The row count of a regressor for all of a body's extra keypoints.
pub(crate) const EXTRA_KEYPOINT_COUNT: usize = BODY.keypoint_count() - FIRST_EXTRA_KEYPOINT;
/// SPIN copies these extra keypoints from the OpenPose keypoints, and regresses only the others.
#[rustfmt::skip]
const SPIN_COPIED_KEYPOINTS: [(usize, usize); 10] =
    [(25, 11), (26, 10), (29, 13), (30, 14), (31, 4), (32, 3), (33, 2), (34, 5), (35, 6), (36, 7)];
/// The row count of SPIN's extra regressor.
pub(crate) const SPIN_EXTRA_KEYPOINT_COUNT: usize =
    EXTRA_KEYPOINT_COUNT - SPIN_COPIED_KEYPOINTS.len();

impl Rig {
    /// The family of bodies that has `joint_count` joints.
    pub fn find_by_joint_count(joint_count: usize) -> Option<&'static Self> {
        (BODY_RIGS.into_iter().map(|(_, rig)| rig))
            .find(|rig| rig.skeleton.joint_count() == joint_count)
    }

    /// The joints of [`Self::joint_keypoints`].
    pub fn list_keypoint_joints(&self) -> Vec<usize> {
        self.joint_keypoints
            .iter()
            .map(|&(_, joint)| joint)
            .collect()
    }

    /// Each keypoint's terms. `joints` and `vertices` are those of [`Self::joint_keypoints`] and
    /// [`Self::vertex_keypoints`], and the rows of `regressor` give, in order, the other keypoints.
    pub fn build_keypoint_terms(
        &self,
        joints: &[usize],
        vertices: &[usize],
        regressor: &[SparseRow],
    ) -> Vec<Vec<(Point, f32)>> {
        let mut keypoints = vec![Vec::new(); self.skeleton.keypoint_count()];
        for (&(keypoint, _), &joint) in self.joint_keypoints.iter().zip(joints) {
            keypoints[keypoint].push((Point::Joint(joint), 1.0));
        }
        if regressor.len() == SPIN_EXTRA_KEYPOINT_COUNT {
            for (keypoint, source) in SPIN_COPIED_KEYPOINTS {
                keypoints[keypoint] = keypoints[source].clone();
            }
        }
        for (&(keypoint, _), &vertex) in self.vertex_keypoints.iter().zip(vertices) {
            keypoints[keypoint].push((Point::Vertex(vertex), 1.0));
        }
        for (terms, row) in keypoints
            .iter_mut()
            .filter(|terms| terms.is_empty())
            .zip(regressor)
        {
            terms.extend(
                row.iter()
                    .map(|&(vertex, weight)| (Point::Vertex(vertex), weight)),
            );
        }
        keypoints
    }
}

/// HMR 2.0's `UPDATE_HIPS`: each of OpenPose's hips moves a quarter of their distance outwards, and
/// half of the way from their middle to the mid-hip.
pub(crate) fn update_hips(keypoints: &mut [Vec<(Point, f32)>]) {
    const MID_HIP: usize = 8;
    const HIPS: [usize; 2] = [9, 12];
    let original = keypoints.to_vec();
    for [hip, other_hip] in [HIPS, [HIPS[1], HIPS[0]]] {
        for (keypoint, coefficient) in [(other_hip, -0.5), (MID_HIP, 0.5)] {
            keypoints[hip].extend(
                original[keypoint]
                    .iter()
                    .map(|&(point, weight)| (point, coefficient * weight)),
            );
        }
    }
}
