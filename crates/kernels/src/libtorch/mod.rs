//! Two backends on libtorch's tensors. `cuda` has cuBLAS, cuDNN and Baton's fused kernels. `cpu`
//! has ATen's and oneDNN's CPU kernels.

#![allow(unsafe_code, reason = "calls into libtorch and the CUDA driver")]
#![allow(
    deprecated,
    reason = "Burn deprecates this backend, and its successor cannot be built offline"
)]

mod attention;
mod bindings;
mod conv;
mod convert;
mod cpu;
mod cuda;

pub use cpu::open_cpu;
#[cfg(feature = "host-executor")]
pub use cuda::open_host_executor;
pub use cuda::{count_cuda_devices, open_gpu};
