//! Adds each image token's coordinates to its features.
//!
//! A head of attention then returns the position that it attends to, which a decoder otherwise takes
//! many steps to extract from a pretrained backbone's features.

use std::f64::consts::{SQRT_2, TAU};

use baton_kernels::create_tensor;
use burn::tensor::{Device, Tensor};

/// Two orthogonal directions in feature space, for y and x.
pub struct TokenCoordinates {
    /// Each is `[1, feature_count]`.
    directions: [Tensor<2>; 2],
    /// `[max_side, 1]`: 0.5, 1.5 and so on. It is sliced, since a step must not upload.
    centers: Tensor<2>,
}

impl TokenCoordinates {
    /// `scale` is the root mean square of each direction. No feature map's side exceeds `max_side`.
    pub fn new(scale: f64, feature_count: usize, max_side: usize, device: &Device) -> Self {
        let directions = [f64::sin, f64::cos].map(|wave| {
            let values = (0..feature_count).map(|index| {
                (SQRT_2 * scale * wave(TAU * index as f64 / feature_count as f64)) as f32
            });
            create_tensor(values.collect(), [1, feature_count], device)
        });
        let centers = (0..max_side).map(|index| index as f32 + 0.5).collect();
        Self {
            directions,
            centers: create_tensor(centers, [max_side, 1], device),
        }
    }

    /// `tokens` is `[batch, rows, columns, features]` in fp32. Its edges are at -1 and 1.
    pub fn add_to_tokens(&self, tokens: Tensor<4>) -> Tensor<4> {
        let [_, row_count, column_count, feature_count] = tokens.dims();
        let encode_axis = |axis: usize, len: usize| {
            (self.centers.clone().narrow(0, 0, len) * (2.0 / len as f32) - 1.0)
                * self.directions[axis].clone()
        };
        tokens
            + (encode_axis(0, row_count).reshape([1, row_count, 1, feature_count])
                + encode_axis(1, column_count).reshape([1, 1, column_count, feature_count]))
    }
}
