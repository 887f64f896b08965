//! Image augmentation. `scripts/tests/test_autoaugment.py` compares it with torchvision's.

mod appearance;
mod auto;
mod canvas;
mod crops;

use baton_config::Size;
use image::{Rgb, RgbImage};

fn create_size(height: usize, width: usize) -> Size {
    Size { height, width }
}

fn create_noise_image(rng: &mut fastrand::Rng, width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |_, _| Rgb([(); 3].map(|()| rng.u8(..))))
}
