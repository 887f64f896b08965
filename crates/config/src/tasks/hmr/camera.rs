//! The camera model, and the defaults that follow from it.

use crate::schema::choice;
use crate::{DatasetKind, Settings};

/// The `FIELD_OF_VIEW` of a `Synthetic` dataset for a model with the full-image camera, in degrees.
const DEFAULT_FIELD_OF_VIEW: [f64; 2] = [40.0, 100.0];

choice! {
    /// The camera that the `hmr` task projects with.
    pub enum CameraModel {
        /// One of `EXTRA.FOCAL_LENGTH` that points at each crop, as in HMR 2.0.
        Crop = "crop",
        /// The camera of each image, as in CLIFF and CameraHMR.
        FullImage = "full_image",
    }
}

impl Settings {
    /// Whether `MODEL.CAMERA` is `full_image`.
    pub fn has_full_image_camera(&self) -> bool {
        self.model.camera == CameraModel::FullImage
    }
}

/// Fills in the unset keys whose default depends on `MODEL.CAMERA`.
pub(super) fn derive_camera_keys(settings: &mut Settings) {
    if !settings.has_full_image_camera() {
        return;
    }
    settings.extra.posed_keypoints_3d.get_or_insert(true);
    let datasets = &mut settings.datasets;
    for entry in datasets.train.iter_mut().chain(&mut datasets.val) {
        if entry.kind == DatasetKind::Synthetic {
            entry.field_of_view.get_or_insert(DEFAULT_FIELD_OF_VIEW);
        }
    }
}
