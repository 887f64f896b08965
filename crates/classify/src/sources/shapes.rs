//! The built-in dataset: shapes of random color, size and angle on a noisy gradient.

use std::f32::consts::TAU;

use anyhow::Result;
use baton_config::{Config, DatasetEntry, Size, Split};
use baton_data::random::Rng;
use baton_data::{Digester, Image, Source};
use glam::{Vec2, Vec3, vec2};
use image::{Rgb, RgbImage};

use super::Label;

/// The approximate signed distance of a point from a shape that fills the unit circle, negative inside.
type SignedDistanceFn = fn(Vec2) -> f32;

const SHAPES: [(&str, SignedDistanceFn); 8] = [
    ("bar", |p| compute_rectangle_distance(p, 0.95, 0.25)),
    ("crescent", |p| {
        (p.length() - 0.95).max(0.8 - (p - 0.55 * Vec2::X).length())
    }),
    ("cross", |p| {
        compute_rectangle_distance(p, 0.95, 0.22).min(compute_rectangle_distance(p, 0.22, 0.95))
    }),
    ("disc", |p| p.length() - 0.9),
    ("dots", |p| (vec2(p.x.abs() - 0.6, p.y)).length() - 0.38),
    ("ring", |p| (p.length() - 0.78).abs() - 0.2),
    ("square", |p| compute_rectangle_distance(p, 0.7, 0.7)),
    ("triangle", |p| {
        (0.866 * p.x.abs() + 0.5 * p.y).max(-p.y) - 0.5
    }),
];

fn compute_rectangle_distance(point: Vec2, half_width: f32, half_height: f32) -> f32 {
    (point.abs() - vec2(half_width, half_height)).max_element()
}

pub fn list_shape_names() -> impl Iterator<Item = &'static str> {
    SHAPES.iter().map(|(name, _)| *name)
}

/// Each image is a pure function of the seed, the split and its index. It contains one shape, or with
/// `MULTI_LABEL` one to three.
pub struct SyntheticShapes {
    seed: u64,
    split: Split,
    len: usize,
    multi_label: bool,
    /// The class of each shape in use.
    classes: Vec<u32>,
}

impl SyntheticShapes {
    /// If the model's `classes` lack the shapes' names, the shapes map to the first classes.
    pub fn new(config: &Config, split: Split, entry: &DatasetEntry, classes: &[String]) -> Self {
        let find_class_index = |name| Some(classes.iter().position(|class| class == name)? as u32);
        let named_classes: Option<_> = list_shape_names().map(find_class_index).collect();
        Self {
            seed: config.general.seed,
            split,
            len: entry.num_samples.unwrap_or(match split {
                Split::Train => 100_000,
                Split::Val => 1_000,
            }),
            multi_label: config.classify.multi_label,
            classes: named_classes
                .unwrap_or_else(|| (0..classes.len().min(SHAPES.len()) as u32).collect()),
        }
    }
}

impl Source<Label> for SyntheticShapes {
    fn len(&self) -> usize {
        self.len
    }

    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, Label)> {
        let rng = &mut Rng::new(self.seed, "shapes", self.split as u64, index as u64);
        // Light on dark, or dark on light.
        let (background_level, foreground_level) = if rng.random_bool(0.5) {
            (0.0, 150.0)
        } else {
            (150.0, 0.0)
        };
        let sample_color = |rng: &mut Rng, min_level: f32| {
            Vec3::from([(); 3].map(|()| min_level + rng.range(0.0, 105.0)))
        };
        let (background_colors, gradient_direction) = (
            [(); 2].map(|()| sample_color(rng, background_level)),
            Vec2::from_angle(rng.range(0.0, TAU)),
        );

        // Positions are relative to the image center, in image sides. Several shapes take one quadrant
        // each.
        let (count, center_offset, radius) = match self.multi_label {
            true => (1 + rng.below(3), 0.28, 0.18),
            false => (1, 0.0, 0.34),
        };
        let (first_quadrant, mut label) = (rng.below(4), Label::new());
        let instances = Vec::from_iter((first_quadrant..first_quadrant + count).map(|quadrant| {
            let shape = rng.below(self.classes.len());
            label.push(self.classes[shape]);
            let center = center_offset * Vec2::from_angle((quadrant as f32 + 0.5) * TAU / 4.0)
                + radius * vec2(rng.range(-0.2, 0.2), rng.range(-0.2, 0.2));
            let (radius, rotation) = (
                radius * rng.range(0.75, 1.0),
                Vec2::from_angle(rng.range(0.0, TAU)),
            );
            (
                SHAPES[shape].1,
                center,
                radius,
                rotation,
                sample_color(rng, foreground_level),
            )
        }));
        label.sort_unstable();
        label.dedup();

        // An eighth larger than the input, as evaluation's center crop expects.
        let side = (size.height.max(size.width) * 8 / 7) as u32;
        let image = RgbImage::from_fn(side, side, |x, y| {
            let point = (vec2(x as f32, y as f32) + 0.5) / side as f32 - 0.5;
            let mut pixel = background_colors[0]
                .lerp(background_colors[1], 0.5 + point.dot(gradient_direction));
            for &(distance, center, radius, rotation, color) in &instances {
                let pixels_outside =
                    distance(rotation.rotate(point - center) / radius) * radius * side as f32;
                pixel = pixel.lerp(color, (0.5 - pixels_outside).clamp(0.0, 1.0));
            }
            Rgb((pixel + rng.range(-12.0, 12.0))
                .to_array()
                .map(|level| level as u8))
        });
        Ok((image.into(), label))
    }

    fn describe(&self, index: usize) -> String {
        format!(
            "synthetic {} sample {index} of seed {}",
            self.split, self.seed
        )
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("synthetic shapes");
        digester
            .add_integer(self.seed)
            .add_bytes(self.split.as_str())
            .add_integer(self.multi_label.into())
            .add_slice(&self.classes);
        Some(digester.finish())
    }
}
