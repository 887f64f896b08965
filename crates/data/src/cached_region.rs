//! The part of an image that a pack or the in-memory cache stores: the required region, downscaled.

use anyhow::Result;
use baton_config::Size;
use glam::DVec2;

use crate::lazy_image::Content;
use crate::patch::{Patch, extent_to_size};
use crate::resize::{Filter, resample};
use crate::{Image, RequiredRegion};

/// A region of at most this many pixels is stored losslessly.
pub(crate) const MAX_LOSSLESS_PIXELS: usize = 128 * 128;
/// A smaller downscale factor would blur the image and save little.
const MIN_DOWNSCALE_FACTOR: f64 = 1.125;
/// Stored pixels around the required region, for the support of resampling filters.
const MARGIN_PIXELS: f64 = 4.0;

/// An image cropped and downscaled to a [`RequiredRegion`].
pub(crate) struct CachedRegion {
    /// The size of the full image.
    pub image_size: Size,
    pub patch: Patch<'static>,
}

impl CachedRegion {
    pub fn new(image: &Image, required: RequiredRegion) -> Result<Self> {
        let downscale_factor = f64::from(required.downscale_factor).max(image.downscale_factor());
        // With even edges, a warp's prefilter averages the same pairs of pixels as in the full image.
        let region = required
            .region
            .expand_by(MARGIN_PIXELS * downscale_factor)
            .snap_to_grid(2.0, image.size());
        let is_lossless = downscale_factor < MIN_DOWNSCALE_FACTOR * image.downscale_factor()
            || (region.max_corner() - region.min_corner()).element_product()
                <= MAX_LOSSLESS_PIXELS as f64;
        let downscale_factor = if is_lossless {
            image.downscale_factor()
        } else {
            downscale_factor
        };
        let source = image.decode_patch(
            required.region,
            region.expand_by(3.0 * downscale_factor),
            downscale_factor,
        )?;

        // Integer pixels of `source`, which are copied unchanged if they are not downscaled.
        let window = region
            .transform_by(source.image_to_patch())
            .snap_to_grid(1.0, source.size);
        let region_in_image =
            window.transform_by(source.region_in_image.compute_pixel_transform(source.size));
        let sides = if is_lossless {
            window.max_corner() - window.min_corner()
        } else {
            (region_in_image.max_corner() - region_in_image.min_corner()) / downscale_factor
        };
        let size = extent_to_size(sides.ceil().max(DVec2::ONE));
        let mut pixels = vec![0; size.byte_count()];
        resample(
            &source,
            [window.min_corner(), window.max_corner()],
            Filter::Lanczos,
            size,
            &mut pixels,
        )?;
        Ok(Self {
            image_size: image.size(),
            patch: Patch {
                pixels: pixels.into(),
                size,
                region_in_image,
            },
        })
    }

    pub fn as_image(&self) -> Image<'_> {
        let Patch {
            pixels,
            size,
            region_in_image,
        } = &self.patch;
        Image::from_region(
            self.image_size,
            *region_in_image,
            Content::Pixels(pixels[..].into(), *size),
        )
    }
}
