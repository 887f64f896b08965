//! Rotations in the 6D representation.

use burn::tensor::Tensor;

/// From `[batch, 9 * joints]` of row-major matrices to each joint's first and then second column.
pub fn rotations_to_6d(rotations: Tensor<2>) -> Tensor<2> {
    let [batch, len] = rotations.dims();
    let columns = rotations.reshape([batch, len / 9, 3, 3]).narrow(3, 0, 2);
    columns.swap_dims(2, 3).flatten(1, 3)
}

/// [`rotations_to_6d`] for one pose on the host.
pub fn pose_to_6d(rotations: &[[f32; 9]]) -> Vec<f32> {
    let get_columns = |rows: &[f32; 9]| [0, 3, 6, 1, 4, 7].map(|index| rows[index]);
    rotations.iter().flat_map(get_columns).collect()
}

/// Converts the root of `poses`, `[batch, 6 * joints]`, from the frame of a camera that points at the
/// box to that of the image's camera, by the smallest rotation between their axes.
pub fn rotate_root_to_image_camera(poses: Tensor<2>, box_conditioning: Tensor<2>) -> Tensor<2> {
    let (batch, ray) = (poses.dims()[0], box_conditioning.narrow(1, 0, 2));
    let z = (ray.clone().square().sum_dim(1) + 1.0).sqrt().recip();
    let append_z =
        |last: Tensor<2>| Tensor::cat(vec![ray.clone() * z.clone(), last], 1).unsqueeze_dim::<3>(1);
    // With the unit ray d and h = d + (0, 0, 1), the rotation is I - h hᵀ / h_z + 2 d (0, 0, 1).
    let (direction, bisector) = (append_z(z.clone()), append_z(z.clone() + 1.0));
    let columns = poses.clone().narrow(1, 0, 6).reshape([batch, 2, 3]);
    let projections =
        (columns.clone() * bisector.clone()).sum_dim(2) / bisector.clone().narrow(2, 2, 1);
    let rotated =
        columns.clone() - bisector * projections + direction * columns.narrow(2, 2, 1) * 2.0;
    Tensor::cat(vec![rotated.flatten(1, 2), poses.slice_dim(1, 6..)], 1)
}
