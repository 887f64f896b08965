//! The `TRAIN` section.

use serde_json::Value as Json;

use super::{MultiScale, Violation};
use crate::error::Result;
use crate::field::Field;
use crate::node::Node;
use crate::schema::{choice, section};

/// The value of `TRAIN.ACCUMULATE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulate {
    /// One batch for each step, split into as few micro-batches as fit in memory.
    Auto,
    /// This number of batches for each step.
    Count(usize),
}

impl Accumulate {
    /// The number of batches of `TRAIN.BATCH_SIZE` that a rank processes in one step.
    pub fn batch_count(self) -> usize {
        match self {
            Self::Auto => 1,
            Self::Count(count) => count,
        }
    }
}

impl Field for Accumulate {
    fn describe_type() -> String {
        "`auto` or an integer".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        match node.has_text("auto") {
            true => Ok(Some(Self::Auto)),
            false => Ok(usize::read(node, key)?.map(Self::Count)),
        }
    }

    fn to_json(&self) -> Json {
        match *self {
            Self::Auto => "auto".into(),
            Self::Count(count) => count.into(),
        }
    }
}

choice! {
    /// The optimizer, as PyTorch defines it.
    pub enum Optimizer {
        /// Adam with decoupled weight decay.
        AdamW = "adamw",
        /// Stochastic gradient descent with momentum.
        Sgd = "sgd",
    }
}

choice! {
    /// The learning-rate schedule.
    pub enum Schedule {
        /// The learning rate stays at `LR`.
        Constant = "constant",
        /// Cosine annealing.
        Cosine = "cosine",
        /// The learning rate is multiplied by `LR_GAMMA` at each of `LR_STEPS`.
        Step = "step",
    }
}

section! {
    /// The `TRAIN` section.
    pub struct Train {
        /// Samples in a batch, for each rank. Losses are means over the global batch.
        batch_size: usize = "32", Between(1, 1_000_000), GlobalBatch;
        /// Gradient accumulation: the number of batches in one optimizer step. With `auto` a step has one
        /// batch, split into as few micro-batches as fit in memory. It is an error if a split would change the
        /// result, as with batch norm.
        accumulate: Accumulate = "1", Between(1, 1_000_000), GlobalBatch;
        /// With `ACCUMULATE: auto` on a CPU, the host memory in GiB that a rank may use, if less is to be
        /// used than the machine and the cgroup have available.
        max_memory_gb: Option<f64> = "null", Positive, Free;
        /// The run's length in epochs, unless `GENERAL.TOTAL_STEPS` is set. As an override,
        /// or over a `BASE`, it replaces that key.
        num_epochs: u64 = "100", Between(1, 1_000_000_000), Free;
        /// Use a new sample order in each epoch.
        shuffle: bool = "true", Any, Fixed;
        /// Normalize each crop by its per-channel mean and standard deviation, instead of
        /// `MODEL.IMAGE_MEAN` and `MODEL.IMAGE_STD`.
        normalize_per_image: bool = "false", Any, Fixed;
        /// Train on images of several sizes, one sampled per step. `true` selects these defaults;
        /// without the section it is disabled.
        multi_scale: MultiScale = "false", Any, Fixed;
        /// The optimizer, as PyTorch defines it.
        optimizer: Optimizer = "adamw", Any, Fixed;
        /// The learning rate, before warmup and the schedule scale it.
        lr: f64 = "1e-4", AtLeast(0), Free;
        /// The rate at which the `cosine` schedule ends, and below which the `step` schedule does not fall.
        /// Warmup and the backbone's multipliers scale it too.
        min_lr: f64 = "0", AtLeast(0), Free;
        /// Multiplies the backbone's learning rate.
        backbone_lr_multiplier: f64 = "1", AtLeast(0), Free;
        /// Layer-wise decay, as in timm: the rate of the backbone's last block is multiplied by this factor,
        /// and that of each earlier block and of the stem by one more power of it.
        layer_decay: f64 = "1", PositiveFraction, Free;
        /// Weight decay: decoupled for `adamw`, added to the gradient for `sgd`. As upstream, it applies to
        /// every trainable tensor, the discriminator's too, except for `NO_WEIGHT_DECAY`.
        weight_decay: f64 = "1e-4", AtLeast(0), Free;
        /// The tensors without weight decay: `biases`, `norms` (with layer scales and all other vectors outside
        /// linear and convolution layers), `embeddings` (tokens and position embeddings), and glob patterns
        /// of tensor names, such as `backbone.blocks.0.*`. The first three together are timm's default.
        no_weight_decay: Vec<String> = "[]", Any, Free;
        /// The decay rates of `adamw`'s first and second moment.
        adam_betas: [f64; 2] = "[0.9, 0.999]", Fraction, Free;
        /// The term that `adamw` adds to its denominator.
        adam_epsilon: f64 = "1e-8", Predicate("1e-30 or more", |epsilon| epsilon >= 1e-30), Free;
        /// The momentum of `sgd`.
        momentum: f64 = "0.9", Fraction, Free;
        /// Use Nesterov momentum.
        nesterov: bool = "false", Any, Free;
        /// The learning-rate schedule.
        schedule: Schedule = "constant", Any, Free;
        /// The optimizer steps, in ascending order, at which the `step` schedule changes the rate.
        lr_steps: Vec<u64> = "[]", AtLeast(1), Free;
        /// The factor that the `step` schedule applies each time.
        lr_gamma: f64 = "0.1", Positive, Free;
        /// Increase the learning rate linearly over the first `WARMUP_STEPS`.
        warmup: bool = "false", Any, Free;
        /// The warmup's length in optimizer steps.
        warmup_steps: u64 = "500", AtLeast(0), Free;
        /// Clip the L2 norm over all gradients to `CLIP_GRAD_VALUE`.
        clip_grad: bool = "false", Any, Free;
        /// The maximum norm for `CLIP_GRAD`.
        clip_grad_value: f64 = "1.0", Positive, Free;
        /// HMR 2.0's maximum norm, which replaces the two keys above if it is above 0. With a decoder head it
        /// applies to the loss summed over a rank's batch, so loading converts it into those keys.
        grad_clip_val: f64 = "0", AtLeast(0), Free;
        /// With a decoder head, the batch size over which upstream sums its losses. It divides the model's
        /// adversarial weight. Unset, the `BATCH_SIZE` in upstream's file, or else 48, or 8 for hands.
        summed_batch_size: Option<usize> = "null", AtLeast(1), Free;
        /// The decay of an exponential moving average of the weights; 0 disables it. Update t uses at most
        /// (1 + t) / (10 + t). Validation and images use the average, and checkpoints store it as `ema.safetensors`.
        ema: f64 = "0", Fraction, OnOff;
        /// The number of flow hypotheses per image in training, including the mode. Also the number of
        /// motion-capture poses per image for the discriminator.
        num_train_samples: usize = "2", Between(1, 4096), Free;
        /// The number of flow hypotheses per image in validation.
        num_test_samples: usize = "64", Between(1, 65_536), Free;
        /// The standard deviation of the noise on the 6D poses whose likelihood the flow learns.
        smpl_param_noise_ratio: f64 = "0.005", AtLeast(0), Free;
        /// Send the gradients between ranks in bf16.
        reduce_bf16: bool = "false", Any, Free;
        /// Recompute convolutions' outputs in the backward pass instead of storing them, to
        /// save memory.
        checkpoint_activations: bool = "false", Any, Free;
    }
}

impl Train {
    /// The maximum L2 norm of the gradients, from either set of keys; `None` is no clipping.
    pub fn clip_norm(&self) -> Option<f64> {
        if self.grad_clip_val > 0.0 {
            Some(self.grad_clip_val)
        } else {
            self.clip_grad.then_some(self.clip_grad_value)
        }
    }

    pub(super) fn find_violation(&self) -> Violation {
        if self.schedule == Schedule::Step && self.lr_steps.is_empty() {
            Some((
                "TRAIN.SCHEDULE",
                "`step` needs TRAIN.LR_STEPS, a list of steps such as [1000, 2000]",
            ))
        } else if !self.lr_steps.is_sorted_by(|a, b| a < b) {
            Some((
                "TRAIN.LR_STEPS",
                "expected steps in strictly ascending order",
            ))
        } else if self.optimizer == Optimizer::Sgd && self.nesterov && self.momentum == 0.0 {
            Some(("TRAIN.NESTEROV", "needs TRAIN.MOMENTUM above 0"))
        } else if self.min_lr > self.lr {
            Some(("TRAIN.MIN_LR", "expected at most TRAIN.LR"))
        } else {
            None
        }
    }
}
