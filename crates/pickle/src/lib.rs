//! Reads Python pickles and PyTorch checkpoints without running code.
//!
//! ```
//! # fn main() -> anyhow::Result<()> {
//! let pickle = baton_pickle::Pickle::parse(b"(dS'center'\n(I3\nF4.5\nts.")?;
//! let center = pickle.root().get_required("center")?.to_array()?;
//! assert_eq!((center.shape(), center.to_f32_vec()), (&[2][..], vec![3.0, 4.5]));
//! # Ok(()) }
//! ```
//!
//! A pickle is a program that builds objects by calling Python functions. This crate only records each
//! call: the callee's name, the arguments and the state. [`Value`] recognizes the calls that construct
//! arrays and mappings; all others stay opaque.
//!
//! Values are stored in one arena and refer to each other by index, so shared values are not copied,
//! cycles are safe, and neither parsing nor dropping recurses.
//!
//! # Limits
//!
//! A pickle has at most [`MAX_INSTRUCTIONS`] instructions; a stored array of any size takes only a few.
//! An array that must be computed (from nested lists, a sparse matrix, a chumpy selection or a
//! broadcast tensor) is limited to [`MAX_COMPUTED_ELEMENTS`] elements and [`MAX_DEPTH`] levels.

#![warn(missing_docs)]

mod array;
mod computed;
mod graph;
mod numpy;
mod reader;
mod torch;
mod unpickler;
mod value;

pub use array::{Array, ElementType};
pub use graph::Pickle;
pub use torch::is_checkpoint;
pub use value::Value;

/// The maximum number of instructions in one pickle.
pub const MAX_INSTRUCTIONS: usize = 1 << 24;
/// The maximum number of elements that computing one array may read and write.
pub const MAX_COMPUTED_ELEMENTS: usize = 1 << 25;
/// The maximum rank of an array, and the maximum nesting depth of lists and wrappers.
pub const MAX_DEPTH: usize = 32;
