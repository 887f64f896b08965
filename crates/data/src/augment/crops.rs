//! Selects the region of an image to crop.

use baton_config::Size;
use glam::{DAffine2, DVec2};

use crate::Region;
use crate::random::Rng;

/// A window with integer edges: at a random position in `image`, or centered (rounded down) if `rng` is
/// `None`.
pub fn select_window(image: Size, window: Size, mut rng: Option<&mut Rng>) -> Region {
    let max_offset = [image.height - window.height, image.width - window.width];
    let [top, left] = max_offset.map(|max_offset| {
        rng.as_mut()
            .map_or(max_offset / 2, |rng| rng.below(max_offset + 1))
    });
    Region {
        left: left as f32,
        top: top as f32,
        right: (left + window.width) as f32,
        bottom: (top + window.height) as f32,
    }
}

/// torchvision's `RandomResizedCrop`: a window whose fraction of the area is within `scale`, and whose
/// aspect ratio is within `ratio`. After ten failed attempts, the largest centered window.
pub fn sample_resized_crop(image: Size, scale: [f64; 2], ratio: [f64; 2], rng: &mut Rng) -> Region {
    let (height, width) = (image.height as f64, image.width as f64);
    let rounded = |height: f64, width: f64| Size {
        height: height.round_ties_even() as usize,
        width: width.round_ties_even() as usize,
    };
    for _ in 0..10 {
        let mut sample_uniform =
            |[low, high]: [f64; 2]| low + (high - low) * f64::from(rng.uniform());
        let area = height * width * sample_uniform(scale);
        let aspect = sample_uniform(ratio.map(f64::ln)).exp();
        let size = rounded((area / aspect).sqrt(), (area * aspect).sqrt());
        if (1..=image.height).contains(&size.height) && (1..=image.width).contains(&size.width) {
            return select_window(image, size, Some(rng));
        }
    }
    let largest = rounded(
        (width / ratio[0]).clamp(1.0, height),
        (height * ratio[1]).clamp(1.0, width),
    );
    select_window(image, largest, None)
}

/// torchvision's `Resize(side)`: the smallest size with the aspect ratio of `image` that covers `min_size`.
pub fn compute_covering_size(image: Size, min_size: Size) -> Size {
    Size {
        height: (min_size.width * image.height / image.width).max(min_size.height),
        width: (min_size.height * image.width / image.height).max(min_size.width),
    }
}

/// The region of `image` that torchvision's `CenterCrop(size)` selects after a `Resize` to `size /
/// fraction`.
pub fn compute_center_crop(image: Size, size: Size, fraction: f64) -> Region {
    let min_size = Size {
        height: (size.height as f64 / fraction) as usize,
        width: (size.width as f64 / fraction) as usize,
    };
    let resized = compute_covering_size(image, min_size);
    let edges = |side: fn(Size) -> usize| {
        let [image, resized, crop_size] = [image, resized, size].map(|size| side(size) as f64);
        let first = ((resized - crop_size) / 2.0).round_ties_even();
        [first, first + crop_size].map(|edge| (edge * image / resized) as f32)
    };
    let ([left, right], [top, bottom]) = (edges(|size| size.width), edges(|size| size.height));
    Region {
        left,
        top,
        right,
        bottom,
    }
}

/// The size of MNN's crop window: these fractions of the height and the width, truncated to integers.
pub fn scale_size(image: Size, [height, width]: [f64; 2]) -> Size {
    let scale_side = |side: usize, fraction: f64| ((side as f32 * fraction as f32) as usize).max(1);
    Size {
        height: scale_side(image.height, height),
        width: scale_side(image.width, width),
    }
}

/// MNN's transform for [`warp`](crate::warp::warp), from the corner pixels of the output to those of
/// `window`.
pub fn compute_corner_aligned_transform(window: Region, output_size: Size) -> DAffine2 {
    let first = DVec2::new(window.left.into(), window.top.into());
    let last = DVec2::new(window.right.into(), window.bottom.into()) - 1.0;
    let steps = DVec2::new(output_size.width as f64, output_size.height as f64) - 1.0;
    DAffine2::from_translation(first) * DAffine2::from_scale((last - first) / steps.max(DVec2::ONE))
}
