//! The part of an image that a rotated crop reads, which may be half of its bounding box.

use glam::{DAffine2, DVec2};

/// A parallelogram in an image, in coordinates whose integers are pixel edges.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    /// Maps the parallelogram onto the square from -1 to 1.
    to_square: DAffine2,
}

impl Footprint {
    /// Contains every position.
    pub const UNBOUNDED: Self = Self {
        to_square: DAffine2::ZERO,
    };

    /// Contains the image of the square from -1 to 1 under `from_square`, and `margin` pixels around it.
    pub fn new(from_square: DAffine2, margin: f64) -> Self {
        let to_square = from_square.inverse();
        let half_size = 1.0 + to_square.matrix2.abs() * DVec2::splat(margin);
        let to_square = DAffine2::from_scale(half_size.recip()) * to_square;
        match to_square.is_finite() {
            true => Self { to_square },
            false => Self::UNBOUNDED,
        }
    }

    /// This footprint in other coordinates, which `to_current` maps to the current ones.
    pub fn change_coordinates(self, to_current: DAffine2) -> Self {
        Self {
            to_square: self.to_square * to_current,
        }
    }

    /// False only if the rectangle from `center - radius` to `center + radius` lies outside.
    pub fn may_overlap(&self, center: DVec2, radius: DVec2) -> bool {
        let distance = self.to_square.transform_point2(center).abs();
        distance
            .cmple(1.0 + self.to_square.matrix2.abs() * radius)
            .all()
    }
}
