//! People anywhere in the image of a camera with a random field of view.

use baton_data::random::Rng;
use glam::{Quat, Vec2, Vec3};

use super::framing::PADDING;
use super::person::{MocapPoses, PosedPerson};
use crate::Body;

/// The range of a box's side at the image's center, as a fraction of the image's side.
const RELATIVE_SIZE_RANGE: (f32, f32) = (0.1, 0.5);

/// The position and size of a person's box in a camera's image.
pub struct View {
    /// The focal length over the side of the box.
    pub focal_ratio: f32,
    /// (x / z, y / z) of the points that project onto the box's center.
    pub center_ray: Vec2,
}

/// A person at a uniformly random position in a square image, whose field of view is within
/// `field_of_view`, in degrees.
///
/// The pose is sampled relative to the line of sight, so it does not reveal the position.
pub fn sample_person(
    body: &Body,
    mocap_poses: Option<&MocapPoses>,
    field_of_view: [f32; 2],
    rng: &mut Rng,
) -> (PosedPerson, View) {
    let half_width = (0.5 * rng.range(field_of_view[0], field_of_view[1]).to_radians()).tan();
    let relative_size = rng.range(RELATIVE_SIZE_RANGE.0, RELATIVE_SIZE_RANGE.1);
    let position = Vec2::new(rng.range(-1.0, 1.0), rng.range(-1.0, 1.0));
    let line_of_sight = (position * half_width * (1.0 - relative_size)).extend(1.0);
    let mut person =
        PosedPerson::sample(body, mocap_poses, 0.5 / (half_width * relative_size), rng);
    rotate_about_camera(
        &mut person,
        body,
        Quat::from_rotation_arc(Vec3::Z, line_of_sight.normalize()),
    );

    let points = person
        .posed_body
        .keypoints
        .iter()
        .map(|point| point + person.translation);
    let rays = points.map(|point| point.truncate() / point.z);
    let min = rays.clone().fold(Vec2::INFINITY, Vec2::min);
    let max = rays.fold(Vec2::NEG_INFINITY, Vec2::max);
    let view = View {
        focal_ratio: (PADDING * (max - min).max_element()).recip(),
        center_ray: min.midpoint(max),
    };
    (person, view)
}

fn rotate_about_camera(person: &mut PosedPerson, body: &Body, rotation: Quat) {
    // A body rotates about its root joint, and the translation makes up the difference.
    let root = body.compute_rest_joints(&person.betas)[0];
    person.rotations[0] = rotation * person.rotations[0];
    person.translation = rotation * (root + person.translation) - root;
    for keypoint in &mut person.posed_body.keypoints {
        *keypoint = rotation * (*keypoint - root) + root;
    }
    for vertex in &mut person.posed_body.vertices {
        *vertex = rotation * *vertex;
    }
}
