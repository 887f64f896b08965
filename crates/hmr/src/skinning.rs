//! The differentiable body model, from rotations and betas directly to keypoints.
//!
//! A keypoint is a weighted sum of skinned vertices, and skinning is linear in each joint's
//! transform. So for each keypoint and joint, the vertices that they share are summed once, at
//! construction, into one homogeneous point. A step skins only those points, regardless of the mesh's size.
//!
//! The portable kinematic chain takes four batched matmuls, each doubling the depth covered. The entire
//! mesh is posed by `mesh`.

use baton_body::{Body, Point};
use baton_kernels::{KinematicTree, Ops, create_tensor};
use burn::tensor::{Device, Tensor};
use glam::Mat3;

/// `features · directions + base`
struct AffineMap {
    directions: Tensor<2>,
    base: Tensor<2>,
}

impl AffineMap {
    /// `columns` contains, for each output, its base and then `feature_count` directions.
    fn new(columns: &[Vec<f64>], feature_count: usize, device: &Device) -> Self {
        let upload_rows = |range: std::ops::Range<usize>| {
            let dims = [range.len(), columns.len()];
            create_tensor(
                range
                    .flat_map(|row| columns.iter().map(move |column| column[row] as f32))
                    .collect(),
                dims,
                device,
            )
        };
        Self {
            directions: upload_rows(1..1 + feature_count),
            base: upload_rows(0..1),
        }
    }

    fn apply(&self, features: Tensor<2>) -> Tensor<2> {
        features.matmul(self.directions.clone()) + self.base.clone()
    }
}

pub struct Skinning {
    tree: KinematicTree,
    /// From the betas to the joints at rest, `[joints, 3]`.
    joints: AffineMap,
    /// From the betas, and the rotations if there are pose correctives, to the points, `[keypoints, joints, 4]`.
    points: AffineMap,
    /// `[1, 9 * (joints - 1)]`: the rotations at rest, if the model has pose correctives.
    rest_rotations: Option<Tensor<2>>,
}

fn add_scaled(sum: &mut [f64], values: impl IntoIterator<Item = f64>, factor: f32) {
    sum.iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += value * f64::from(factor));
}

impl Skinning {
    pub fn new(body: &Body, device: &Device) -> Self {
        let skeleton = body.skeleton;
        let (joint_count, pose_feature_count) =
            (skeleton.joint_count(), skeleton.pose_feature_count());
        let has_pose_correctives = body.pose_dirs.is_some();
        let beta_count = skeleton.beta_count;
        let feature_count = beta_count
            + if has_pose_correctives {
                pose_feature_count
            } else {
                0
            };
        // One coordinate of a vertex: its base, then its directions.
        let get_coordinate = |vertex_index: usize, axis: usize| {
            let coordinate_index = 3 * vertex_index + axis;
            let pose = body.pose_dirs.iter().flat_map(move |dirs| {
                &dirs[coordinate_index * pose_feature_count..][..pose_feature_count]
            });
            [&body.template[vertex_index][axis]]
                .into_iter()
                .chain(&body.shape_dirs[coordinate_index * beta_count..][..beta_count])
                .chain(pose)
                .map(|&value| f64::from(value))
        };

        let mut joints = vec![vec![0.0; 1 + beta_count]; joint_count * 3];
        for (index, column) in joints.iter_mut().enumerate() {
            for &(vertex, weight) in &body.joint_regressor[index / 3] {
                add_scaled(column, get_coordinate(vertex, index % 3), weight);
            }
        }

        let mut points =
            vec![vec![0.0; 1 + feature_count]; skeleton.keypoint_count() * joint_count * 4];
        for (terms, points) in body
            .keypoints
            .iter()
            .zip(points.chunks_mut(joint_count * 4))
        {
            for &(point, weight) in terms {
                // The joints that influence the point, with their skinning weights.
                let influences = match point {
                    Point::Joint(joint) => vec![(joint, 1.0)],
                    Point::Vertex(vertex) => {
                        body.weights[vertex].iter().copied().enumerate().collect()
                    }
                };
                for (joint, skinning_weight) in influences
                    .into_iter()
                    .filter(|&(_, skinning_weight)| skinning_weight != 0.0)
                {
                    let (sums, factor) = (&mut points[4 * joint..][..4], weight * skinning_weight);
                    for (axis, sum) in sums[..3].iter_mut().enumerate() {
                        match point {
                            Point::Joint(_) => {
                                add_scaled(sum, joints[3 * joint + axis].clone(), factor)
                            }
                            Point::Vertex(vertex) => {
                                add_scaled(sum, get_coordinate(vertex, axis), factor)
                            }
                        }
                    }
                    sums[3][0] += f64::from(factor);
                }
            }
        }

        let create_identities = || Mat3::IDENTITY.to_cols_array().repeat(joint_count - 1);
        Self {
            tree: KinematicTree::new(&body.parents, device),
            joints: AffineMap::new(&joints, beta_count, device),
            points: AffineMap::new(&points, feature_count, device),
            rest_rotations: has_pose_correctives
                .then(|| create_tensor(create_identities(), [1, pose_feature_count], device)),
        }
    }

    /// From `[poses, 9 * joints]` and `[poses, betas]` to `[poses, 3 * keypoints]`, in meters.
    pub fn compute_keypoints(
        &self,
        ops: &Ops,
        rotations: Tensor<2>,
        betas: Tensor<2>,
    ) -> Tensor<2> {
        let points = self
            .points
            .apply(self.compute_features(rotations.clone(), betas.clone()));
        self.skin_points(ops, rotations, betas, points)
    }

    /// The coefficients of the blend shapes: the betas, then those of any pose correctives.
    pub fn compute_features(&self, rotations: Tensor<2>, betas: Tensor<2>) -> Tensor<2> {
        match self.rest_rotations.clone() {
            Some(rest) => Tensor::cat(vec![betas, rotations.slice_dim(1, 9..) - rest], 1),
            None => betas,
        }
    }

    /// [`Ops::skin_keypoints`] for this body's joints.
    pub fn skin_points(
        &self,
        ops: &Ops,
        rotations: Tensor<2>,
        betas: Tensor<2>,
        points: Tensor<2>,
    ) -> Tensor<2> {
        ops.skin_keypoints(rotations, self.joints.apply(betas), points, &self.tree)
    }
}
