//! The epilogue of a GEMM or a convolution: bias, activation, residual and cast, and their gradients.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::reduction::{merge_rows, sum_tile_column};
use super::tiling::{Tile, Tiling, UNROLL_COUNT};
use crate::launcher::launch;
use crate::matrix::bind_optional;
use crate::{Element, Launcher, Matrix};

/// The function that is applied after the bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// None.
    Identity,
    /// `max(x, 0)`, which keeps a NaN.
    Relu,
    /// The exact form, `x Φ(x)`.
    Gelu,
}

#[cube]
pub(super) fn apply_relu<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    // CUDA's `max` would turn a NaN into 0.
    select_many(x.less_equal(&zero), zero, x)
}

/// `gradient` where `x`, a ReLU's input or output, is not at most 0.
#[cube]
pub(super) fn mask_by_relu<N: Size>(gradient: Vector<f32, N>, x: Vector<f32, N>) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    select_many(x.less_equal(&zero), zero, gradient)
}

/// The standard normal distribution function and density at `x`.
///
/// This is formula 26.2.17 of Abramowitz and Stegun, whose error is under 7.5e-8. CUDA's `erf` has
/// too many instructions for a kernel to reach the memory's bandwidth.
#[cube]
fn evaluate_normal<N: Size>(x: Vector<f32, N>) -> (Vector<f32, N>, Vector<f32, N>) {
    let one = Vector::<f32, N>::new(1.0f32);
    let density = (x * x * Vector::new(-0.5f32)).exp() * Vector::new(0.398_942_3f32);
    let t = one / fma(x.abs(), Vector::new(0.231_641_9f32), one);
    let mut series = fma(t, Vector::new(1.330_274_5f32), Vector::new(-1.821_256f32));
    series = fma(series, t, Vector::new(1.781_477_9f32));
    series = fma(series, t, Vector::new(-0.356_563_78f32));
    series = fma(series, t, Vector::new(0.319_381_53f32));
    let tail = series * t * density;
    let is_negative = x.less_than(&Vector::new(0.0f32));
    (select_many(is_negative, tail, one - tail), density)
}

#[cube(launch_unchecked)]
fn apply_epilogue<F: Float, G: Float, N: Size>(
    input: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    residual: &[Vector<f32, N>],
    output: &mut [Vector<G, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    #[comptime] activation: Activation,
    #[comptime] has_bias: bool,
    #[comptime] has_residual: bool,
    #[define(F, G)] _elements: [ElemType; 2],
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let mut column_bias = Vector::<f32, N>::new(0.0f32);
    if has_bias {
        column_bias = bias[tile.column];
    }
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let index = tile.get_reversed_index(row, step);
            let mut value = Vector::<f32, N>::cast_from(input[index]) + column_bias;
            if comptime![activation == Activation::Relu] {
                value = apply_relu(value);
            }
            if comptime![activation == Activation::Gelu] {
                let (probability, _) = evaluate_normal(value);
                value *= probability;
            }
            if has_residual {
                value += residual[index];
            }
            output[index] = Vector::cast_from(value);
        }
        row += tile.row_step;
    }
}

/// `activation(input + bias) + residual`, as `output_element`. `bias` and `residual` are fp32.
pub fn forward(
    launcher: &Launcher,
    input: &Matrix,
    bias: Option<&Matrix>,
    activation: Activation,
    residual: Option<&Matrix>,
    output_element: Element,
) -> Result<Matrix> {
    let mut tiling = Tiling::new(launcher, input.dims(), input.element());
    tiling.grid.fast_math = activation == Activation::Gelu;
    let output = launcher.allocate(input.dims(), output_element);
    launch!(
        launcher, apply_epilogue::ApplyEpilogue, tiling.grid,
        buffers: [
            input.bind_all(),
            bind_optional(bias, input.dims()[1], Element::F32),
            bind_optional(residual, input.element_count(), Element::F32),
            output.bind_all(),
        ],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width],
        constants: [
            activation,
            bias.is_some(),
            residual.is_some(),
            [input.element().into(), output_element.into()],
            tiling.vector_size,
        ],
    )?;
    Ok(output)
}

#[cube(launch_unchecked)]
fn backpropagate_epilogue<F: Float, G: Float, N: Size>(
    output_gradient: &[Vector<F, N>],
    saved: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    input_gradient: &mut [Vector<G, N>],
    partial_sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    #[comptime] activation: Activation,
    #[comptime] has_bias: bool,
    #[comptime] writes_gradient: bool,
    #[define(F, G)] _elements: [ElemType; 2],
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut column_bias = zero;
    if has_bias {
        column_bias = bias[tile.column];
    }
    let mut sum = zero;
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let index = tile.get_reversed_index(row, step);
            let mut gradient = Vector::<f32, N>::cast_from(output_gradient[index]);
            if comptime![activation == Activation::Relu] {
                gradient = mask_by_relu(gradient, Vector::cast_from(saved[index]));
            }
            if comptime![activation == Activation::Gelu] {
                let x = Vector::<f32, N>::cast_from(saved[index]) + column_bias;
                let (probability, density) = evaluate_normal(x);
                gradient *= fma(x, density, probability);
            }
            if writes_gradient {
                input_gradient[index] = Vector::cast_from(gradient);
            }
            sum += select(tile.contains(row, step), gradient, zero);
        }
        row += tile.row_step;
    }
    let block_sum = sum_tile_column(sum, &tile);
    if tile.is_leader {
        partial_sums[tile.get_partial_index(0usize, 1usize)] = block_sum;
    }
}

/// The forward values that [`backward`] needs, in the type of the output's gradient.
#[derive(Clone, Copy)]
pub enum SavedActivation<'a> {
    /// There was no activation.
    Identity,
    /// The ReLU's output.
    Relu(&'a Matrix),
    /// The input, and the fp32 bias that was added to it before the GELU.
    Gelu(&'a Matrix, Option<&'a Matrix>),
}

/// Returns the gradient of [`forward`]'s input as `input_element`, unless it is `output_gradient`
/// itself, and the gradient of the bias.
pub fn backward(
    launcher: &Launcher,
    output_gradient: &Matrix,
    saved: SavedActivation,
    input_element: Element,
) -> Result<(Option<Matrix>, Matrix)> {
    let (dims, element) = (output_gradient.dims(), output_gradient.element());
    let (activation, saved, bias) = match saved {
        SavedActivation::Identity => (Activation::Identity, None, None),
        SavedActivation::Relu(output) => (Activation::Relu, Some(output), None),
        SavedActivation::Gelu(input, bias) => (Activation::Gelu, Some(input), bias),
    };
    let mut tiling = Tiling::new(launcher, dims, element);
    tiling.grid.fast_math = activation == Activation::Gelu;
    let input_gradient = (saved.is_some() || element != input_element)
        .then(|| launcher.allocate(dims, input_element));
    let partial_sums = launcher.allocate([tiling.partial_row_count(), dims[1]], Element::F32);
    let element_count = output_gradient.element_count();
    launch!(
        launcher, backpropagate_epilogue::BackpropagateEpilogue, tiling.grid,
        buffers: [
            output_gradient.bind_all(),
            bind_optional(saved, element_count, element),
            bind_optional(bias, dims[1], Element::F32),
            bind_optional(input_gradient.as_ref(), element_count, input_element),
            partial_sums.bind_all(),
        ],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width],
        constants: [
            activation,
            bias.is_some(),
            input_gradient.is_some(),
            [element.into(), input_element.into()],
            tiling.vector_size,
        ],
    )?;
    Ok((input_gradient, merge_rows(launcher, partial_sums)?))
}
