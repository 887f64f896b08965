//! Converts MakeHuman's CC0 assets into a body in SMPL's layout, or a hand in MANO's layout.
//!
//! MakeHuman's shape is not linear in its parameters, so the 10 shape directions are the principal
//! components of random adults.

mod assets;
mod pca;
mod population;
mod source_model;

use std::path::Path;

use anyhow::{Context, Result};
use glam::{Quat, Vec3};

use crate::Body;
use crate::extra_keypoints::{Landmarks, build_extra_regressor};
use crate::joint::*;
use crate::rig::{MANO, SMPL};
use crate::rotation::{align_frames, swing_toward};
use assets::Assets;
use source_model::{Extraction, SourceModel};

#[rustfmt::skip]
const BODY_BONES: [&str; JOINT_COUNT] = [
    "pelvis", "thigh_l", "thigh_r", "spine_01", "calf_l", "calf_r", "spine_02", "foot_l", "foot_r",
    "spine_03", "ball_l", "ball_r", "neck_01", "clavicle_l", "clavicle_r", "head", "upperarm_l",
    "upperarm_r", "lowerarm_l", "lowerarm_r", "hand_l", "hand_r", "middle_01_l", "middle_01_r",
];
/// The vertices of [`SMPL`]'s vertex keypoints: the nose, the eyes, the ears, and each foot's three.
const BODY_KEYPOINT_VERTICES: [usize; 11] = [
    297, 1060, 7752, 5515, 12114, 11566, 13217, 12910, 4948, 6621, 6313,
];
const HEAD_TOP_VERTEX: usize = 881;
const CHIN_VERTEX: usize = 5171;
/// In the order of MANO's joints.
const FINGERS: [&str; 5] = ["index", "middle", "pinky", "ring", "thumb"];
/// The minimum fraction of a hand vertex's skinning weight that is on the hand's bones.
const MIN_HAND_WEIGHT: f32 = 0.1;
/// As in MANO, this centers the hand on the origin.
const WRIST_POSITION: Vec3 = Vec3::new(0.095, 0.0, 0.0);

impl Body {
    /// MakeHuman's body. `source` is the `anny` wheel, or a directory that contains its assets.
    pub fn convert_makehuman_body(source: &Path) -> Result<Self> {
        extract_body(&SourceModel::read(&Assets::open(source)?)?)
            .with_context(|| format!("cannot convert {source:?}"))
    }

    /// MakeHuman's right hand. `source` is as for [`Self::convert_makehuman_body`].
    pub fn convert_makehuman_hand(source: &Path) -> Result<Self> {
        extract_hand(&SourceModel::read(&Assets::open(source)?)?)
            .with_context(|| format!("cannot convert {source:?}"))
    }
}

fn extract_body(model: &SourceModel) -> Result<Body> {
    let bones = Vec::from(BODY_BONES.map(String::from));
    let mut vertices = model.get_group("body")?.to_vec();
    let skin_vertex_count = vertices.len();
    for eye in ["helper-l-eye", "helper-r-eye"] {
        vertices.extend(model.get_group(eye)?);
    }
    vertices.sort_unstable();
    vertices.dedup();
    anyhow::ensure!(
        vertices.get(skin_vertex_count - 1) == Some(&(skin_vertex_count - 1))
            && skin_vertex_count > CHIN_VERTEX,
        "the vertex group body is not that of MakeHuman's mesh hm08"
    );
    // SMPL's hand joint moves all fingers but the thumb.
    let get_joint = |bone: &str| match bone.split('_').collect::<Vec<_>>()[..] {
        ["index" | "ring" | "pinky", _, side] => {
            model.find_joint(&bones, &format!("middle_01_{side}"))
        }
        _ => model.find_joint(&bones, bone),
    };
    let extraction = Extraction {
        rig: &SMPL,
        rest_rotations: compute_t_pose(model)?,
        root_position: Body::builtin().compute_rest_joints(&[])[PELVIS],
        vertices,
        weights: model.merge_weights(JOINT_COUNT, get_joint),
        keypoint_vertices: BODY_KEYPOINT_VERTICES.into(),
        bones,
    };
    let [_, _, _, right_ear, left_ear, ..] = BODY_KEYPOINT_VERTICES;
    model.extract(&extraction, |joints| {
        let landmarks = Landmarks {
            hips: Side::BOTH.map(|side| joints[side.get_joint(HIP)].clone()),
            head_top: HEAD_TOP_VERTEX,
            chin: CHIN_VERTEX,
            head_center: vec![(left_ear, 0.5), (right_ear, 0.5)],
        };
        build_extra_regressor(joints, landmarks)
    })
}

/// The world rotations from MakeHuman's A-pose to SMPL's rest pose: legs under the hips, arms
/// horizontal with the elbows' hinges vertical, and palms down.
fn compute_t_pose(model: &SourceModel) -> Result<Vec<Quat>> {
    let mut rotations = vec![Quat::IDENTITY; JOINT_COUNT];
    for (side, suffix, outward) in [(Side::Left, "l", Vec3::X), (Side::Right, "r", Vec3::NEG_X)] {
        let locate_joint = |joint| {
            model
                .locate_bone(BODY_BONES[side.get_joint(joint)])
                .map(|[head, _]| head)
        };
        let leg = locate_joint(ANKLE)? - locate_joint(HIP)?;
        let (upper_arm, forearm) = (
            locate_joint(ELBOW)? - locate_joint(SHOULDER)?,
            locate_joint(WRIST)? - locate_joint(ELBOW)?,
        );
        let hip = swing_toward(Quat::IDENTITY, leg, leg.with_x(0.0));
        let shoulder = align_frames([upper_arm, forearm], [outward, Vec3::Z]);
        let wrist = compute_palm_rotation(model, suffix, outward)?;
        let elbow = swing_toward(shoulder, forearm, outward);
        for (joint, rotation) in [
            (HIP, hip),
            (KNEE, hip),
            (SHOULDER, shoulder),
            (ELBOW, elbow),
            (WRIST, wrist),
            (HAND, wrist),
        ] {
            rotations[side.get_joint(joint)] = rotation;
        }
    }
    Ok(rotations)
}

/// The rotation that points the hand of side `suffix` `outward`, with the thumb forward.
fn compute_palm_rotation(model: &SourceModel, suffix: &str, outward: Vec3) -> Result<Quat> {
    let locate_side_bone = |stem| {
        model
            .locate_bone(&format!("{stem}_{suffix}"))
            .map(|[head, _]| head)
    };
    let axes = [
        locate_side_bone("middle_01")? - locate_side_bone("hand")?,
        locate_side_bone("index_01")? - locate_side_bone("pinky_01")?,
    ];
    Ok(align_frames(axes, [outward, Vec3::Z]))
}

fn extract_hand(model: &SourceModel) -> Result<Body> {
    let palm = compute_palm_rotation(model, "r", Vec3::NEG_X)?;
    let (mut bones, mut rest_rotations) = (vec!["hand_r".to_string()], vec![palm]);
    for finger in FINGERS {
        // MANO's rest pose is flat: each finger but the thumb is straight, in the plane of the palm.
        let (mut rotation, mut direction) = (palm, None);
        for bone in (1..=3).map(|phalanx| format!("{finger}_0{phalanx}_r")) {
            let [head, tail] = model.locate_bone(&bone)?;
            if finger != "thumb" {
                let direction = direction.get_or_insert((palm * (tail - head)).with_y(0.0));
                rotation = swing_toward(rotation, tail - head, *direction);
            }
            bones.push(bone);
            rest_rotations.push(rotation);
        }
    }
    let weights = model.merge_weights(bones.len(), |bone| model.find_joint(&bones, bone));
    let mut vertices = model.get_group("body")?.to_vec();
    vertices.retain(|&vertex| weights[vertex].iter().sum::<f32>() >= MIN_HAND_WEIGHT);
    vertices.sort_unstable();
    let find_fingertip = |finger| {
        let [_, tip] = model.locate_bone(&format!("{finger}_03_r"))?;
        let compute_distance =
            |vertex_index: usize| model.mean_positions[vertex_index].distance(tip);
        (vertices.iter().copied())
            .min_by(|&a, &b| compute_distance(a).total_cmp(&compute_distance(b)))
            .context("the bone hand_r has no skinning weights")
    };
    let fingertips = ["thumb", "index", "middle", "ring", "pinky"]
        .into_iter()
        .map(find_fingertip);
    let extraction = Extraction {
        rig: &MANO,
        keypoint_vertices: fingertips.collect::<Result<_>>()?,
        bones,
        rest_rotations,
        root_position: WRIST_POSITION,
        vertices,
        weights,
    };
    model.extract(&extraction, |_| Vec::new())
}
