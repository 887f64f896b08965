//! Finds the GPUs and the compiler, or the reason why they are unusable.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use baton_fused::executor::{CudaExecutor, Nvrtc};
use cudarc::driver::{CudaContext, sys};

use crate::libtorch::bindings;

/// The CUDA version that the installed driver supports, if there is a driver.
fn read_driver_cuda_version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: the library is present, and this call needs no initialization.
    unsafe { sys::is_culib_present().then(|| sys::cuDriverGetVersion(&mut version))? };
    Some(version as u32)
}

/// Both versions are in CUDA's form, 1000 times the major plus 10 times the minor number.
fn check_driver(libtorch_version: u32, driver_version: Option<u32>) -> Result<()> {
    let major = libtorch_version / 1000;
    ensure!(major > 0, "this libtorch was built without CUDA");
    let driver_version =
        driver_version.context("there is no NVIDIA driver (libcuda.so.1 cannot be loaded)")?;
    let advice = match major {
        12 => "install driver 525 or later",
        _ => "install driver 580 or later, or give scripts/setup-libtorch a libtorch for CUDA 12",
    };
    ensure!(
        driver_version / 1000 >= major,
        "the NVIDIA driver supports CUDA {}.{}, but this libtorch needs CUDA {major}; {advice}",
        driver_version / 1000,
        driver_version % 1000 / 10
    );
    Ok(())
}

/// The number of visible GPUs, which is at least 1, or the reason why there is none.
pub fn count_cuda_devices() -> Result<usize> {
    check_driver(bindings::get_cuda_version(), read_driver_cuda_version())?;
    bindings::count_cuda_devices().with_context(|| match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(devices) => format!("CUDA finds no device with CUDA_VISIBLE_DEVICES={devices:?}"),
        Err(_) => "CUDA finds no device".into(),
    })
}

/// Fails unless both libtorch and NVRTC have code for `context`'s GPU.
pub fn open_executor(context: Arc<CudaContext>) -> Result<CudaExecutor> {
    let cuda_major = bindings::get_cuda_version() / 1000;
    let device = tch::Device::Cuda(context.ordinal());
    if let Err(error) = tch::Tensor::f_ones([1], (tch::Kind::Float, device)) {
        let (major, minor) = context.compute_capability()?;
        bail!(
            "this libtorch (CUDA {cuda_major}) cannot run a kernel on the {}, of compute capability \
             {major}.{minor}: {}",
            context.name()?,
            error.to_string().lines().next().unwrap_or_default()
        );
    }
    let nvrtc = Nvrtc::open(&bindings::find_library_directory()?, cuda_major)?;
    CudaExecutor::new(context, nvrtc, bindings::current_stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(feature = "host-executor")]
    #[test]
    fn nvrtc_is_found_beside_the_loaded_libtorch() {
        let major = bindings::get_cuda_version() / 1000;
        let nvrtc = Nvrtc::open(&bindings::find_library_directory().unwrap(), major).unwrap();
        assert!(nvrtc.version().starts_with(&format!("{major}.")));
    }

    #[test]
    fn an_unusable_driver_is_named_with_its_version() {
        for (libtorch, driver, expected) in [
            (0, Some(13_000), "built without CUDA"),
            (13_000, None, "no NVIDIA driver"),
            (
                13_000,
                Some(12_040),
                "supports CUDA 12.4, but this libtorch needs CUDA 13; install driver 580",
            ),
            (
                12_080,
                Some(11_080),
                "supports CUDA 11.8, but this libtorch needs CUDA 12; install driver 525",
            ),
        ] {
            let message = check_driver(libtorch, driver).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        for driver in [12_000, 13_000] {
            check_driver(12_080, Some(driver)).unwrap();
        }
    }
}
