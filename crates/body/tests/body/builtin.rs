use baton_body::BETA_COUNT;
use std::collections::HashSet;

use baton_body::Body;
use baton_people::BODY;
use glam::Vec3;

use crate::{MEAN_SHAPE, REST_POSE, assert_close, sample_parameters, to_rotations};

fn get_keypoint(keypoints: &[Vec3], name: &str) -> Vec3 {
    keypoints[BODY
        .keypoint_names
        .iter()
        .position(|&known| known == name)
        .unwrap()]
}

#[test]
fn has_human_proportions_in_smpl_coordinates() {
    let posed_body = Body::builtin().pose(&REST_POSE, &MEAN_SHAPE);
    let get_position = |name| get_keypoint(&posed_body.keypoints, name);
    let extent = posed_body
        .vertices
        .iter()
        .copied()
        .reduce(Vec3::max)
        .unwrap()
        - posed_body
            .vertices
            .iter()
            .copied()
            .reduce(Vec3::min)
            .unwrap();
    assert!((1.65..1.75).contains(&extent.y), "{extent}");
    assert!(
        (0.97..1.06).contains(&(extent.x / extent.y)),
        "arm span: {extent}"
    );
    assert!(get_position("mid_hip").distance(Vec3::new(0.0, -0.22, 0.03)) < 0.02);

    for (from, to, meters) in [
        ("left_shoulder", "right_shoulder", 0.32..0.40),
        ("left_shoulder", "left_elbow", 0.24..0.32),
        ("left_elbow", "left_wrist", 0.22..0.28),
        ("left_hip", "left_knee", 0.36..0.45),
        ("left_knee", "left_ankle", 0.36..0.45),
        ("left_heel", "left_big_toe", 0.22..0.28),
        ("left_eye", "right_eye", 0.055..0.075),
        ("jaw", "head_top", 0.20..0.26),
    ] {
        assert!(
            meters.contains(&get_position(from).distance(get_position(to))),
            "{from} to {to}"
        );
    }
    let top_to_bottom = [
        "head_top",
        "head",
        "left_eye",
        "nose",
        "jaw",
        "neck",
        "thorax",
        "spine",
        "pelvis",
        "left_knee",
        "left_heel",
    ];
    assert!(top_to_bottom.is_sorted_by(|a, b| get_position(a).y > get_position(b).y));
    assert!(
        get_position("nose").z > get_position("left_ear").z
            && get_position("left_big_toe").z > get_position("left_heel").z
    );
    assert!(get_position("left_small_toe").x > get_position("left_big_toe").x);
    for (name, point) in BODY.keypoint_names.iter().zip(posed_body.keypoints) {
        assert_eq!(name.contains("left"), point.x > 1e-4, "{name}");
        assert_eq!(name.contains("right"), point.x < -1e-4, "{name}");
    }
}

#[test]
fn mesh_is_watertight_with_outward_normals_and_sparse_weights() {
    let body = Body::builtin();
    assert!((500..=900).contains(&body.template.len()));
    let edges: HashSet<_> = body
        .faces
        .iter()
        .flat_map(|&[a, b, c]| [(a, b), (b, c), (c, a)])
        .collect();
    assert_eq!(edges.len(), 3 * body.faces.len());
    assert!(edges.iter().all(|&(a, b)| edges.contains(&(b, a))));

    let corners = body
        .faces
        .iter()
        .map(|face| face.map(|vertex| Vec3::from(body.template[vertex as usize])));
    let liters: f32 = corners
        .map(|[a, b, c]| 1000.0 * a.dot(b.cross(c)) / 6.0)
        .sum();
    assert!((55.0..85.0).contains(&liters), "{liters}");

    for weights in &body.weights {
        assert!((weights.iter().sum::<f32>() - 1.0).abs() < 1e-6);
        assert!(weights.iter().filter(|&&weight| weight != 0.0).count() <= 4);
    }
}

#[test]
fn shape_directions_are_independent() {
    let body = Body::builtin();
    let mut basis: Vec<Vec<f32>> = Vec::new();
    let compute_dot_product =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for beta in 0..BETA_COUNT {
        let mut direction: Vec<f32> = body
            .shape_dirs
            .iter()
            .skip(beta)
            .step_by(BETA_COUNT)
            .copied()
            .collect();
        let squared_norm = compute_dot_product(&direction, &direction);
        for other in &basis {
            let projection =
                compute_dot_product(&direction, other) / compute_dot_product(other, other);
            direction
                .iter_mut()
                .zip(other)
                .for_each(|(value, other)| *value -= projection * other);
        }
        assert!(
            compute_dot_product(&direction, &direction) > 0.02 * squared_norm,
            "direction {beta} is linearly dependent on the earlier ones"
        );
        basis.push(direction);
    }
}

#[test]
fn flipped_pose_produces_the_mirrored_mesh() {
    let body = Body::builtin();
    let mirror_point = |point: Vec3| point.with_x(-point.x);
    for seed in 0..10 {
        let (pose, betas) = sample_parameters(seed);
        let flipped_pose =
            std::array::from_fn(|joint| pose[BODY.joint_flip[joint]]).map(|[x, y, z]| [x, -y, -z]);
        let [posed_body, flipped_body] =
            [pose, flipped_pose].map(|pose| body.pose(&to_rotations(&pose), &betas));
        assert_close(
            &flipped_body.keypoints,
            &Vec::from_iter(
                BODY.keypoint_flip
                    .iter()
                    .map(|&keypoint| mirror_point(posed_body.keypoints[keypoint])),
            ),
        );
        for &vertex in &posed_body.vertices {
            assert!(
                flipped_body
                    .vertices
                    .iter()
                    .any(|other| other.distance(mirror_point(vertex)) < 1e-5)
            );
        }
    }
}

#[test]
fn regressed_limb_keypoints_follow_the_joints() {
    let (pose, betas) = sample_parameters(0);
    let keypoints = Body::builtin().pose(&to_rotations(&pose), &betas).keypoints;
    let names = [
        "left_shoulder",
        "left_elbow",
        "right_wrist",
        "right_knee",
        "left_ankle",
        "neck",
    ];
    assert_close(
        &names.map(|name| get_keypoint(&keypoints, name)),
        &names.map(|name| get_keypoint(&keypoints, &format!("op_{name}"))),
    );
}
