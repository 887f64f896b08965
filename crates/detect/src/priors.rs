//! Prior boxes, as Caffe-SSD's `PriorBox` layer generates them.

use anyhow::{Result, ensure};
use baton_config::Size;

use crate::Corners;
use crate::boxes::clip_box;

/// The priors of one feature map. The default has Caffe's values, and no sizes.
#[derive(Clone, Debug, PartialEq)]
pub struct PriorBox {
    /// The sides of the squares, in input pixels. As in Caffe, sizes are truncated to integers.
    pub min_sizes: Vec<f64>,
    /// None, or one for each of `min_sizes`, which adds a square of side `sqrt(min * max)`.
    pub max_sizes: Vec<f64>,
    /// Width divided by height. Each adds a box of the area of each of `min_sizes`.
    pub aspect_ratios: Vec<f64>,
    /// Also use each ratio's reciprocal.
    pub flip: bool,
    /// Clip the boxes to the image.
    pub clip: bool,
    /// The position of a box's center in its cell, as a fraction of the step.
    pub offset: f64,
    /// The horizontal and vertical distance between cells, in input pixels. Defaults to the image size
    /// divided by the map size.
    pub step: Option<[f64; 2]>,
}

impl Default for PriorBox {
    fn default() -> Self {
        Self {
            min_sizes: Vec::new(),
            max_sizes: Vec::new(),
            aspect_ratios: Vec::new(),
            flip: true,
            clip: false,
            offset: 0.5,
            step: None,
        }
    }
}

impl PriorBox {
    /// The width and height, in pixels, of each prior of one cell.
    pub fn compute_shapes(&self) -> Result<Vec<[f64; 2]>> {
        let (min_sizes, max_sizes) = (&self.min_sizes, &self.max_sizes);
        ensure!(
            !min_sizes.is_empty() && min_sizes.iter().all(|&min| min >= 1.0),
            "the min sizes are {min_sizes:?}; expected one or more, each at least 1"
        );
        ensure!(
            max_sizes.is_empty()
                || (max_sizes.len() == min_sizes.len()
                    && max_sizes.iter().zip(min_sizes).all(|(max, min)| max > min)),
            "the max sizes are {max_sizes:?}; expected none, or a larger one for each of the min sizes {min_sizes:?}"
        );
        let mut ratios = vec![1.0];
        for &ratio in &self.aspect_ratios {
            ensure!(
                ratio > 0.0 && ratio.is_finite(),
                "an aspect ratio is {ratio}; expected a number above 0"
            );
            if ratios
                .iter()
                .all(|existing: &f64| (existing - ratio).abs() >= 1e-6)
            {
                ratios.push(ratio);
                ratios.extend(self.flip.then_some(1.0 / ratio));
            }
        }
        let mut shapes = Vec::new();
        for (index, min) in min_sizes.iter().map(|min| min.trunc()).enumerate() {
            shapes.push([min; 2]);
            shapes.extend(
                max_sizes
                    .get(index)
                    .map(|max| [(min * max.trunc()).sqrt(); 2]),
            );
            shapes.extend(
                ratios[1..]
                    .iter()
                    .map(|ratio| [min * ratio.sqrt(), min / ratio.sqrt()]),
            );
        }
        Ok(shapes)
    }

    /// The priors of a `map` over an `image`, by row, column and shape.
    pub fn generate_boxes(&self, map: Size, image: Size) -> Result<Vec<Corners>> {
        let (width, height) = (image.width as f64, image.height as f64);
        let [step_x, step_y] =
            (self.step).unwrap_or([width / map.width as f64, height / map.height as f64]);
        ensure!(
            step_x > 0.0 && step_y > 0.0,
            "the steps are {step_x} and {step_y}; expected numbers above 0"
        );
        let (shapes, mut boxes) = (self.compute_shapes()?, Vec::new());
        for cell in 0..map.height * map.width {
            let x = ((cell % map.width) as f64 + self.offset) * step_x;
            let y = ((cell / map.width) as f64 + self.offset) * step_y;
            boxes.extend(shapes.iter().map(|[box_width, box_height]| {
                let corners = [
                    (x - box_width / 2.0) / width,
                    (y - box_height / 2.0) / height,
                    (x + box_width / 2.0) / width,
                    (y + box_height / 2.0) / height,
                ];
                let corners = corners.map(|edge| edge as f32);
                if self.clip {
                    clip_box(corners)
                } else {
                    corners
                }
            }));
        }
        Ok(boxes)
    }
}
