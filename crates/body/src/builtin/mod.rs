//! A procedural body in SMPL's layout, so that training needs no licensed model.

mod anatomy;
mod loft;
mod shape;

use crate::body::{Body, ModelArrays, SparseRow};
use crate::extra_keypoints::{Landmarks, build_extra_regressor};
use crate::joint::*;
use crate::rig::SMPL;
use loft::{Mesh, Tube};

/// The tubes of one side that joints and keypoints lie on.
struct SideTubes {
    arm: Tube,
    leg: Tube,
    shoe: Tube,
    eye: Tube,
    ear: Tube,
}

impl SideTubes {
    fn add(mesh: &mut Mesh, side: Side) -> Self {
        mesh.add_loft(&anatomy::THUMB, side);
        Self {
            arm: mesh.add_loft(&anatomy::ARM, side),
            leg: mesh.add_loft(&anatomy::LEG, side),
            shoe: mesh.add_loft(&anatomy::SHOE, side),
            eye: mesh.add_loft(&anatomy::EYE, side),
            ear: mesh.add_loft(&anatomy::EAR, side),
        }
    }

    /// In annotated datasets, the hip keypoints are slightly further apart than the hip joints.
    fn get_labeled_hip(&self) -> SparseRow {
        self.leg.get_diameter_point(0, 0.2)
    }

    fn get_small_toe(&self) -> usize {
        self.shoe.get_vertex_index(3, 0)
    }
}

impl Body {
    /// The built-in body: 1.71 m tall, exactly symmetric, with no pose-dependent corrections.
    pub fn builtin() -> Self {
        let mut mesh = Mesh::default();
        let [torso, skull, nose, _mouth] = [
            anatomy::TORSO,
            anatomy::SKULL,
            anatomy::NOSE,
            anatomy::MOUTH,
        ]
        .map(|loft| mesh.add_loft(&loft, Side::Left));
        let [left, right] = Side::BOTH.map(|side| SideTubes::add(&mut mesh, side));

        let mut joints = vec![SparseRow::new(); JOINT_COUNT];
        for (joint, ring) in [
            (PELVIS, 2),
            (SPINE_1, 3),
            (SPINE_2, 4),
            (SPINE_3, 5),
            (NECK, 9),
            (HEAD, 10),
        ] {
            joints[joint] = torso.get_center(ring);
        }
        for (side, tubes) in Side::BOTH.into_iter().zip([&left, &right]) {
            for (joint, ring) in [
                (COLLAR, 0),
                (SHOULDER, 1),
                (ELBOW, 5),
                (WRIST, 8),
                (HAND, 9),
            ] {
                joints[side.get_joint(joint)] = tubes.arm.get_center(ring);
            }
            for (joint, ring) in [(HIP, 0), (KNEE, 4), (ANKLE, 8)] {
                joints[side.get_joint(joint)] = tubes.leg.get_center(ring);
            }
            joints[side.get_joint(FOOT)] = tubes.shoe.get_center(2);
        }

        let landmarks = Landmarks {
            hips: [left.get_labeled_hip(), right.get_labeled_hip()],
            head_top: skull.tip,
            chin: skull.get_vertex_index(0, 9),
            head_center: skull.get_center(4),
        };
        let extra_regressor = build_extra_regressor(&joints, landmarks);
        let keypoint_vertices = vec![
            nose.tip,
            right.eye.tip,
            left.eye.tip,
            right.ear.tip,
            left.ear.tip,
            left.shoe.tip,
            left.get_small_toe(),
            left.shoe.base,
            right.shoe.tip,
            right.get_small_toe(),
            right.shoe.base,
        ];

        let shape_dirs = mesh.vertices.iter().map(shape::compute_shape_directions);
        Self::new(
            &SMPL,
            ModelArrays {
                skeleton: SMPL.skeleton,
                keypoint_joints: SMPL.list_keypoint_joints(),
                template: mesh
                    .vertices
                    .iter()
                    .map(|vertex| vertex.position.into())
                    .collect(),
                shape_dirs: shape_dirs
                    .flat_map(|dirs| (0..3).flat_map(move |axis| dirs.map(|dir| dir[axis])))
                    .collect(),
                pose_dirs: None,
                weights: mesh
                    .vertices
                    .iter()
                    .map(|vertex| vertex.weights.to_vec())
                    .collect(),
                joint_regressor: joints,
                parents: [None].into_iter().chain(PARENTS.map(Some)).collect(),
                faces: mesh.faces,
                keypoint_vertices,
                extra_regressor,
            },
        )
    }
}
