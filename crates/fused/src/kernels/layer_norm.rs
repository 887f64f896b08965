//! The passes between two branches of a transformer. Forward, one kernel adds a branch's output to the
//! fp32 residual stream and normalizes the sum for the next branch. Backward, one kernel does the reverse.
//!
//! With stochastic depth, a branch has rows only for the samples that it keeps. Each such sample has a
//! *slot*, its index within the branch. The kernels gather and scatter by those slots.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::reduction::{merge_rows, sum_block};
use super::{WARP_SIZE, choose_vector_size};
use crate::launcher::{Grid, launch};
use crate::matrix::{Argument, bind_optional};
use crate::{Element, Launcher, Matrix};

const MAX_BLOCK_SIZE: usize = 512;
/// The backward pass's threads per multiprocessor. More blocks would write more partial sums.
const BACKWARD_THREAD_COUNT: usize = 1280;

/// The samples that a branch computes. Both matrices are fp32.
#[derive(Clone)]
pub struct SampleSlots {
    /// `[samples]`: each sample's slot, or -1. Each slot must belong to exactly one sample.
    pub slots: Matrix,
    /// `[slots]`: the factor of each slot's output.
    pub scales: Matrix,
}

/// The layer norm, and the samples of the branch that it feeds.
pub struct LayerNormParameters {
    /// fp32 `[width]`
    pub gamma: Matrix,
    /// fp32 `[width]`
    pub beta: Matrix,
    /// Added to the variance.
    pub epsilon: f32,
    /// The type of the normalized rows.
    pub element: Element,
    /// `None` if the next branch computes all samples.
    pub samples: Option<SampleSlots>,
}

/// The branch that ends before the norm.
#[derive(Clone)]
pub struct Branch {
    /// The type of its output.
    pub element: Element,
    /// fp32 `[width]`, not yet added to its output.
    pub bias: Option<Matrix>,
    /// fp32 `[width]`: the factor of each column, after the bias.
    pub layer_scale: Option<Matrix>,
    /// `None` if it computes all samples.
    pub samples: Option<SampleSlots>,
}

/// The tensors that [`forward`] saves for [`backward`].
pub struct SavedTensors {
    /// The stream with the branch added.
    pub stream: Matrix,
    /// `[rows, 2]`: the mean and the inverse standard deviation of each row that was normalized.
    statistics: Matrix,
    /// The branch's output, if it has a layer scale, whose gradient needs it.
    branch_output: Option<Matrix>,
}

/// The compile-time shape of both kernels. A block takes one row at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    block_size: usize,
    vectors_per_thread: usize,
    has_branch: bool,
    has_bias: bool,
    has_layer_scale: bool,
    has_branch_slots: bool,
    has_norm_slots: bool,
}

/// The sizes that both kernels derive from their arguments.
struct KernelSizes {
    variant: Variant,
    vector_size: usize,
    column_count: usize,
    sample_count: usize,
    rows_per_sample: usize,
    branch_dims: [usize; 2],
    norm_dims: [usize; 2],
}

impl KernelSizes {
    fn new(stream: &Matrix, branch: Option<&Branch>, norm: &LayerNormParameters) -> Self {
        let [row_count, width] = stream.dims();
        let vector_size = choose_vector_size(width, Element::F32);
        let column_count = width / vector_size;
        assert!(row_count * column_count < 1 << 31);
        let vectors_per_thread = column_count.div_ceil(MAX_BLOCK_SIZE);
        let thread_count = column_count.div_ceil(vectors_per_thread);
        let branch_samples = branch.and_then(|branch| branch.samples.as_ref());
        let any_samples = branch_samples.or(norm.samples.as_ref());
        let sample_count = any_samples.map_or(1, |samples| samples.slots.element_count());
        assert!(row_count.is_multiple_of(sample_count));
        let rows_per_sample = row_count / sample_count;
        let compute_dims = |samples: Option<&SampleSlots>| {
            let slot_count = samples.map_or(sample_count, |each| each.scales.element_count());
            [slot_count * rows_per_sample, width]
        };
        Self {
            variant: Variant {
                block_size: thread_count.next_multiple_of(WARP_SIZE),
                vectors_per_thread,
                has_branch: branch.is_some(),
                has_bias: branch.is_some_and(|branch| branch.bias.is_some()),
                has_layer_scale: branch.is_some_and(|branch| branch.layer_scale.is_some()),
                has_branch_slots: branch_samples.is_some(),
                has_norm_slots: norm.samples.is_some(),
            },
            vector_size,
            column_count,
            sample_count,
            rows_per_sample,
            branch_dims: compute_dims(branch_samples),
            norm_dims: compute_dims(norm.samples.as_ref()),
        }
    }

    /// The slots and the scales.
    fn bind_samples(&self, samples: Option<&SampleSlots>) -> [Argument; 2] {
        samples.map_or_else(Default::default, |SampleSlots { slots, scales }| {
            [
                slots.bind(self.sample_count, Element::F32),
                scales.bind(scales.element_count(), Element::F32),
            ]
        })
    }
}

/// The bias and the layer scale of `branch`.
fn bind_branch_vectors(branch: Option<&Branch>, width: usize) -> [Argument; 2] {
    branch.map_or_else(Default::default, |branch| {
        [&branch.bias, &branch.layer_scale]
            .map(|vector| bind_optional(vector.as_ref(), width, Element::F32))
    })
}

/// Where a row of the stream is in a branch.
#[derive(CubeType)]
struct BranchRow {
    is_kept: bool,
    slot: usize,
    row: usize,
}

#[cube]
fn locate_row(
    slots: &[f32],
    row: usize,
    rows_per_sample: u32,
    #[comptime] has_slots: bool,
) -> BranchRow {
    let rows_per_sample = rows_per_sample as usize;
    let mut slot = 0.0f32;
    if has_slots {
        slot = slots[row / rows_per_sample];
    }
    let index = usize::cast_from(max(slot, 0.0f32));
    // Without slots, the entire batch is one sample.
    let mut branch_row = row;
    if has_slots {
        branch_row = index * rows_per_sample + row % rows_per_sample;
    }
    BranchRow {
        is_kept: slot >= 0.0f32,
        slot: index,
        row: branch_row,
    }
}

#[cube]
fn sum_lanes<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = vector.extract(0usize);
    #[unroll]
    for lane in 1..N::value() {
        sum += vector.extract(lane);
    }
    sum
}

/// The means of two rows, of which each thread has some vectors' sums. All threads enter.
#[cube]
fn average_rows<N: Size>(
    first: Vector<f32, N>,
    second: Vector<f32, N>,
    column_count: usize,
    #[comptime] block_size: usize,
) -> (f32, f32) {
    let mut pair = Vector::<f32, Const<2>>::new(sum_lanes(first));
    pair.insert(1usize, sum_lanes(second));
    let means =
        sum_block(pair, block_size) / Vector::new(f32::cast_from(column_count * N::value()));
    (means.extract(0usize), means.extract(1usize))
}

#[cube(launch_unchecked)]
fn apply_layer_norm<F: Float, G: Float, N: Size>(
    stream: &[Vector<f32, N>],
    branch: &[Vector<F, N>],
    branch_bias: &[Vector<f32, N>],
    layer_scale: &[Vector<f32, N>],
    branch_slots: &[f32],
    branch_scales: &[f32],
    gamma: &[Vector<f32, N>],
    beta: &[Vector<f32, N>],
    norm_slots: &[f32],
    new_stream: &mut [Vector<f32, N>],
    normalized: &mut [Vector<G, N>],
    statistics: &mut [f32],
    row_count: u32,
    column_count: u32,
    rows_per_sample: u32,
    epsilon: f32,
    #[comptime] variant: Variant,
    #[define(F, G)] _elements: [ElemType; 2],
    #[define(N)] _vector_size: usize,
) {
    let column_count = column_count as usize;
    // The previous kernel left the last rows in the L2 cache.
    let row = (row_count - 1 - CUBE_POS_X) as usize;
    let source = locate_row(branch_slots, row, rows_per_sample, variant.has_branch_slots);
    let target = locate_row(norm_slots, row, rows_per_sample, variant.has_norm_slots);
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut values = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
    let mut sum = zero;
    #[unroll]
    for part in 0..variant.vectors_per_thread {
        let column = part * variant.block_size + UNIT_POS_X as usize;
        let mut value = zero;
        if column < column_count {
            value = stream[row * column_count + column];
            if variant.has_branch {
                if source.is_kept {
                    let mut addend =
                        Vector::<f32, N>::cast_from(branch[source.row * column_count + column]);
                    if variant.has_bias {
                        addend += branch_bias[column];
                    }
                    if variant.has_layer_scale {
                        addend *= layer_scale[column];
                    }
                    if variant.has_branch_slots {
                        addend *= Vector::new(branch_scales[source.slot]);
                    }
                    value += addend;
                }
                new_stream[row * column_count + column] = value;
            }
        }
        values[part] = value;
        sum += value;
    }

    if target.is_kept {
        let (mean, _) = average_rows(sum, zero, column_count, variant.block_size);
        let mut square_sum = zero;
        #[unroll]
        for part in 0..variant.vectors_per_thread {
            if part * variant.block_size + (UNIT_POS_X as usize) < column_count {
                let deviation = values[part] - Vector::new(mean);
                square_sum = fma(deviation, deviation, square_sum);
            }
        }
        let (variance, _) = average_rows(square_sum, zero, column_count, variant.block_size);
        let inverse_std = (variance + epsilon).inverse_sqrt();
        if UNIT_POS_X == 0 {
            statistics[2 * row] = mean;
            statistics[2 * row + 1] = inverse_std;
        }
        #[unroll]
        for part in 0..variant.vectors_per_thread {
            let column = part * variant.block_size + UNIT_POS_X as usize;
            if column < column_count {
                let standardized = (values[part] - Vector::new(mean)) * Vector::new(inverse_std);
                normalized[target.row * column_count + column] =
                    Vector::cast_from(fma(standardized, gamma[column], beta[column]));
            }
        }
    }
}

/// Adds a branch's output to `stream`, if there is one, and returns the normalized rows of the sum.
pub fn forward(
    launcher: &Launcher,
    stream: &Matrix,
    branch: Option<(&Branch, &Matrix)>,
    norm: &LayerNormParameters,
) -> Result<(Matrix, SavedTensors)> {
    let ((branch, branch_output), dims @ [row_count, width]) = (branch.unzip(), stream.dims());
    let sizes = KernelSizes::new(stream, branch, norm);
    let branch_element = branch.map_or(Element::F32, |branch| branch.element);
    let [bias, layer_scale] = bind_branch_vectors(branch, width);
    let new_stream = branch.map(|_| launcher.allocate(dims, Element::F32));
    let normalized = launcher.allocate(sizes.norm_dims, norm.element);
    let statistics = launcher.allocate([row_count, 2], Element::F32);
    let [branch_slots, branch_scales] =
        sizes.bind_samples(branch.and_then(|branch| branch.samples.as_ref()));
    launch!(
        launcher, apply_layer_norm::ApplyLayerNorm,
        Grid::new([row_count, 1], sizes.variant.block_size),
        buffers: [
            stream.bind(row_count * width, Element::F32),
            bind_optional(branch_output, sizes.branch_dims[0] * width, branch_element),
            bias,
            layer_scale,
            branch_slots,
            branch_scales,
            norm.gamma.bind(width, Element::F32),
            norm.beta.bind(width, Element::F32),
            sizes.bind_samples(norm.samples.as_ref())[0],
            bind_optional(new_stream.as_ref(), row_count * width, Element::F32),
            normalized.bind_all(),
            statistics.bind_all(),
        ],
        scalars: [row_count, sizes.column_count, sizes.rows_per_sample, norm.epsilon],
        constants: [
            sizes.variant,
            [branch_element.into(), norm.element.into()],
            sizes.vector_size,
        ],
    )?;
    let saved = SavedTensors {
        stream: new_stream.unwrap_or_else(|| stream.clone()),
        statistics,
        branch_output: (branch_output.filter(|_| sizes.variant.has_layer_scale)).cloned(),
    };
    Ok((normalized, saved))
}

#[cube(launch_unchecked)]
fn backpropagate_layer_norm<F: Float, G: Float, N: Size>(
    normalized_gradient: &[Vector<G, N>],
    stream: &[Vector<f32, N>],
    statistics: &[f32],
    gamma: &[Vector<f32, N>],
    norm_slots: &[f32],
    branch_output: &[Vector<F, N>],
    branch_bias: &[Vector<f32, N>],
    layer_scale: &[Vector<f32, N>],
    branch_slots: &[f32],
    branch_scales: &[f32],
    stream_gradient: &mut [Vector<f32, N>],
    branch_gradient: &mut [Vector<F, N>],
    partial_sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    rows_per_sample: u32,
    #[comptime] variant: Variant,
    #[comptime] accumulates: bool,
    #[comptime] sum_count: usize,
    #[define(F, G)] _elements: [ElemType; 2],
    #[define(N)] _vector_size: usize,
) {
    let column_count = column_count as usize;
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut gamma_sums = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
    let mut beta_sums = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
    let mut bias_sums = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
    let mut layer_scale_sums = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
    #[unroll]
    for part in 0..variant.vectors_per_thread {
        gamma_sums[part] = zero;
        beta_sums[part] = zero;
        bias_sums[part] = zero;
        if variant.has_layer_scale {
            layer_scale_sums[part] = zero;
        }
    }

    for row in range_stepped(
        CUBE_POS_X as usize,
        row_count as usize,
        CUBE_COUNT_X as usize,
    ) {
        let source = locate_row(norm_slots, row, rows_per_sample, variant.has_norm_slots);
        let target = locate_row(branch_slots, row, rows_per_sample, variant.has_branch_slots);
        let mut gradients = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
        #[unroll]
        for part in 0..variant.vectors_per_thread {
            let column = part * variant.block_size + UNIT_POS_X as usize;
            gradients[part] = zero;
            if accumulates {
                if column < column_count && (source.is_kept || target.is_kept) {
                    gradients[part] = stream_gradient[row * column_count + column];
                }
            }
        }

        if source.is_kept {
            let mean = Vector::<f32, N>::new(statistics[2 * row]);
            let inverse_std = Vector::<f32, N>::new(statistics[2 * row + 1]);
            let mut standardized_parts = Array::<Vector<f32, N>>::new(variant.vectors_per_thread);
            let mut sum = zero;
            let mut weighted_sum = zero;
            #[unroll]
            for part in 0..variant.vectors_per_thread {
                let column = part * variant.block_size + UNIT_POS_X as usize;
                standardized_parts[part] = zero;
                if column < column_count {
                    let index = source.row * column_count + column;
                    let gradient = Vector::<f32, N>::cast_from(normalized_gradient[index]);
                    let standardized = (stream[row * column_count + column] - mean) * inverse_std;
                    let scaled = gradient * gamma[column];
                    gamma_sums[part] = fma(gradient, standardized, gamma_sums[part]);
                    beta_sums[part] += gradient;
                    sum += scaled;
                    weighted_sum = fma(scaled, standardized, weighted_sum);
                    gradients[part] = fma(scaled, inverse_std, gradients[part]);
                    standardized_parts[part] = standardized;
                }
            }
            let (gradient_mean, weighted_mean) =
                average_rows(sum, weighted_sum, column_count, variant.block_size);
            #[unroll]
            for part in 0..variant.vectors_per_thread {
                let projection = fma(
                    standardized_parts[part],
                    Vector::new(weighted_mean),
                    Vector::new(gradient_mean),
                );
                gradients[part] -= projection * inverse_std;
            }
        }

        #[unroll]
        for part in 0..variant.vectors_per_thread {
            let column = part * variant.block_size + UNIT_POS_X as usize;
            if column < column_count {
                if source.is_kept || comptime![!accumulates] {
                    stream_gradient[row * column_count + column] = gradients[part];
                }
                if variant.has_branch {
                    if target.is_kept {
                        let mut gradient = gradients[part];
                        if variant.has_branch_slots {
                            gradient *= Vector::new(branch_scales[target.slot]);
                        }
                        let index = target.row * column_count + column;
                        if variant.has_layer_scale {
                            let mut output = Vector::<f32, N>::cast_from(branch_output[index]);
                            if variant.has_bias {
                                output += branch_bias[column];
                            }
                            layer_scale_sums[part] = fma(gradient, output, layer_scale_sums[part]);
                            gradient *= layer_scale[column];
                        }
                        branch_gradient[index] = Vector::cast_from(gradient);
                        bias_sums[part] += gradient;
                    }
                }
            }
        }
    }

    #[unroll]
    for part in 0..variant.vectors_per_thread {
        let column = part * variant.block_size + UNIT_POS_X as usize;
        if column < column_count {
            let index = CUBE_POS_X as usize * sum_count * column_count + column;
            partial_sums[index] = gamma_sums[part];
            partial_sums[index + column_count] = beta_sums[part];
            partial_sums[index + 2 * column_count] = bias_sums[part];
            if variant.has_layer_scale {
                partial_sums[index + 3 * column_count] = layer_scale_sums[part];
            }
        }
    }
}

/// The results of [`backward`].
pub struct Gradients {
    /// That of the stream, which is the same before and after the addition.
    pub stream: Matrix,
    /// That of the branch's output, if there is a branch.
    pub branch: Option<Matrix>,
    /// One row: the gradients of gamma, of beta, of the branch's bias and, if it has one, of its
    /// layer scale.
    pub parameters: Matrix,
}

/// The backward pass of [`forward`].
/// `accumulated_gradient`, the stream's gradient from later layers, is updated in place.
pub fn backward(
    launcher: &Launcher,
    normalized_gradient: &Matrix,
    accumulated_gradient: Option<Matrix>,
    SavedTensors {
        stream,
        statistics,
        branch_output,
    }: &SavedTensors,
    branch: Option<&Branch>,
    norm: &LayerNormParameters,
) -> Result<Gradients> {
    let (sizes, dims @ [row_count, width]) =
        (KernelSizes::new(stream, branch, norm), stream.dims());
    let block_size = sizes.variant.block_size;
    let block_count = launcher.multiprocessor_count() * (BACKWARD_THREAD_COUNT / block_size).min(8);
    let block_count = block_count.min(row_count);
    let branch_element = branch.map_or(Element::F32, |branch| branch.element);
    let accumulates = accumulated_gradient.is_some();
    let stream_gradient =
        accumulated_gradient.unwrap_or_else(|| launcher.allocate(dims, Element::F32));
    let branch_gradient = branch.map(|_| launcher.allocate(sizes.branch_dims, branch_element));
    let sum_count = 3 + usize::from(sizes.variant.has_layer_scale);
    let partial_sums = launcher.allocate([block_count, sum_count * width], Element::F32);
    let [bias, layer_scale] = bind_branch_vectors(branch, width);
    let [branch_slots, branch_scales] =
        sizes.bind_samples(branch.and_then(|branch| branch.samples.as_ref()));
    // Only the rows of the norm's samples are read from the stream and written to its gradient.
    let kept_bytes = sizes.norm_dims[0] * width * size_of::<f32>();
    let mut stream_argument = stream.bind(row_count * width, Element::F32);
    let mut gradient_argument = stream_gradient.bind(row_count * width, Element::F32);
    stream_argument.traffic_bytes = kept_bytes;
    gradient_argument.traffic_bytes += if accumulates { kept_bytes } else { 0 };
    launch!(
        launcher, backpropagate_layer_norm::BackpropagateLayerNorm,
        Grid::new([block_count, 1], block_size),
        buffers: [
            normalized_gradient.bind(sizes.norm_dims[0] * width, normalized_gradient.element()),
            stream_argument,
            statistics.bind(2 * row_count, Element::F32),
            norm.gamma.bind(width, Element::F32),
            sizes.bind_samples(norm.samples.as_ref())[0],
            bind_optional(branch_output.as_ref(), sizes.branch_dims[0] * width, branch_element),
            bias,
            layer_scale,
            branch_slots,
            branch_scales,
            gradient_argument,
            bind_optional(branch_gradient.as_ref(), sizes.branch_dims[0] * width, branch_element),
            partial_sums.bind_all(),
        ],
        scalars: [row_count, sizes.column_count, sizes.rows_per_sample],
        constants: [
            sizes.variant,
            accumulates,
            sum_count,
            [branch_element.into(), normalized_gradient.element().into()],
            sizes.vector_size,
        ],
    )?;
    Ok(Gradients {
        stream: stream_gradient,
        branch: branch_gradient,
        parameters: merge_rows(launcher, partial_sums)?,
    })
}
