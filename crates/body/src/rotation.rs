//! Rotations that align bones.

use glam::{Mat3, Quat, Vec3};

/// `rotation` followed by the shortest rotation that points the rotated `bone` along `direction`.
pub fn swing_toward(rotation: Quat, bone: Vec3, direction: Vec3) -> Quat {
    Quat::from_rotation_arc((rotation * bone).normalize(), direction.normalize()) * rotation
}

/// The rotation that takes `from[0]` to the direction of `to[0]`, and `from[1]` into the half-plane
/// that `to[1]` spans with it.
pub fn align_frames(from: [Vec3; 2], to: [Vec3; 2]) -> Quat {
    let create_frame = |[first, second]: [Vec3; 2]| {
        let (axis, normal) = (first.normalize(), first.cross(second).normalize());
        Mat3::from_cols(axis, normal.cross(axis), normal)
    };
    Quat::from_mat3(&(create_frame(to) * create_frame(from).transpose()))
}

/// The rotation vector with an angle of at most pi.
pub fn to_axis_angle(rotation: Quat) -> [f32; 3] {
    (rotation * rotation.w.signum()).to_scaled_axis().into()
}
