//! For tests: runs the generated CUDA C++ on the CPU, through the host's C++ compiler.
//!
//! It covers the text, the parameter layout, the grids and the 16-bit types. Blocks run one after
//! another, so it cannot show a race between blocks.

use std::ffi::c_void;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::cache::CacheEntry;
use super::{Executor, LoadedKernel};
use crate::KernelSource;

/// CUDA's built-in variables and functions, and a scheduler for the threads of a block.
const RUNTIME: &str = include_str!("host_runtime.hpp");
const OPTIONS: &str = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error";

type EntryPoint = unsafe extern "C" fn(u32, u32, *mut *mut c_void);

/// Runs kernels on host memory, inside the launch call.
pub struct HostExecutor;

fn build_translation_unit(source: &KernelSource) -> String {
    let KernelSource {
        name,
        block_size,
        shared_memory_bytes,
        ..
    } = source;
    let synchronizes = source.text.contains("_sync");
    // The runtime owns the shared memory, whose name in the text is generated.
    let declaration = source.text.lines().find(|line| line.contains("__shared__"));
    let shared_name = declaration.and_then(|line| line.split('[').next()?.rsplit(' ').next());
    let shared_name = shared_name.unwrap_or("unused_shared_memory");
    format!(
        "constexpr unsigned BLOCK_SIZE = {block_size}, SHARED_BYTES = {shared_memory_bytes};\n\
         constexpr bool SYNCHRONIZES = {synchronizes};\n\
         #define SHARED_MEMORY {shared_name}\n\
         {RUNTIME}\n\
         namespace generated {{\n{}\n}}\n\
         extern \"C\" void run_grid(unsigned x, unsigned y, void **parameters) {{\n\
           run_blocks<generated::{name}>(x, y, parameters);\n\
         }}\n",
        source.text
    )
}

fn compile_library(text: &str) -> Result<Vec<u8>> {
    let directory = tempfile::tempdir()?;
    std::fs::write(directory.path().join("kernel.cpp"), text)?;
    let output = Command::new("c++")
        .current_dir(&directory)
        .args(OPTIONS.split_whitespace())
        .args(["kernel.cpp", "-o", "kernel.so"])
        .output()
        .context("cannot run the C++ compiler, c++")?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "c++ failed: {messages}");
    Ok(std::fs::read(directory.path().join("kernel.so"))?)
}

impl Executor for HostExecutor {
    /// Small, so that test shapes make kernels loop, and above 1, so that they have several blocks.
    fn multiprocessor_count(&self) -> usize {
        2
    }

    fn load_kernel(&self, source: KernelSource) -> Result<Arc<dyn LoadedKernel>> {
        let text = build_translation_unit(&source);
        let entry = CacheEntry::new(source.name, &[&text, OPTIONS], "so")?;
        if !entry.path().is_file() {
            entry.write(&compile_library(&text)?)?;
        }
        // SAFETY: the library is the text above, which defines `run_grid` with this signature.
        // It is never unloaded, since its thread-local state may outlive this executor.
        let entry_point = unsafe {
            let library = Box::leak(Box::new(Library::new(entry.path())?));
            *library.get::<EntryPoint>("run_grid")?
        };
        Ok(Arc::new(HostKernel(entry_point)))
    }
}

struct HostKernel(EntryPoint);

impl LoadedKernel for HostKernel {
    unsafe fn launch(&self, [x, y]: [u32; 2], parameters: &mut [*mut c_void]) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { (self.0)(x, y, parameters.as_mut_ptr()) };
        Ok(())
    }
}
