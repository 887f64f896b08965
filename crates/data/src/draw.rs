//! Draws text and boxes on images, clipped to the image.

use std::convert::Infallible;

use baton_config::ColorFormat;
use embedded_graphics::mono_font::{MonoTextStyleBuilder, iso_8859_1::FONT_6X10};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::primitives::{PrimitiveStyle, Rectangle};
use embedded_graphics::text::{Baseline, Text};
use image::{Rgb, RgbImage, imageops};

use crate::Region;

/// The integer scale of text and lines, so that they stay legible when a large image is scaled down.
fn compute_zoom(image: &RgbImage) -> u32 {
    (image.width().min(image.height()) / 400).max(1)
}

/// The width and height of a glyph of [`draw_text`] on `image`, in pixels.
pub fn get_glyph_size(image: &RgbImage) -> [i32; 2] {
    let Size { width, height } = FONT_6X10.character_size * compute_zoom(image);
    [width as i32, height as i32]
}

/// A bright color for a class. Consecutive classes get distant hues.
pub fn get_class_color(class: usize) -> [u8; 3] {
    let hue = (class as f64 * 0.618_034).fract() * 6.0;
    [5.0, 3.0, 1.0].map(|offset| {
        let sector = (hue + offset) % 6.0;
        (255.0 - 175.0 * sector.min(4.0 - sector).clamp(0.0, 1.0)) as u8
    })
}

/// Draws `text` on a dark background, with its top left corner at (`x`, `y`). Characters outside Latin-1
/// become `?`.
pub fn draw_text(image: &mut RgbImage, x: i32, y: i32, text: &str, [r, g, b]: [u8; 3]) {
    let style = MonoTextStyleBuilder::new()
        .font(&FONT_6X10)
        .text_color(Rgb888::new(r, g, b))
        .background_color(Rgb888::new(16, 16, 16))
        .build();
    let mut canvas = ZoomedTarget {
        origin: Point::new(x, y),
        zoom: compute_zoom(image),
        image,
    };
    let Ok(_) = Text::with_baseline(text, Point::zero(), style, Baseline::Top).draw(&mut canvas);
}

/// Draws the outline of `region`. The line width grows with the image size.
pub fn draw_rectangle(image: &mut RgbImage, region: Region, [r, g, b]: [u8; 3]) {
    let (width, height) = (image.width() as f32, image.height() as f32);
    let (stroke_width, margin) = (2 * compute_zoom(image), 4.0 * compute_zoom(image) as f32);
    let corner = |x: f32, y: f32| {
        Point::new(
            x.clamp(-margin, width + margin).round() as i32,
            y.clamp(-margin, height + margin).round() as i32,
        )
    };
    let Ok(()) = Rectangle::with_corners(
        corner(region.left + 1.0, region.top + 1.0),
        corner(region.right - 1.0, region.bottom - 1.0),
    )
    .into_styled(PrimitiveStyle::with_stroke(
        Rgb888::new(r, g, b),
        stroke_width,
    ))
    .draw(&mut ZoomedTarget {
        image,
        origin: Point::zero(),
        zoom: 1,
    });
}

/// Upscales by the smallest integer factor that makes the shorter side at least `min_side`.
pub fn upscale_to_min_side(image: RgbImage, min_side: u32) -> RgbImage {
    let (width, height) = image.dimensions();
    match min_side.div_ceil(width.min(height).max(1)) {
        0 | 1 => image,
        factor => imageops::resize(&image, width * factor, height * factor, imageops::Nearest),
    }
}

/// Draws each point as a square of `zoom` pixels, relative to `origin`.
struct ZoomedTarget<'a> {
    image: &'a mut RgbImage,
    origin: Point,
    zoom: u32,
}

impl OriginDimensions for ZoomedTarget<'_> {
    fn size(&self) -> Size {
        Size::new(self.image.width(), self.image.height())
    }
}

impl DrawTarget for ZoomedTarget<'_> {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(
        &mut self,
        pixels: I,
    ) -> Result<(), Infallible> {
        for Pixel(point, color) in pixels {
            let corner = self.origin + point * self.zoom as i32;
            for Point { x, y } in Rectangle::new(corner, Size::new_equal(self.zoom)).points() {
                // The cast wraps a negative coordinate to a value that is out of bounds.
                if let Some(pixel) = self.image.get_pixel_mut_checked(x as u32, y as u32) {
                    *pixel = Rgb([color.r(), color.g(), color.b()]);
                }
            }
        }
        Ok(())
    }
}

/// Converts a network input from `format` to RGB, and applies [`upscale_to_min_side`].
pub fn visualize_input(mut input: RgbImage, format: ColorFormat, min_side: u32) -> RgbImage {
    if format == ColorFormat::Bgr {
        crate::augment::Canvas::from(&mut input).convert(format);
    }
    upscale_to_min_side(input, min_side)
}
