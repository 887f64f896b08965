//! SSD's geometric augmentation: zoom-out, crop and horizontal flip, composed into one window.

use baton_config::DetectAugment;
use baton_data::random::Rng;

use crate::boxes::{clip_box, has_area};
use crate::{Corners, Object, ObjectKind, compute_iou};

const FULL_IMAGE: Corners = [0.0, 0.0, 1.0, 1.0];
/// For each of SSD's crop samplers, the minimum IoU of the crop with some object. `None` takes the
/// entire canvas.
const SAMPLER_MIN_IOUS: [Option<f32>; 7] = [
    None,
    Some(0.1),
    Some(0.3),
    Some(0.5),
    Some(0.7),
    Some(0.9),
    Some(0.0),
];
const MAX_TRIAL_COUNT: usize = 50;

/// A window on an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    /// In normalized image coordinates. It extends beyond the image after a zoom-out.
    pub window: Corners,
    /// Whether the view is flipped horizontally.
    pub is_flipped: bool,
}

/// Normalizes `corners` to `window`.
pub(crate) fn to_window_coordinates(corners: Corners, window: Corners) -> Corners {
    std::array::from_fn(|edge| {
        (corners[edge] - window[edge % 2]) / (window[edge % 2 + 2] - window[edge % 2])
    })
}

/// The inverse of [`to_window_coordinates`].
pub(crate) fn from_window_coordinates(corners: Corners, window: Corners) -> Corners {
    std::array::from_fn(|edge| {
        window[edge % 2] + corners[edge] * (window[edge % 2 + 2] - window[edge % 2])
    })
}

impl View {
    /// The evaluation view.
    pub const FULL_IMAGE: Self = Self {
        window: FULL_IMAGE,
        is_flipped: false,
    };

    /// Samples a view of an image with these `objects`. `flip_probability` is the probability of a
    /// horizontal flip.
    pub fn sample(
        config: &DetectAugment,
        flip_probability: f32,
        objects: &[Object],
        rng: &mut Rng,
    ) -> Self {
        let canvas_side = if rng.random_bool(0.5) {
            rng.range(1.0, config.max_zoom_out as f32)
        } else {
            1.0
        };
        let canvas = sample_position([canvas_side; 2], rng);
        // Trying the samplers in a random order selects uniformly among those that find a crop.
        let mut samplers = SAMPLER_MIN_IOUS.to_vec();
        let mut window = None;
        while window.is_none() {
            window = match samplers.swap_remove(rng.below(samplers.len())) {
                None => Some(canvas),
                Some(min_iou) => (0..MAX_TRIAL_COUNT)
                    .map(|_| {
                        from_window_coordinates(sample_crop(config.min_crop as f32, rng), canvas)
                    })
                    .find(|&candidate| {
                        (objects.iter()).any(|object| {
                            object.kind != ObjectKind::Crowd
                                && compute_iou(candidate, object.corners) >= min_iou
                        })
                    }),
            };
        }
        Self {
            window: window.unwrap_or(canvas),
            is_flipped: rng.random_bool(flip_probability),
        }
    }

    /// Normalizes `object` to the view and clips it. Returns `None` if its center is outside, or for a
    /// crowd, if all of it is.
    pub fn transform_object(&self, object: &Object) -> Option<Object> {
        let [left, top, right, bottom] = to_window_coordinates(object.corners, self.window);
        let is_center_inside = [left + right, top + bottom]
            .iter()
            .all(|doubled_center| (0.0..=2.0).contains(doubled_center));
        let corners = clip_box(match self.is_flipped {
            true => [1.0 - right, top, 1.0 - left, bottom],
            false => [left, top, right, bottom],
        });
        (has_area(corners) && (is_center_inside || object.kind == ObjectKind::Crowd))
            .then_some(Object { corners, ..*object })
    }
}

/// A box of this size at a uniformly random position: inside the unit square, or around it if the box
/// is larger.
fn sample_position([width, height]: [f32; 2], rng: &mut Rng) -> Corners {
    let (left, top) = (rng.range(0.0, 1.0 - width), rng.range(0.0, 1.0 - height));
    [left, top, left + width, top + height]
}

fn sample_crop(min_scale: f32, rng: &mut Rng) -> Corners {
    let scale = rng.range(min_scale, 1.0);
    let aspect_factor = rng.range(0.5, 2.0).sqrt().clamp(scale, 1.0 / scale);
    sample_position([scale * aspect_factor, scale / aspect_factor], rng)
}
