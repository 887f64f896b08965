//! Turns a recorded Burn forward pass into an ONNX file.
//!
//! 1. `record` runs a network on Burn's capture device, at three batch sizes and without weights.
//! 2. `trace` merges the three recordings into one, whose dimensions may depend on the batch size.
//! 3. `translate` adds each operation's nodes to a `graph_builder`. Transposes and reshapes are
//!    deferred in a `view`, where most cancel. Values that depend only on weights become a `constant`.
//! 4. `model` names the live values, and `write` evaluates and stores the constants one at a time.
//!
//! Unsupported: random numbers, quantization, bitwise operations, cumulative products and extremes,
//! scatter by minimum or maximum, strided slice assignment, `unfold4d`, deformable convolution, Lanczos
//! interpolation, uneven adaptive pooling, masked or capped attention, and dimensions that are not
//! linear in the batch size.
#![warn(missing_docs)]

mod backend;
mod constant;
mod dimension;
mod graph_builder;
mod model;
mod outputs;
pub mod proto;
mod record;
mod trace;
mod translate;
mod view;
mod write;

pub use model::Model;
pub use outputs::{Attribute, CustomNode, GraphOutput, Named};
pub use record::{ConditionedNetwork, Conditioning, Network};
pub use write::MAX_FILE_BYTES;
