//! Tiles many images into one.

use baton_data::Batch;
use image::{RgbImage, imageops};

pub fn extract_images(batch: &Batch) -> impl Iterator<Item = RgbImage> {
    let (width, height) = (batch.size.width as u32, batch.size.height as u32);
    let images = batch.images.chunks(batch.size.byte_count());
    images.filter_map(move |pixels| RgbImage::from_raw(width, height, pixels.into()))
}

/// Arranges `images` in rows of `column_count`, unless there are none.
pub fn make_image_grid(images: &[RgbImage], column_count: usize) -> Option<RgbImage> {
    let width = images.iter().map(RgbImage::width).max()?;
    let height = images.iter().map(RgbImage::height).max()?;
    let mut grid = RgbImage::new(
        width * column_count as u32,
        height * images.len().div_ceil(column_count) as u32,
    );
    for (y, row) in (0..)
        .step_by(height as usize)
        .zip(images.chunks(column_count))
    {
        for (x, image) in (0..).step_by(width as usize).zip(row) {
            imageops::replace(&mut grid, image, x, y);
        }
    }
    Some(grid)
}
