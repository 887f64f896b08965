//! A process's environment: its group, its device and its time limit.

use std::sync::Arc;
use std::time::Instant;

use baton_collective::{Collective, SingleProcessGroup};
use baton_config::Config;
use baton_kernels::DeviceRequest;

use crate::stop::Signals;

/// How this process was started.
#[derive(Clone)]
pub struct ProcessContext {
    /// When the time limit began to run.
    pub start_time: Instant,
    /// Requests to save and stop.
    pub signals: Signals,
    /// The process group that this process is a rank of.
    pub group: Arc<dyn Collective>,
    /// This process's index on its node, which selects its GPU.
    pub local_rank: usize,
    /// Seconds from `start_time` to the end of the cluster job, if there is one.
    pub job_seconds: Option<f64>,
    /// Whether the supervisor has pointed the config at a new run, which the same command would not find.
    pub run_name_was_generated: bool,
}

impl ProcessContext {
    /// The only process, starting now, with no signal handlers.
    pub fn single_process() -> Self {
        Self {
            start_time: Instant::now(),
            signals: Signals::default(),
            group: Arc::new(SingleProcessGroup),
            local_rank: 0,
            job_seconds: None,
            run_name_was_generated: false,
        }
    }

    /// The seconds from `start_time` by which the process has exited, if there is a limit.
    pub(crate) fn get_time_limit_seconds(&self, config: &Config) -> Option<f64> {
        let configured = Some(config.general.time_to_run).filter(|&seconds| seconds > 0.0);
        configured
            .into_iter()
            .chain(self.job_seconds)
            .reduce(f64::min)
    }
}

/// Whether this process is in a Slurm job or step that was allocated GPUs on this node.
fn has_slurm_gpus() -> bool {
    let read_variable = |name| std::env::var(name).unwrap_or_default();
    // The first two list indices, so "0" is a GPU. The last is a count.
    !read_variable("SLURM_JOB_GPUS").is_empty()
        || !read_variable("SLURM_STEP_GPUS").is_empty()
        || read_variable("SLURM_GPUS_ON_NODE")
            .parse()
            .is_ok_and(|count: u32| count > 0)
}

/// The device that `config` requests for the rank with the index `local_rank` on its node.
pub fn create_device_request(config: &Config, local_rank: usize) -> DeviceRequest {
    let general = &config.general;
    DeviceRequest {
        backend: general.backend,
        allow_gpu: general.allow_cuda,
        has_slurm_gpus: has_slurm_gpus(),
        local_rank,
        device_index: general.get_device_indices().get(local_rank).copied(),
        mixed_precision: general.mixed_precision,
        half_type: general.half_type,
        pin_memory: general.pin_memory,
        graphs: general.cuda_graphs,
    }
}
