//! The output of `baton bench`.

use anyhow::Result;
use baton_trainer::bench::{KernelMeasurement, Measurement};
use nix::sys::resource::{UsageWho, getrusage};

/// Libraries' kernel names can have 1,000 characters of template arguments.
const MAX_NAME_LEN: usize = 140;

/// The process's peak resident memory, in MiB.
fn read_peak_memory() -> Result<f64> {
    let units_per_mebibyte = if cfg!(target_os = "macos") {
        1 << 20
    } else {
        1 << 10
    };
    Ok(getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as f64 / f64::from(units_per_mebibyte))
}

fn format_kernel_table(kernels: &[KernelMeasurement]) -> String {
    let total = KernelMeasurement {
        name: "total".into(),
        milliseconds: kernels.iter().map(|kernel| kernel.milliseconds).sum(),
        launch_count: kernels.iter().map(|kernel| kernel.launch_count).sum(),
        gigabytes_per_second: None,
    };
    let rows = kernels.iter().chain([&total]).map(|kernel| {
        let bandwidth = kernel.gigabytes_per_second;
        format!(
            "{:8.3} {:6.1}% {:9.0} {:>7}  {:.MAX_NAME_LEN$}\n",
            kernel.milliseconds,
            100.0 * kernel.milliseconds / total.milliseconds,
            kernel.launch_count,
            bandwidth.map_or("-".into(), |value| format!("{value:.0}")),
            kernel
                .name
                .trim_start_matches("void ")
                .replace("at::native::", "")
                .replace("(anonymous namespace)::", ""),
        )
    });
    format!(
        " ms/step   share  launches    GB/s  kernel\n{}",
        rows.collect::<String>()
    )
}

pub fn format_measurement(measurement: &Measurement, as_json: bool) -> Result<String> {
    let peak_memory = read_peak_memory()?;
    if as_json {
        let mut fields = serde_json::to_value(measurement)?;
        fields["peak_memory_mb"] = peak_memory.into();
        return Ok(fields.to_string());
    }
    let Measurement {
        images_per_second,
        device,
        kernels,
        ..
    } = measurement;
    let table = match kernels.is_empty() {
        true => String::new(),
        false => format_kernel_table(kernels),
    };
    let device_memory = (measurement.peak_device_memory_mb).map_or(String::new(), |size| {
        format!(", and {size:.0} MiB on the device")
    });
    Ok(format!(
        "{table}{images_per_second:.1} images/s on {device}; peak memory {peak_memory:.0} MiB{device_memory}"
    ))
}
