//! Captions.

use baton_data::draw::draw_text;
use image::{RgbImage, imageops};

#[test]
fn text_scales_with_the_image_size() {
    let [small, large] = [1, 3].map(|zoom| {
        let mut image = RgbImage::new(500 * zoom, 400 * zoom);
        draw_text(&mut image, 4 * zoom as i32, 0, "cat 0.93", [255; 3]);
        imageops::crop(&mut image, 0, 0, 60 * zoom, 12 * zoom).to_image()
    });
    assert!(small.pixels().any(|pixel| pixel.0 == [255; 3]));
    assert!(large == imageops::resize(&small, 180, 36, imageops::Nearest));
}
