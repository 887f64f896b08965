//! Backgrounds: a wall and a floor, with clutter and noise, drawn in horizontal spans.

use std::sync::LazyLock;

use baton_config::Size;
use baton_data::random::Rng;
use glam::Vec3A;
use image::RgbImage;

use super::outfit::sample_color;
use crate::raster::to_rgb;

/// The minimum RGB distance between a large area and the person's colors.
const AREA_CONTRAST: f32 = 85.0;
const CLUTTER_CONTRAST: f32 = 50.0;
const MAX_COLOR_ATTEMPTS: usize = 12;
const NOISE_LEVELS: usize = 12;
/// A prime, so that the noise does not repeat from one row to the next.
const NOISE_PERIOD: usize = 8191;

/// Two periods of noise, of which each image uses one from a random start.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::new(0, "grain", 0, 0);
    (0..NOISE_PERIOD)
        .map(|_| rng.below(NOISE_LEVELS) as u8)
        .collect::<Vec<_>>()
        .repeat(2)
});

/// A background that contrasts with the colors in `foreground_colors`.
pub fn render_background(rng: &mut Rng, size: Size, foreground_colors: &[Vec3A]) -> RgbImage {
    let mut image = RgbImage::new(size.width as u32, size.height as u32);
    let pixels = image.as_chunks_mut().0;

    let [wall, floor] = [(); 2].map(|()| {
        sample_contrasting_color(foreground_colors, AREA_CONTRAST, || sample_color(rng, 0.5))
    });
    let horizon = rng.range(0.3, 0.95);
    let gradient = rng.range(-0.4, 0.4);
    for (y, row) in pixels.chunks_exact_mut(size.width).enumerate() {
        let height = y as f32 / size.height as f32;
        let color = if height < horizon { wall } else { floor };
        fill_span(row, to_rgb(color * (1.0 + gradient * (height - horizon))));
    }

    for _ in 0..4 + rng.below(9) {
        let sample_blended_color = || wall.lerp(sample_color(rng, 0.7), rng.range(0.2, 0.8));
        let color = to_rgb(sample_contrasting_color(
            foreground_colors,
            CLUTTER_CONTRAST,
            sample_blended_color,
        ));
        draw_object(rng, pixels, size, color);
    }

    let noise = &NOISE[rng.below(NOISE_PERIOD)..];
    for bytes in image.chunks_mut(NOISE_PERIOD) {
        for (byte, &noise) in bytes.iter_mut().zip(noise) {
            *byte = byte.saturating_add(noise);
        }
    }
    image
}

/// The first proposed color at least `contrast` from all `foreground_colors`, or else the farthest one.
fn sample_contrasting_color(
    foreground_colors: &[Vec3A],
    contrast: f32,
    mut propose: impl FnMut() -> Vec3A,
) -> Vec3A {
    let (mut best, mut best_distance_squared) = (Vec3A::ZERO, f32::NEG_INFINITY);
    for _ in 0..MAX_COLOR_ATTEMPTS {
        let color = propose();
        let min_distance_squared = foreground_colors
            .iter()
            .map(|other| other.distance_squared(color))
            .fold(f32::INFINITY, f32::min);
        if min_distance_squared > best_distance_squared {
            (best, best_distance_squared) = (color, min_distance_squared);
        }
        if min_distance_squared >= contrast * contrast {
            break;
        }
    }
    best
}

/// A box, a pole, a beam or an ellipse, upright or leaning.
fn draw_object(rng: &mut Rng, pixels: &mut [[u8; 3]], size: Size, color: [u8; 3]) {
    let (short, long) = ((0.005, 0.025), (0.15, 0.5));
    let medium = (0.03, 0.18);
    let (width, height, is_ellipse) = [
        (medium, medium, false),
        (short, long, false),
        (long, short, false),
        (medium, medium, true),
    ][rng.below(4)];
    let [x, y] = [size.width, size.height].map(|side| side as f32 * rng.uniform());
    let [half_width, half_height] =
        [width, height].map(|(min, max)| size.width.min(size.height) as f32 * rng.range(min, max));
    let shear = if rng.random_bool(0.4) {
        rng.range(-1.0, 1.0)
    } else {
        0.0
    };

    let to_pixel_index = |position: f32, side: usize| ((position + 0.5) as usize).min(side);
    for row in
        to_pixel_index(y - half_height, size.height)..to_pixel_index(y + half_height, size.height)
    {
        let offset_y = row as f32 + 0.5 - y;
        let width_scale = if is_ellipse {
            (1.0 - (offset_y / half_height).powi(2)).max(0.0).sqrt()
        } else {
            1.0
        };
        let (center_x, half_span) = (x + shear * offset_y, half_width * width_scale);
        fill_span(
            &mut pixels[row * size.width..][to_pixel_index(center_x - half_span, size.width)
                ..to_pixel_index(center_x + half_span, size.width)],
            color,
        );
    }
}

/// `slice::fill` stores three bytes at a time; sixteen pixels fill entire vector registers.
fn fill_span(span: &mut [[u8; 3]], color: [u8; 3]) {
    let (blocks, remainder) = span.as_chunks_mut();
    blocks.fill([color; 16]);
    remainder.fill(color);
}
