//! CameraHMR's photometric augmentation: two stages, each of which applies one operation of
//! albumentations. Lengths are in pixels of the crop.

use anyhow::Result;
use baton_config::Size;
use serde::Serialize;

use super::weather::STREAK_HEIGHT;
use super::{Canvas, blur, clahe, hsv, tone, weather};
use crate::random::Rng;

const MAX_RAIN_SLANT: usize = 10;
const PIXELS_PER_RAINDROP: usize = 600;
const POSTERIZE_BIT_COUNT: u32 = 4;

/// One operation with its random parameters.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PhotometricOperation(Kind);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "name", rename_all = "snake_case")]
enum Kind {
    Downscale {
        factor: f64,
    },
    Jpeg {
        quality: u8,
    },
    Rain {
        slant: isize,
        starts: Vec<[isize; 2]>,
    },
    MotionBlur {
        end: [isize; 2],
    },
    BoxBlur {
        side: usize,
    },
    Snow {
        threshold: u8,
    },
    Clahe {
        clip_limit: f32,
    },
    Grayscale,
    BrightnessContrast {
        gain: f32,
        offset: f32,
    },
    Noise {
        seed: u64,
    },
    HsvShift {
        shifts: [f32; 3],
    },
    Posterize,
    Gamma {
        exponent: f64,
    },
    Equalize,
}

impl PhotometricOperation {
    /// An operation of the first stage, for an image of `size`. The probabilities are upstream's.
    pub fn sample_degradation(size: Size, rng: &mut Rng) -> Self {
        Self(match rng.below(11) {
            0 => Kind::Downscale {
                factor: rng.range(0.5, 0.9).into(),
            },
            1 => Kind::Jpeg {
                quality: 20 + rng.below(81) as u8,
            },
            2 => sample_rain(size, rng),
            3..=4 => sample_motion_blur(rng),
            5 => Kind::BoxBlur {
                side: 3 + 2 * rng.below(4),
            },
            _ => Kind::Snow {
                threshold: (85.0 + 127.5 * rng.range(0.2, 0.4)).ceil() as u8,
            },
        })
    }

    /// An operation of the second stage. The probabilities are upstream's.
    pub fn sample_color_change(rng: &mut Rng) -> Self {
        Self(match rng.below(13) {
            0..=1 => Kind::Clahe {
                clip_limit: rng.range(1.0, 11.0),
            },
            2..=3 => Kind::Grayscale,
            4..=5 => Kind::BrightnessContrast {
                gain: rng.range(0.8, 1.2),
                offset: 255.0 * rng.range(-0.2, 0.2),
            },
            6..=7 => Kind::Noise {
                seed: rng.next_u64(),
            },
            8..=9 => Kind::HsvShift {
                shifts: [20.0, 30.0, 20.0].map(|limit| rng.range(-limit, limit).round()),
            },
            10 => Kind::Posterize,
            11 => Kind::Gamma {
                exponent: rng.range(0.8, 2.0).into(),
            },
            _ => Kind::Equalize,
        })
    }

    /// Modifies `canvas`, which has at least one pixel.
    pub fn apply(&self, canvas: &mut Canvas) -> Result<()> {
        match self.0 {
            Kind::Downscale { factor } => blur::pixelate(canvas, factor),
            Kind::Jpeg { quality } => blur::add_jpeg_artifacts(canvas, quality)?,
            Kind::Rain { slant, ref starts } => weather::add_rain(canvas, slant, starts),
            Kind::MotionBlur { end } => blur::apply_motion_blur(canvas, end),
            Kind::BoxBlur { side } => blur::apply_box_blur(canvas, side),
            Kind::Snow { threshold } => weather::add_snow(canvas, threshold),
            Kind::Clahe { clip_limit } => clahe::apply_clahe(canvas, clip_limit),
            Kind::Grayscale => tone::adjust_saturation(canvas, 0.0),
            Kind::BrightnessContrast { gain, offset } => tone::scale_levels(canvas, gain, offset),
            Kind::Noise { seed } => tone::multiply_by_noise(canvas, Rng::new(seed, "gain", 0, 0)),
            Kind::HsvShift { shifts } => hsv::shift_hsv(canvas, shifts),
            Kind::Posterize => tone::posterize(canvas, POSTERIZE_BIT_COUNT),
            Kind::Gamma { exponent } => tone::adjust_gamma(canvas, exponent),
            Kind::Equalize => tone::equalize_above_minimum(canvas),
        }
        Ok(())
    }
}

/// Streaks may start outside the image, which is a crop of a larger one.
fn sample_rain(size: Size, rng: &mut Rng) -> Kind {
    let margins = [MAX_RAIN_SLANT, STREAK_HEIGHT as usize];
    let extent = [size.width + 2 * margins[0], size.height + margins[1]];
    let slant = rng.below(2 * MAX_RAIN_SLANT - 1) as isize - (MAX_RAIN_SLANT as isize - 1);
    let sample_start =
        |_| [0, 1].map(|axis| rng.below(extent[axis]) as isize - margins[axis] as isize);
    let starts = (0..extent[0] * extent[1] / PIXELS_PER_RAINDROP).map(sample_start);
    Kind::Rain {
        slant,
        starts: starts.collect(),
    }
}

/// A line between two pixels of a kernel of 3 to 15 pixels. Upstream leaves it off center, which
/// moves the image relative to its labels.
fn sample_motion_blur(rng: &mut Rng) -> Kind {
    let side = 3 + 2 * rng.below(7);
    loop {
        let delta = [(); 2].map(|()| rng.below(side) as isize - rng.below(side) as isize);
        if delta != [0; 2] {
            let end = delta.map(|distance| (distance + distance.signum()) / 2);
            return Kind::MotionBlur { end };
        }
    }
}
