//! Selects the communication backend (shared memory, NCCL or MPI) and joins the process group.

use std::env;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_collective::Collective;
use baton_config::Config;

use super::rank_info::{Launcher, RankInfo};

/// The value `mpi` selects MPI on a single node too, e.g. for ranks in separate containers.
const ENGINE_VARIABLE: &str = "BATON_ENGINE";

/// Joins the group that `rank_info` describes, waiting up to `timeout` for each other rank.
pub fn join_group(
    config: &Config,
    rank_info: &RankInfo,
    timeout: Duration,
) -> Result<Box<dyn Collective>> {
    let general = &config.general;
    let is_mpi_requested = match env::var(ENGINE_VARIABLE).unwrap_or_default().as_str() {
        "" => false,
        "mpi" => true,
        other => bail!(
            "the environment variable {ENGINE_VARIABLE} is {other:?}; expected `mpi` or an empty value"
        ),
    };
    if rank_info.local_world_size == rank_info.world_size && !is_mpi_requested {
        let run_directory = std::path::absolute(general.checkpoint_dir.join(&general.run_name))?;
        let group_name = format!("{} {}", rank_info.launch_id, run_directory.display());
        #[cfg(target_os = "linux")]
        return Ok(Box::new(baton_collective::SharedMemory::join(
            &group_name,
            rank_info.rank,
            rank_info.world_size,
            timeout,
        )?));
        #[cfg(not(target_os = "linux"))]
        bail!("multiple ranks on one node require Linux, or MPI and {ENGINE_VARIABLE}=mpi");
    }
    // A node without the GPU that it requires reports that, and not that CPU ranks need MPI.
    #[cfg_attr(not(feature = "libtorch"), expect(unused_variables))]
    let cuda_device =
        baton_trainer::create_device_request(config, rank_info.local_rank).find_cuda_device()?;
    #[cfg(feature = "libtorch")]
    if let Some(device_index) = cuda_device.filter(|_| !is_mpi_requested) {
        return join_nccl_group(config, rank_info, device_index, timeout);
    }
    if !matches!(rank_info.launcher, Launcher::Mpirun | Launcher::Srun) {
        bail!("multi-node CPU training requires MPI: launch the ranks with mpirun or srun");
    }
    join_mpi_group(rank_info)
}

#[cfg(feature = "libtorch")]
fn join_nccl_group(
    config: &Config,
    rank_info: &RankInfo,
    device_index: usize,
    timeout: Duration,
) -> Result<Box<dyn Collective>> {
    let Some((host, port)) = &rank_info.master_address else {
        bail!(
            "multi-node GPU training requires rank 0's host in the environment variable MASTER_ADDR"
        );
    };
    // Rank 0 only listens, and without MASTER_ADDR the host is the name of a Slurm node.
    let host = &match rank_info.rank > 0 && env::var_os("MASTER_ADDR").is_none() {
        true => crate::slurm::resolve_node_address(host)?,
        false => host.clone(),
    };
    let general = &config.general;
    std::fs::create_dir_all(&general.checkpoint_dir)?;
    // Outside the run directory, because any file in it would mark the run as existing.
    let secret_file = &general
        .checkpoint_dir
        .join(format!(".{}.secret", general.run_name));
    let rendezvous = baton_collective::Rendezvous {
        host,
        port: *port,
        secret_file,
        launch_id: &rank_info.launch_id,
        world_size: rank_info.world_size,
        timeout,
    };
    Ok(Box::new(baton_collective::nccl::Nccl::join(
        device_index,
        rank_info.rank,
        rank_info.world_size,
        |id| rendezvous.broadcast(rank_info.rank, id),
    )?))
}

#[cfg(feature = "mpi")]
fn join_mpi_group(rank_info: &RankInfo) -> Result<Box<dyn Collective>> {
    let group = baton_collective::Mpi::join()?;
    anyhow::ensure!(
        (group.rank(), group.world_size()) == (rank_info.rank, rank_info.world_size),
        "MPI reports rank {} of {}, expected {} of {}: pass the cluster's MPI plugin to srun, such as \
         --mpi=pmix (see `srun --mpi=list`)",
        group.rank(),
        group.world_size(),
        rank_info.rank,
        rank_info.world_size
    );
    Ok(Box::new(group))
}

#[cfg(not(feature = "mpi"))]
fn join_mpi_group(_rank_info: &RankInfo) -> Result<Box<dyn Collective>> {
    bail!("multi-node training requires MPI: build Baton with `--features mpi`")
}
