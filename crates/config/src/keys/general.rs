//! The `GENERAL` section.

use std::path::PathBuf;

use super::{Devices, Violation};
use crate::schema::{choice, section};

choice! {
    /// The compute backend.
    pub enum Backend {
        /// The fastest backend that this build and this machine support.
        Auto = "auto",
        /// The pure-Rust CPU kernels.
        Cpu = "cpu",
        /// A GPU through wgpu.
        Wgpu = "wgpu",
        /// PyTorch's C++ library, for CUDA.
        Libtorch = "libtorch",
    }
}

choice! {
    /// The 16-bit type of mixed precision on a GPU.
    pub enum HalfType {
        /// bf16 where the GPU has it, else fp16.
        Auto = "auto",
        /// bfloat16, which has fp32's range.
        Bf16 = "bf16",
        /// IEEE half precision, with loss scaling.
        Fp16 = "fp16",
    }
}

choice! {
    /// Which direction of a metric is better.
    pub enum BestMode {
        /// The direction that the task states.
        Auto = "auto",
        /// Lower is better.
        Min = "min",
        /// Higher is better.
        Max = "max",
    }
}

section! {
    /// The `GENERAL` section.
    pub struct General {
        /// The name of the run's directories. The default is Hydra's `exp_name`, or else the config file's name
        /// without its extension.
        run_name: String, DirectoryName, Free;
        /// Determines the initial weights, sample order, augmentation and dropout.
        seed: u64 = "0", AtLeast(0), Fixed;
        /// Resume from the run's newest valid checkpoint. If false, an existing run is not modified
        /// and a new directory is created.
        resume: bool = "true", Any, Free;
        /// A checkpoint directory of another run, from which this run begins. It is not saved.
        resume_from: Option<PathBuf> = "null", Any, Free;
        /// Differences from the checkpoint to accept instead of rejecting, by the names
        /// in its error message: changed data, custom keys, or `CONFIG_FILE`. It is not saved.
        accept_changes: Vec<String> = "[]", Any, Free;
        /// The time limit in seconds from process start, within which the process saves and exits; 0 is no limit.
        time_to_run: f64 = "3300", Between(0, 1_000_000_000), Free;
        /// The run's length in optimizer steps. Unset, `TRAIN.NUM_EPOCHS` applies.
        total_steps: Option<u64> = "null", AtLeast(1), Free;
        /// Optimizer steps between periodic validations; 0 is never. A run also validates at step 0
        /// and at its end.
        val_steps: u64 = "100", AtLeast(0), Free;
        /// Batches in each periodic validation; unset is all. The last validation always uses all batches.
        val_batches: Option<usize> = "null", AtLeast(1), Free;
        /// The validation metric that selects `best`, as `METRIC` or `DATASET/METRIC`. Unset, the task's
        /// main metric over all of `DATASETS.VAL` does.
        best_metric: Option<String> = "null", Any, Free;
        /// Whether the lowest or the highest `BEST_METRIC` is best. `auto` knows the built-in metrics.
        best_mode: BestMode = "auto", Any, Free;
        /// Finish the run after this many consecutive validations without a better score; 0 is never.
        early_stop_validations: u64 = "0", AtLeast(0), Free;
        /// Optimizer steps between log entries; 0 is never. A run's last step is always logged.
        log_steps: u64 = "100", AtLeast(0), Free;
        /// Optimizer steps between periodic checkpoints; 0 is never. A run also saves when it stops.
        checkpoint_steps: u64 = "20000", AtLeast(0), Free;
        /// Also save when this many seconds have passed since the last save; 0 is never. The interval is
        /// shortened if a save takes over 20 s.
        checkpoint_seconds: f64 = "900", Between(0, 1_000_000_000), Free;
        /// The number of newest checkpoints to keep, of those from `CHECKPOINT_STEPS` and from stops; -1 keeps all.
        /// The best checkpoint is kept in addition.
        checkpoint_save_top_k: i64 = "3", Predicate("1 or more, or -1", |k| k >= 1.0 || k == -1.0), Free;
        /// Contains one directory of checkpoints per run.
        checkpoint_dir: PathBuf = "checkpoints", Any, Free;
        /// Contains one directory of TensorBoard events and `metrics.jsonl` per run.
        summary_dir: PathBuf = "tensorboard", Any, Free;
        /// The number of consecutive steps with a non-finite loss or gradient that stops the run. Such a step
        /// changes no state, but counts as a step and advances the schedule.
        max_bad_steps: u64 = "20", AtLeast(1), Free;
        /// The maximum number of samples of a dataset that may fail to load, in training, validation, `eval` and `pack`.
        /// Each is logged. Training replaces it by another sample of its dataset, and the other commands skip it.
        max_bad_samples: usize = "100", Between(0, 1_000_000), Free;
        /// The same limit as a fraction of the dataset's samples, rounded up. The smaller one applies.
        max_bad_fraction: f64 = "0.05", Between(0, 1), Free;
        /// The compute backend.
        backend: Backend = "auto", Any, Free;
        /// False keeps the run on the CPU.
        allow_cuda: bool = "true", Any, Free;
        /// Compute in 16 bits where the hardware has it, on fp32 master weights. Geometry, norms'
        /// statistics and losses stay fp32.
        mixed_precision: bool = "true", Any, Free;
        /// The 16-bit type of `MIXED_PRECISION` on a GPU; `auto` is bf16 where the GPU has it.
        half_type: HalfType = "auto", Any, Free;
        /// Replay the step as a CUDA graph.
        cuda_graphs: bool = "true", Any, Free;
        /// Loader threads for each rank.
        num_workers: usize = "4", Between(0, 1024), Free;
        /// The loader's prefetch depth. The memory for queued batches is proportional to it.
        prefetch_factor: usize = "2", Between(1, 1024), Free;
        /// Stage batches for a GPU in page-locked memory.
        pin_memory: bool = "true", Any, Free;
        /// Processes on this node, one for each GPU (CPU processes on the CPU backend).
        num_gpus: usize = "1", Between(1, 1024), GlobalBatch;
        /// The GPUs to run on, such as `[2, 3]`, counted among those of `CUDA_VISIBLE_DEVICES`; `auto`
        /// is all of them. It sets `NUM_GPUS`. Unset, the first `NUM_GPUS` are used.
        devices: Option<Devices> = "null", Any, Free;
        /// Join a group of processes that an external launcher started.
        distributed: bool = "false", Any, Free;
        /// Processes in that group, over all nodes.
        world_size: usize = "1", Between(1, 1_000_000), GlobalBatch;
        /// This process's index on its node.
        local_rank: usize = "0", AtLeast(0), Free;
        /// Compute batch-norm statistics over all ranks' batches.
        use_syncbn: bool = "false", Any, Free;
        /// The maximum number of times that the `NUM_GPUS` processes are restarted from the last checkpoint after
        /// one of them crashes or stalls.
        max_restarts: usize = "3", Between(0, 1_000_000), Free;
        /// On several ranks, the number of buckets in which gradients are reduced during the backward pass,
        /// and weights gathered during the forward pass. 1 disables that overlap; null is up to 32, by size.
        gradient_buckets: Option<usize> = "null", Between(1, 1024), Free;
        /// The timeout in seconds after which a process group that does not communicate is terminated as
        /// stalled; 0 is no limit. Loading data and saving a checkpoint must each finish within it.
        stall_seconds: f64 = "1800", Between(0, 1_000_000_000), Free;
    }
}

impl General {
    /// Processes in the run: `WORLD_SIZE` when it describes a group, else `NUM_GPUS`.
    pub fn rank_count(&self) -> usize {
        if self.world_size > 1 {
            self.world_size
        } else {
            self.num_gpus
        }
    }

    /// The maximum number of a dataset's `sample_count` samples that may fail to load.
    pub fn get_bad_sample_limit(&self, sample_count: usize) -> usize {
        let fraction_limit = (self.max_bad_fraction * sample_count as f64).ceil() as usize;
        fraction_limit.min(self.max_bad_samples)
    }

    /// The indices that `DEVICES` lists, one for each local rank; empty if it lists none.
    pub fn get_device_indices(&self) -> &[usize] {
        match &self.devices {
            Some(Devices::Indices(indices)) => indices,
            Some(Devices::Auto) | None => &[],
        }
    }

    pub(super) fn find_violation(&self) -> Violation {
        if (1..=self.local_rank).contains(&self.get_device_indices().len()) {
            return Some((
                "GENERAL.DEVICES",
                "has no index for this GENERAL.LOCAL_RANK; list one for each process of a node",
            ));
        }
        (self.world_size > 1 && self.local_rank >= self.world_size).then_some((
            "GENERAL.LOCAL_RANK",
            "expected an integer below GENERAL.WORLD_SIZE",
        ))
    }
}
