//! Time, launch count and memory traffic per kernel.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_fused::Launcher;

use crate::KernelProfile;
use crate::libtorch::bindings;

/// Times all kernels with libtorch's profiler, which also sees those inside a graph.
pub fn profile_gpu(
    launcher: &Launcher,
    run: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<KernelProfile>> {
    let mut totals = BTreeMap::<String, (u64, f64)>::new();
    for (name, seconds) in bindings::trace_kernels(run)? {
        let (launch_count, total_seconds) = totals.entry(name).or_default();
        *launch_count += 1;
        *total_seconds += seconds;
    }
    // A replay does not pass through the launcher, but the earlier steps had the same launches.
    let usage = launcher.take_usage();
    let profiles = totals
        .into_iter()
        .map(|(name, (launch_count, seconds))| KernelProfile {
            traffic_bytes: (usage.get(&*name))
                .map(|usage| usage.traffic_bytes / usage.launch_count * launch_count),
            name,
            launch_count,
            seconds,
        });
    Ok(profiles.collect())
}

/// Times Baton's own kernels, which the host executor runs inside their launch calls.
pub fn profile_host_executor(
    launcher: &Launcher,
    run: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<KernelProfile>> {
    launcher.take_usage();
    run()?;
    let profiles = launcher
        .take_usage()
        .into_iter()
        .map(|(name, usage)| KernelProfile {
            name: name.into(),
            launch_count: usage.launch_count,
            seconds: usage.host_time.as_secs_f64(),
            traffic_bytes: Some(usage.traffic_bytes),
        });
    Ok(profiles.collect())
}
