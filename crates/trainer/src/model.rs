//! A task's network on a device, without weights.

use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use baton_collective::Collective;
use baton_config::Config;
use baton_kernels::{Backend, OutOfMemory, Standardization, create_flat_tensor};
use baton_models::{Builder, FlatParameters, ParameterLayout, Pass};
use burn::tensor::{DType, Device, Int, Tensor};

use crate::host_memory::install_allocation_failure_handler;
use crate::process_context::{ProcessContext, create_device_request};
use crate::{Output, Task, Term, with_classes};

/// Constructs a task: declares its parameters, and puts its constants on the device.
pub type TaskFactory<'a> = &'a dyn Fn(&Config, Builder, &Device) -> Result<Box<dyn Task>>;

pub struct Model {
    /// The config that it was built from, with the task's class names.
    pub config: Config,
    pub backend: Arc<dyn Backend>,
    pub task: Box<dyn Task>,
    pub loss_terms: Vec<Term>,
    pub layout: Arc<ParameterLayout>,
    /// The size of a rank's micro-batch, once `TRAIN.ACCUMULATE: auto` has split the batch.
    pub fitted_batch_size: OnceLock<usize>,
}

fn format_memory_advice(config: &Config) -> String {
    format!(
        "is out of memory with TRAIN.BATCH_SIZE = {} at {} pixels. To use less:\n  \
         halve TRAIN.BATCH_SIZE and double TRAIN.ACCUMULATE, which keeps the global batch\n  \
         TRAIN.ACCUMULATE=auto, which splits the batch as needed, for a model without batch norm\n  \
         TRAIN.CHECKPOINT_ACTIVATIONS=true, which recomputes activations instead of storing them\n  \
         MODEL.BACKBONE.FREEZE=true, which trains only the head",
        config.train.batch_size,
        config.model.size()
    )
}

impl Model {
    pub fn new(
        config: &Config,
        process: &ProcessContext,
        task_factory: TaskFactory,
    ) -> Result<Self> {
        install_allocation_failure_handler(&format!(
            "{}\n  lower GENERAL.NUM_WORKERS and GENERAL.PREFETCH_FACTOR, or turn off a dataset's IN_MEMORY",
            format_memory_advice(config)
        ))?;
        let request = create_device_request(config, process.local_rank);
        if process.group.rank() == 0
            && let Some(message) = request.describe_unused_gpu()
        {
            log::warn!("{message}");
        }
        let backend = baton_kernels::open_backend(request, process.group.clone())?;
        let mut layout = ParameterLayout::default();
        let task = task_factory(config, layout.builder(), &backend.device())?;
        Ok(Self {
            config: with_classes(config, task.classes())?,
            backend,
            loss_terms: task.terms(),
            task,
            layout: Arc::new(layout),
            fitted_batch_size: OnceLock::new(),
        })
    }

    /// The model in a single process on the CPU, for work that needs no speed.
    pub fn new_on_cpu(config: &Config, task_factory: TaskFactory) -> Result<Self> {
        let mut config = config.with("GENERAL.BACKEND", "cpu".into())?;
        // These commands load no weights, so they also run where the weights are unavailable.
        let may_be_vit = config.vit().is_some() || !config.is_set("MODEL.BACKBONE.TYPE");
        if may_be_vit && config.model.initial_weights().is_some() {
            match crate::inherited_keys::inherit_from_run(&config) {
                Ok(inherited) => config = inherited,
                Err(error) => {
                    log::warn!("the initial weights cannot supply MODEL.BACKBONE: {error:#}")
                }
            }
        }
        Self::new(&config, &ProcessContext::single_process(), task_factory)
    }

    pub fn group(&self) -> &dyn Collective {
        self.backend.group()
    }

    /// The maximum number of samples in one forward pass of an evaluation.
    pub fn get_evaluation_batch_size(&self) -> usize {
        (self.fitted_batch_size.get().copied()).unwrap_or(self.config.train.batch_size)
    }

    /// Runs tensor operations. If the device runs out of memory, the error says how to use less.
    pub fn catch_device_error<T>(&self, operations: impl FnOnce() -> T) -> Result<T> {
        baton_kernels::catch_device_error(operations).map_err(|error| {
            match error.is::<OutOfMemory>() {
                true => anyhow!(
                    "{} {}",
                    self.backend.device_name(),
                    format_memory_advice(&self.config)
                ),
                false => error,
            }
        })
    }

    pub fn upload_weights(
        &self,
        weights: FlatParameters<Vec<f32>>,
    ) -> Result<FlatParameters<Tensor<1>>> {
        self.catch_device_error(|| {
            weights.map(|values| create_flat_tensor(values, &self.backend.device()))
        })
    }

    /// Converts `[batch, height, width, 3]` bytes to the network's input.
    pub fn standardize_images(&self, pixels: Tensor<4, Int>) -> Tensor<4> {
        let (mean, std) = self.config.model.standardization();
        let standardization = match self.config.train.normalize_per_image {
            true => Standardization::PerImage,
            false => Standardization::Fixed {
                mean: mean.map(|mean| mean as f32),
                std: std.map(|std| std as f32),
            },
        };
        self.backend.standardize(pixels, standardization)
    }

    /// [`Task::forward`], inside [`catch_device_error`](Self::catch_device_error). Losses of another
    /// shape would be broadcast and train something else, so they abort the pass with an error.
    pub fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output {
        let expected = [labels.dims()[0], self.loss_terms.len()];
        let output = self.task.forward(pass, images, labels);
        let actual = output.losses.dims();
        if actual != expected {
            resume_unwind(Box::new(anyhow!(
                "the task's `forward` gives losses of shape {actual:?}; expected {expected:?}: \
                 a row for each sample, and a column for each of its `terms`"
            )));
        }
        output
    }

    /// Collective. `[terms]`: the divisor of each loss term's sum over the global batch.
    pub fn compute_loss_normalizers(
        &self,
        labels: Tensor<2>,
        global_batch_size: usize,
    ) -> Tensor<1> {
        let create_ones = |len: usize| Tensor::ones([len], &labels.device());
        if self.loss_terms.iter().all(|term| term.per_label.is_none()) {
            return create_ones(self.loss_terms.len()) * global_batch_size as f32;
        }
        let local_counts = self.loss_terms.iter().map(|term| match term.per_label {
            Some(column) => labels.clone().narrow(1, column, 1).sum(),
            None => create_ones(1) * labels.dims()[0] as f32,
        });
        let mut counts = Tensor::cat(local_counts.collect(), 0);
        if self.group().world_size() > 1 {
            counts = self.backend.all_reduce(counts, false);
        }
        counts.clamp_min(1.0)
    }

    /// The weighted sum of the unweighted `term_values`, without the discriminator's terms.
    pub fn compute_total_loss(&self, term_values: &[f32]) -> f64 {
        (self.loss_terms.iter().zip(term_values))
            .filter(|(term, _)| !term.trains_discriminator)
            .map(|(term, &value)| f64::from(term.weight) * f64::from(value))
            .sum()
    }

    /// The device and its precision, for display.
    pub fn describe_device(&self) -> String {
        let precision = match self.backend.dtype() {
            DType::BF16 => "bf16 on fp32 weights",
            DType::F16 => "fp16 with loss scaling, on fp32 weights",
            _ => "fp32",
        };
        format!("{}, {precision}", self.backend.device_name())
    }
}
