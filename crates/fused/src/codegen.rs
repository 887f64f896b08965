//! From a `#[cube]` kernel to CUDA C++. CubeCL's runtime is not used, since it accepts neither
//! foreign pointers nor foreign streams, and downloads LLVM while it builds.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use cubecl_core::ir::{DeviceIdentity, HardwareProperties, MemoryDeviceProperties};
use cubecl_core::prelude::*;
use cubecl_core::profile::TimingMethod;
use cubecl_core::{Compiler, define_kernel};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

use crate::kernels::WARP_SIZE;
use crate::launcher::Grid;

/// The 16-bit types. The toolkit's headers are not installed with every libtorch.
const PRELUDE: &str = include_str!("prelude.cuh");

/// The limits that hold on every supported GPU.
pub(crate) static DEVICE_PROPERTIES: LazyLock<Arc<DeviceProperties>> = LazyLock::new(|| {
    let hardware = HardwareProperties {
        plane_size_min: WARP_SIZE as u32,
        plane_size_max: WARP_SIZE as u32,
        load_width: 128,
        max_vector_size: VectorSize::MAX,
        max_bindings: 64,
        max_shared_memory_size: 48 << 10,
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        max_cube_count: (i32::MAX as u32, u16::MAX.into(), u16::MAX.into()),
        cube_mma_reserved_shared_memory: 0,
        last_level_cache_size: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        vector_register_count: None,
    };
    let mut properties = DeviceProperties::new(
        Default::default(),
        MemoryDeviceProperties::new(u64::MAX, 256),
        hardware,
        TimingMethod::Device,
        DeviceIdentity::default(),
    );
    cubecl_cpp::register_supported_types(&mut properties);
    Arc::new(properties)
});

pub(crate) static TARGET_PROPERTIES: LazyLock<Arc<TargetProperties>> = LazyLock::new(Arc::default);

/// One variant of a kernel, as a translation unit that includes no header.
#[derive(Debug, Clone)]
pub struct KernelSource {
    /// The name of the Rust function, and of the entry point.
    pub name: &'static str,
    /// CUDA C++.
    pub text: String,
    /// Threads per block.
    pub block_size: u32,
    /// Dynamic shared memory per block.
    pub shared_memory_bytes: u32,
    /// Whether division and `exp` may use the hardware's approximations.
    pub fast_math: bool,
}

pub(crate) fn generate_source(
    kernel: &dyn CubeKernel,
    name: &'static str,
    grid: Grid,
) -> Result<KernelSource> {
    let describe_error = |error| anyhow!("cannot generate CUDA C++ for the kernel {name}: {error}");
    let definition = define_kernel(kernel).map_err(describe_error)?;
    // CubeCL's name has a hash that changes between builds, which would defeat the disk cache.
    let generated_name = definition.settings.kernel_name.clone();
    let mut options = CompilationOptions::default();
    // Scalars are then passed by value, so a launch uploads nothing and can be captured in a graph.
    options.supports_features.grid_constants = true;
    let compiled = CppCompiler::<Cuda>::default()
        .compile(definition, &options)
        .map_err(describe_error)?;
    let mut body = compiled.source.replace(&generated_name, name);
    if let Some(count) = grid.resident_block_count {
        let bounds = format!("__launch_bounds__({}", grid.block_size);
        body = body.replace(&bounds, &format!("{bounds}, {count}"));
    }
    let lines = body.lines().filter(|line| !line.starts_with("#include"));
    Ok(KernelSource {
        name,
        text: PRELUDE.lines().chain(lines).collect::<Vec<_>>().join("\n"),
        block_size: grid.block_size as u32,
        shared_memory_bytes: compiled.shared_memory_size as u32,
        fast_math: grid.fast_math,
    })
}
