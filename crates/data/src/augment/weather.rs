//! The rain and the snow of albumentations.

use baton_config::Size;

use super::blur::{apply_box_blur, list_line_points};
use super::canvas::{Canvas, to_level};
use super::tone::adjust_brightness;

/// The height of a raindrop's streak, in pixels.
pub(super) const STREAK_HEIGHT: isize = 20;
const STREAK_COLOR: [u8; 3] = [200; 3];
const RAIN_BLUR_SIDE: usize = 4;
const RAIN_BRIGHTNESS: f32 = 0.7;
const SNOW_LIGHTNESS_GAIN: f32 = 1.5;

/// Draws a streak from each of `starts` (x, y) that ends `slant` pixels to its right. Then blurs and
/// darkens.
pub(super) fn add_rain(canvas: &mut Canvas, slant: isize, starts: &[[isize; 2]]) {
    let Size { height, width } = canvas.size;
    for [right, down] in list_line_points([slant, STREAK_HEIGHT]) {
        for [x, y] in starts {
            let (x, y) = ((x + right).cast_unsigned(), (y + down).cast_unsigned());
            if x < width && y < height {
                canvas.pixels[y * width + x] = STREAK_COLOR;
            }
        }
    }
    apply_box_blur(canvas, RAIN_BLUR_SIDE);
    adjust_brightness(canvas, RAIN_BRIGHTNESS);
}

/// Multiplies each HLS lightness below `threshold`, which is at most 170. Hue and saturation are kept.
pub(super) fn add_snow(canvas: &mut Canvas, threshold: u8) {
    canvas.map_planar_pixels(
        #[inline(always)]
        move |pixel| {
            let [r, g, b] = pixel;
            let lightness = (f32::from(r.max(g).max(b)) + f32::from(r.min(g).min(b))) / 2.0;
            let is_dark = lightness + 0.5 < f32::from(threshold);
            let new_lightness = lightness * if is_dark { SNOW_LIGHTNESS_GAIN } else { 1.0 };
            // At a constant saturation, the chroma is proportional to this.
            let get_max_chroma = |lightness: f32| (127.5 - (lightness - 127.5).abs()) + 1e-6;
            let chroma_gain = get_max_chroma(new_lightness) / get_max_chroma(lightness);
            let offset = new_lightness - lightness * chroma_gain + 0.5;
            [
                to_level(f32::from(r) * chroma_gain + offset),
                to_level(f32::from(g) * chroma_gain + offset),
                to_level(f32::from(b) * chroma_gain + offset),
            ]
        },
    );
}
