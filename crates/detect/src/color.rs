//! SSD's photometric distortion, vectorized over eight pixels.

use baton_config::DetectAugment;
use baton_data::augment::hsv::{LANES, adjust_hsv, clamp_to_limit, map_blocks};
use baton_data::random::Rng;
use wide::f32x8;

/// The parameters of one color jitter, in the order in which they are applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ColorJitter {
    /// Added to each channel, in the range 0 to 255.
    pub brightness: f32,
    /// Multiplies all channels, before the saturation and hue changes.
    pub initial_contrast: f32,
    /// Multiplies the HSV saturation.
    pub saturation: f32,
    /// Added to the hue, in OpenCV's range of 0 to 180.
    pub hue: f32,
    /// Multiplies all channels, after the saturation and hue changes.
    pub final_contrast: f32,
}

impl ColorJitter {
    /// Samples the parameters. Each adjustment is enabled with probability 0.5.
    pub fn sample(config: &DetectAugment, rng: &mut Rng) -> Self {
        let [brightness, contrast, saturation, hue] = [
            config.brightness,
            config.contrast,
            config.saturation,
            config.hue,
        ]
        .map(|limit| {
            if rng.random_bool(0.5) {
                rng.range(-limit as f32, limit as f32)
            } else {
                0.0
            }
        });
        let [initial_delta, final_delta] = if rng.random_bool(0.5) {
            [contrast, 0.0]
        } else {
            [0.0, contrast]
        };
        Self {
            brightness,
            initial_contrast: 1.0 + initial_delta,
            saturation: 1.0 + saturation,
            hue,
            final_contrast: 1.0 + final_delta,
        }
    }

    /// Adjusts interleaved RGB `pixels` in place.
    pub fn apply(&self, pixels: &mut [u8]) {
        if self.saturation == 1.0 && self.hue == 0.0 {
            // All channels get the same function, so they need no deinterleaving.
            return map_blocks(
                pixels,
                |values| {
                    values.map(|lanes| {
                        self.adjust_final_contrast(self.adjust_brightness_and_contrast(lanes))
                    })
                },
                |vector, lane| vector * LANES + lane,
            );
        }
        let transform_colors = |rgb: [f32x8; 3]| {
            self.adjust_saturation_and_hue(
                rgb.map(|lanes| self.adjust_brightness_and_contrast(lanes)),
            )
            .map(|lanes| self.adjust_final_contrast(lanes))
        };
        map_blocks(pixels, transform_colors, |channel, lane| lane * 3 + channel);
    }

    #[inline(always)]
    fn adjust_brightness_and_contrast(&self, values: f32x8) -> f32x8 {
        clamp_to_limit(
            clamp_to_limit(values + self.brightness, 255.0) * self.initial_contrast,
            255.0,
        )
    }

    #[inline(always)]
    fn adjust_final_contrast(&self, values: f32x8) -> f32x8 {
        clamp_to_limit(values * self.final_contrast, 255.0)
    }

    #[inline(always)]
    fn adjust_saturation_and_hue(&self, rgb: [f32x8; 3]) -> [f32x8; 3] {
        adjust_hsv(rgb, self.hue, |value, chroma| {
            (value, (chroma * self.saturation).fast_min(value))
        })
    }
}
