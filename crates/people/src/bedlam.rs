//! Presents an npz file of BEDLAM or CameraHMR in SPIN's layout, which has the same boxes.

use anyhow::{Result, ensure};
use baton_config::DatasetEntry;
use baton_data::npz::{Array, Npz};

use crate::npz_layout::{SMPLX_OPENPOSE_COLUMNS, select_keypoints};
use crate::{BODY, FIRST_EXTRA_KEYPOINT, Skeleton};

const POSE_ARRAY: &str = "pose_cam";
const KEYPOINT_ARRAY: &str = "gtkps";
/// The joints of the `smplx` package without and with the face's contour. BEDLAM's own files have these.
const SMPLX_KEYPOINT_COUNTS: [usize; 2] = [127, 144];
/// SPIN's `part` ends with five face keypoints, which `gtkps` has among OpenPose's.
const SPIN_PART_LEN: usize = 24;

/// Does nothing to a file in another layout.
pub(crate) fn convert_layout(
    npz: &mut Npz,
    entry: &DatasetEntry,
    skeleton: &Skeleton,
) -> Result<()> {
    if npz.contains(POSE_ARRAY) {
        // It replaces any `pose`, which is in the world's frame.
        let Array { shape, values } = read_poses(npz, entry, skeleton)?;
        npz.insert_floats("pose", &shape, values);
    }
    if npz.contains(KEYPOINT_ARRAY) && !npz.contains("part") {
        convert_keypoints(npz)?;
    }
    Ok(())
}

fn read_poses(npz: &Npz, entry: &DatasetEntry, skeleton: &Skeleton) -> Result<Array> {
    let axes = Vec::from_iter(npz.read_shape(POSE_ARRAY)?.into_iter().map(Some));
    let mut poses = npz.read_floats(POSE_ARRAY, &axes)?;
    let len = 3 * skeleton.joint_count();
    if let [row_count, width] = poses.shape[..]
        && width > len
        && entry.use_pose != Some(false)
    {
        ensure!(
            entry.use_pose == Some(true) && entry.use_betas.is_some(),
            "`{POSE_ARRAY}` has {width} values in a row, and the body model {len}; set SMPL.MODEL_PATH to \
             the labels' model, or set the entry's USE_POSE=true to use the first {len} and USE_BETAS=false"
        );
        let rows = poses.values.chunks_exact(width);
        poses = Array {
            shape: vec![row_count, len],
            values: rows.flat_map(|row| &row[..len]).copied().collect(),
        };
    }
    Ok(poses)
}

fn convert_keypoints(npz: &mut Npz) -> Result<()> {
    let keypoints = npz.read_floats(KEYPOINT_ARRAY, &[None; 3])?;
    let (count, width) = (keypoints.shape[1], keypoints.shape[2]);
    ensure!(
        count >= BODY.keypoint_count() && (2..=3).contains(&width),
        "`{KEYPOINT_ARRAY}` has the shape {:?}, expected [rows, {} or more, 2 or 3]",
        keypoints.shape,
        BODY.keypoint_count()
    );
    let mut columns: Vec<_> = match SMPLX_KEYPOINT_COUNTS.contains(&count) {
        true => SMPLX_OPENPOSE_COLUMNS.map(Some).into(),
        false => (0..BODY.keypoint_count()).map(Some).collect(),
    };
    columns.resize(FIRST_EXTRA_KEYPOINT + SPIN_PART_LEN, None);
    let (openpose, extra) = columns.split_at(FIRST_EXTRA_KEYPOINT);
    npz.insert("openpose", select_keypoints(&keypoints, openpose, 2));
    npz.insert("part", select_keypoints(&keypoints, extra, 2));
    Ok(())
}
