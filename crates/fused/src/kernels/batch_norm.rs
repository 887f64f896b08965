//! Batch norm in four passes over an image: statistics; normalization with the residual and the
//! ReLU; the gradient's sums; the input's gradient. Sync-BN exchanges results between them.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::BLOCK_SIZE;
use super::epilogue::apply_relu;
use super::reduction::{merge_rows, sum_partial_rows, sum_tile_column, tile_partial_sums};
use super::tiling::{Tile, Tiling, UNROLL_COUNT};
use crate::launcher::{Grid, launch};
use crate::matrix::{Argument, bind_optional};
use crate::{Element, Launcher, Matrix};

/// The fp32 values of each channel.
pub struct Parameters {
    /// `[2, channels]`: the mean, then the biased variance.
    pub moments: Matrix,
    /// `[channels]`
    pub gamma: Matrix,
    /// `[channels]`
    pub beta: Matrix,
    /// Added to the variance.
    pub epsilon: f32,
}

/// Sums the deviations from the first row and their squares. Without that shift, the variance would
/// suffer cancellation with a large mean.
#[cube(launch_unchecked)]
fn sum_batch_norm_input<F: Float, N: Size>(
    input: &[Vector<F, N>],
    partial_sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let shift = Vector::<f32, N>::cast_from(input[tile.column]);
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut sum = zero;
    let mut square_sum = zero;
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            // The clamped index is that of the first row, whose deviation is 0.
            let value = input[tile.get_reversed_index(row, step)];
            let deviation = Vector::<f32, N>::cast_from(value) - shift;
            sum += deviation;
            square_sum = fma(deviation, deviation, square_sum);
        }
        row += tile.row_step;
    }
    let block_sum = sum_tile_column(sum, &tile);
    let block_square_sum = sum_tile_column(square_sum, &tile);
    if tile.is_leader {
        partial_sums[tile.get_partial_index(0usize, 2usize)] = block_sum;
        partial_sums[tile.get_partial_index(1usize, 2usize)] = block_square_sum;
    }
}

#[cube(launch_unchecked)]
fn finish_batch_norm_moments<F: Float, N: Size>(
    input: &[Vector<F, N>],
    partial_sums: &[Vector<f32, N>],
    moments: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    pixel_count: f32,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let shift = Vector::<f32, N>::cast_from(input[tile.column]);
    let count = Vector::<f32, N>::new(pixel_count);
    let mean = sum_partial_rows(partial_sums, &tile, 0usize, 2usize) / count;
    let mean_square = sum_partial_rows(partial_sums, &tile, 1usize, 2usize) / count;
    if tile.is_leader {
        moments[tile.column] = shift + mean;
        moments[tile.column_count + tile.column] = apply_relu(mean_square - mean * mean);
    }
}

/// The [`Parameters::moments`] of `input`.
pub fn compute_moments(launcher: &Launcher, input: &Matrix) -> Result<Matrix> {
    let (dims @ [pixel_count, channel_count], element) = (input.dims(), input.element());
    let tiling = Tiling::new(launcher, dims, element);
    let partial_row_count = tiling.partial_row_count();
    let partial_sums = launcher.allocate([partial_row_count, 2 * channel_count], Element::F32);
    launch!(
        launcher, sum_batch_norm_input::SumBatchNormInput, tiling.grid,
        buffers: [input.bind_all(), partial_sums.bind_all()],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width],
        constants: [element.into(), tiling.vector_size],
    )?;
    let tiling = tile_partial_sums([partial_row_count, channel_count]);
    let moments = launcher.allocate([2, channel_count], Element::F32);
    let first_row = Argument {
        traffic_bytes: channel_count * element.size_bytes(),
        ..input.bind_all()
    };
    launch!(
        launcher, finish_batch_norm_moments::FinishBatchNormMoments, tiling.grid,
        buffers: [first_row, partial_sums.bind_all(), moments.bind_all()],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width, pixel_count as f32],
        constants: [element.into(), tiling.vector_size],
    )?;
    Ok(moments)
}

#[cube(launch_unchecked)]
fn merge_batch_norm_moments(
    gathered: &[f32],
    moments: &mut [f32],
    rank_count: u32,
    channel_count: u32,
) {
    let channel = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    let channel_count = channel_count as usize;
    if channel < channel_count {
        let row_stride = 2 * channel_count + 1;
        let mut mean = 0.0f32;
        for rank in 0..rank_count as usize {
            let start = rank * row_stride;
            mean += gathered[start + channel] * gathered[start + 2 * channel_count];
        }
        let mut variance = 0.0f32;
        for rank in 0..rank_count as usize {
            let start = rank * row_stride;
            let deviation = gathered[start + channel] - mean;
            let mean_square = gathered[start + channel_count + channel] + deviation * deviation;
            variance += mean_square * gathered[start + 2 * channel_count];
        }
        moments[channel] = mean;
        moments[channel_count + channel] = variance;
    }
}

/// The moments of all ranks' pixels. Each row of `gathered` has one rank's means, its variances and
/// its fraction of the pixels.
pub fn merge_moments(launcher: &Launcher, gathered: &Matrix) -> Result<Matrix> {
    let (rank_count, channel_count) = (gathered.dims()[0], gathered.dims()[1] / 2);
    let moments = launcher.allocate([2, channel_count], Element::F32);
    launch!(
        launcher, merge_batch_norm_moments::MergeBatchNormMoments,
        Grid::new([channel_count.div_ceil(BLOCK_SIZE), 1], BLOCK_SIZE),
        buffers: [
            gathered.bind(rank_count * (2 * channel_count + 1), Element::F32),
            moments.bind_all(),
        ],
        scalars: [rank_count, channel_count],
        constants: [],
    )?;
    Ok(moments)
}

#[cube]
fn load_inverse_std<N: Size>(
    moments: &[Vector<f32, N>],
    tile: &Tile,
    epsilon: f32,
) -> Vector<f32, N> {
    (moments[tile.column_count + tile.column] + Vector::new(epsilon)).inverse_sqrt()
}

/// One bit for each lane of `x`, set where the ReLU passes the gradient.
#[cube]
fn encode_relu_mask<N: Size>(x: Vector<f32, N>) -> u8 {
    let mut bits = 0u32;
    #[unroll]
    for lane in 0..N::value() {
        bits |= select(x.extract(lane) <= 0.0f32, 0u32, comptime![1u32 << lane]);
    }
    u8::cast_from(bits)
}

#[cube]
fn apply_relu_mask<N: Size>(gradient: Vector<f32, N>, mask: u8) -> Vector<f32, N> {
    let bits = u32::cast_from(mask);
    let mut masked = gradient;
    #[unroll]
    for lane in 0..N::value() {
        let is_blocked = bits & comptime![1u32 << lane] == 0;
        masked.insert(lane, select(is_blocked, 0.0f32, gradient.extract(lane)));
    }
    masked
}

#[cube(launch_unchecked)]
fn apply_batch_norm<F: Float, N: Size>(
    input: &[Vector<F, N>],
    residual: &[Vector<F, N>],
    moments: &[Vector<f32, N>],
    gamma: &[Vector<f32, N>],
    beta: &[Vector<f32, N>],
    output: &mut [Vector<F, N>],
    relu_mask: &mut [u8],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    epsilon: f32,
    #[comptime] has_residual: bool,
    #[comptime] has_relu: bool,
    #[comptime] writes_mask: bool,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let mean = moments[tile.column];
    let scale = gamma[tile.column] * load_inverse_std(moments, &tile, epsilon);
    let shift = beta[tile.column];
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let index = tile.get_index(row, step);
            let mut value = fma(
                Vector::<f32, N>::cast_from(input[index]) - mean,
                scale,
                shift,
            );
            if has_residual {
                value += Vector::<f32, N>::cast_from(residual[index]);
            }
            if writes_mask {
                relu_mask[index] = encode_relu_mask(value);
            }
            if has_relu {
                value = apply_relu(value);
            }
            output[index] = Vector::cast_from(value);
        }
        row += tile.row_step;
    }
}

/// Normalizes `input`, adds `residual` and applies the ReLU if `has_relu`. If `saves_mask` too, also
/// returns the ReLU's mask, one bit per element, for the two backward passes.
pub fn forward(
    launcher: &Launcher,
    input: &Matrix,
    parameters: &Parameters,
    residual: Option<&Matrix>,
    has_relu: bool,
    saves_mask: bool,
) -> Result<(Matrix, Option<Matrix>)> {
    let (dims @ [_, channel_count], element) = (input.dims(), input.element());
    let tiling = Tiling::new(launcher, dims, element);
    let output = launcher.allocate(dims, element);
    let relu_mask = (has_relu && saves_mask)
        .then(|| launcher.allocate([tiling.row_count, tiling.column_count], Element::U8));
    launch!(
        launcher, apply_batch_norm::ApplyBatchNorm, tiling.grid,
        buffers: [
            input.bind_all(),
            bind_optional(residual, input.element_count(), element),
            parameters.moments.bind(2 * channel_count, Element::F32),
            parameters.gamma.bind(channel_count, Element::F32),
            parameters.beta.bind(channel_count, Element::F32),
            output.bind_all(),
            bind_relu_mask(relu_mask.as_ref(), &tiling),
        ],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width, parameters.epsilon],
        constants: [
            residual.is_some(),
            has_relu,
            relu_mask.is_some(),
            element.into(),
            tiling.vector_size,
        ],
    )?;
    Ok((output, relu_mask))
}

fn bind_relu_mask(mask: Option<&Matrix>, tiling: &Tiling) -> Argument {
    bind_optional(mask, tiling.row_count * tiling.column_count, Element::U8)
}

#[cube(launch_unchecked)]
fn sum_batch_norm_gradient<F: Float, N: Size>(
    output_gradient: &[Vector<F, N>],
    input: &[Vector<F, N>],
    relu_mask: &[u8],
    moments: &[Vector<f32, N>],
    partial_sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    epsilon: f32,
    #[comptime] has_mask: bool,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let mean = moments[tile.column];
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut sum = zero;
    let mut weighted_sum = zero;
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let index = tile.get_reversed_index(row, step);
            let mut mask = u8::cast_from(select(tile.contains(row, step), 255u32, 0u32));
            if has_mask {
                mask &= relu_mask[index];
            }
            let gradient = apply_relu_mask(Vector::cast_from(output_gradient[index]), mask);
            let deviation = Vector::<f32, N>::cast_from(input[index]) - mean;
            sum += gradient;
            weighted_sum = fma(gradient, deviation, weighted_sum);
        }
        row += tile.row_step;
    }
    let beta_gradient = sum_tile_column(sum, &tile);
    let block_sum = sum_tile_column(weighted_sum, &tile);
    if tile.is_leader {
        partial_sums[tile.get_partial_index(0usize, 2usize)] = beta_gradient;
        partial_sums[tile.get_partial_index(1usize, 2usize)] =
            block_sum * load_inverse_std(moments, &tile, epsilon);
    }
}

/// The gradients of beta and then gamma, in one row.
pub fn compute_parameter_gradients(
    launcher: &Launcher,
    output_gradient: &Matrix,
    input: &Matrix,
    parameters: &Parameters,
    relu_mask: Option<&Matrix>,
) -> Result<Matrix> {
    let (dims @ [_, channel_count], element) = (input.dims(), input.element());
    let tiling = Tiling::new(launcher, dims, element);
    let partial_dims = [tiling.partial_row_count(), 2 * channel_count];
    let partial_sums = launcher.allocate(partial_dims, Element::F32);
    launch!(
        launcher, sum_batch_norm_gradient::SumBatchNormGradient, tiling.grid,
        buffers: [
            output_gradient.bind(input.element_count(), element),
            input.bind_all(),
            bind_relu_mask(relu_mask, &tiling),
            parameters.moments.bind(2 * channel_count, Element::F32),
            partial_sums.bind_all(),
        ],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width, parameters.epsilon],
        constants: [relu_mask.is_some(), element.into(), tiling.vector_size],
    )?;
    merge_rows(launcher, partial_sums)
}

#[cube(launch_unchecked)]
fn backpropagate_batch_norm<F: Float, N: Size>(
    output_gradient: &[Vector<F, N>],
    input: &[Vector<F, N>],
    relu_mask: &[u8],
    moments: &[Vector<f32, N>],
    gamma: &[Vector<f32, N>],
    sums: &[Vector<f32, N>],
    input_gradient: &mut [Vector<F, N>],
    residual_gradient: &mut [Vector<F, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    epsilon: f32,
    inverse_count: f32,
    #[comptime] has_mask: bool,
    #[comptime] writes_residual: bool,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    // The input's gradient is `scale * gradient + slope * input + intercept`.
    let inverse_std = load_inverse_std(moments, &tile, epsilon);
    let scale = gamma[tile.column] * inverse_std;
    let factor = scale * Vector::new(-inverse_count);
    let slope = factor * sums[tile.column_count + tile.column] * inverse_std;
    let intercept = factor * sums[tile.column] - slope * moments[tile.column];
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let index = tile.get_index(row, step);
            let mut gradient = Vector::<f32, N>::cast_from(output_gradient[index]);
            if has_mask {
                gradient = apply_relu_mask(gradient, relu_mask[index]);
            }
            if writes_residual {
                residual_gradient[index] = Vector::cast_from(gradient);
            }
            let correction = fma(Vector::<f32, N>::cast_from(input[index]), slope, intercept);
            input_gradient[index] = Vector::cast_from(fma(gradient, scale, correction));
        }
        row += tile.row_step;
    }
}

/// The gradient of `input`, from `sums`, the parameter gradients over `pixel_count` pixels. If
/// `has_residual` and there is a mask, also returns the residual's gradient, which is otherwise
/// `output_gradient`.
pub fn compute_input_gradient(
    launcher: &Launcher,
    output_gradient: &Matrix,
    input: &Matrix,
    parameters: &Parameters,
    relu_mask: Option<&Matrix>,
    has_residual: bool,
    sums: &Matrix,
    pixel_count: usize,
) -> Result<(Matrix, Option<Matrix>)> {
    let (dims @ [_, channel_count], element) = (input.dims(), input.element());
    let tiling = Tiling::new(launcher, dims, element);
    let input_gradient = launcher.allocate(dims, element);
    let residual_gradient =
        (has_residual && relu_mask.is_some()).then(|| launcher.allocate(dims, element));
    launch!(
        launcher, backpropagate_batch_norm::BackpropagateBatchNorm, tiling.grid,
        buffers: [
            output_gradient.bind(input.element_count(), element),
            input.bind_all(),
            bind_relu_mask(relu_mask, &tiling),
            parameters.moments.bind(2 * channel_count, Element::F32),
            parameters.gamma.bind(channel_count, Element::F32),
            sums.bind(2 * channel_count, Element::F32),
            input_gradient.bind_all(),
            bind_optional(residual_gradient.as_ref(), input.element_count(), element),
        ],
        scalars: [
            tiling.row_count,
            tiling.column_count,
            tiling.tile_width,
            parameters.epsilon,
            (pixel_count as f32).recip(),
        ],
        constants: [
            relu_mask.is_some(),
            residual_gradient.is_some(),
            element.into(),
            tiling.vector_size,
        ],
    )?;
    Ok((input_gradient, residual_gradient))
}
