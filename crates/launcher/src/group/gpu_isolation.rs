//! Lets NCCL work between ranks that cannot access each other's GPUs, as with `--gpus-per-task`.
//!
//! NCCL assumes that it can map the memory of any GPU of the node, and fails with "invalid device
//! ordinal" where Slurm's cgroups forbid that.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access};

use super::rank_info::{Launcher, RankInfo};

/// They disable the two transports that map a peer's device memory, which leaves shared memory.
const NCCL_VARIABLES: [(&str, &str); 2] = [("NCCL_P2P_DISABLE", "1"), ("NCCL_NVLS_ENABLE", "0")];

/// Returns only if this rank needs no other NCCL settings, or the user has chosen them. Otherwise
/// it executes this program again with those, since changing its own environment is not thread-safe.
pub fn configure_nccl_for_isolated_gpus(rank_info: &RankInfo) -> Result<()> {
    if env::var_os(NCCL_VARIABLES[0].0).is_some() || !is_isolated(rank_info, Path::new("/dev")) {
        return Ok(());
    }
    if rank_info.rank == 0 {
        log::warn!(
            "Slurm hides each rank's GPU from the others, so they communicate through host memory, \
             which is slower. Replace --gpus-per-task by --gpus-per-node, or add --gpu-bind=none"
        );
    }
    let mut command = Command::new(env::current_exe()?);
    let error = command
        .args(env::args_os().skip(1))
        .envs(NCCL_VARIABLES)
        .exec();
    Err(error).context("cannot restart with NCCL_P2P_DISABLE=1")
}

/// Whether this rank may use some of the GPUs in `device_directory`, but fewer than its node has ranks.
fn is_isolated(rank_info: &RankInfo, device_directory: &Path) -> bool {
    let is_accessible_gpu = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let index = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        // Unlike opening the device, this applies the cgroup's rules without initializing the GPU.
        index.is_some_and(|index| index.parse::<u32>().is_ok())
            && access(&entry.path(), AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
    };
    let entries = fs::read_dir(device_directory)
        .into_iter()
        .flatten()
        .flatten();
    rank_info.launcher == Launcher::Srun
        && (1..rank_info.local_world_size).contains(&entries.filter(is_accessible_gpu).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_is_isolated_if_it_can_access_fewer_gpus_than_there_are_local_ranks() {
        let directory = tempfile::tempdir().unwrap();
        let check_isolation = |rank_count| {
            let rank_info = RankInfo::for_single_node(Launcher::Srun, 0, rank_count, String::new());
            is_isolated(&rank_info, directory.path())
        };
        fs::write(directory.path().join("nvidiactl"), "").unwrap();
        assert!(!check_isolation(2));
        fs::write(directory.path().join("nvidia0"), "").unwrap();
        // Like a device that the cgroup denies, a dangling link is listed but not accessible.
        std::os::unix::fs::symlink("missing", directory.path().join("nvidia1")).unwrap();
        assert_eq!([1, 2].map(check_isolation), [false, true]);
        fs::write(directory.path().join("missing"), "").unwrap();
        assert_eq!([2, 3].map(check_isolation), [false, true]);
    }
}
