//! BVH files that are generated from known poses of the built-in body.

use std::fmt::Write;

use baton_body::Body;
use baton_data::random::Rng;
use glam::{EulerRot, Mat3, Quat, Vec3};

use crate::{JOINT_COUNT, to_rotations};

const MAPPED_JOINT_COUNT: usize = 22;
/// Each limb bone, as the keypoints at its ends.
const LIMBS: [[usize; 2]; 8] = [
    [2, 3],
    [3, 4],
    [5, 6],
    [6, 7],
    [9, 10],
    [10, 11],
    [12, 13],
    [13, 14],
];
/// The names of SMPL's joints in four rigs. `#` stands for the side, and `@` for its initial.
#[rustfmt::skip]
const RIG_NAMES: [&str; 4] = [
    "mixamorig:Hips,mixamorig:#UpLeg,Spine,mixamorig:#Leg,Spine1,#Foot,Spine2,#ToeBase,Neck,#Shoulder,Head,#Arm,#ForeArm,#Hand",
    "Hips,#Hip,Chest,#Knee,Chest2,#Ankle,Chest3,#Toe,Neck,#Collar,Head,#Shoulder,#Elbow,#Wrist",
    "pelvis,thigh_@,spine_01,calf_@,spine_02,foot_@,spine_03,ball_@,neck_01,clavicle_@,head,upperarm_@,lowerarm_@,hand_@",
    "Bip01,Bip01 @ Thigh,Bip01 Spine,Bip01 @ Calf,Bip01 Spine1,Bip01 @ Foot,Bip01 Spine2,Bip01 @ Toe0,Bip01 Neck,Bip01 @ Clavicle,Bip01 Head,Bip01 @ UpperArm,Bip01 @ Forearm,Bip01 @ Hand",
];
const ROTATION_ORDERS: [(EulerRot, &str); 3] = [
    (EulerRot::ZYX, "ZYX"),
    (EulerRot::ZXY, "ZXY"),
    (EulerRot::YXZ, "YXZ"),
];

type Pose = [Mat3; JOINT_COUNT];

/// A random pose in which the knees and the elbows bend only about their hinges.
fn sample_pose(body: &Body, rng: &mut Rng) -> Pose {
    let mut pose =
        to_rotations(&[[(); 3]; JOINT_COUNT].map(|axes| axes.map(|()| 0.4 * rng.normal())));
    let joints = body.compute_rest_joints(&[]);
    for (joint, child, bend_direction) in [(4, 7, -1.0), (5, 8, -1.0), (18, 20, 1.0), (19, 21, 1.0)]
    {
        let hinge = (joints[child] - joints[joint]).cross(bend_direction * Vec3::Z);
        pose[joint] = Mat3::from_axis_angle(hinge.normalize(), rng.range(0.6, 2.0));
    }
    pose[MAPPED_JOINT_COUNT..].fill(Mat3::IDENTITY);
    pose
}

/// Writes `poses` after a calibration frame. `seed` selects the names, the units, the axes, the order
/// of the rotations, and an A-pose that the offsets are in.
fn format_bvh(body: &Body, poses: &[Pose], seed: u64) -> String {
    let rng = &mut Rng::new(seed, "test rig", 0, 0);
    let names = RIG_NAMES[seed as usize % RIG_NAMES.len()]
        .split(',')
        .flat_map(|name| {
            let sides = [("Left", "l"), ("Right", "r")]
                .map(|(side, initial)| name.replace('#', side).replace('@', initial));
            sides
                .into_iter()
                .take(1 + usize::from(name.contains(['#', '@'])))
        });
    let names: Vec<_> = names.collect();
    let (order, axis_names) = ROTATION_ORDERS[rng.below(ROTATION_ORDERS.len())];
    let axes = Mat3::from_rotation_x([0.0, 90f32.to_radians()][rng.below(2)]);
    let (scale, arm_angle) = (rng.range(1.0, 100.0), rng.range(0.0, 0.8));
    let rest_rotations: [Mat3; MAPPED_JOINT_COUNT] = std::array::from_fn(|joint| match joint {
        16 | 18 | 20 => axes * Mat3::from_rotation_z(-arm_angle),
        17 | 19 | 21 => axes * Mat3::from_rotation_z(arm_angle),
        _ => axes,
    });
    let joints = body.compute_rest_joints(&[]);
    let get_parent_rotation =
        |joint: usize| body.parents[joint].map_or(axes, |parent| rest_rotations[parent]);

    let (mut text, mut file_order, mut stack) =
        ("HIERARCHY\n".to_string(), Vec::new(), vec![Some(0)]);
    while let Some(entry) = stack.pop() {
        let Some(joint) = entry else {
            text += "}\n";
            continue;
        };
        let parent = body.parents[joint];
        let Vec3 { x, y, z } =
            get_parent_rotation(joint) * (joints[joint] - joints[parent.unwrap_or(0)]) * scale;
        let keyword = if parent.is_some() { "JOINT" } else { "ROOT" };
        let channels: String = axis_names
            .chars()
            .map(|axis| format!(" {axis}rotation"))
            .collect();
        writeln!(
            text,
            "{keyword} {}\n{{\nOFFSET {x} {y} {z}\nCHANNELS 3{channels}",
            names[joint]
        )
        .unwrap();
        let children: Vec<_> = (0..MAPPED_JOINT_COUNT)
            .filter(|&child| body.parents[child] == Some(joint))
            .collect();
        if children.is_empty() {
            text += "End Site\n{\nOFFSET 0 1 0\n}\n";
        }
        stack.push(None);
        stack.extend(children.into_iter().map(Some));
        file_order.push(joint);
    }
    writeln!(
        text,
        "MOTION\nFrames: {}\nFrame Time: 0.04",
        poses.len() + 1
    )
    .unwrap();
    for pose in [&crate::REST_POSE].into_iter().chain(poses) {
        for &joint in &file_order {
            let rotation =
                get_parent_rotation(joint) * pose[joint] * rest_rotations[joint].transpose();
            let angles =
                <[f32; 3]>::from(Quat::from_mat3(&rotation).to_euler(order)).map(f32::to_degrees);
            write!(text, "{} {} {} ", angles[0], angles[1], angles[2]).unwrap();
        }
        text += "\n";
    }
    text
}

fn create_clip(seed: u64, frame_count: usize) -> (Body, Vec<Pose>, String) {
    let (body, rng) = (Body::builtin(), &mut Rng::new(seed, "test clip", 0, 0));
    let poses: Vec<_> = (0..frame_count).map(|_| sample_pose(&body, rng)).collect();
    let text = format_bvh(&body, &poses, seed);
    (body, poses, text)
}

#[test]
fn poses_are_recovered_from_any_rig_convention() {
    for seed in 0..24 {
        let (body, expected_poses, text) = create_clip(seed, 5);
        let actual_poses = body.parse_bvh_poses(&text).unwrap();
        assert_eq!(actual_poses.len(), expected_poses.len() * 3 * JOINT_COUNT);
        for (actual, expected) in actual_poses
            .as_chunks()
            .0
            .chunks(JOINT_COUNT)
            .zip(&expected_poses)
        {
            let actual = to_rotations(actual);
            let [actual_points, expected_points] =
                [&actual, expected].map(|pose| body.pose(pose, &[]).keypoints);
            for [start, end] in LIMBS {
                let angle = (actual_points[end] - actual_points[start])
                    .angle_between(expected_points[end] - expected_points[start]);
                assert!(
                    angle.to_degrees() < 0.2,
                    "seed {seed}, keypoint {end}: {angle}"
                );
            }
            // This includes the twist, which the body's slightly bent limbs leave a few degrees uncertain.
            for (joint, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                let angle = Quat::from_mat3(actual).angle_between(Quat::from_mat3(expected));
                assert!(
                    angle.to_degrees() < 8.0,
                    "seed {seed}, joint {joint}: {angle}"
                );
            }
        }
    }
}

#[test]
fn a_held_pose_counts_once() {
    let (body, poses, _) = create_clip(0, 2);
    let text = format_bvh(&body, &[poses[0], poses[0], poses[0], poses[1]], 0);
    assert_eq!(
        body.parse_bvh_poses(&text).unwrap().len(),
        2 * 3 * JOINT_COUNT
    );
}

#[test]
fn formatting_does_not_change_the_poses() {
    let (body, _, text) = create_clip(1, 3);
    for variant in [
        text.replace('\n', "\r\n"),
        text.replace('\n', "\r"),
        text.replace('\n', " \n\n\t"),
        text.replace("\n{", "{").replace(": ", ":"),
        text.replace(' ', "\t"),
        text.to_lowercase(),
        text.to_uppercase(),
    ] {
        let file = tempfile::NamedTempFile::with_suffix(".bvh").unwrap();
        std::fs::write(&file, variant).unwrap();
        assert_eq!(
            body.read_bvh_poses(file.path()).unwrap(),
            body.parse_bvh_poses(&text).unwrap()
        );
    }
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    let (body, _, text) = create_clip(1, 3);
    let directory = tempfile::tempdir().unwrap();
    let (path, line_count) = (directory.path().join("walk.BVH"), text.lines().count());
    let without_last_value = text.trim_end().rsplit_once(' ').unwrap().0;
    for (malformed, expected) in [
        (
            String::new(),
            "line 1: expected `HIERARCHY`, but the file ends".into(),
        ),
        (
            text.replacen("OFFSET 0 0 0", "OFFSET 0 0,5 0", 1),
            "line 4: expected a number".into(),
        ),
        (
            text.replacen("CHANNELS 3", "CHANNELS 4", 1),
            "line 6: expected a channel".into(),
        ),
        (
            without_last_value.into(),
            format!("line {line_count}: the frame has 65 values, but the joints have 66"),
        ),
        (
            format!("{without_last_value} nan"),
            format!("line {line_count}: expected a number"),
        ),
        (
            text.replace("Frames: 4", "Frames: 9999999999"),
            "the file ends after 4 frames".into(),
        ),
        (
            text.replace("Frames: 4", "Frames: 3"),
            "more frames follow".into(),
        ),
        (
            text.replace("LeftElbow", "Tail"),
            "no left joint named one of [\"forearm\"".into(),
        ),
        (
            format!(
                "HIERARCHY ROOT {}",
                "a {OFFSET 0 0 0 CHANNELS 0\nJOINT ".repeat(2000)
            ),
            "more than 1024 joints".into(),
        ),
    ] {
        std::fs::write(&path, malformed).unwrap();
        let message = format!("{:#}", body.read_bvh_poses(directory.path()).unwrap_err());
        assert!(
            message.contains("walk.BVH") && message.contains::<&String>(&expected),
            "{message}"
        );
    }
}

#[test]
fn a_mutated_file_gives_finite_poses_or_an_error() {
    const TOKENS: [&str; 12] = [
        "",
        "0",
        "-1",
        "1e8",
        "1e-30",
        "{",
        "}",
        "JOINT",
        "End",
        "Xposition",
        "\n",
        "é",
    ];
    let case_count = std::env::var("BATON_FUZZ_CASES").map_or(3000, |count| count.parse().unwrap());
    let (body, _, text) = create_clip(2, 2);
    let tokens: Vec<_> = text.split_inclusive([' ', '\n']).collect();
    let mut accepted_count = 0;
    for seed in 0..case_count {
        let (rng, mut mutated) = (
            &mut Rng::new(seed, "test mutation", 0, 0),
            Vec::from_iter(tokens.iter().map(|token| token.to_string())),
        );
        for _ in 0..=rng.below(3) {
            let index = rng.below(mutated.len());
            match rng.below(8) {
                0 => mutated.truncate(index + 1),
                1 => mutated[index] = tokens[rng.below(tokens.len())].into(),
                _ => mutated[index] = format!("{} ", TOKENS[rng.below(TOKENS.len())]),
            }
        }
        if let Ok(poses) = body.parse_bvh_poses(&mutated.concat()) {
            assert!(poses.iter().all(|value| value.is_finite()), "seed {seed}");
            accepted_count += 1;
        }
    }
    assert!((1..case_count).contains(&accepted_count));
}
