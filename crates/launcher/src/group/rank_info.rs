//! Determines this process's rank and world size from the config and the environment.

use anyhow::{Context, Result, bail, ensure};
use baton_config::General;

use crate::slurm;

/// The rendezvous ports are below Linux's ephemeral range, so no outgoing connection uses them.
const FIRST_PORT: u64 = 20_000;
const PORT_COUNT: u64 = 10_000;

/// The program that launched the ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    /// Baton's supervisor.
    Supervisor,
    /// The user, who launched each rank with its `GENERAL.LOCAL_RANK`.
    Manual,
    /// torchrun, or another launcher that sets the same environment variables.
    Torchrun,
    /// Open MPI's mpirun.
    Mpirun,
    /// Slurm's srun.
    Srun,
}

/// A process's rank and topology in a multi-process group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RankInfo {
    /// The program that launched the ranks.
    pub launcher: Launcher,
    /// The global rank.
    pub rank: usize,
    /// The rank count on all nodes.
    pub world_size: usize,
    /// The rank within its node, which selects its device.
    pub local_rank: usize,
    /// The rank count on its node.
    pub local_world_size: usize,
    /// Equal on all ranks, and unique to each launch of the group.
    pub launch_id: String,
    /// Rank 0's host and rendezvous port, if the launcher provides the host.
    pub master_address: Option<(String, u16)>,
}

impl RankInfo {
    /// A rank of a group that runs entirely on this node.
    pub fn for_single_node(
        launcher: Launcher,
        rank: usize,
        world_size: usize,
        launch_id: String,
    ) -> Self {
        Self {
            launcher,
            rank,
            world_size,
            local_rank: rank,
            local_world_size: world_size,
            launch_id,
            master_address: None,
        }
    }

    /// Detects an externally launched group. `get_variable` looks up an environment variable.
    pub fn detect(
        general: &General,
        get_variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let (world_size, local_rank, gpu_count) =
            (general.world_size, general.local_rank, general.num_gpus);
        let rank_info = match Self::from_environment(get_variable)? {
            Some(rank_info) => rank_info,
            None if world_size > 1 && general.distributed => {
                Self::for_single_node(Launcher::Manual, local_rank, world_size, String::new())
            }
            // A checkpoint's config.yaml sets both WORLD_SIZE and NUM_GPUS.
            None if world_size == 1 || world_size == gpu_count => return Ok(None),
            None => bail!(
                "GENERAL.WORLD_SIZE is {world_size}, but no launcher started a group of that size: set \
                 GENERAL.NUM_GPUS to have Baton launch it, or GENERAL.DISTRIBUTED=true to join it"
            ),
        };
        for (key, configured, default, actual) in [
            ("WORLD_SIZE", world_size, 1, rank_info.world_size),
            ("LOCAL_RANK", local_rank, 0, rank_info.local_rank),
            ("NUM_GPUS", gpu_count, 1, rank_info.local_world_size),
        ] {
            ensure!(
                configured == default || configured == actual,
                "GENERAL.{key} is {configured}, but the launched group has {actual}: \
                 set it to {actual} or to {default}"
            );
        }
        Ok(Some(rank_info))
    }

    /// Nested launchers inherit each other's variables, so this reads only those of the innermost.
    fn from_environment(get_variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_set = |name| get_variable(name).is_some();
        let parse_variable = |name: &str| -> Result<usize> {
            let text = get_variable(name)
                .with_context(|| format!("the environment variable {name} is not set"))?;
            (text.parse().ok()).with_context(|| {
                format!(
                    "the environment variable {name} is {text:?}; expected a non-negative integer"
                )
            })
        };
        // Enroot's hook for PyTorch images copies srun's rank and size into torchrun's variables,
        // but has no LOCAL_WORLD_SIZE.
        let is_copy = !is_set("LOCAL_WORLD_SIZE")
            && [
                "OMPI_COMM_WORLD_SIZE",
                "SLURM_STEP_NUM_TASKS",
                "SLURM_NTASKS",
            ]
            .iter()
            .any(|name| get_variable(name) == get_variable("WORLD_SIZE"));
        let (launcher, [size_variable, rank_variable, local_rank_variable], id_variables): (
            _,
            _,
            &[&str],
        ) = if is_set("RANK") && is_set("WORLD_SIZE") && !is_copy {
            // Each node's agent counts its own restarts, so several nodes may disagree on the count.
            let id_variables: &[_] =
                match get_variable("LOCAL_WORLD_SIZE") == get_variable("WORLD_SIZE") {
                    true => &[
                        "MASTER_PORT",
                        "TORCHELASTIC_RUN_ID",
                        "TORCHELASTIC_RESTART_COUNT",
                    ],
                    false => &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
                };
            (
                Launcher::Torchrun,
                ["WORLD_SIZE", "RANK", "LOCAL_RANK"],
                id_variables,
            )
        } else if is_set("OMPI_COMM_WORLD_SIZE") {
            let names = [
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_LOCAL_RANK",
            ];
            (Launcher::Mpirun, names, &["PMIX_NAMESPACE"])
        } else if is_set("SLURM_STEP_NUM_TASKS") && slurm::is_srun_task(get_variable) {
            let names = ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"];
            (
                Launcher::Srun,
                names,
                &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
            )
        } else {
            return Ok(None);
        };
        let world_size = parse_variable(size_variable)?;
        if world_size == 1 {
            return Ok(None);
        }
        let (rank, local_rank) = (
            parse_variable(rank_variable)?,
            parse_variable(local_rank_variable)?,
        );
        let local_world_size = match launcher {
            Launcher::Srun => {
                let node_index = parse_variable("SLURM_NODEID")?;
                get_variable("SLURM_STEP_TASKS_PER_NODE")
                    .and_then(|list| slurm::parse_task_count(&list, node_index))
                    .context("the environment variable SLURM_STEP_TASKS_PER_NODE has no entry for SLURM_NODEID")?
            }
            Launcher::Mpirun => parse_variable("OMPI_COMM_WORLD_LOCAL_SIZE")?,
            _ => parse_variable("LOCAL_WORLD_SIZE")?,
        };
        ensure!(
            rank < world_size && local_rank < local_world_size && local_world_size <= world_size,
            "the environment variables are inconsistent: rank {rank} of {world_size}, \
             local rank {local_rank} of {local_world_size}"
        );
        let launch_id =
            Vec::from_iter(id_variables.iter().filter_map(|name| get_variable(name))).join(" ");
        let port = if is_set("MASTER_PORT") {
            // torchrun's TCP store may be listening on MASTER_PORT itself.
            let port = parse_variable("MASTER_PORT")?
                .saturating_add(usize::from(launcher == Launcher::Torchrun));
            u16::try_from(port)
                .context("the environment variable MASTER_PORT exceeds the port range")?
        } else {
            let hash_byte = |hash, byte| (hash * 131 + u64::from(byte)) % PORT_COUNT;
            (FIRST_PORT + launch_id.bytes().fold(0, hash_byte)) as u16
        };
        let node_list = get_variable("SLURM_STEP_NODELIST").filter(|_| launcher == Launcher::Srun);
        let host = get_variable("MASTER_ADDR").or_else(|| slurm::parse_first_host(&node_list?));
        Ok(Some(Self {
            launcher,
            rank,
            world_size,
            local_rank,
            local_world_size,
            launch_id,
            master_address: host.map(|host| (host, port)),
        }))
    }
}

#[cfg(test)]
mod tests {
    use baton_config::Config;

    use super::*;

    const SRUN: &str = "SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1 \
        SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NODELIST=gpu[08-10] SLURM_JOB_ID=7";
    const TORCHRUN: &str =
        "WORLD_SIZE=8 RANK=6 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
    const MPIRUN: &str = "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=2 \
        OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3";

    fn detect_rank_info(general: &str, variables: &[&str]) -> Result<Option<RankInfo>> {
        let config = Config::from_yaml(&format!("GENERAL: {{{general}}}"), &[])?;
        RankInfo::detect(&config.general, &|name| {
            let mut pairs = variables.iter().flat_map(|list| list.split(' '));
            pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        })
    }

    fn detect_ranks(general: &str, variables: &[&str]) -> Option<[usize; 4]> {
        let rank_info = detect_rank_info(general, variables).unwrap()?;
        Some([
            rank_info.rank,
            rank_info.world_size,
            rank_info.local_rank,
            rank_info.local_world_size,
        ])
    }

    #[test]
    fn innermost_launcher_takes_precedence() {
        assert_eq!(detect_ranks("NUM_GPUS: 2", &[SRUN]), Some([3, 5, 1, 2]));
        assert_eq!(detect_ranks("", &[SRUN, MPIRUN]), Some([2, 3, 2, 3]));
        assert_eq!(
            detect_ranks("", &[SRUN, MPIRUN, TORCHRUN]),
            Some([6, 8, 2, 4])
        );
        let manual_launch = "DISTRIBUTED: true, WORLD_SIZE: 3, LOCAL_RANK: 1";
        assert_eq!(detect_ranks(manual_launch, &[]), Some([1, 3, 1, 3]));
        let detect_address = |variables| {
            detect_rank_info("", &[variables])
                .unwrap()
                .unwrap()
                .master_address
        };
        assert_eq!(detect_address(TORCHRUN), Some(("head".into(), 29501)));
        assert_eq!(detect_address(SRUN).unwrap().0, "gpu08");
        assert_eq!(detect_address(MPIRUN), None);
    }

    #[test]
    fn single_process_joins_no_group() {
        assert_eq!(detect_ranks("", &["SLURM_PROCID=0 SLURM_NTASKS=4"]), None);
        assert_eq!(
            detect_ranks("NUM_GPUS: 4", &["SLURM_STEP_NUM_TASKS=1"]),
            None
        );
        assert_eq!(detect_ranks("NUM_GPUS: 2, WORLD_SIZE: 2", &[]), None);
    }

    #[test]
    fn copies_of_the_variables_of_srun_are_ignored() {
        let enroot = "WORLD_SIZE=5 RANK=3 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500";
        let rank_info = detect_rank_info("", &[enroot, SRUN]).unwrap().unwrap();
        assert_eq!(rank_info.launcher, Launcher::Srun);
        assert_eq!(rank_info.master_address, Some(("head".into(), 29500)));
        assert_eq!(detect_ranks("", &[enroot, SRUN]), Some([3, 5, 1, 2]));
        // Another launcher's group must not become single processes.
        let error = detect_rank_info("", &[enroot, "SLURM_STEP_NUM_TASKS=1"]).unwrap_err();
        assert!(error.to_string().contains("LOCAL_WORLD_SIZE"), "{error}");
    }

    #[test]
    fn restart_count_of_torchrun_identifies_a_launch_only_on_one_node() {
        let are_ids_equal = |local_world_size| {
            let [first, second] = [0, 1].map(|count| {
                let variables = format!(
                    "TORCHELASTIC_RESTART_COUNT={count} LOCAL_WORLD_SIZE={local_world_size}"
                );
                detect_rank_info("", &[&variables, TORCHRUN])
                    .unwrap()
                    .unwrap()
            });
            first.launch_id == second.launch_id
        };
        assert_eq!([4, 8].map(are_ids_equal), [true, false]);
    }

    #[test]
    fn inconsistent_settings_are_reported() {
        for (general, variables, expected) in [
            ("WORLD_SIZE: 2", "", "GENERAL.DISTRIBUTED=true"),
            ("WORLD_SIZE: 2", SRUN, "GENERAL.WORLD_SIZE is 2"),
            ("NUM_GPUS: 4", SRUN, "GENERAL.NUM_GPUS is 4"),
            ("LOCAL_RANK: 3", SRUN, "GENERAL.LOCAL_RANK is 3"),
            ("", "RANK=x WORLD_SIZE=2", "RANK is \"x\""),
            (
                "",
                "RANK=2 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1",
                "rank 2 of 2",
            ),
        ] {
            let error = detect_rank_info(general, &[variables])
                .unwrap_err()
                .to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
