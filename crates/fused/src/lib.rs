// Before the docs, so that a build without the feature omits their links too.
#![cfg(feature = "cuda")]

//! Baton's fused GPU kernels, and the launcher that runs them on raw pointers.
//!
//! A kernel is a `#[cube]` function in [`kernels`], beside the function that checks its arguments
//! and chooses its grid. A [`Launcher`] generates CUDA C++ for it on first use and gives that text to
//! an [`Executor`]: NVRTC and the CUDA driver or, in tests, the host's C++ compiler. Memory belongs
//! to the caller's tensor library, through [`Allocator`] and [`Matrix`].
//!
//! No kernel uses atomics. Every sum has an order that depends only on the shapes and on the number
//! of multiprocessors.

#![allow(unsafe_code, reason = "kernels run on raw pointers")]
#![warn(missing_docs)]

mod codegen;
pub mod executor;
pub mod kernels;
mod launcher;
mod matrix;
#[cfg(all(test, feature = "host-executor"))]
mod tests;

pub use codegen::KernelSource;
pub use executor::Executor;
pub use launcher::{KernelUsage, Launcher};
pub use matrix::{ALIGNMENT_BYTES, Allocator, Element, Matrix};
