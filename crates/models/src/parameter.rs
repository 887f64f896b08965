//! The name, shape, offset and initialization of a parameter, and a model's handles.

use std::ops::{Index, IndexMut, Range};

use baton_random::Rng;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, StandardNormal};
use rayon::prelude::*;

use crate::GroupOptions;

/// What updates a parameter during training.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParameterKind {
    /// Updated by the optimizer.
    Trainable,
    /// Updated from batch statistics.
    RunningStats,
    /// Never updated.
    Frozen,
}

/// One flat buffer for each [`ParameterKind`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FlatParameters<T> {
    /// The buffer of [`ParameterKind::Trainable`].
    pub trainable: T,
    /// The buffer of [`ParameterKind::RunningStats`].
    pub running_stats: T,
    /// The buffer of [`ParameterKind::Frozen`].
    pub frozen: T,
}

impl<T> FlatParameters<T> {
    /// Converts each buffer.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> FlatParameters<U> {
        FlatParameters {
            trainable: convert(self.trainable),
            running_stats: convert(self.running_stats),
            frozen: convert(self.frozen),
        }
    }
}

impl<T> Index<ParameterKind> for FlatParameters<T> {
    type Output = T;

    fn index(&self, kind: ParameterKind) -> &T {
        match kind {
            ParameterKind::Trainable => &self.trainable,
            ParameterKind::RunningStats => &self.running_stats,
            ParameterKind::Frozen => &self.frozen,
        }
    }
}

impl<T> IndexMut<ParameterKind> for FlatParameters<T> {
    fn index_mut(&mut self, kind: ParameterKind) -> &mut T {
        match kind {
            ParameterKind::Trainable => &mut self.trainable,
            ParameterKind::RunningStats => &mut self.running_stats,
            ParameterKind::Frozen => &mut self.frozen,
        }
    }
}

/// A parameter's initialization.
#[derive(Debug, Clone, PartialEq)]
pub enum Init {
    /// This value in every element.
    Constant(f32),
    /// Normal with mean 0 and this standard deviation.
    Normal(f32),
    /// Uniform in `-bound..bound`.
    Uniform(f32),
    /// These values, in row-major order.
    Values(Vec<f32>),
}

impl Init {
    /// Xavier (Glorot) uniform initialization, scaled by `gain`.
    pub fn xavier_uniform(fan_in: usize, fan_out: usize, gain: f32) -> Self {
        Self::Uniform(gain * (6.0 / (fan_in + fan_out) as f32).sqrt())
    }
}

/// A declared parameter. Rank 4 means a convolution weight, stored as `[out, height, width, in]`.
#[derive(Debug, Clone)]
pub struct ParameterInfo {
    /// Its key in a PyTorch state dict.
    pub name: String,
    /// Its shape in the buffer.
    pub dims: Vec<usize>,
    /// Which buffer holds it.
    pub kind: ParameterKind,
    /// Its element range in that buffer.
    pub range: Range<usize>,
    /// Whether inference can run without it, as without a discriminator.
    pub is_training_only: bool,
    /// In a backbone, its layer's distance from the head: 1 for the last block, and the most for the stem.
    pub backbone_depth: Option<usize>,
    pub(crate) group_options: GroupOptions,
    pub(crate) init: Init,
}

impl ParameterInfo {
    /// Its initial values, which depend only on `seed` and its name.
    pub fn create_initial_values(&self, seed: u64) -> Vec<f32> {
        let mut values = vec![0.0; self.range.len()];
        self.initialize_values(seed, &mut values);
        values
    }

    pub(crate) fn initialize_values(&self, seed: u64, values: &mut [f32]) {
        let mut fill_blocks = |fill: &(dyn Fn(Rng, &mut [f32]) + Sync)| {
            let blocks = values.par_chunks_mut(1 << 14).zip(0..u32::MAX);
            blocks.for_each(|(values, block)| {
                fill(Rng::new(seed, &self.name, block.into(), 0), values)
            });
        };
        match self.init {
            // `Rng::normal` is five times slower, and would dominate the startup time.
            Init::Normal(std) => fill_blocks(&|mut rng, values| {
                let mut rng = Xoshiro256PlusPlus::seed_from_u64(rng.next_u64());
                values.fill_with(|| Distribution::<f32>::sample(&StandardNormal, &mut rng) * std);
            }),
            Init::Uniform(bound) => {
                fill_blocks(&|mut rng, values| values.fill_with(|| rng.range(-bound, bound)))
            }
            Init::Constant(value) => values.fill(value),
            Init::Values(ref initial_values) => values.copy_from_slice(initial_values),
        }
    }
}

/// A handle to a parameter, for [`Pass::get_parameter`](crate::Pass::get_parameter).
#[derive(Debug, Clone, Copy)]
pub struct Param<const D: usize> {
    pub(crate) kind: ParameterKind,
    pub(crate) offset: usize,
    pub(crate) dims: [usize; D],
    pub(crate) is_in_backbone: bool,
}

impl<const D: usize> Param<D> {
    /// The slice `range` of the first axis. The slices that one pass uses must not overlap.
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.dims[0]);
        let mut dims = self.dims;
        dims[0] = range.len();
        Self {
            offset: self.offset + range.start * dims[1..].iter().product::<usize>(),
            dims,
            ..self
        }
    }

    /// Its values in the host `buffers`.
    pub fn get_values_mut(self, buffers: &mut FlatParameters<Vec<f32>>) -> &mut [f32] {
        &mut buffers[self.kind][self.offset..][..self.dims.iter().product()]
    }
}

/// A handle to per-sample random numbers, for [`Pass::noise`](crate::Pass::noise).
#[derive(Debug, Clone, Copy)]
pub struct Noise {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// A handle to one branch's stochastic depth, for
/// [`Pass::get_drop_path_mask`](crate::Pass::get_drop_path_mask).
#[derive(Debug, Clone, Copy)]
pub struct DropPath {
    pub(crate) index: usize,
}
