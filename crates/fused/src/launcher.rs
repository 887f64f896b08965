//! Compiles each variant of a kernel on first use, packs its parameters and launches it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cubecl_core::InfoBuilder;
use cubecl_core::ir::settings::Dim3;
use cubecl_core::prelude::*;

use crate::codegen::generate_source;
use crate::executor::LoadedKernel;
use crate::matrix::Argument;
use crate::{Allocator, Element, Executor, Matrix};

/// The launches of one kernel, over all its variants.
#[derive(Debug, Clone, Copy, Default)]
pub struct KernelUsage {
    /// The number of launches.
    pub launch_count: u64,
    /// The bytes of all arguments. One that is updated in place counts twice.
    pub traffic_bytes: u64,
    /// The time spent in the launch calls. Only the host executor runs a kernel inside that call.
    pub host_time: Duration,
}

/// The shape of a launch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Grid {
    pub block_counts: [usize; 2],
    pub block_size: usize,
    /// The blocks that must fit on one multiprocessor, which sets the compiler's register budget.
    /// Without it the compiler chooses, and may spill to fit more.
    pub resident_block_count: Option<usize>,
    /// See [`KernelSource::fast_math`](crate::KernelSource::fast_math).
    pub fast_math: bool,
}

impl Grid {
    pub fn new(block_counts: [usize; 2], block_size: usize) -> Self {
        Self {
            block_counts,
            block_size,
            resident_block_count: None,
            fast_math: false,
        }
    }

    pub fn build_settings(&self) -> KernelSettings {
        let block = Dim3::new_1d(self.block_size as u32);
        KernelSettings::new(block, ExecutionMode::Unchecked, AddressType::U32)
    }
}

/// A parameter that is passed by value, and is therefore constant in a captured graph.
pub(crate) trait ScalarParameter {
    fn push_to(self, info: &mut InfoBuilder);
}

impl ScalarParameter for usize {
    /// The kernel declares it as `u32`.
    fn push_to(self, info: &mut InfoBuilder) {
        let value = u32::try_from(self).expect("kernels have 32-bit indices");
        info.scalars.push(value);
    }
}

impl ScalarParameter for f32 {
    fn push_to(self, info: &mut InfoBuilder) {
        info.scalars.push(self);
    }
}

/// A variant, and the options that it is compiled with.
type KernelKey = (KernelId, Option<usize>, bool);

/// Runs the functions of [`kernels`](crate::kernels) on one device.
pub struct Launcher {
    executor: Box<dyn Executor>,
    allocator: Box<dyn Allocator>,
    loaded_kernels: Mutex<HashMap<KernelKey, Arc<dyn LoadedKernel>>>,
    usage: Mutex<BTreeMap<&'static str, KernelUsage>>,
}

impl Launcher {
    /// `allocator` must return memory that `executor`'s kernels can address.
    pub fn new(executor: Box<dyn Executor>, allocator: Box<dyn Allocator>) -> Self {
        Self {
            executor,
            allocator,
            loaded_kernels: Mutex::default(),
            usage: Mutex::default(),
        }
    }

    /// Returns the usage of each kernel since the previous call, by name.
    pub fn take_usage(&self) -> BTreeMap<&'static str, KernelUsage> {
        std::mem::take(&mut self.usage.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn allocate(&self, dims: [usize; 2], element: Element) -> Matrix {
        self.allocator.allocate(dims, element)
    }

    pub(crate) fn multiprocessor_count(&self) -> usize {
        self.executor.multiprocessor_count()
    }

    /// # Safety
    ///
    /// `arguments` and the scalars in `info` must be `kernel`'s parameters, and the kernel must
    /// access only the memory of `arguments`.
    pub(crate) unsafe fn launch(
        &self,
        name: &'static str,
        kernel: &dyn CubeKernel,
        grid: Grid,
        arguments: &mut [Argument],
        mut info: InfoBuilder,
    ) -> Result<()> {
        let loaded = self.load_kernel(name, kernel, grid)?;
        // Kernels take their sizes as scalars, and never read the lengths of their slices.
        for _ in 0..arguments.len() {
            info.metadata.register_buffer(0, AddressType::U32);
        }
        let mut info = info.finish(AddressType::U32).data;
        let traffic_bytes: usize = arguments.iter().map(|each| each.traffic_bytes).sum();
        let mut parameters: Vec<*mut c_void> = arguments
            .iter_mut()
            .map(|argument| (&raw mut argument.address).cast())
            .chain([info.as_mut_ptr().cast()])
            .collect();
        let start_time = Instant::now();
        // SAFETY: guaranteed by the caller.
        unsafe { loaded.launch(grid.block_counts.map(|count| count as u32), &mut parameters) }
            .with_context(|| format!("cannot launch the kernel {name} on {grid:?}"))?;

        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        let usage = usage.entry(name).or_default();
        usage.launch_count += 1;
        usage.traffic_bytes += traffic_bytes as u64;
        usage.host_time += start_time.elapsed();
        Ok(())
    }

    fn load_kernel(
        &self,
        name: &'static str,
        kernel: &dyn CubeKernel,
        grid: Grid,
    ) -> Result<Arc<dyn LoadedKernel>> {
        let key = (kernel.id(), grid.resident_block_count, grid.fast_math);
        let mut kernels = (self.loaded_kernels.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = kernels.get(&key) {
            return Ok(loaded.clone());
        }
        let source = generate_source(kernel, name, grid)?;
        let loaded = (self.executor.load_kernel(source))
            .with_context(|| format!("cannot compile the kernel {name}"))?;
        kernels.insert(key, loaded.clone());
        Ok(loaded)
    }
}

/// Launches a `#[cube(launch_unchecked)]` function. Its parameters must be declared in the order of
/// the three lists: slices, then `u32` and `f32` scalars, then compile-time constants.
///
/// Each buffer is bound with the element count that the kernel accesses, which is checked.
macro_rules! launch {
    (
        $launcher:expr, $function:ident :: $kernel:ident, $grid:expr,
        buffers: [$($buffer:expr),* $(,)?],
        scalars: [$($scalar:expr),* $(,)?],
        constants: [$($constant:expr),* $(,)?] $(,)?
    ) => {{
        let grid: $crate::launcher::Grid = $grid;
        let kernel = $function::$kernel::new(
            grid.build_settings(),
            $crate::codegen::DEVICE_PROPERTIES.clone(),
            $crate::codegen::TARGET_PROPERTIES.clone(),
            $(launch!(@replace $buffer, BufferCompilationArg { inplace: None }),)*
            $(launch!(@replace $scalar, ()),)*
            $($constant),*
        );
        #[allow(unused_mut, reason = "some kernels have no scalars")]
        let mut info = cubecl_core::InfoBuilder::default();
        $($crate::launcher::ScalarParameter::push_to($scalar, &mut info);)*
        let mut arguments = [$($buffer),*];
        // SAFETY: the constructor above checked the number and kind of the parameters, and binding
        // each buffer checked its size and type.
        unsafe { $launcher.launch(stringify!($function), &kernel, grid, &mut arguments, info) }
    }};
    (@replace $ignored:expr, $replacement:expr) => {
        $replacement
    };
}
pub(crate) use launch;
