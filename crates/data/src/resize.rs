//! Antialiased resizing of a region of an image, like Pillow's `resize` with a `box`.

use anyhow::{Result, ensure};
use baton_config::Size;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use glam::DVec2;

use crate::patch::{Patch, size_to_extent};
use crate::{Image, Region};

/// The resampling filter. All but `Nearest` widen their support when downscaling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Nearest neighbor.
    Nearest,
    /// The triangle filter.
    Bilinear,
    /// Catmull-Rom's cubic.
    Bicubic,
    /// The mean of the pixels whose centers it covers.
    Area,
    /// Lanczos's with three lobes.
    Lanczos,
}

impl Filter {
    /// Pillow's name of the filter, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nearest => "nearest",
            Self::Bilinear => "bilinear",
            Self::Bicubic => "bicubic",
            Self::Area => "box",
            Self::Lanczos => "lanczos",
        }
    }
}

/// Fills `out` (`[height, width, 3]`) with `region`, which lies inside the image.
pub fn resize(
    image: &Image,
    region: Region,
    filter: Filter,
    size: Size,
    out: &mut [u8],
) -> Result<()> {
    let image_extent = size_to_extent(image.size());
    let (low, high) = (
        region.min_corner().max(DVec2::ZERO),
        region.max_corner().min(image_extent),
    );
    ensure!(
        region.min_corner().cmplt(high).all() && low.cmplt(high).all(),
        "{region:?} does not overlap an image of {}",
        image.size()
    );
    let scale = (high - low) / size_to_extent(size);
    let (radius, decode_scale) = match filter {
        Filter::Nearest => (0.0, 1.0),
        Filter::Area | Filter::Bilinear => (1.0, scale.min_element()),
        Filter::Bicubic => (2.0, scale.min_element()),
        Filter::Lanczos => (3.0, scale.min_element()),
    };
    let patch = image.decode_patch(
        region,
        region.expand_by(radius * scale.max_element().max(image.downscale_factor()) + 1.0),
        decode_scale,
    )?;
    let window = [low, high].map(|corner| patch.image_to_patch().transform_point2(corner));
    resample(&patch, window, filter, size, out)
}

/// `window` is the minimum and maximum corner, in patch coordinates.
pub(crate) fn resample(
    patch: &Patch,
    window: [DVec2; 2],
    filter: Filter,
    size: Size,
    out: &mut [u8],
) -> Result<()> {
    // On this grid sums are exact, so rounding cannot push an edge out of the patch.
    let grid = f64::from(1 << 30);
    let [low, high] = window.map(|corner| {
        ((corner * grid).round() / grid).clamp(DVec2::ZERO, size_to_extent(patch.size))
    });
    ensure!(low.cmplt(high).all(), "the region to resize is empty");
    ensure!(
        size.byte_count() > 0 && out.len() == size.byte_count(),
        "{} bytes cannot hold an image of {size} x 3",
        out.len()
    );
    let algorithm = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Filter::Area => ResizeAlg::Convolution(FilterType::Box),
        Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
    };
    let options = ResizeOptions::new().resize_alg(algorithm).crop(
        low.x,
        low.y,
        high.x - low.x,
        high.y - low.y,
    );
    let Size { height, width } = patch.size;
    let source = TypedImageRef::<U8x3>::from_buffer(width as u32, height as u32, &patch.pixels)?;
    let mut out = TypedImage::from_buffer(size.width as u32, size.height as u32, out)?;
    Ok(Resizer::new().resize_typed(&source, &mut out, &options)?)
}
