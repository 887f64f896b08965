//! Draws boxes and captions on images.

use baton_data::draw;
use image::RgbImage;

use crate::boxes::{clip_box, to_pixel_region};
use crate::{Corners, Detection, Object, ObjectKind};

/// Smaller inputs are enlarged to at least this side, so that the captions do not cover the image.
pub const MIN_VISUALIZATION_SIDE: u32 = 256;

/// A box in its label's color, with the label's name and `suffix` above it.
fn draw_box(image: &mut RgbImage, corners: Corners, label: usize, names: &[String], suffix: &str) {
    let (width, height) = image.dimensions();
    let (region, color) = (
        to_pixel_region(clip_box(corners), [width as f32, height as f32]),
        draw::get_class_color(label),
    );
    let name = names
        .get(label)
        .cloned()
        .unwrap_or_else(|| label.to_string());
    let caption = name + suffix;
    let [glyph_width, line_height] = draw::get_glyph_size(image);
    let max_x = width as i32 - glyph_width * caption.chars().count() as i32;
    draw::draw_rectangle(image, region, color);
    let (x, y) = (
        (region.left as i32).min(max_x),
        region.top as i32 - line_height,
    );
    draw::draw_text(image, x.max(0), y.max(0), &caption, color);
}

pub fn draw_detection(image: &mut RgbImage, detection: &Detection, names: &[String]) {
    draw_box(
        image,
        detection.corners,
        detection.label,
        names,
        &format!(" {:.2}", detection.score),
    );
}

pub fn draw_object(image: &mut RgbImage, object: &Object, names: &[String]) {
    let suffix = match object.kind {
        ObjectKind::Regular => "",
        ObjectKind::Difficult => " (difficult)",
        ObjectKind::Crowd => " (crowd)",
    };
    draw_box(image, object.corners, object.class, names, suffix);
}
