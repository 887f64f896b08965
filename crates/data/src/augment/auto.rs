//! AutoAugment (Cubuk et al., arXiv:1805.09501), with torchvision's magnitudes.

use anyhow::{Result, ensure};
use baton_config::{Fill, Interpolation, Policy};
use glam::{DAffine2, DVec2};

use super::{Canvas, affine, get_sub_policies, tone};
use crate::random::Rng;

/// The number of magnitude bins.
pub const MAGNITUDE_BIN_COUNT: u8 = 10;

/// An operation of a policy. The documented magnitudes are those of the last bin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Horizontal shear about the top edge, by a slope of 0.3.
    ShearX,
    /// Vertical shear about the left edge, by a slope of 0.3.
    ShearY,
    /// Translation to the right, by 150/331 of the width.
    TranslateX,
    /// Translation downward, by 150/331 of the height.
    TranslateY,
    /// Counterclockwise rotation about the center, by 30 degrees.
    Rotate,
    /// Scales the brightness by 1.9.
    Brightness,
    /// Scales the saturation by 1.9.
    Color,
    /// Scales the contrast by 1.9.
    Contrast,
    /// Scales the difference from a blurred image by 1.9.
    Sharpness,
    /// Keeps the high bits of each level, from 8 down to 4.
    Posterize,
    /// Inverts levels from a threshold up, which falls from 255 to 0.
    Solarize,
    /// Stretches each channel over all levels.
    AutoContrast,
    /// Flattens each channel's histogram.
    Equalize,
    /// Inverts all levels.
    Invert,
}

impl Operation {
    /// Every operation.
    #[rustfmt::skip]
    pub const ALL: [Self; 14] = {
        use Operation::*;
        [ShearX, ShearY, TranslateX, TranslateY, Rotate, Brightness, Color, Contrast, Sharpness,
         Posterize, Solarize, AutoContrast, Equalize, Invert]
    };
}

/// Applies one of 25 sub-policies, each a pair of operations, drawn for each image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutoAugment {
    /// The table of sub-policies.
    pub policy: Policy,
    /// The interpolation of shears and rotations.
    pub interpolation: Interpolation,
    /// The color of pixels that shears, rotations and translations leave uncovered.
    pub fill: Fill,
}

impl Default for AutoAugment {
    fn default() -> Self {
        Self {
            policy: Policy::ImageNet,
            interpolation: Interpolation::Nearest,
            fill: Fill::default(),
        }
    }
}

impl AutoAugment {
    /// Parses the config's names, and a `fill` of one or three values. The arguments are checked in order.
    pub fn parse(policy: &str, interpolation: &str, fill: &[i64]) -> Result<Self> {
        Ok(Self {
            policy: policy.parse()?,
            interpolation: interpolation.parse()?,
            fill: fill.try_into()?,
        })
    }

    /// Draws a sub-policy, and applies each of its steps with its probability and a random sign.
    pub fn apply(&self, canvas: &mut Canvas, rng: &mut Rng) {
        let sub_policies = get_sub_policies(self.policy);
        for step in sub_policies[rng.below(sub_policies.len())] {
            let (is_applied, negated) = (rng.random_bool(step.probability), rng.random_bool(0.5));
            if is_applied {
                self.apply_operation(canvas, step.operation, step.bin, negated)
                    .expect("the tables hold valid bins");
            }
        }
    }

    /// Applies `operation` at the magnitude of `bin`. `negated` reverses a signed operation.
    pub fn apply_operation(
        &self,
        canvas: &mut Canvas,
        operation: Operation,
        bin: u8,
        negated: bool,
    ) -> Result<()> {
        ensure!(
            bin < MAGNITUDE_BIN_COUNT,
            "AutoAugment: magnitude: expected a bin from 0 to {}; found {bin}",
            MAGNITUDE_BIN_COUNT - 1
        );
        if canvas.pixels.is_empty() {
            return Ok(());
        }
        let get_signed_magnitude = |max_magnitude: f64| {
            compute_magnitude(0.0, max_magnitude, bin) * if negated { -1.0 } else { 1.0 }
        };
        let sides = DVec2::new(canvas.size.width as f64, canvas.size.height as f64);
        let distance = |side: f64| get_signed_magnitude(150.0 / 331.0 * side) as isize;
        let factor = (1.0 + get_signed_magnitude(0.9)) as f32;
        let shear = |x: f64, y: f64| DAffine2::from_cols_array(&[1.0, y, x, 1.0, 0.0, 0.0]);
        let mut transform = |map| affine::transform(canvas, map, self.interpolation, self.fill);
        match operation {
            Operation::ShearX => transform(shear(get_signed_magnitude(0.3), 0.0)),
            Operation::ShearY => transform(shear(0.0, get_signed_magnitude(0.3))),
            Operation::Rotate => transform(
                DAffine2::from_angle_translation(
                    get_signed_magnitude(30.0).to_radians(),
                    sides / 2.0,
                ) * DAffine2::from_translation(-sides / 2.0),
            ),
            Operation::TranslateX => canvas.translate(distance(sides.x), 0, self.fill),
            Operation::TranslateY => canvas.translate(0, distance(sides.y), self.fill),
            Operation::Brightness => tone::adjust_brightness(canvas, factor),
            Operation::Color => tone::adjust_saturation(canvas, factor),
            Operation::Contrast => tone::adjust_contrast(canvas, factor),
            Operation::Sharpness => tone::adjust_sharpness(canvas, factor),
            Operation::Posterize => {
                tone::posterize(canvas, compute_magnitude(8.0, 4.0, bin).round() as u32)
            }
            Operation::Solarize => {
                tone::solarize(canvas, compute_magnitude(255.0, 0.0, bin).ceil() as u8)
            }
            Operation::AutoContrast => tone::auto_contrast(canvas),
            Operation::Equalize => tone::equalize(canvas),
            Operation::Invert => tone::solarize(canvas, 0),
        }
        Ok(())
    }
}

/// The magnitude of `bin`, rounded as `torch.linspace` rounds it: in fp32, from the nearer end.
fn compute_magnitude(first: f64, last: f64, bin: u8) -> f64 {
    let (first, last, steps) = (
        first as f32,
        last as f32,
        f32::from(MAGNITUDE_BIN_COUNT - 1),
    );
    let (end, from_end) = match bin < MAGNITUDE_BIN_COUNT / 2 {
        true => (first, f32::from(bin)),
        false => (last, f32::from(bin) - steps),
    };
    ((last - first) / steps).mul_add(from_end, end).into()
}
