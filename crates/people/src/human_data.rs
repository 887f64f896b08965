//! Presents a HumanData file of MMHuman3D or SMPLer-X in ProHMR's layout.

use anyhow::{Context, Result, bail, ensure};
use baton_config::DatasetEntry;
use baton_data::npz::{Array, MemoryArray, Npz};

use crate::npz_layout::{SMPLX_OPENPOSE_COLUMNS, select_keypoints};
use crate::{BODY, FIRST_EXTRA_KEYPOINT, LabelRules};

/// The keypoint counts of HumanData's convention, and of SMPL-X's two, which it starts with.
const KEYPOINT_COUNTS: [usize; 3] = [190, 144, 127];
/// The column of `nose_openpose`, which the other 24 of OpenPose follow.
const FIRST_OPENPOSE_COLUMN: usize = 153;
/// The columns of the 19 extra keypoints, as in MMHuman3D's `smpl_54`.
const EXTRA_COLUMNS: [usize; 19] = [
    8, 5, 144, 145, 4, 7, 21, 19, 17, 16, 18, 20, 146, 147, 148, 149, 150, 151, 152,
];
/// The first of the columns that SMPL-X lacks.
const FIRST_EXTRA_COLUMN: usize = 144;

/// The entries of the dicts `smpl` and `smplx`, which keep their names.
#[rustfmt::skip]
const PARAMETER_NAMES: [&str; 9] = [
    "global_orient", "body_pose", "jaw_pose", "leye_pose", "reye_pose", "left_hand_pose", "right_hand_pose",
    "betas", "transl",
];
const HAND_VALUE_COUNT: usize = 45;
const META_NAMES: [&str; 3] = ["gender", "focal_length", "principal_point"];

pub(crate) fn is_human_data(npz: &Npz) -> bool {
    npz.contains("image_path") && !npz.contains("imgname")
}

/// The resulting `scale` is in pixels.
pub(crate) fn convert_layout(npz: &mut Npz, entry: &DatasetEntry, rules: LabelRules) -> Result<()> {
    let names = npz.read_strings("image_path")?;
    let row_count = names.len();
    npz.insert("imgname", MemoryArray::Strings(names));
    convert_boxes(npz, row_count)?;
    convert_parameters(npz, entry, rules, row_count)?;
    if npz.contains("meta") {
        expand_dict(npz, "meta", &META_NAMES)?;
        convert_camera(npz, row_count)?;
    }
    // 3D keypoints that lack the root can be left to the parameters only if those are used and posed.
    let has_posed_keypoints =
        rules.has_posed_keypoints && ![entry.use_pose, entry.use_betas].contains(&Some(false));
    let rules = LabelRules {
        has_posed_keypoints,
        ..rules
    };
    convert_keypoints(npz, 2, rules, row_count)?;
    convert_keypoints(npz, 3, rules, row_count)
}

/// Its converters have already padded the boxes.
fn convert_boxes(npz: &mut Npz, row_count: usize) -> Result<()> {
    let boxes = npz
        .read_floats("bbox_xywh", &[Some(row_count), Some(5)])?
        .values;
    let rows = || boxes.as_chunks().0.iter();
    let centers = rows().flat_map(|[x, y, width, height, _]| [x + width / 2.0, y + height / 2.0]);
    let extents = rows().flat_map(|&[_, _, width, height, _]| [width, height]);
    npz.insert_floats("center", &[row_count, 2], centers.collect());
    npz.insert_floats("scale", &[row_count, 2], extents.collect());
    Ok(())
}

/// Makes each of `names` in the dict `dict_name` an array of the archive.
fn expand_dict(npz: &mut Npz, dict_name: &str, names: &[&'static str]) -> Result<()> {
    let arrays: Vec<_> = npz.read_object(dict_name, |dict| {
        let entries = names
            .iter()
            .filter_map(|&name| Some((name, dict.get(name)?)));
        let convert = |(name, value)| match MemoryArray::from_pickle(value) {
            Ok(array) => Ok((name, array)),
            Err(error) => Err(error.context(format!("entry `{name}`"))),
        };
        entries.map(convert).collect()
    })?;
    for (name, array) in arrays {
        // Converters leave an empty list for what a dataset lacks.
        if !matches!(&array, MemoryArray::Strings(strings) if strings.is_empty()) {
            npz.insert(name, array);
        }
    }
    Ok(())
}

fn convert_parameters(
    npz: &mut Npz,
    entry: &DatasetEntry,
    rules: LabelRules,
    row_count: usize,
) -> Result<()> {
    let [name, other_name] = match rules.skeleton.joint_count() == BODY.joint_count() {
        true => ["smpl", "smplx"],
        false => ["smplx", "smpl"],
    };
    if npz.contains(name) {
        expand_dict(npz, name, &PARAMETER_NAMES)?;
    } else if npz.contains(other_name) && [entry.use_pose, entry.use_betas] != [Some(false); 2] {
        bail!(
            "it has parameters in `{other_name}`, and the body model needs `{name}`; change SMPL.MODEL_PATH, \
             or set the entry's USE_POSE and USE_BETAS to false to drop them"
        );
    }
    let flag_name = format!("has_{name}");
    let flags = match npz.contains(&flag_name) {
        true => npz.read_floats(&flag_name, &[Some(row_count)])?.values,
        false => vec![1.0; row_count],
    };
    for array_name in ["body_pose", "betas"] {
        if npz.contains(array_name) {
            npz.insert_floats(&format!("has_{array_name}"), &[row_count], flags.clone());
        }
    }
    add_hand_mean_pose(npz, entry, rules, row_count)?;
    if npz.contains("transl") {
        let Array { shape, values } = npz.read_floats("transl", &[Some(row_count), Some(3)])?;
        npz.insert_floats("trans_cam", &shape, values);
    }
    Ok(())
}

/// HumanData's converters differ in whether a hand's pose is relative to SMPL-X's mean pose.
fn add_hand_mean_pose(
    npz: &mut Npz,
    entry: &DatasetEntry,
    rules: LabelRules,
    row_count: usize,
) -> Result<()> {
    for (side, name) in ["left_hand_pose", "right_hand_pose"]
        .into_iter()
        .enumerate()
    {
        if !npz.contains(name) || entry.use_pose == Some(false) {
            continue;
        }
        let is_flat = entry.flat_hand_mean.with_context(|| {
            format!("`{name}` is ambiguous; set the entry's FLAT_HAND_MEAN as `smplx` had it for the fit (SMPLer-X uses false)")
        })?;
        if !is_flat {
            let mean_pose = rules.hand_mean_pose.context("FLAT_HAND_MEAN is false, but SMPL.MODEL_PATH has no `hands_meanl` and `hands_meanr`")?;
            let mean_pose = &mean_pose[side * HAND_VALUE_COUNT..][..HAND_VALUE_COUNT];
            let mut array = match npz.read_shape(name)?.len() {
                2 => npz.read_floats(name, &[Some(row_count), Some(HAND_VALUE_COUNT)])?,
                _ => npz.read_floats(
                    name,
                    &[Some(row_count), Some(HAND_VALUE_COUNT / 3), Some(3)],
                )?,
            };
            for (value, mean) in array.values.iter_mut().zip(mean_pose.iter().cycle()) {
                *value += mean;
            }
            npz.insert_floats(name, &array.shape, array.values);
        }
    }
    Ok(())
}

fn convert_camera(npz: &mut Npz, row_count: usize) -> Result<()> {
    if !(npz.contains("focal_length") && npz.contains("principal_point")) {
        return Ok(());
    }
    // One pair for each row, or one for all.
    let read_pairs = |name| match npz.read_shape(name)?[..] {
        [2] => Ok(npz.read_floats(name, &[Some(2)])?.values.repeat(row_count)),
        _ => npz
            .read_floats(name, &[Some(row_count), Some(2)])
            .map(|array| array.values),
    };
    let (focal_lengths, principal_points) =
        (read_pairs("focal_length")?, read_pairs("principal_point")?);
    let matrices = (focal_lengths
        .as_chunks()
        .0
        .iter()
        .zip(principal_points.as_chunks().0))
    .flat_map(|(&[fx, fy], &[cx, cy])| [fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0]);
    npz.insert_floats("cam_int", &[row_count, 3, 3], matrices.collect());
    Ok(())
}

/// For each keypoint of the file's convention, its column in `keypoints` if it is labeled. A compressed
/// file stores only the columns that the mask selects.
fn read_stored_columns(npz: &Npz, name: &str, keypoints: &Array) -> Result<Vec<Option<usize>>> {
    let (mask_name, stored_count) = (format!("{name}_mask"), keypoints.shape[1]);
    let mask = match npz.contains(&mask_name) {
        true => npz.read_floats(&mask_name, &[None])?.values,
        false => vec![1.0; stored_count],
    };
    let selected_count = mask.iter().filter(|&&flag| flag > 0.0).count();
    ensure!(
        KEYPOINT_COUNTS.contains(&mask.len())
            && [mask.len(), selected_count].contains(&stored_count),
        "`{name}` has {stored_count} keypoints, and `{mask_name}` selects {selected_count} of {}; expected \
         the convention `human_data` or `smplx`, with one of {KEYPOINT_COUNTS:?} keypoints",
        mask.len()
    );
    let (mut columns, mut next_column) = (vec![None; KEYPOINT_COUNTS[0]], 0);
    for (column, &flag) in columns.iter_mut().zip(&mask) {
        *column = (flag > 0.0).then_some(next_column);
        next_column += usize::from(flag > 0.0 || stored_count == mask.len());
    }
    Ok(columns)
}

fn convert_keypoints(
    npz: &mut Npz,
    axis_count: usize,
    rules: LabelRules,
    row_count: usize,
) -> Result<()> {
    let names = ["", "_smplx"].map(|suffix| format!("keypoints{axis_count}d{suffix}"));
    let Some(name) = names.iter().find(|name| npz.contains(name)) else {
        return Ok(());
    };
    let keypoints = npz.read_floats(name, &[Some(row_count), None, Some(axis_count + 1)])?;
    let stored = read_stored_columns(npz, name, &keypoints)?;
    // The same columns hold annotated limbs in COCO or Human3.6M, and the body model's joints in AGORA.
    let is_extra = |column: &usize| *column >= FIRST_EXTRA_COLUMN && stored[*column].is_some();
    let has_extra_keypoints = EXTRA_COLUMNS.iter().any(is_extra);
    let has_parameters = npz.contains("body_pose") && npz.contains("betas");
    if axis_count == 3
        && !has_extra_keypoints
        && has_parameters
        && rules.has_posed_keypoints
        && rules.root_index >= FIRST_EXTRA_KEYPOINT
    {
        // These lack the root keypoint, and the parameters determine them.
        return Ok(());
    }
    let extra = EXTRA_COLUMNS.map(|column| stored[column].filter(|_| has_extra_keypoints));
    let find_openpose_column = |(index, column): (usize, usize)| {
        let is_taken = has_extra_keypoints && EXTRA_COLUMNS.contains(&column);
        stored[FIRST_OPENPOSE_COLUMN + index].or(stored[column].filter(|_| !is_taken))
    };
    let openpose = Vec::from_iter(
        SMPLX_OPENPOSE_COLUMNS
            .into_iter()
            .enumerate()
            .map(find_openpose_column),
    );
    for (group, columns) in [("body", &openpose[..]), ("extra", &extra)] {
        let array = select_keypoints(&keypoints, columns, axis_count);
        npz.insert(&format!("{group}_keypoints_{axis_count}d"), array);
    }
    Ok(())
}
