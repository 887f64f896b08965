//! The options of `baton slurm`.

use clap::value_parser;

use super::time;

/// The resources that each job requests.
#[derive(Debug, clap::Args)]
pub struct JobOptions {
    /// Number of nodes per job
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub(super) nodes: u32,
    /// Ranks per node, each with one GPU unless the config selects the CPU [default: GENERAL.NUM_GPUS]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1024))]
    pub(super) gpus: Option<u32>,
    /// GPU type, as named in the cluster's GRES configuration
    #[arg(long)]
    pub(super) gpu_type: Option<String>,
    /// CPUs per rank [default: GENERAL.NUM_WORKERS + 2]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub(super) cpus: Option<u32>,
    /// Time limit per job, as M, H:M:S or D-H; replaces the file's GENERAL.TIME_TO_RUN [default: that key + --warn + 60 s]
    #[arg(long, value_parser = parse_time_limit)]
    pub(super) time: Option<u64>,
    /// Seconds before the time limit at which Slurm signals the run to save and stop; 0 disables the signal
    #[arg(long, default_value_t = 60, value_name = "SECONDS")]
    pub(super) warn: u16,
    /// Memory per node, such as 64G; 0 is all of it [default: an estimate from the config]
    #[arg(long)]
    pub(super) mem: Option<String>,
    /// Slurm partition
    #[arg(long)]
    pub(super) partition: Option<String>,
    /// Slurm account to charge
    #[arg(long)]
    pub(super) account: Option<String>,
    /// srun's MPI plugin, such as pmix, for multi-node CPU training
    #[arg(long)]
    pub(super) mpi: Option<String>,
    /// Any other option of sbatch, such as --sbatch qos=long; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub(super) sbatch: Vec<String>,
    /// Sweep, as a job array: one run for each combination of KEY=A,B and KEY=range(START,STOP,STEP)
    #[arg(long, short)]
    pub(super) multirun: bool,
    /// Maximum number of the sweep's jobs that run at the same time
    #[arg(long, value_name = "COUNT", requires = "multirun", value_parser = value_parser!(u32).range(1..))]
    pub(super) max_parallel: Option<u32>,
    /// Print the run's checkpoint directory instead of a script. The script calls this.
    #[arg(long, hide = true, conflicts_with = "multirun")]
    pub(super) print_run_directory: bool,
}

impl JobOptions {
    /// The name and the value of each `--sbatch` option.
    pub(super) fn list_sbatch_options(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.sbatch.iter().map(|option| {
            let option = option.trim_start_matches('-');
            (option.split_once('=')).map_or((option, None), |(name, value)| (name, Some(value)))
        })
    }

    /// Whether `--sbatch` sets one of `names`.
    pub(super) fn has_sbatch_option(&self, names: &[&str]) -> bool {
        (self.list_sbatch_options()).any(|(name, _)| names.contains(&name))
    }
}

fn parse_time_limit(text: &str) -> Result<u64, &'static str> {
    let seconds = time::parse_duration(text).filter(|&seconds| seconds > 0);
    seconds.ok_or("expected a time above 0, as M, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
}
