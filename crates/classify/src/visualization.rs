//! Draws labels and predictions on images.

use anyhow::Result;
use baton_data::Image;
use baton_data::draw::{draw_text, get_glyph_size, upscale_to_min_side};
use image::RgbImage;

/// Smaller images are upscaled to at least this side, so that the text fits.
pub const MIN_VISUALIZATION_SIDE: u32 = 128;
const WHITE: [u8; 3] = [255; 3];
const GREEN: [u8; 3] = [110, 255, 110];
const RED: [u8; 3] = [255, 120, 120];

pub fn create_canvas(image: &Image) -> Result<RgbImage> {
    Ok(upscale_to_min_side(image.to_rgb()?, MIN_VISUALIZATION_SIDE))
}

/// Lists the true classes at the top of `image`.
pub fn draw_labels(image: &mut RgbImage, labels: &[f32], classes: &[String]) {
    let [_, line_height] = get_glyph_size(image);
    let true_classes = classes
        .iter()
        .zip(labels)
        .filter(|(_, label)| **label > 0.0);
    for (line, (name, _)) in (0..).zip(true_classes) {
        draw_text(image, 0, line * line_height, name, WHITE);
    }
}

/// Lists classes with their probabilities at the bottom. With `labels`, true ones are green and false ones red.
pub fn draw_prediction(
    image: &mut RgbImage,
    top: &[(usize, f32)],
    labels: Option<&[f32]>,
    classes: &[String],
) {
    let [_, line_height] = get_glyph_size(image);
    let first_line_y = (image.height() as i32 - top.len() as i32 * line_height).max(0);
    for (line, &(class, probability)) in (0..).zip(top) {
        let color = labels.map_or(
            WHITE,
            |labels| if labels[class] > 0.0 { GREEN } else { RED },
        );
        let caption = format!("{probability:.2} {}", classes[class]);
        draw_text(image, 0, first_line_y + line * line_height, &caption, color);
    }
}
