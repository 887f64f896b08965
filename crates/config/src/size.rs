//! Image sizes, and the set that multi-scale training samples from.

use std::fmt;

/// The size of an image, in pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
}

impl Size {
    /// The size of a square.
    pub const fn square(side: usize) -> Self {
        Self {
            height: side,
            width: side,
        }
    }

    /// The byte count of an 8-bit RGB image of this size.
    pub const fn byte_count(self) -> usize {
        self.height * self.width * 3
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} x {}", self.width, self.height)
    }
}

/// The multiple of `divisor` nearest to `value`, but no less than `min` (by default `divisor`),
/// plus one `divisor` if that is over 10% below `value`.
pub fn make_divisible(value: f64, divisor: usize, min: Option<usize>) -> usize {
    let nearest = (value + divisor as f64 / 2.0) as usize / divisor * divisor;
    let rounded = nearest.max(min.unwrap_or(divisor));
    rounded
        + if (rounded as f64) < 0.9 * value {
            divisor
        } else {
            0
        }
}

/// `count` sizes evenly spaced from `min` to `max` and rounded by [`make_divisible`], and `base` itself; sorted and deduplicated.
pub fn get_scales(count: usize, base: Size, min: Size, max: Size, divisor: usize) -> Vec<Size> {
    let interpolate_side = |index: usize, start: usize, end: usize| {
        let step = (end as f64 - start as f64) / (count - 1).max(1) as f64;
        make_divisible(start as f64 + index as f64 * step, divisor, None)
    };
    let spaced = (0..count).map(|index| Size {
        height: interpolate_side(index, min.height, max.height),
        width: interpolate_side(index, min.width, max.width),
    });
    let mut sizes: Vec<_> = spaced.chain([base]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}
