//! The host memory that this process uses, and how much more it can get.

use std::fs;

use anyhow::{Context, Result};
use baton_kernels::Allocator;
use sysinfo::{ProcessesToUpdate, System, get_current_pid};

/// The memory that the machine and this process's cgroups can still provide, page cache included.
pub fn read_available_bytes() -> Result<u64> {
    let (mut system, pid) = (System::new()?, get_current_pid()?);
    system.refresh_memory();
    system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    let limits = system
        .process(pid)
        .and_then(|process| process.cgroup_limits());
    let cgroup_bytes = limits.map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    Ok(system.available_memory().min(cgroup_bytes))
}

/// Releases freed memory and resets [`read_peak_bytes`]. Returns the resident size.
pub fn reset_peak_bytes() -> Result<u64> {
    const PATH: &str = "/proc/self/clear_refs";
    Allocator::release_free_memory();
    fs::write(PATH, "5").with_context(|| format!("cannot write {PATH}"))?;
    read_peak_bytes()
}

/// The peak resident size.
pub fn read_peak_bytes() -> Result<u64> {
    const PATH: &str = "/proc/self/status";
    let status = fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let kibibytes: u64 = value
        .with_context(|| format!("{PATH} has no VmHWM"))?
        .trim()
        .parse()?;
    Ok(kibibytes << 10)
}
