//! Estimates the host memory that training needs on one node, for a cluster job's request.

use std::io::{self, ErrorKind};
use std::sync::Once;

use anyhow::{Error, Result};
use baton_config::{Config, DatasetEntry, Split};
use baton_models::{Backbone, ParameterKind, ParameterLayout};

use crate::datasets::open_dataset;
use crate::model::{Model, TaskFactory};

const MIB: f64 = (1 << 20) as f64;
/// A rank's code, body model, sample index and I/O buffers.
const PROCESS_BYTES: f64 = 1024.0 * MIB;
/// The host memory of libtorch, cuDNN, cuBLAS and NCCL in one rank.
const CUDA_RUNTIME_BYTES: f64 = 3072.0 * MIB;
/// The decoded images of one loader thread.
const LOADER_THREAD_BYTES: f64 = 64.0 * MIB;
/// The peak memory while an annotation file is parsed, per byte of that file.
const ANNOTATION_EXPANSION: f64 = 3.0;
/// The parameters assumed outside the backbone, if the task cannot be constructed.
const DEFAULT_HEAD_PARAMETER_COUNT: usize = 64 << 20;
/// A job that exceeds its request is killed, so the estimate errs upward.
const SAFETY_FACTOR: f64 = 1.25;

/// How a job's ranks are distributed.
#[derive(Debug, Clone, Copy)]
pub struct NodeLayout {
    /// The number of nodes.
    pub node_count: usize,
    /// The number of ranks on each node.
    pub ranks_per_node: usize,
    /// Whether the training state and the activations are in host memory too.
    pub is_on_cpu: bool,
}

/// The sizes that only the task can determine.
struct TaskSizes {
    parameter_count: usize,
    trainable_count: usize,
    cache_bytes: usize,
}

impl TaskSizes {
    fn from_layout(layout: &ParameterLayout, extra_parameter_count: usize) -> Self {
        let trainable_count =
            layout.count_elements(ParameterKind::Trainable) + extra_parameter_count;
        Self {
            parameter_count: trainable_count
                + layout.count_elements(ParameterKind::RunningStats)
                + layout.count_elements(ParameterKind::Frozen),
            trainable_count,
            cache_bytes: 0,
        }
    }

    /// Constructs the task, without weights. Only a split with `IN_MEMORY` is opened.
    fn measure(config: &Config, task_factory: TaskFactory) -> Result<Self> {
        let model = Model::new_on_cpu(config, task_factory)?;
        let mut sizes = Self::from_layout(&model.layout, 0);
        for split in [Split::Train, Split::Val] {
            if list_used_entries(config, split).any(|entry| entry.in_memory)
                && let Some(dataset) = open_dataset(&*model.task, split)?
            {
                sizes.cache_bytes += dataset.estimate_cache_bytes();
            }
        }
        Ok(sizes)
    }
}

fn list_used_entries(config: &Config, split: Split) -> impl Iterator<Item = &DatasetEntry> {
    (config.datasets.of(split).iter()).filter(move |entry| entry.is_used(split))
}

/// Whether `error` may be due to a file or an image directory that this machine lacks.
fn is_missing_input(config: &Config, error: &Error) -> bool {
    let mut io_errors = (error.chain()).filter_map(|cause| cause.downcast_ref::<io::Error>());
    let mut directories =
        list_used_entries(config, Split::Train).filter_map(|entry| entry.img_dir.as_ref());
    io_errors.any(|error| error.kind() == ErrorKind::NotFound)
        || directories.any(|directory| !directory.exists())
}

/// The peak bytes of all ranks of one node, with a margin. Fails if the model cannot be constructed,
/// unless the cause is a missing file, which may exist on the compute nodes.
pub fn estimate_host_memory(
    config: &Config,
    task_factory: TaskFactory,
    nodes: NodeLayout,
) -> Result<u64> {
    let sizes = match TaskSizes::measure(config, task_factory) {
        Err(error) if is_missing_input(config, &error) => {
            // The runs of a sweep usually lack the same file.
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                log::warn!("the job fails unless its nodes have this input: {error:#}")
            });
            let mut layout = ParameterLayout::default();
            Backbone::new(&mut layout.builder(), config)?;
            TaskSizes::from_layout(&layout, DEFAULT_HEAD_PARAMETER_COUNT)
        }
        result => result?,
    };
    let (general, train) = (&config.general, &config.train);
    let [weight_bytes, trainable_bytes] =
        [sizes.parameter_count, sizes.trainable_count].map(|count| 4.0 * count as f64);
    // The weights, their EMA, and at most two moments.
    let state_bytes = weight_bytes * (1.0 + f64::from(train.ema > 0.0)) + 2.0 * trainable_bytes;
    let shard_bytes = state_bytes / (nodes.node_count * nodes.ranks_per_node) as f64;
    let image_bytes = (config.train_sizes().iter()).fold(0, |max, size| size.byte_count().max(max));
    let micro_batch_bytes = train.batch_size as f64 * image_bytes as f64;

    // The training and the validation loader each queue batches, and keep as many for reuse.
    let loader_bytes = 2.0 * (general.num_workers.max(1) as f64 * LOADER_THREAD_BYTES)
        + (4 * general.prefetch_factor + 2) as f64
            * train.accumulate.batch_count() as f64
            * micro_batch_bytes;
    let annotation_bytes: u64 = [Split::Train, Split::Val]
        .into_iter()
        .flat_map(|split| list_used_entries(config, split))
        .filter_map(|entry| entry.dataset_file.as_ref())
        .chain(&config.datasets.mocap)
        .filter_map(|path| Some(path.metadata().ok()?.len()))
        .sum();
    let data_bytes =
        loader_bytes + ANNOTATION_EXPANSION * annotation_bytes as f64 + sizes.cache_bytes as f64;
    // The initial weights, and a save's snapshot with its encoded copy.
    let transfer_bytes = weight_bytes + 2.0 * shard_bytes;
    let device_bytes = if nodes.is_on_cpu {
        // An empirical bound on fp32 activations: they grow with the width, and so with the square
        // root of the parameter count.
        let bytes_per_pixel = 800.0 + 0.4 * (sizes.parameter_count as f64).sqrt();
        shard_bytes
            + weight_bytes
            + 2.0 * trainable_bytes
            + bytes_per_pixel * micro_batch_bytes / 3.0
    } else {
        CUDA_RUNTIME_BYTES
    };
    let rank_bytes = PROCESS_BYTES + data_bytes + transfer_bytes + device_bytes;
    Ok((SAFETY_FACTOR * nodes.ranks_per_node as f64 * rank_bytes) as u64)
}
