//! CPU affinity: partitions a node's CPUs among its ranks.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use baton_collective::Collective;
#[cfg(target_os = "linux")]
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};

#[cfg(target_os = "linux")]
const CURRENT_THREAD: nix::unistd::Pid = nix::unistd::Pid::from_raw(0);
/// Open MPI's parameters for `--bind-to`, `--cpu-set` and `--rankfile`.
#[cfg(target_os = "linux")]
const BINDING_VARIABLES: [&str; 5] = [
    "OMPI_MCA_hwloc_base_binding_policy",
    "OMPI_MCA_hwloc_base_cpu_list",
    "OMPI_MCA_hwloc_base_cpu_set",
    "OMPI_MCA_orte_rankfile",
    "PRTE_MCA_hwloc_default_binding_policy",
];

/// The socket and the core of `cpu`.
#[cfg(target_os = "linux")]
fn read_core_id(cpu: usize) -> [Option<u32>; 2] {
    ["physical_package_id", "core_id"].map(|name| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    })
}

#[cfg(target_os = "linux")]
fn list_cpus_of(thread: nix::unistd::Pid) -> Vec<usize> {
    let set = sched_getaffinity(thread).unwrap_or_default();
    let is_allowed = |&cpu: &usize| set.is_set(cpu) == Ok(true);
    let mut cpus: Vec<_> = (0..CpuSet::count()).filter(is_allowed).collect();
    cpus.sort_by_cached_key(|&cpu| read_core_id(cpu));
    cpus
}

/// The CPUs in this thread's affinity mask, sorted by socket and then by core.
/// Empty if the mask is unavailable.
#[cfg(target_os = "linux")]
pub fn list_allowed_cpus() -> Vec<usize> {
    list_cpus_of(CURRENT_THREAD)
}

/// By default Open MPI binds each of one or two ranks to a single core, which all of the rank's
/// threads would share. This restores mpirun's own mask, unless the user requested the binding.
#[cfg(target_os = "linux")]
pub fn undo_default_mpirun_binding() {
    let get_variable = |name: &str| std::env::var(name).unwrap_or_default();
    let is_requested = (BINDING_VARIABLES.iter()).any(|name| !get_variable(name).is_empty());
    if is_requested || !matches!(get_variable("OMPI_COMM_WORLD_SIZE").as_str(), "1" | "2") {
        return;
    }
    let mut cores = Vec::from_iter(list_allowed_cpus().into_iter().map(read_core_id));
    cores.dedup();
    if cores.len() == 1 {
        set_affinity(&list_cpus_of(nix::unistd::getppid()));
    }
}

/// Partition `index` of `count` nearly equal partitions of `cpus`. With fewer CPUs than
/// partitions, adjacent partitions share a CPU.
pub fn get_partition(cpus: &[usize], index: usize, count: usize) -> &[usize] {
    let [start, end] = [index, index + 1].map(|index| index * cpus.len() / count);
    cpus.get(start..end.max(start + 1)).unwrap_or_default()
}

/// Pins this thread, and the threads and processes that it spawns later, to `cpus`. This affects
/// only performance, so a failure (as in a sandbox) is ignored.
#[cfg(target_os = "linux")]
pub fn set_affinity(cpus: &[usize]) {
    let mut set = CpuSet::new();
    if cpus.iter().all(|&cpu| set.set(cpu).is_ok()) {
        let _ = sched_setaffinity(CURRENT_THREAD, &set);
    }
}

#[cfg(not(target_os = "linux"))]
pub fn list_allowed_cpus() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
pub fn set_affinity(_cpus: &[usize]) {}

#[cfg(not(target_os = "linux"))]
pub fn undo_default_mpirun_binding() {}

/// Collective. Partitions the CPUs among ranks with the same host and affinity mask, as under
/// torchrun. Call it before any thread pool starts.
pub fn partition_shared_cpus(group: &dyn Collective) -> Result<()> {
    let (cpus, mut hasher) = (list_allowed_cpus(), DefaultHasher::new());
    (gethostname::gethostname(), &cpus).hash(&mut hasher);
    let local_hash = hasher.finish().to_le_bytes();
    let hashes = group.all_gather(&local_hash)?;
    let count_matching_ranks = |rank_count| {
        hashes
            .chunks(local_hash.len())
            .take(rank_count)
            .filter(|other| *other == local_hash)
            .count()
    };
    set_affinity(get_partition(
        &cpus,
        count_matching_ranks(group.rank()),
        count_matching_ranks(group.world_size()),
    ));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_are_balanced_and_overlap_only_with_too_few_cpus() {
        for (cpu_count, count) in
            (1..20).flat_map(|cpu_count| (1..20).map(move |count| (cpu_count, count)))
        {
            let cpus: Vec<_> = (100..100 + cpu_count).collect();
            let partitions: Vec<_> = (0..count)
                .map(|index| get_partition(&cpus, index, count))
                .collect();
            let expected_sizes = (cpu_count / count).max(1)..=cpu_count.div_ceil(count);
            assert!(
                partitions
                    .iter()
                    .all(|partition| expected_sizes.contains(&partition.len()))
            );
            let mut used_cpus = partitions.concat();
            assert_eq!(used_cpus.len(), cpu_count.max(count));
            used_cpus.dedup();
            assert_eq!(used_cpus, cpus);
        }
        assert!(get_partition(&[], 1, 2).is_empty());
    }
}
