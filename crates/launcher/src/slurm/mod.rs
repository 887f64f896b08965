//! Slurm support: the self-requeueing batch script, and queries about the current job.
//!
//! Control characters, quotes and backslashes in `#SBATCH` values are rejected. So is
//! `GENERAL.RESUME=false`, with which each job would start a new run.

mod job;
#[cfg(any(feature = "libtorch", test))]
mod node;
mod options;
mod runs;
mod script;
mod step;
mod sweep;
mod time;

pub use job::{parse_first_host, parse_task_count, read_job_time_limit};
#[cfg(feature = "libtorch")]
pub use node::resolve_node_address;
pub use options::JobOptions;
pub use script::generate_script;
pub use step::is_srun_task;
