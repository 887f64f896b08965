//! Batch norm, ReLU and dropout over the few fp32 rows of an MLP, in one kernel launch per pass.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::choose_vector_size;
use super::epilogue::{apply_relu, mask_by_relu};
use super::reduction::sum_tile_column;
use super::tiling::{Tile, Tiling};
use crate::launcher::launch;
use crate::matrix::{Argument, bind_optional};
use crate::{Element, Launcher, Matrix};

/// Narrow tiles, since only the columns are divided among blocks.
const MAX_TILE_WIDTH: usize = 4;

/// The inputs of both passes. All are fp32.
pub struct RowBatchNormInputs {
    /// `[rows, features]`
    pub values: Matrix,
    /// `[features]`
    pub gamma: Matrix,
    /// `[features]`
    pub beta: Matrix,
    /// `[rows]`: 1 for the rows included in the statistics, else 0. Masked rows are normalized to 0.
    pub row_mask: Option<Matrix>,
    /// `[rows, features]`: dropout's scaled mask, in a row stride that is a multiple of 8.
    pub dropout: Option<Matrix>,
    /// Whether a ReLU comes before dropout.
    pub has_relu: bool,
    /// Added to the variance.
    pub epsilon: f32,
}

/// The tensors that [`forward`] saves for [`backward`].
pub struct SavedTensors {
    /// `[2, features]`: the mean, then the unbiased variance.
    pub unbiased_moments: Matrix,
    /// `[2]`: the number of unmasked rows; then 1 if it is at least 2, as a variance requires, else 0.
    pub row_count: Matrix,
    /// `[features]`
    pub inverse_std: Matrix,
}

impl RowBatchNormInputs {
    fn build_tiling(&self) -> Tiling {
        let dims = self.values.dims();
        let vector_size = choose_vector_size(dims[1], Element::F32);
        Tiling::with_one_block_row(dims, vector_size, MAX_TILE_WIDTH)
    }

    /// Dropout's scaled mask, and its row stride in vectors.
    fn bind_dropout(&self, tiling: &Tiling) -> (Argument, usize) {
        let Some(dropout) = &self.dropout else {
            return Default::default();
        };
        assert!(dropout.row_stride().is_multiple_of(tiling.vector_size));
        assert_eq!(dropout.dims(), self.values.dims());
        (
            dropout.bind_strided(self.values.element_count(), Element::F32),
            dropout.row_stride() / tiling.vector_size,
        )
    }
}

#[cube]
fn load_row_weight<N: Size>(
    row_mask: &[f32],
    row: usize,
    #[comptime] has_mask: bool,
) -> Vector<f32, N> {
    let mut weight = 1.0f32;
    if has_mask {
        weight = row_mask[row];
    }
    Vector::new(weight)
}

#[cube(launch_unchecked)]
fn apply_row_batch_norm<N: Size>(
    input: &[Vector<f32, N>],
    gamma: &[Vector<f32, N>],
    beta: &[Vector<f32, N>],
    row_mask: &[f32],
    dropout: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    unbiased_moments: &mut [Vector<f32, N>],
    valid_row_count: &mut [f32],
    saved_inverse_std: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    dropout_stride: u32,
    epsilon: f32,
    #[comptime] has_mask: bool,
    #[comptime] has_dropout: bool,
    #[comptime] has_relu: bool,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let one = Vector::<f32, N>::new(1.0f32);
    let mut sum = Vector::<f32, N>::new(0.0f32);
    let mut weight_sum = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(tile.first_row, tile.row_count, tile.height) {
        let weight = load_row_weight::<N>(row_mask, row, has_mask);
        sum += input[tile.get_index(row, 0usize)] * weight;
        weight_sum += weight;
    }
    let mut unmasked_row_count = Vector::<f32, N>::new(f32::cast_from(row_count));
    if has_mask {
        unmasked_row_count = sum_tile_column(weight_sum, &tile);
    }
    let mean = sum_tile_column(sum, &tile) / max(unmasked_row_count, one);

    let mut square_sum = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(tile.first_row, tile.row_count, tile.height) {
        let weight = load_row_weight::<N>(row_mask, row, has_mask);
        let deviation = (input[tile.get_index(row, 0usize)] - mean) * weight;
        square_sum = fma(deviation, deviation, square_sum);
    }
    let squared_deviation_sum = sum_tile_column(square_sum, &tile);
    let inverse_std = (squared_deviation_sum / max(unmasked_row_count, one) + Vector::new(epsilon))
        .inverse_sqrt();
    if tile.is_leader {
        unbiased_moments[tile.column] = mean;
        unbiased_moments[tile.column_count + tile.column] =
            squared_deviation_sum / max(unmasked_row_count - one, one);
        saved_inverse_std[tile.column] = inverse_std;
        if tile.column == 0 {
            valid_row_count[0] = unmasked_row_count.extract(0usize);
            valid_row_count[1] =
                select(unmasked_row_count.extract(0usize) > 1.5f32, 1.0f32, 0.0f32);
        }
    }

    for row in range_stepped(tile.first_row, tile.row_count, tile.height) {
        let index = tile.get_index(row, 0usize);
        let weight = load_row_weight::<N>(row_mask, row, has_mask);
        let normalized = (input[index] - mean) * weight * inverse_std;
        let mut value = fma(normalized, gamma[tile.column], beta[tile.column]);
        if has_relu {
            value = apply_relu(value);
        }
        if has_dropout {
            value *= dropout[row * dropout_stride as usize + tile.column];
        }
        output[index] = value;
    }
}

/// Normalizes by the batch's statistics, then applies the ReLU and dropout.
pub fn forward(launcher: &Launcher, inputs: &RowBatchNormInputs) -> Result<(Matrix, SavedTensors)> {
    let (dims @ [row_count, feature_count], tiling) = (inputs.values.dims(), inputs.build_tiling());
    let allocate_matrix = |dims| launcher.allocate(dims, Element::F32);
    let output = allocate_matrix(dims);
    let saved = SavedTensors {
        unbiased_moments: allocate_matrix([2, feature_count]),
        row_count: allocate_matrix([1, 2]),
        inverse_std: allocate_matrix([1, feature_count]),
    };
    let (dropout, dropout_stride) = inputs.bind_dropout(&tiling);
    launch!(
        launcher, apply_row_batch_norm::ApplyRowBatchNorm, tiling.grid,
        buffers: [
            inputs.values.bind(row_count * feature_count, Element::F32),
            inputs.gamma.bind(feature_count, Element::F32),
            inputs.beta.bind(feature_count, Element::F32),
            bind_optional(inputs.row_mask.as_ref(), row_count, Element::F32),
            dropout,
            output.bind_all(),
            saved.unbiased_moments.bind_all(),
            saved.row_count.bind_all(),
            saved.inverse_std.bind_all(),
        ],
        scalars: [row_count, tiling.column_count, tiling.tile_width, dropout_stride, inputs.epsilon],
        constants: [
            inputs.row_mask.is_some(),
            inputs.dropout.is_some(),
            inputs.has_relu,
            tiling.vector_size,
        ],
    )?;
    Ok((output, saved))
}

#[cube(launch_unchecked)]
fn backpropagate_row_batch_norm<N: Size>(
    output_gradient: &[Vector<f32, N>],
    input: &[Vector<f32, N>],
    gamma: &[Vector<f32, N>],
    beta: &[Vector<f32, N>],
    row_mask: &[f32],
    dropout: &[Vector<f32, N>],
    moments: &[Vector<f32, N>],
    valid_row_count: &[f32],
    saved_inverse_std: &[Vector<f32, N>],
    input_gradient: &mut [Vector<f32, N>],
    gamma_gradient: &mut [Vector<f32, N>],
    beta_gradient: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    dropout_stride: u32,
    #[comptime] has_mask: bool,
    #[comptime] has_dropout: bool,
    #[comptime] has_relu: bool,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let mean = moments[tile.column];
    let inverse_std = saved_inverse_std[tile.column];
    let mut sum = Vector::<f32, N>::new(0.0f32);
    let mut masked_sum = Vector::<f32, N>::new(0.0f32);
    let mut weighted_sum = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(tile.first_row, tile.row_count, tile.height) {
        let index = tile.get_index(row, 0usize);
        let weight = load_row_weight::<N>(row_mask, row, has_mask);
        let normalized = (input[index] - mean) * weight * inverse_std;
        let mut gradient = output_gradient[index];
        if has_dropout {
            gradient *= dropout[row * dropout_stride as usize + tile.column];
        }
        if has_relu {
            gradient = mask_by_relu(
                gradient,
                fma(normalized, gamma[tile.column], beta[tile.column]),
            );
        }
        // The same thread reads it back in the second loop.
        input_gradient[index] = gradient;
        sum += gradient;
        masked_sum += gradient * weight;
        weighted_sum = fma(gradient, normalized, weighted_sum);
    }
    let total = sum_tile_column(sum, &tile);
    let weighted_total = sum_tile_column(weighted_sum, &tile);
    let mut masked_total = total;
    if has_mask {
        masked_total = sum_tile_column(masked_sum, &tile);
    }
    if tile.is_leader {
        gamma_gradient[tile.column] = weighted_total;
        beta_gradient[tile.column] = total;
    }

    let unmasked_row_count = Vector::<f32, N>::new(max(valid_row_count[0], 1.0f32));
    for row in range_stepped(tile.first_row, tile.row_count, tile.height) {
        let index = tile.get_index(row, 0usize);
        let weight = load_row_weight::<N>(row_mask, row, has_mask);
        let normalized = (input[index] - mean) * inverse_std;
        let centered = input_gradient[index]
            - fma(normalized, weighted_total, masked_total) / unmasked_row_count;
        input_gradient[index] = centered * weight * inverse_std * gamma[tile.column];
    }
}

/// The gradients of [`RowBatchNormInputs::values`], gamma and beta.
pub fn backward(
    launcher: &Launcher,
    inputs: &RowBatchNormInputs,
    saved: &SavedTensors,
    output_gradient: &Matrix,
) -> Result<[Matrix; 3]> {
    let (dims @ [row_count, feature_count], tiling) = (inputs.values.dims(), inputs.build_tiling());
    let gradients = [dims, [1, feature_count], [1, feature_count]]
        .map(|dims| launcher.allocate(dims, Element::F32));
    let (dropout, dropout_stride) = inputs.bind_dropout(&tiling);
    launch!(
        launcher, backpropagate_row_batch_norm::BackpropagateRowBatchNorm, tiling.grid,
        buffers: [
            output_gradient.bind(row_count * feature_count, Element::F32),
            inputs.values.bind(row_count * feature_count, Element::F32),
            inputs.gamma.bind(feature_count, Element::F32),
            inputs.beta.bind(feature_count, Element::F32),
            bind_optional(inputs.row_mask.as_ref(), row_count, Element::F32),
            dropout,
            saved.unbiased_moments.bind(2 * feature_count, Element::F32),
            saved.row_count.bind(2, Element::F32),
            saved.inverse_std.bind(feature_count, Element::F32),
            gradients[0].bind_all(),
            gradients[1].bind_all(),
            gradients[2].bind_all(),
        ],
        scalars: [row_count, tiling.column_count, tiling.tile_width, dropout_stride],
        constants: [
            inputs.row_mask.is_some(),
            inputs.dropout.is_some(),
            inputs.has_relu,
            tiling.vector_size,
        ],
    )?;
    Ok(gradients)
}
