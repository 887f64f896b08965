//! The gradient's norm, and an update that unscales, clips, steps, averages and casts in one pass.

use std::ops::Range;

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::reduction::{merge_rows, sum_block};
use super::{BLOCK_SIZE, choose_vector_size};
use crate::launcher::{Grid, launch};
use crate::matrix::Argument;
use crate::{Element, Launcher, Matrix};

const BLOCKS_PER_MULTIPROCESSOR: usize = 16;
/// The maximum number of weights in a chunk, which one block of the update processes.
const CHUNK_LEN: usize = 8192;
/// The columns of [`UpdatePlan::chunk_indices`].
const INDEX_COUNT: usize = 4;

/// The vector size, the vector count and the grid for a flat fp32 buffer.
fn plan_launch(launcher: &Launcher, element_count: usize) -> (usize, usize, Grid) {
    let vector_size = choose_vector_size(element_count, Element::F32);
    let vector_count = element_count / vector_size;
    assert!(vector_count < 1 << 31);
    let max_block_count = launcher.multiprocessor_count() * BLOCKS_PER_MULTIPROCESSOR;
    let block_count = vector_count.div_ceil(BLOCK_SIZE).min(max_block_count);
    let grid = Grid::new([block_count, 1], BLOCK_SIZE);
    (vector_size, vector_count, grid)
}

#[cube(launch_unchecked)]
fn sum_gradient_squares<N: Size>(
    gradient: &[Vector<f32, N>],
    partial_sums: &mut [f32],
    vector_count: u32,
    #[define(N)] _vector_size: usize,
) {
    let first = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for index in range_stepped(
        first,
        vector_count as usize,
        (CUBE_COUNT_X * CUBE_DIM_X) as usize,
    ) {
        sum = fma(gradient[index], gradient[index], sum);
    }
    let block_sum = sum_block(sum, BLOCK_SIZE);
    if UNIT_POS_X == 0 {
        let mut total = 0.0f32;
        #[unroll]
        for lane in 0..N::value() {
            total += block_sum.extract(lane);
        }
        partial_sums[CUBE_POS_X as usize] = total;
    }
}

/// The sum of the squares of fp32 `gradient`, as one element.
pub fn sum_squares(launcher: &Launcher, gradient: &Matrix) -> Result<Matrix> {
    let (vector_size, vector_count, grid) = plan_launch(launcher, gradient.element_count());
    let partial_sums = launcher.allocate([grid.block_counts[0], 1], Element::F32);
    launch!(
        launcher, sum_gradient_squares::SumGradientSquares, grid,
        buffers: [
            gradient.bind(gradient.element_count(), Element::F32),
            partial_sums.bind_all(),
        ],
        scalars: [vector_count],
        constants: [vector_size],
    )?;
    merge_rows(launcher, partial_sums)
}

/// An optimizer as PyTorch defines it, with its fp32 state.
pub enum Algorithm {
    /// AdamW.
    AdamW {
        /// The first and the second moment.
        moments: [Matrix; 2],
        /// Their decay rates.
        betas: [f64; 2],
        /// Added to the denominator.
        epsilon: f64,
    },
    /// SGD with momentum.
    Sgd {
        /// The momentum buffer.
        velocity: Matrix,
        /// Its decay rate.
        momentum: f64,
        /// Whether to use Nesterov's form.
        nesterov: bool,
    },
}

/// Consecutive weights that share their hyperparameters.
pub struct Group {
    /// Their indices in each buffer of an [`Update`].
    pub range: Range<usize>,
    /// The factor on the learning rate.
    pub learning_rate_multiplier: f32,
    /// Decoupled with AdamW, and added to the gradient with SGD.
    pub weight_decay: f32,
    /// Whether they use the second of [`Update::divisors`].
    pub is_clipped: bool,
    /// Whether they use the second of [`Update::update_counts`].
    pub is_delayed: bool,
}

/// Parameter groups, cut into chunks and listed in device memory, so that one launch updates all.
pub struct UpdatePlan {
    /// `u32`. For each chunk: its offset and its length, in vectors, followed by
    /// `is_clipped` and `is_delayed`.
    chunk_indices: Matrix,
    /// `f32`. For each chunk: its learning-rate multiplier and its weight decay.
    chunk_factors: Matrix,
    chunk_count: usize,
    vector_size: usize,
    /// The number of weights in all groups.
    element_count: usize,
    /// The minimum length of each buffer.
    min_len: usize,
}

impl UpdatePlan {
    /// `groups` is not empty, and they are disjoint. `upload` copies bytes to the device.
    pub fn new(groups: &[Group], upload: impl Fn(&[u8]) -> Matrix) -> Self {
        let vector_size = (groups.iter())
            .flat_map(|group| [group.range.start, group.range.end])
            .map(|index| choose_vector_size(index, Element::F32))
            .min()
            .expect("an update has a group");
        let (mut indices, mut factors, mut min_len) = (Vec::new(), Vec::new(), 0);
        for group in groups {
            let len = group.range.len();
            min_len = min_len.max(group.range.end);
            for offset in (0..len).step_by(CHUNK_LEN) {
                let row: [usize; INDEX_COUNT] = [
                    (group.range.start + offset) / vector_size,
                    CHUNK_LEN.min(len - offset) / vector_size,
                    group.is_clipped.into(),
                    group.is_delayed.into(),
                ];
                indices.extend(row.map(|value| (value as u32).to_ne_bytes()));
                let row = [group.learning_rate_multiplier, group.weight_decay];
                factors.extend(row.map(f32::to_ne_bytes));
            }
        }
        assert!(min_len / vector_size < 1 << 31);
        Self {
            chunk_indices: upload(indices.as_flattened()),
            chunk_factors: upload(factors.as_flattened()),
            chunk_count: indices.len() / INDEX_COUNT,
            vector_size,
            element_count: groups.iter().map(|group| group.range.len()).sum(),
            min_len,
        }
    }
}

/// The buffers of an update, which must not overlap. Each scalar is one fp32 in device memory, so
/// that a graph can be replayed with other values.
pub struct Update {
    /// The optimizer, whose state is updated in place.
    pub algorithm: Algorithm,
    /// fp32, updated in place.
    pub weights: Matrix,
    /// fp32.
    pub gradient: Matrix,
    /// The fp32 moving average of the weights, updated in place.
    pub ema: Option<Matrix>,
    /// The weights in 16 bits, overwritten.
    pub autocast_weights: Option<Matrix>,
    /// The scheduled rate.
    pub learning_rate: Matrix,
    /// The number of this update, from 1: for the other groups, and for the delayed ones.
    pub update_counts: [Matrix; 2],
    /// The gradient's divisor: for the other groups, and for the clipped ones.
    pub divisors: [Matrix; 2],
    /// 1 to skip the update, else 0.
    pub skip: Matrix,
    /// 1 minus the decay of `ema`.
    pub ema_weight: Matrix,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    is_adamw: bool,
    nesterov: bool,
    has_ema: bool,
    has_autocast_weights: bool,
}

/// With SGD, `first_weight` is the momentum. With AdamW, the two weights are 1 minus the betas.
#[cube(launch_unchecked)]
fn update_weights<F: Float, N: Size>(
    weights: &mut [Vector<f32, N>],
    gradient: &[Vector<f32, N>],
    first_state: &mut [Vector<f32, N>],
    second_state: &mut [Vector<f32, N>],
    ema: &mut [Vector<f32, N>],
    autocast_weights: &mut [Vector<F, N>],
    chunk_indices: &[u32],
    chunk_factors: &[f32],
    learning_rate: &[f32],
    update_count: &[f32],
    delayed_update_count: &[f32],
    unclipped_divisor: &[f32],
    clipped_divisor: &[f32],
    skip: &[f32],
    ema_weight: &[f32],
    first_weight: f32,
    second_weight: f32,
    log_beta1: f32,
    log_beta2: f32,
    epsilon: f32,
    #[comptime] variant: Variant,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let chunk = CUBE_POS_X as usize;
    let row = chunk * INDEX_COUNT;
    let offset = chunk_indices[row] as usize;
    let len = select(skip[0] > 0.0f32, 0usize, chunk_indices[row + 1] as usize);
    let divisor = select(
        chunk_indices[row + 2] > 0u32,
        clipped_divisor[0],
        unclipped_divisor[0],
    );
    let count = select(
        chunk_indices[row + 3] > 0u32,
        delayed_update_count[0],
        update_count[0],
    );
    let rate = learning_rate[0] * chunk_factors[2 * chunk];
    let weight_decay = chunk_factors[2 * chunk + 1];
    let gradient_scale = Vector::<f32, N>::new(1.0f32 / divisor);
    // `expm1` avoids cancellation in the bias corrections, 1 - βᵗ, at small t.
    let step_size = Vector::<f32, N>::new(rate / -(count * log_beta1).exp_m1());
    let unbias = Vector::<f32, N>::new(1.0f32 / (-(count * log_beta2).exp_m1()).sqrt());
    for chunk_index in range_stepped(UNIT_POS_X as usize, len, CUBE_DIM_X as usize) {
        let index = offset + chunk_index;
        let mut weight = weights[index];
        let mut direction = gradient[index] * gradient_scale;
        let mut moment = first_state[index];
        if variant.is_adamw {
            let mut variance = second_state[index];
            moment += (direction - moment) * Vector::new(first_weight);
            variance = variance * Vector::new(1.0f32 - second_weight)
                + direction * direction * Vector::new(second_weight);
            second_state[index] = variance;
            let denominator = fma(variance.sqrt(), unbias, Vector::new(epsilon));
            weight = weight * Vector::new(1.0f32 - rate * weight_decay)
                - step_size * moment / denominator;
        } else {
            direction = fma(weight, Vector::new(weight_decay), direction);
            moment = fma(moment, Vector::new(first_weight), direction);
            if variant.nesterov {
                direction = fma(moment, Vector::new(first_weight), direction);
            } else {
                direction = moment;
            }
            weight -= direction * Vector::new(rate);
        }
        first_state[index] = moment;
        weights[index] = weight;
        if variant.has_ema {
            let average = ema[index];
            ema[index] = fma(weight - average, Vector::new(ema_weight[0]), average);
        }
        if variant.has_autocast_weights {
            autocast_weights[index] = Vector::cast_from(weight);
        }
    }
}

/// Applies `update` to the groups of `plan`, unless [`Update::skip`] is set.
pub fn apply_update(launcher: &Launcher, plan: &UpdatePlan, update: &Update) -> Result<()> {
    let (first_state, second_state, state_weights, betas, epsilon) = match &update.algorithm {
        Algorithm::AdamW {
            moments: [first, second],
            betas,
            epsilon,
        } => (
            first,
            Some(second),
            betas.map(|beta| 1.0 - beta),
            *betas,
            *epsilon,
        ),
        Algorithm::Sgd {
            velocity, momentum, ..
        } => (velocity, None, [*momentum, 0.0], [0.5; 2], 0.0),
    };
    let autocast_weights = update.autocast_weights.as_ref();
    let element = autocast_weights.map_or(Element::F32, Matrix::element);
    let bind_buffer = |matrix: Option<&Matrix>, element: Element| match matrix {
        Some(matrix) => {
            assert!(
                matrix.element_count() >= plan.min_len,
                "a group exceeds its buffer"
            );
            Argument {
                traffic_bytes: plan.element_count * element.size_bytes(),
                ..matrix.bind(matrix.element_count(), element)
            }
        }
        None => Argument::default(),
    };
    let bind_state = |matrix| bind_buffer(matrix, Element::F32).in_place();
    let bind_scalar = |matrix: &Matrix| matrix.bind(1, Element::F32);
    let bind_table = |matrix: &Matrix, column_count: usize| {
        matrix.bind(
            plan.chunk_count * column_count * size_of::<u32>(),
            Element::U8,
        )
    };
    let variant = Variant {
        is_adamw: second_state.is_some(),
        nesterov: matches!(update.algorithm, Algorithm::Sgd { nesterov: true, .. }),
        has_ema: update.ema.is_some(),
        has_autocast_weights: autocast_weights.is_some(),
    };
    launch!(
        launcher, update_weights::UpdateWeights, Grid::new([plan.chunk_count, 1], BLOCK_SIZE),
        buffers: [
            bind_buffer(Some(&update.weights), Element::F32).in_place(),
            bind_buffer(Some(&update.gradient), Element::F32),
            bind_state(Some(first_state)),
            bind_state(second_state),
            bind_state(update.ema.as_ref()),
            bind_buffer(autocast_weights, element),
            bind_table(&plan.chunk_indices, INDEX_COUNT),
            bind_table(&plan.chunk_factors, 2),
            bind_scalar(&update.learning_rate),
            bind_scalar(&update.update_counts[0]),
            bind_scalar(&update.update_counts[1]),
            bind_scalar(&update.divisors[0]),
            bind_scalar(&update.divisors[1]),
            bind_scalar(&update.skip),
            bind_scalar(&update.ema_weight),
        ],
        scalars: [
            state_weights[0] as f32,
            state_weights[1] as f32,
            betas[0].ln() as f32,
            betas[1].ln() as f32,
            epsilon as f32,
        ],
        constants: [variant, element.into(), plan.vector_size],
    )
}
