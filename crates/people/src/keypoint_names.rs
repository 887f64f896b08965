//! Maps a dataset's keypoint names to keypoint indices.

use crate::Skeleton;

/// Aliases of a body keypoint's name, without its side.
const ALIASES: [(&str, &str); 17] = [
    ("sho", "shoulder"),
    ("elb", "elbow"),
    ("wri", "wrist"),
    ("kne", "knee"),
    ("ank", "ankle"),
    ("upperneck", "neck"),
    ("headbottom", "neck"),
    ("tophead", "headtop"),
    ("topofhead", "headtop"),
    ("topofthehead", "headtop"),
    ("root", "pelvis"),
    ("hip", "pelvis"),
    ("hipcenter", "pelvis"),
    ("pelv", "pelvis"),
    ("thrx", "thorax"),
    ("belly", "spine"),
    ("chin", "jaw"),
];

/// Aliases of finger names.
const FINGER_ALIASES: [(&str, &str); 5] = [
    ("forefinger", "index"),
    ("littlefinger", "pinky"),
    ("little", "pinky"),
    ("pinkie", "pinky"),
    ("finger", ""),
];

/// The index of the keypoint of `skeleton` that is called `name`.
///
/// Case and punctuation are ignored, and a side may be a word or a letter, first or last:
/// `left_ankle`, `LAnkle`, `ankle.L` and `lank` are one keypoint.
pub fn find_keypoint_index(skeleton: &Skeleton, name: &str) -> Option<usize> {
    let name = (FINGER_ALIASES.iter()).fold(normalize_name(name), |name, (alias, finger)| {
        name.replace(alias, finger)
    });
    let sided_candidates = [
        ("left", "left"),
        ("right", "right"),
        ("l", "left"),
        ("r", "right"),
    ]
    .into_iter()
    .flat_map(|(affix, side)| {
        [name.strip_prefix(affix), name.strip_suffix(affix)].map(|part| Some((side, part?)))
    })
    .flatten();
    [("", name.as_str())]
        .into_iter()
        .chain(sided_candidates)
        .find_map(|(side, part)| {
            let find_index = |part: &str| {
                skeleton
                    .keypoint_names
                    .iter()
                    .position(|known| normalize_name(known) == format!("{side}{part}"))
            };
            find_index(part)
                .or_else(|| find_index(ALIASES.iter().find(|(alias, _)| *alias == part)?.1))
        })
}

fn normalize_name(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}
