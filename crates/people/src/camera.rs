//! The camera of an image, and what a crop makes of it.
//!
//! Flipping an image about its principal point mirrors the scene, and rotating it about that point
//! rolls the camera. So an augmented crop is an upright window in the image of a camera with the same
//! focal length, whose axes are those of the crop.

use anyhow::{Result, ensure};
use baton_config::Size;
use glam::{DMat2, DVec2, Vec2};
use serde::{Deserialize, Serialize};

use crate::{Crop, LabelLayout, MAX_MAGNITUDE, Person};

/// A pinhole camera without skew, in the pixels of the full image. Packs store its fields in order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intrinsics {
    /// Along x and y.
    pub focal_lengths: [f32; 2],
    /// The image position of the optical axis.
    pub principal_point: [f32; 2],
}

impl Intrinsics {
    /// A camera that points at the center of the image. An unknown `focal_length` is the image's
    /// diagonal, as in CLIFF, which is a field of view of 53 degrees.
    pub fn from_image_size(size: Size, focal_length: Option<f32>) -> Self {
        let extent = Vec2::new(size.width as f32, size.height as f32);
        Self {
            focal_lengths: [focal_length.unwrap_or(extent.length()); 2],
            principal_point: (extent / 2.0).into(),
        }
    }

    /// From a row-major matrix. All zeros are a converter's placeholder for an unknown camera.
    pub(crate) fn from_matrix(matrix: &[f32; 9]) -> Result<Option<Self>> {
        if *matrix == [0.0; 9] {
            return Ok(None);
        }
        let [fx, skew, cx, lower, fy, cy, last_row @ ..] = *matrix;
        ensure!(
            skew.abs().max(lower.abs()) <= 1e-3 * fx.abs() && last_row == [0.0, 0.0, 1.0],
            "found {matrix:?}, expected [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]"
        );
        Ok(Some(Self {
            focal_lengths: [fx, fy],
            principal_point: [cx, cy],
        }))
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            (self.focal_lengths.iter()).all(|length| (1.0..MAX_MAGNITUDE).contains(length))
                && (self.principal_point.iter()).all(|value| value.abs() < MAX_MAGNITUDE),
            "the camera has the focal lengths {:?} and the principal point {:?}; expected pixels, \
             with focal lengths from 1 to {MAX_MAGNITUDE}",
            self.focal_lengths,
            self.principal_point
        );
        Ok(())
    }

    /// Fails if the principal point is the center of the image with its sides swapped.
    pub(crate) fn check_orientation(&self, size: Size) -> Result<()> {
        let center = Vec2::from(Self::from_image_size(size, None).principal_point);
        let is_at = |point: Vec2| point.abs_diff_eq(self.principal_point.into(), 1.0);
        ensure!(
            is_at(center) || !is_at(Vec2::new(center.y, center.x)),
            "the image is {} pixels wide and {} high, but its principal point {:?} is the center of a \
             rotated image; set the entry's ROTATE_IMAGES, or DATASETS.EXIF_ORIENTATION",
            size.width,
            size.height,
            self.principal_point
        );
        Ok(())
    }

    /// (x / z, y / z) of the points that project onto `pixel`.
    fn compute_ray(&self, pixel: [f32; 2]) -> DVec2 {
        let [pixel, origin, focal_lengths] = [pixel, self.principal_point, self.focal_lengths]
            .map(|pair| Vec2::from(pair).as_dvec2());
        (pixel - origin) / focal_lengths
    }
}

impl Crop {
    /// Maps x and y in the axes of the image to those of the crop.
    fn compute_axes(&self) -> DMat2 {
        self.units_to_image().matrix2.inverse() * f64::from(self.side)
    }

    /// CLIFF's description of the crop: the offset of its center from the principal point, in the
    /// crop's axes, and its side, all divided by the focal length.
    pub fn compute_box_conditioning(&self, intrinsics: &Intrinsics) -> [f32; 3] {
        let ray = self.compute_axes() * intrinsics.compute_ray(self.center);
        (ray.as_vec2()
            .extend(self.side / intrinsics.focal_lengths[0]))
        .into()
    }

    /// Adds the camera's columns to a `row` that [`write_labels`](Self::write_labels) has filled.
    pub fn write_camera_labels(
        &self,
        person: &Person,
        image_size: Size,
        layout: &LabelLayout,
        row: &mut [f32],
    ) {
        let intrinsics =
            (person.intrinsics).unwrap_or_else(|| Intrinsics::from_image_size(image_size, None));
        let (axes, conditioning) = (
            self.compute_axes(),
            self.compute_box_conditioning(&intrinsics),
        );
        let scales = Vec2::from(intrinsics.focal_lengths).as_dvec2() / f64::from(self.side);
        let focal_matrix = (axes * DMat2::from_diagonal(scales) * axes.transpose()).as_mat2();
        row[layout.box_conditioning.clone()].copy_from_slice(&conditioning);
        row[layout.focal_matrix.clone()].copy_from_slice(&focal_matrix.to_cols_array());

        let (center_ray, units_to_rays) = (Vec2::from_slice(&conditioning), focal_matrix.inverse());
        let ray_offsets = layout.keypoint_rays.clone().step_by(3);
        for (ray_offset, offset) in ray_offsets.zip(layout.keypoints_2d.clone().step_by(3)) {
            let ray = center_ray + units_to_rays * Vec2::from_slice(&row[offset..]);
            (ray.extend(row[offset + 2] / conditioning[2])).write_to_slice(&mut row[ray_offset..]);
        }

        // A translation is meaningless under a guessed focal length.
        let translation = person.intrinsics.and(person.translation);
        let [x, y, z] = translation.unwrap_or_default();
        let shift = (axes * DVec2::new(x.into(), y.into())).as_vec2();
        row[layout.translation.clone()].copy_from_slice(&[shift.x, shift.y, z]);
        row[layout.has_translation.start] = translation.is_some().into();
    }
}
