//! The kernels, each with the function that launches it.
//!
//! Kernels are generic over the storage type `F` and the vector size `N`, and compute in fp32.
//! Images are matrices with one row per pixel and one column per channel.
//!
//! Each kernel fuses several operations into one pass over memory, such as normalization, residual and
//! ReLU, or unscaling, clipping, the optimizer update, the EMA and the 16-bit copy.

#![allow(
    clippy::too_many_arguments,
    reason = "a kernel's buffers are separate parameters"
)]
#![allow(
    clippy::collapsible_if,
    reason = "the outer condition is resolved while the kernel is generated"
)]

pub mod attention;
pub mod batch_norm;
pub mod epilogue;
pub mod image;
pub mod keypoint_errors;
pub mod layer_norm;
pub mod optimizer;
mod reduction;
pub mod rotation;
pub mod row_batch_norm;
pub mod skinning;
mod tiling;
mod vec3;

use crate::Element;

pub(crate) const WARP_SIZE: usize = 32;
/// Threads per block, unless a kernel has a reason for another number.
const BLOCK_SIZE: usize = 256;

/// The elements in a 128-bit load of `element` if that number divides `column_count`, else 1.
fn choose_vector_size(column_count: usize, element: Element) -> usize {
    let size = 16 / element.size_bytes();
    if column_count.is_multiple_of(size) {
        size
    } else {
        1
    }
}
