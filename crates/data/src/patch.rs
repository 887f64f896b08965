//! Rectangular regions of an image, and the pixels of one.

use std::borrow::Cow;

use baton_config::Size;
use glam::{DAffine2, DVec2};
use serde::{Deserialize, Serialize};

/// A rectangle in the pixel coordinates of the full image, which spans 0 to its width and height.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are self-explanatory")]
pub struct Region {
    pub left: f32,
    pub top: f32,
    pub right: f32,
    pub bottom: f32,
}

impl Region {
    /// The region of an entire image of `size`.
    pub fn from_size(size: Size) -> Self {
        Self::from_corners(DVec2::ZERO, size_to_extent(size))
    }

    /// From two opposite corners.
    pub(crate) fn from_corners(corner: DVec2, opposite_corner: DVec2) -> Self {
        let (low, high) = (
            corner.min(opposite_corner).as_vec2(),
            corner.max(opposite_corner).as_vec2(),
        );
        Self {
            left: low.x,
            top: low.y,
            right: high.x,
            bottom: high.y,
        }
    }

    pub(crate) fn min_corner(self) -> DVec2 {
        DVec2::new(self.left.into(), self.top.into())
    }

    pub(crate) fn max_corner(self) -> DVec2 {
        DVec2::new(self.right.into(), self.bottom.into())
    }

    pub(crate) fn expand_by(self, margin: f64) -> Self {
        Self::from_corners(self.min_corner() - margin, self.max_corner() + margin)
    }

    /// `transform` must map axis-aligned rectangles to axis-aligned rectangles.
    pub(crate) fn transform_by(self, transform: DAffine2) -> Self {
        Self::from_corners(
            transform.transform_point2(self.min_corner()),
            transform.transform_point2(self.max_corner()),
        )
    }

    /// Rounds the edges outward to multiples of `grid`, then clamps them to the image. At least one cell
    /// remains.
    pub(crate) fn snap_to_grid(self, grid: f64, image: Size) -> Self {
        let replace_nan = |point: DVec2| DVec2::select(point.is_nan_mask(), DVec2::ZERO, point);
        let low = (replace_nan(self.min_corner()).clamp(DVec2::ZERO, size_to_extent(image) - 1.0)
            / grid)
            .floor();
        let high = (replace_nan(self.max_corner()) / grid)
            .ceil()
            .max(low + 1.0);
        Self::from_corners(low * grid, (high * grid).min(size_to_extent(image)))
    }

    pub(crate) fn contains(self, inner: Self) -> bool {
        self.min_corner().cmple(inner.min_corner()).all()
            && inner.max_corner().cmple(self.max_corner()).all()
    }

    /// The transform from an image of `size` pixels onto this region, edge to edge.
    pub(crate) fn compute_pixel_transform(self, size: Size) -> DAffine2 {
        DAffine2::from_scale_angle_translation(
            (self.max_corner() - self.min_corner()) / size_to_extent(size),
            0.0,
            self.min_corner(),
        )
    }
}

/// (width, height)
pub(crate) fn size_to_extent(size: Size) -> DVec2 {
    DVec2::new(size.width as f64, size.height as f64)
}

/// The inverse of [`size_to_extent`].
pub(crate) fn extent_to_size(extent: DVec2) -> Size {
    Size {
        height: extent.y as usize,
        width: extent.x as usize,
    }
}

/// The pixels of a region of an image, at its resolution or a lower one.
pub(crate) struct Patch<'a> {
    /// `[height, width, 3]`
    pub pixels: Cow<'a, [u8]>,
    pub size: Size,
    pub region_in_image: Region,
}

impl From<image::RgbImage> for Patch<'_> {
    fn from(image: image::RgbImage) -> Self {
        let size = Size {
            height: image.height() as usize,
            width: image.width() as usize,
        };
        let mut pixels = image.into_raw();
        pixels.truncate(size.byte_count());
        Self {
            pixels: pixels.into(),
            size,
            region_in_image: Region::from_size(size),
        }
    }
}

impl Patch<'_> {
    /// Maps image coordinates to patch coordinates. Integer coordinates are pixel edges.
    pub fn image_to_patch(&self) -> DAffine2 {
        self.region_in_image
            .compute_pixel_transform(self.size)
            .inverse()
    }

    pub fn into_rgb(self) -> image::RgbImage {
        let Size { height, width } = self.size;
        image::RgbImage::from_raw(width as u32, height as u32, self.pixels.into_owned())
            .expect("a patch has size.byte_count() bytes")
    }
}
