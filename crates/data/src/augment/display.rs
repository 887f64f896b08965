//! Converts normalized tensors back to images.

use anyhow::{Result, ensure};
use baton_config::Size;
use image::{Rgb, RgbImage};

/// The order of an image's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axes {
    /// `[3, height, width]`, as in PyTorch.
    ChannelsFirst,
    /// `[height, width, 3]`, as in Baton.
    ChannelsLast,
}

/// Undoes `(level / 255 - mean) / std` for each image in `values`, which holds one or a batch.
/// It rounds to the nearest level, so every level comes back as it was.
pub fn denormalize(
    values: &[f32],
    size: Size,
    axes: Axes,
    (mean, std): ([f64; 3], [f64; 3]),
) -> Result<Vec<RgbImage>> {
    ensure!(
        size.byte_count() > 0 && values.len().is_multiple_of(size.byte_count()),
        "{} values are not an integer number of RGB images of {size}",
        values.len()
    );
    let (pixel_stride, channel_stride) = match axes {
        Axes::ChannelsFirst => (1, size.height * size.width),
        Axes::ChannelsLast => (3, 1),
    };
    let to_image = |values: &[f32]| {
        RgbImage::from_fn(size.width as u32, size.height as u32, |x, y| {
            let first = (y as usize * size.width + x as usize) * pixel_stride;
            Rgb(std::array::from_fn(|channel| {
                let value = f64::from(values[first + channel * channel_stride]);
                ((value * std[channel] + mean[channel]) * 255.0 + 0.5) as u8
            }))
        })
    };
    Ok(values.chunks(size.byte_count()).map(to_image).collect())
}
