//! Image augmentation: torchvision's on Pillow images, and HMR's [`AppearanceAugmentation`].
//!
//! [`crops`] selects a region, and [`resize`](crate::resize) extracts it. The other operations modify a
//! [`Canvas`] in place, so they work on a batch's buffer and on a single image:
//!
//! ```
//! use baton_data::augment::AutoAugment;
//! use baton_data::random::Rng;
//!
//! let augment = AutoAugment::parse("cifar10", "bilinear", &[20])?;
//! let mut image = image::RgbImage::new(32, 32);
//! augment.apply(&mut (&mut image).into(), &mut Rng::new(0, "example", 0, 0));
//! # Ok::<(), anyhow::Error>(())
//! ```
//!
//! AutoAugment's results equal torchvision's, except that filtered shears and rotations may differ by one level.

mod affine;
mod appearance;
mod auto;
mod blur;
mod canvas;
mod clahe;
pub mod crops;
mod display;
pub mod hsv;
mod occluders;
mod photometric;
mod policies;
mod tone;
mod weather;

pub use appearance::AppearanceAugmentation;
pub use auto::{AutoAugment, MAGNITUDE_BIN_COUNT, Operation};
pub use canvas::Canvas;
pub use display::{Axes, denormalize};
pub use occluders::{Occluders, Placement};
pub use photometric::PhotometricOperation;
pub use policies::{PolicyStep, get_sub_policies};
