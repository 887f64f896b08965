//! The body model's kernels, against Burn's autodiff of their portable implementations.

use super::*;
use crate::body as portable_body;

pub fn run_rotations(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let dims = [fixture.rng.usize(1..9), 6 * fixture.rng.usize(1..25)];
    let mut case = GradientCase::new(fixture);
    let poses = case.create_leaf(dims, 1.0);
    let rotations = match &case.ops {
        Some(ops) => ops.convert_6d_rotations(poses),
        None => portable_body::convert_6d_rotations(poses),
    };
    case.collect_results(rotations)
}

#[test]
fn rotations_match_their_portable_implementation() {
    compare_with_non_finite_inputs(18, |_| 1e-4, run_rotations);
}

#[test]
fn a_zero_pose_gives_zeros_as_in_pytorch() {
    for (name, backend) in list_backends() {
        let poses = create_tensor(vec![0.0; 6], [1, 6], &backend.device());
        let rotations = Ops::new(backend, ForwardOptions::default()).convert_6d_rotations(poses);
        assert_eq!(read_values(rotations), [0.0; 9], "{name}");
    }
}

pub fn run_skinning(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (pose_count, keypoint_count) = (fixture.rng.usize(1..5), fixture.rng.usize(1..100));
    let joint_count = fixture.rng.choice([2, 16, 24, 55]).unwrap();
    let parents: Vec<_> = (0..joint_count)
        .map(|joint| (joint > 0).then(|| fixture.rng.usize(..joint)))
        .collect();
    let tree = KinematicTree::new(&parents, &fixture.backend.device());
    let mut case = GradientCase::new(fixture);
    let inputs = [9, 3, 4 * keypoint_count]
        .map(|len| case.create_leaf([pose_count, joint_count * len], 0.5));
    let keypoints = match (&case.ops, inputs) {
        (Some(ops), [rotations, rest_joints, points]) => {
            ops.skin_keypoints(rotations, rest_joints, points, &tree)
        }
        (None, inputs) => portable_body::skin_keypoints(inputs, &tree),
    };
    if case.fixture.has_non_finite_input {
        // The portable implementation's 4x4 matrices spread a NaN further within its pose, through
        // their zeros.
        return vec![read_values(keypoints.sum_dim(1))];
    }
    case.collect_results(keypoints)
}

#[test]
fn skinning_matches_its_portable_implementation() {
    compare_with_non_finite_inputs(18, |_| 2e-5, run_skinning);
    assert_deterministic(run_skinning);
}

pub fn run_pose_errors(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (sample_count, poses_per_sample) = (fixture.rng.usize(1..5), fixture.rng.usize(1..4));
    let (keypoint_count, joint_count, beta_count, pelvis_index) = fixture
        .rng
        .choice([(44, 55, 16, 39), (21, 16, 10, 0), (3, 2, 10, 1)])
        .unwrap();
    let rotations = 7 * keypoint_count + 1;
    let betas = rotations + 9 * joint_count + 1;
    let columns = LabelColumns {
        keypoints_2d: 1,
        keypoints_3d: 1 + 3 * keypoint_count,
        rotations,
        has_pose: betas - 1,
        betas,
        has_betas: betas + beta_count,
    };
    let inputs = PoseErrorInputs {
        labels: fixture.draw_finite_floats([sample_count, betas + beta_count + 3]),
        columns,
        pelvis_index,
        focal_ratio: 19.5,
    };
    let mut case = GradientCase::new(fixture);
    let [keypoints, rotations, betas] = [3 * keypoint_count, 9 * joint_count, beta_count]
        .map(|len| case.create_leaf([sample_count * poses_per_sample, len], 1.0));
    let predictions = [
        keypoints,
        rotations,
        betas,
        case.create_leaf([sample_count, 3], 1.0) + 7.3,
    ];
    let errors = match &case.ops {
        Some(ops) => ops.compute_pose_errors(predictions, &inputs),
        None => portable_body::compute_pose_errors(predictions, &inputs),
    };
    if case.fixture.has_non_finite_input {
        // Backends differ in the sign of a NaN. The loss is what makes the trainer skip a step.
        return vec![read_values(errors)];
    }
    case.collect_results(errors)
}

#[test]
fn pose_errors_match_their_portable_implementation() {
    compare_with_non_finite_inputs(18, |_| 2e-5, run_pose_errors);
}
