//! One affine warp from an image into a crop: scale, rotation, flip and color gain at once.
//!
//! Sampling is bilinear, and integer coordinates are pixel centers. All arithmetic is integer, so every
//! instruction set gives the same bytes.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;
mod prefilter;
mod sample;

use anyhow::{Result, ensure};
use baton_config::Size;
use glam::{DAffine2, DMat2, DVec2};

use crate::footprint::Footprint;
use crate::patch::size_to_extent;
use crate::{Image, Region};
use sample::{Gain, SampleLine};

/// The maximum side of a crop.
pub const MAX_SIZE: usize = 8192;
/// Bounds the transform's coefficients so that fixed-point positions fit in 64 bits.
const MAX_COEFFICIENT: f64 = 1e9;

/// Interleaved RGB rows without padding.
#[derive(Clone, Copy)]
struct Pixels<'a> {
    bytes: &'a [u8],
    width: usize,
    height: usize,
}

/// The padding outside the image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Border {
    /// A constant color.
    Constant([u8; 3]),
    /// The nearest pixel of the image's edge.
    Replicate,
}

/// The options of [`warp`]. The default is no gain, a black border and the prefilter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarpOptions {
    /// Each channel, the border's too, is multiplied by its gain, from 0 to 4, and clipped.
    pub gain: [f32; 3],
    /// The padding outside the image.
    pub border: Border,
    /// When one crop pixel spans 1.5 image pixels or more, average blocks of the image first, so that
    /// fine detail does not alias. Without it, four pixels of the full resolution are blended.
    pub prefilter: bool,
}

impl Default for WarpOptions {
    fn default() -> Self {
        Self {
            gain: [1.0; 3],
            border: Border::Constant([0; 3]),
            prefilter: true,
        }
    }
}

/// Fills `out` (`[height, width, 3]`). `to_source` maps one of its pixels to a position in the image.
pub fn warp(
    image: &Image,
    to_source: DAffine2,
    options: WarpOptions,
    size: Size,
    out: &mut [u8],
) -> Result<()> {
    ensure!(
        [size.width, size.height]
            .iter()
            .all(|side| (1..=MAX_SIZE).contains(side)),
        "the crop is {size}, expected sides of 1 to {MAX_SIZE}"
    );
    ensure!(
        out.len() == size.byte_count(),
        "{} bytes cannot hold a crop of {size} x 3",
        out.len()
    );
    ensure!(
        to_source
            .to_cols_array()
            .iter()
            .all(|value| value.abs() < MAX_COEFFICIENT),
        "the crop's transform is out of range: {to_source}"
    );
    // Here integer coordinates are pixel edges.
    let (half_size, to_edges) = (
        size_to_extent(size) / 2.0,
        DAffine2::from_translation(DVec2::splat(0.5)),
    );
    let center = (to_edges * to_source).transform_point2(half_size - 0.5);
    let corner = to_source.matrix2.abs() * (half_size - 0.5);
    let output_region = Region::from_corners(center - corner, center + corner);

    let scales = DVec2::new(
        to_source.matrix2.x_axis.length(),
        to_source.matrix2.y_axis.length(),
    );
    let scales = if options.prefilter {
        scales.max(DVec2::ONE)
    } else {
        DVec2::ONE
    };
    // The patch is aligned to the prefilter's blocks, and includes the neighboring blocks.
    let block_side = scales.max_element().round();
    let filter_side = block_side.max(image.downscale_factor());
    let read_region = output_region
        .expand_by(2.0 * filter_side)
        .snap_to_grid(block_side, image.size());
    let footprint = match options.border {
        Border::Constant(_) => {
            let axes = to_source.matrix2 * DMat2::from_diagonal(half_size);
            Footprint::new(
                DAffine2::from_mat2_translation(axes, center),
                3.0 * filter_side,
            )
        }
        // It reads edge pixels that may be far outside the crop.
        Border::Replicate => Footprint::UNBOUNDED,
    };
    let patch =
        image.decode_footprint(output_region, read_region, footprint, scales.min_element())?;

    let source = Pixels {
        bytes: &patch.pixels,
        width: patch.size.width,
        height: patch.size.height,
    };
    let to_patch = to_edges.inverse() * patch.image_to_patch() * to_edges * to_source;
    warp_pixels(source, to_patch, options, size, out);
    Ok(())
}

fn warp_pixels(
    source: Pixels,
    to_source: DAffine2,
    options: WarpOptions,
    size: Size,
    out: &mut [u8],
) {
    if options.prefilter
        && let Some(downsampled) =
            prefilter::downsample_for_crop(source, to_source, options.border, size)
    {
        return warp_pixels(
            downsampled.pixels(),
            downsampled.to_source,
            options,
            size,
            out,
        );
    }
    let gain = Gain::new(options.gain);
    for (y, row) in out
        .as_chunks_mut()
        .0
        .chunks_exact_mut(size.width)
        .enumerate()
    {
        let start = to_source.transform_point2(DVec2::new(0.0, y as f64));
        let line = SampleLine::new(start, to_source.matrix2.x_axis);
        sample::sample_row(source, line, gain, options.border, row);
    }
}
