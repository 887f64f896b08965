//! Poses many bodies at once.
//!
//! Most of a forward pass reads the pose corrections, which are 17 MB in SMPL. For a batch they are read
//! once, in a matrix multiplication.

use glam::Mat3;
use ndarray::{Array2, ArrayView2, ArrayViewMut1};
use rayon::prelude::*;

use crate::body::compute_pose_features;
use crate::{Body, PosedBody};

/// The number of coordinates in one thread's matrix multiplication.
const BLOCK_LEN: usize = 1024;

impl Body {
    /// The result of [`pose`](Self::pose) for each pair of rotations and betas, computed in parallel.
    pub fn pose_batch(&self, parameters: &[(Vec<Mat3>, &[f32])]) -> Vec<PosedBody> {
        let feature_count = self.skeleton.pose_feature_count();
        let features = parameters
            .iter()
            .flat_map(|(rotations, _)| compute_pose_features(rotations));
        let features =
            Array2::from_shape_vec((parameters.len(), feature_count), features.collect())
                .expect("there is a rotation for each joint");
        let compute_corrections = |dirs: &[f32]| {
            let dirs = ArrayView2::from_shape((dirs.len() / feature_count, feature_count), dirs);
            features.dot(&dirs.expect("a block has entire rows").t())
        };
        // Each is `[batch, BLOCK_LEN]`.
        let correction_blocks: Vec<_> = (self.pose_dirs.as_deref().unwrap_or_default())
            .par_chunks(BLOCK_LEN * feature_count)
            .map(compute_corrections)
            .collect();
        let pose_sample = |(sample_index, (rotations, betas)): (usize, &(Vec<Mat3>, &[f32]))| {
            let mut rest_coordinates = self.compute_shaped_vertices(betas);
            for (coordinates, block) in rest_coordinates
                .chunks_mut(BLOCK_LEN)
                .zip(&correction_blocks)
            {
                let mut coordinates = ArrayViewMut1::from(coordinates);
                coordinates += &block.row(sample_index);
            }
            self.skin_vertices(rotations, betas, &rest_coordinates)
        };
        parameters.par_iter().enumerate().map(pose_sample).collect()
    }
}
