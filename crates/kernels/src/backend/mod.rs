//! The traits that a backend implements.

mod collectives;
mod device;
mod operations;
mod optimizer;
mod step;

pub use collectives::Collectives;
pub use device::{DeviceContext, KernelProfile, Profiler};
pub use operations::Operations;
pub use optimizer::*;
pub use step::*;

/// A device with all five roles. Each method's default is its portable implementation, in ordinary
/// Burn operations.
pub trait Backend: DeviceContext + StepExecutor + Collectives + Operations + Optimizer {}

impl<T: DeviceContext + StepExecutor + Collectives + Operations + Optimizer> Backend for T {}
