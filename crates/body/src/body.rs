//! The body model and its forward pass.

use baton_people::Skeleton;
use glam::{Affine3A, Mat3, Mat3A, Vec3, Vec3A};

use crate::Regressor;
use crate::rig::Rig;

/// A weighted sum of vertices, as (vertex, weight).
pub(crate) type SparseRow = Vec<(usize, f32)>;

/// A point of the posed body that contributes to a keypoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// A posed joint.
    Joint(usize),
    /// A posed vertex.
    Vertex(usize),
}

/// A skinned mesh in the layout of SMPL or MANO, in meters. A body has y up and faces +z,
/// with the person's left at +x.
///
/// The public fields are read-only: [`Body::pose`] uses tables derived from them at construction.
#[derive(Clone, Debug, PartialEq)]
pub struct Body {
    /// Its joints and keypoints.
    pub skeleton: &'static Skeleton,
    /// Rest positions at the mean shape, `[vertices, 3]`.
    pub template: Vec<[f32; 3]>,
    /// Offsets per unit of each shape value, `[vertices, 3, betas]`.
    pub shape_dirs: Vec<f32>,
    /// Pose-dependent corrections, `[vertices, 3, pose features]`; `None` where they are all zero.
    pub pose_dirs: Option<Vec<f32>>,
    /// Skinning weights, `[vertices, joints]`.
    pub weights: Vec<Vec<f32>>,
    /// Each rest joint as a weighted sum of the shaped vertices.
    pub joint_regressor: Vec<Vec<(usize, f32)>>,
    /// Each joint's parent, which always has a lower index.
    pub parents: Vec<Option<usize>>,
    /// Triangles, counter-clockwise when seen from outside.
    pub faces: Vec<[u32; 3]>,
    /// Each keypoint as a weighted sum of posed joints and posed vertices.
    pub keypoints: Vec<Vec<(Point, f32)>>,
    /// `SMPL.SMPLX_TO_SMPL`: the map from these vertices to SMPL's vertices.
    pub to_smpl_vertices: Option<Regressor>,
    /// `hands_meanl` and `hands_meanr` of an SMPL-X file.
    pub hand_mean_pose: Option<&'static [f32]>,
    pub(crate) rig: &'static Rig,
    pub(crate) keypoint_joints: Vec<usize>,
    pub(crate) keypoint_vertices: Vec<usize>,
    pub(crate) extra_regressor: Vec<SparseRow>,
    /// `shape_dirs` as `[betas, vertices * 3]`, so that shaping vectorizes.
    shape_planes: Vec<f32>,
    /// The non-zero skinning weights as (joint, weight), in vertex order.
    influences: Vec<(u8, f32)>,
    influence_counts: Vec<u8>,
    joint_template: Vec<Vec3>,
    joint_shape_dirs: Vec<Vec<Vec3>>,
}

/// The validated arrays that define a body, in the layout of a model file.
pub(crate) struct ModelArrays {
    pub skeleton: &'static Skeleton,
    pub template: Vec<[f32; 3]>,
    pub shape_dirs: Vec<f32>,
    pub pose_dirs: Option<Vec<f32>>,
    pub weights: Vec<Vec<f32>>,
    pub joint_regressor: Vec<SparseRow>,
    pub parents: Vec<Option<usize>>,
    pub faces: Vec<[u32; 3]>,
    /// The joints of [`Rig::joint_keypoints`].
    pub keypoint_joints: Vec<usize>,
    /// The vertices of [`Rig::vertex_keypoints`].
    pub keypoint_vertices: Vec<usize>,
    pub extra_regressor: Vec<SparseRow>,
}

/// A body in one pose and shape, in meters.
#[derive(Clone, Debug)]
pub struct PosedBody {
    /// The mesh's vertices.
    pub vertices: Vec<Vec3>,
    /// The skeleton's keypoints.
    pub keypoints: Vec<Vec3>,
}

impl Body {
    /// Whether the model starts with SMPL's 22 body joints.
    pub fn has_smpl_joints(&self) -> bool {
        crate::joint::has_smpl_joints(&self.parents)
    }

    pub(crate) fn new(rig: &'static Rig, arrays: ModelArrays) -> Self {
        let (joints, beta_count) = (0..arrays.parents.len(), arrays.skeleton.beta_count);
        let mut influences = Vec::new();
        let mut influence_counts = Vec::new();
        for weights in &arrays.weights {
            let previous_len = influences.len();
            influences.extend(
                (0..=u8::MAX)
                    .zip(weights.iter().copied())
                    .filter(|&(_, weight)| weight != 0.0),
            );
            influence_counts.push((influences.len() - previous_len) as u8);
        }

        let shape_planes: Vec<f32> = (0..beta_count)
            .flat_map(|beta| {
                arrays
                    .shape_dirs
                    .iter()
                    .skip(beta)
                    .step_by(beta_count)
                    .copied()
            })
            .collect();
        let regress_joint = |joint_index: usize, coordinates: &[f32]| -> Vec3 {
            let terms = arrays.joint_regressor[joint_index].iter();
            terms
                .map(|&(vertex, weight)| Vec3::from_slice(&coordinates[3 * vertex..]) * weight)
                .sum()
        };
        let plane_len = arrays.template.len() * 3;
        Self {
            skeleton: arrays.skeleton,
            to_smpl_vertices: None,
            hand_mean_pose: None,
            rig,
            keypoints: rig.build_keypoint_terms(
                &arrays.keypoint_joints,
                &arrays.keypoint_vertices,
                &arrays.extra_regressor,
            ),
            joint_template: joints
                .clone()
                .map(|joint| regress_joint(joint, arrays.template.as_flattened()))
                .collect(),
            joint_shape_dirs: joints
                .map(|joint| {
                    let planes = shape_planes.chunks_exact(plane_len);
                    planes.map(|plane| regress_joint(joint, plane)).collect()
                })
                .collect(),
            template: arrays.template,
            shape_dirs: arrays.shape_dirs,
            pose_dirs: arrays.pose_dirs,
            weights: arrays.weights,
            joint_regressor: arrays.joint_regressor,
            parents: arrays.parents,
            faces: arrays.faces,
            keypoint_joints: arrays.keypoint_joints,
            keypoint_vertices: arrays.keypoint_vertices,
            extra_regressor: arrays.extra_regressor,
            shape_planes,
            influences,
            influence_counts,
        }
    }

    /// The joints before posing, for the given shape.
    pub fn compute_rest_joints(&self, betas: &[f32]) -> Vec<Vec3> {
        let compute_joint = |(template, dirs): (&Vec3, &Vec<Vec3>)| {
            template
                + dirs
                    .iter()
                    .zip(betas)
                    .map(|(dir, beta)| dir * beta)
                    .sum::<Vec3>()
        };
        self.joint_template
            .iter()
            .zip(&self.joint_shape_dirs)
            .map(compute_joint)
            .collect()
    }

    /// SMPL's forward pass. There is a rotation for each joint, relative to its parent, and the
    /// root rotates about its joint, not the origin. Missing `betas` are zeros.
    pub fn pose(&self, rotations: &[Mat3], betas: &[f32]) -> PosedBody {
        let mut rest_coordinates = self.compute_shaped_vertices(betas);
        if let Some(pose_dirs) = &self.pose_dirs {
            let features = Vec::from_iter(compute_pose_features(rotations));
            for (coordinate, dirs) in rest_coordinates
                .iter_mut()
                .zip(pose_dirs.chunks_exact(features.len()))
            {
                *coordinate += dot(dirs, &features);
            }
        }
        self.skin_vertices(rotations, betas, &rest_coordinates)
    }

    /// `rest_coordinates` is the template with shape and pose corrections added, `[vertices * 3]`.
    pub(crate) fn skin_vertices(
        &self,
        rotations: &[Mat3],
        betas: &[f32],
        rest_coordinates: &[f32],
    ) -> PosedBody {
        let rest_joints = self.compute_rest_joints(betas);
        let mut transforms = vec![Affine3A::IDENTITY; rest_joints.len()];
        for (joint, (&rotation, &pivot)) in rotations.iter().zip(&rest_joints).enumerate() {
            let local = Affine3A::from_mat3_translation(rotation, pivot - rotation * pivot);
            transforms[joint] =
                self.parents[joint].map_or(local, |parent| transforms[parent] * local);
        }

        let mut influences = self.influences.iter();
        let vertices: Vec<Vec3> = (rest_coordinates
            .as_chunks::<3>()
            .0
            .iter()
            .zip(&self.influence_counts))
        .map(|(&position, &count)| {
            let terms = influences
                .by_ref()
                .take(count.into())
                .map(|&(joint, weight)| {
                    transforms[usize::from(joint)].transform_point3a(position.into()) * weight
                });
            terms.sum::<Vec3A>().into()
        })
        .collect();

        let get_position = |point| match point {
            Point::Joint(joint) => transforms[joint].transform_point3(rest_joints[joint]),
            Point::Vertex(vertex) => vertices[vertex],
        };
        let keypoints = self.keypoints.iter().map(|row| {
            row.iter()
                .map(|&(point, weight)| get_position(point) * weight)
                .sum()
        });
        PosedBody {
            keypoints: keypoints.collect(),
            vertices,
        }
    }

    /// The template with the shape added, `[vertices * 3]`.
    pub(crate) fn compute_shaped_vertices(&self, betas: &[f32]) -> Vec<f32> {
        let mut rest_coordinates = self.template.as_flattened().to_vec();
        for (plane, beta) in self
            .shape_planes
            .chunks_exact(rest_coordinates.len())
            .zip(betas)
        {
            for (coordinate, dir) in rest_coordinates.iter_mut().zip(plane) {
                *coordinate += beta * dir;
            }
        }
        rest_coordinates
    }
}

/// The coefficients of the pose corrections: each rotation but the root's minus the identity, row-major.
pub(crate) fn compute_pose_features(rotations: &[Mat3]) -> impl Iterator<Item = f32> {
    (rotations[1..].iter()).flat_map(|&rotation| {
        (Mat3A::from(rotation) - Mat3A::IDENTITY)
            .transpose()
            .to_cols_array()
    })
}

/// A dot product with independent partial sums, which the compiler may keep in vector registers.
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 8;
    let (left, left_tail) = left.as_chunks::<LANES>();
    let (right, right_tail) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    left_tail
        .iter()
        .zip(right_tail)
        .map(|(a, b)| a * b)
        .chain(sums)
        .sum()
}
