//! The conventions of SPIN's, ProHMR's, HMR 2.0's, HaMeR's and CameraHMR's checkpoints.

use baton_models::ParameterInfo;
use baton_models::files::{SourceFile, WeightAdapter};

/// The licensed body models that upstream checkpoints embed, and the parts of CameraHMR that its
/// losses do not train: the field-of-view network and a readout of keypoints.
const IGNORED_PREFIXES: [&str; 8] = [
    "smpl.",
    "mano.",
    "smpl_layer.",
    "smpl_gt.",
    "smpl_gt_male.",
    "smpl_gt_female.",
    "cam_model.",
    "smpl_head.deckp.",
];
/// Flags and constants of ProHMR and nflows.
const IGNORED_BUFFERS: [&str; 3] = ["initialized", "_log_z", "dummy_buffer"];
/// The last inputs of SPIN's `fc1`: 24 rotations in 6D, then 10 betas and 3 camera values.
const SPIN_POSE_LEN: usize = 144;
const SPIN_SHAPE_AND_CAMERA_LEN: usize = 13;

#[derive(Debug)]
pub struct UpstreamWeightAdapter;

impl WeightAdapter for UpstreamWeightAdapter {
    fn rename_parameter(&self, name: &str, file: &SourceFile) -> Option<String> {
        get_spin_name(name, file).map(String::from)
    }

    /// SPIN interleaves the two columns of each 6D rotation, and Baton's regressor does not.
    fn convert_values(&self, parameter: &ParameterInfo, file: &SourceFile, values: &mut [f32]) {
        let width = parameter.dims.last().copied().unwrap_or(1);
        match get_spin_name(&parameter.name, file) {
            Some("init_pose" | "decpose.bias") => deinterleave_rotations(values, 1),
            Some("decpose.weight") => deinterleave_rotations(values, width),
            Some("fc1.weight") if width >= SPIN_SHAPE_AND_CAMERA_LEN + SPIN_POSE_LEN => {
                let pose_offset = width - SPIN_SHAPE_AND_CAMERA_LEN - SPIN_POSE_LEN;
                for row in values.chunks_mut(width) {
                    deinterleave_rotations(&mut row[pose_offset..][..SPIN_POSE_LEN], 1);
                }
            }
            _ => {}
        }
    }

    fn is_ignored(&self, name: &str) -> bool {
        (IGNORED_PREFIXES.iter()).any(|prefix| name.starts_with(prefix))
            || IGNORED_BUFFERS.contains(&name.rsplit('.').next().unwrap_or(name))
    }
}

/// SPIN's name for a parameter of the regressor, if `file` is a SPIN checkpoint.
fn get_spin_name<'a>(name: &'a str, file: &SourceFile) -> Option<&'a str> {
    name.strip_prefix("head.")
        .filter(|_| !file.has_backbone_prefix && file.find_tensor("decpose.weight").is_some())
}

/// Permutes `values` from `[joints, 3, 2, width]` to `[joints, 2, 3, width]`.
fn deinterleave_rotations(values: &mut [f32], width: usize) {
    for rotation in values.chunks_exact_mut(6 * width) {
        let permuted = [0, 2, 4, 1, 3, 5]
            .map(|index| &rotation[index * width..][..width])
            .concat();
        rotation.copy_from_slice(&permuted);
    }
}
