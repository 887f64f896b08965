//! Bounding boxes and their IoU, scalar and SIMD.

use baton_data::Region;
use serde::{Deserialize, Serialize};
use wide::f32x8;

/// `[xmin, ymin, xmax, ymax]`. Normalized by the image size, unless stated otherwise.
pub type Corners = [f32; 4];

/// How training and evaluation treat an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ObjectKind {
    /// Used in training and in evaluation.
    Regular,
    /// Used in training, ignored in evaluation.
    Difficult,
    /// A region of many objects. Priors and detections inside it are ignored.
    Crowd,
}

/// A ground-truth box.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// An index into the model's classes, which exclude the background.
    pub class: usize,
    /// How training and evaluation treat it.
    pub kind: ObjectKind,
    /// The bounding box.
    pub corners: Corners,
}

pub(crate) fn compute_area([left, top, right, bottom]: Corners) -> f32 {
    (right - left) * (bottom - top)
}

pub(crate) fn has_area([left, top, right, bottom]: Corners) -> bool {
    right > left && bottom > top
}

pub(crate) fn clip_box(corners: Corners) -> Corners {
    corners.map(|edge| edge.clamp(0.0, 1.0))
}

/// Converts normalized corners to the pixels of a `width` x `height` image.
pub(crate) fn to_pixel_region(
    [left, top, right, bottom]: Corners,
    [width, height]: [f32; 2],
) -> Region {
    Region {
        left: left * width,
        top: top * height,
        right: right * width,
        bottom: bottom * height,
    }
}

/// The intersection of `a` and `b`. It has no area if they are disjoint.
pub(crate) fn intersect_boxes(a: Corners, b: Corners) -> Corners {
    [
        a[0].max(b[0]),
        a[1].max(b[1]),
        a[2].min(b[2]),
        a[3].min(b[3]),
    ]
}

pub(crate) fn compute_intersection_area(a: Corners, b: Corners) -> f32 {
    Some(intersect_boxes(a, b))
        .filter(|&overlap| has_area(overlap))
        .map_or(0.0, compute_area)
}

/// Intersection over union, and 0 for disjoint boxes.
pub fn compute_iou(a: Corners, b: Corners) -> f32 {
    match compute_intersection_area(a, b) {
        0.0 => 0.0,
        overlap_area => overlap_area / (compute_area(a) + compute_area(b) - overlap_area),
    }
}

pub(crate) const LANES: usize = 8;

/// Boxes as a structure of arrays, in blocks of `LANES`. Unused lanes hold an empty box.
#[derive(Clone, Debug, Default)]
pub(crate) struct SimdBoxes {
    /// The four edges, then the area.
    blocks: Vec<[f32x8; 5]>,
    len: usize,
}

impl SimdBoxes {
    pub fn push(&mut self, corners: Corners) {
        if self.len.is_multiple_of(LANES) {
            self.blocks.push([f32x8::ZERO; 5]);
        }
        let values = corners.into_iter().chain([compute_area(corners)]);
        for (lanes, value) in self.blocks[self.len / LANES].iter_mut().zip(values) {
            lanes.as_mut_array()[self.len % LANES] = value;
        }
        self.len += 1;
    }

    /// For each block, the areas of its boxes' intersections with `other`, and the boxes' areas.
    #[inline]
    fn compute_intersections(&self, other: Corners) -> impl Iterator<Item = [f32x8; 2]> {
        let other = other.map(f32x8::splat);
        self.blocks.iter().map(move |block| {
            let overlap_length = |axis: usize| {
                let (start, end) = (
                    block[axis].fast_max(other[axis]),
                    block[axis + 2].fast_min(other[axis + 2]),
                );
                (end - start).fast_max(f32x8::ZERO)
            };
            [overlap_length(0) * overlap_length(1), block[4]]
        })
    }

    /// [`compute_iou`] with `other`, block by block.
    #[inline]
    pub fn compute_ious(&self, other: Corners) -> impl Iterator<Item = f32x8> {
        let other_area = f32x8::splat(compute_area(other));
        (self.compute_intersections(other)).map(move |[overlap_area, box_area]| {
            divide_or_zero(overlap_area, box_area + other_area - overlap_area)
        })
    }

    /// The fraction of each box's area that lies inside `other`, block by block.
    pub fn compute_covered_fractions(&self, other: Corners) -> impl Iterator<Item = f32x8> {
        (self.compute_intersections(other))
            .map(|[overlap_area, box_area]| divide_or_zero(overlap_area, box_area))
    }
}

#[inline]
fn divide_or_zero(numerator: f32x8, denominator: f32x8) -> f32x8 {
    numerator.simd_gt(f32x8::ZERO) & (numerator / denominator)
}
