//! Finds the joints of a BVH skeleton that correspond to SMPL's.
//!
//! Rigs disagree on names: `LeftShoulder` is the clavicle in some and the upper arm in others. So only
//! the ends of the limbs and the head are found by name alone, and the rest among their ancestors.

use anyhow::{Context, Result};

use super::parse::Joint;
use crate::joint::*;

/// Each joint of a limb from its end, with the words that name it.
type LimbNames = [(usize, &'static [&'static str]); 3];

const LEG_NAMES: LimbNames = [
    (ANKLE, &["foot", "ankle"]),
    (
        KNEE,
        &["leg", "knee", "shin", "calf", "lowleg", "lowerleg", "tibia"],
    ),
    (HIP, &["upleg", "upperleg", "thigh", "hip", "femur", "leg"]),
];
const ARM_NAMES: LimbNames = [
    (WRIST, &["hand", "wrist"]),
    (ELBOW, &["forearm", "elbow", "lowarm", "lowerarm", "radius"]),
    (
        SHOULDER,
        &["arm", "uparm", "upperarm", "shoulder", "shldr", "humerus"],
    ),
];

/// For each of SMPL's joints, the index in `joints` whose rotation it takes.
pub fn map_joints(joints: &[Joint]) -> Result<[usize; SHARED_JOINT_COUNT]> {
    let names: Vec<_> = joints
        .iter()
        .map(|joint| normalize_name(&joint.name))
        .collect();
    let list_ancestors =
        |joint: usize| std::iter::successors(Some(joint), |&joint| joints[joint].parent);
    let find_common_ancestor = |left: usize, right: usize| {
        (list_ancestors(left)
            .find(|&ancestor| list_ancestors(right).any(|other| other == ancestor)))
        .unwrap_or(0)
    };
    let mut map = [0; SHARED_JOINT_COUNT];
    for (side, side_name) in Side::BOTH.into_iter().zip(["left", "right"]) {
        for limb in [LEG_NAMES, ARM_NAMES] {
            let mut candidates: Vec<_> = (0..joints.len()).collect();
            for (joint, words) in limb {
                let matched_joint = (candidates.into_iter())
                    .find(|&candidate| words.iter().any(|word| is_side_name(&names[candidate], side_name, word)))
                    .with_context(|| format!("the skeleton has no {side_name} joint named one of {words:?} at its position in the limb"))?;
                map[side.get_joint(joint)] = matched_joint;
                candidates = list_ancestors(matched_joint).skip(1).collect();
            }
        }
        let (ankle, shoulder) = (map[side.get_joint(ANKLE)], map[side.get_joint(SHOULDER)]);
        map[side.get_joint(FOOT)] = joints
            .iter()
            .position(|joint| joint.parent == Some(ankle))
            .unwrap_or(ankle);
        map[side.get_joint(COLLAR)] = joints[shoulder].parent.unwrap_or(shoulder);
    }
    map[PELVIS] = find_common_ancestor(map[HIP], map[HIP + 1]);
    let chest = find_common_ancestor(map[SHOULDER], map[SHOULDER + 1]);
    let waist = find_common_ancestor(map[PELVIS], chest);
    // From the chest down. A rig without spine joints bends at none of SMPL's.
    let spine: Vec<_> = list_ancestors(chest)
        .take_while(|&joint| joint != waist)
        .collect();
    for (third, joint) in [SPINE_3, SPINE_2, SPINE_1].into_iter().enumerate() {
        map[joint] = spine.get(third * spine.len() / 3).copied().unwrap_or(chest);
    }
    map[HEAD] = (names.iter().position(|name| name == "head"))
        .context("the skeleton has no joint named head")?;
    map[NECK] = joints[map[HEAD]].parent.unwrap_or(chest);
    Ok(map)
}

/// The letters of `name` in lower case, without a prefix such as `mixamorig:`, `Character1_` or `Bip01 `.
fn normalize_name(name: &str) -> String {
    let name = name.rsplit(':').next().unwrap_or(name).to_lowercase();
    let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
    let without_prefix = ["mixamorig", "character", "bip"]
        .iter()
        .find_map(|prefix| letters.strip_prefix(prefix));
    without_prefix.unwrap_or(&letters).into()
}

/// Whether `name` is `word` with the side or its initial before or after it.
fn is_side_name(name: &str, side_name: &str, word: &str) -> bool {
    ([name.strip_prefix(word), name.strip_suffix(word)]
        .into_iter()
        .flatten())
    .any(|side| side == side_name || side == &side_name[..1])
}
