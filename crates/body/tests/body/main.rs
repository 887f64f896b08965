//! All of the crate's tests, in one binary.

mod builtin;
mod bvh;
mod drawing;
mod model_file;
mod off_axis;
mod synthetic;

use baton_body::BETA_COUNT;
use baton_data::random::Rng;
use baton_people::BODY;
use glam::{Mat3, Vec3};

const JOINT_COUNT: usize = BODY.joint_count();
const REST_POSE: [Mat3; JOINT_COUNT] = [Mat3::IDENTITY; JOINT_COUNT];
const MEAN_SHAPE: [f32; BETA_COUNT] = [0.0; BETA_COUNT];

fn to_rotations(pose: &[[f32; 3]]) -> [Mat3; JOINT_COUNT] {
    std::array::from_fn(|joint| Mat3::from_quat(glam::Quat::from_scaled_axis(pose[joint].into())))
}

fn sample_parameters(seed: u64) -> ([[f32; 3]; JOINT_COUNT], [f32; BETA_COUNT]) {
    let mut rng = Rng::new(seed, "test parameters", 0, 0);
    let pose = [[(); 3]; JOINT_COUNT].map(|axes| axes.map(|()| 0.5 * rng.normal()));
    (pose, [(); BETA_COUNT].map(|()| rng.normal()))
}

#[track_caller]
fn assert_close(actual: &[Vec3], expected: &[Vec3]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            actual.distance(*expected) < 1e-5,
            "point {index}: {actual}, expected {expected}"
        );
    }
}
