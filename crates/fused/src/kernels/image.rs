//! Standardization of 8-bit pixels, and max pooling.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::{BLOCK_SIZE, choose_vector_size};
use crate::launcher::{Grid, launch};
use crate::{Element, Launcher, Matrix};

/// One thread for each of `vector_count` vectors.
fn build_grid(vector_count: usize) -> Grid {
    Grid::new([vector_count.div_ceil(BLOCK_SIZE), 1], BLOCK_SIZE)
}

#[cube(launch_unchecked)]
fn standardize_pixels<F: Float, N: Size>(
    pixels: &[Vector<u8, N>],
    output: &mut [Vector<F, N>],
    vector_count: u32,
    red_scale: f32,
    green_scale: f32,
    blue_scale: f32,
    red_shift: f32,
    green_shift: f32,
    blue_shift: f32,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let index = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    if index < vector_count as usize {
        let mut values = Vector::<f32, N>::cast_from(pixels[index]);
        #[unroll]
        for lane in 0..N::value() {
            let channel = (index % 3 * N::value() + lane) % 3;
            let scale = select(
                channel == 0,
                red_scale,
                select(channel == 1, green_scale, blue_scale),
            );
            let shift = select(
                channel == 0,
                red_shift,
                select(channel == 1, green_shift, blue_shift),
            );
            let value = fma(values.extract(lane), scale, shift);
            values.insert(lane, value);
        }
        output[index] = Vector::cast_from(values);
    }
}

/// `pixels * scale + shift` as `element`, for RGB bytes of dims `[pixels, 3]`.
pub fn standardize(
    launcher: &Launcher,
    pixels: &Matrix,
    scale: [f32; 3],
    shift: [f32; 3],
    element: Element,
) -> Result<Matrix> {
    let element_count = 3 * pixels.dims()[0];
    let vector_size = choose_vector_size(element_count, element);
    let (vector_count, output) = (
        element_count / vector_size,
        launcher.allocate(pixels.dims(), element),
    );
    launch!(
        launcher, standardize_pixels::StandardizePixels, build_grid(vector_count),
        buffers: [pixels.bind(element_count, Element::U8), output.bind_all()],
        scalars: [vector_count, scale[0], scale[1], scale[2], shift[0], shift[1], shift[2]],
        constants: [element.into(), vector_size],
    )?;
    Ok(output)
}

/// A square pooling window of at most 16 pixels a side.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PoolWindow {
    /// Its height and width.
    pub size: usize,
    /// The pixels between two positions.
    pub stride: usize,
    /// The pixels added on each side.
    pub padding: usize,
}

impl PoolWindow {
    /// The output dims for an input of `[batch, height, width, channels]`.
    pub fn compute_output_dims(&self, [batch, height, width, channels]: [usize; 4]) -> [usize; 4] {
        assert!(self.size <= 16, "a position in the window is one byte");
        let compute_output_size =
            |side: usize| (side + 2 * self.padding - self.size) / self.stride + 1;
        [
            batch,
            compute_output_size(height),
            compute_output_size(width),
            channels,
        ]
    }
}

/// The coordinates of a vector in an image.
#[derive(CubeType)]
struct Position {
    sample: usize,
    y: usize,
    x: usize,
    column: usize,
}

#[cube]
fn locate_vector(index: usize, height: u32, width: u32, column_count: u32) -> Position {
    let pixel = index / column_count as usize;
    let line = pixel / width as usize;
    Position {
        sample: line / height as usize,
        y: line % height as usize,
        x: pixel % width as usize,
        column: index % column_count as usize,
    }
}

#[cube(launch_unchecked)]
fn apply_max_pool<F: Float, N: Size>(
    input: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    indices: &mut [Vector<u8, N>],
    vector_count: u32,
    column_count: u32,
    height: u32,
    width: u32,
    output_height: u32,
    output_width: u32,
    #[comptime] window: PoolWindow,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let index = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    if index < vector_count as usize {
        let position = locate_vector(index, output_height, output_width, column_count);
        let top = position.y * window.stride;
        let left = position.x * window.stride;
        let mut maximum = Vector::<f32, N>::new(0.0f32);
        let mut argmax = Vector::<u32, N>::new(0u32);
        #[unroll]
        for tap in 0..comptime![window.size * window.size] {
            // A tap in the padding is moved to the nearest pixel, which cannot change the maximum.
            let padded_y = max(top + comptime![tap / window.size], window.padding);
            let padded_x = max(left + comptime![tap % window.size], window.padding);
            let y = min(padded_y - window.padding, height as usize - 1);
            let x = min(padded_x - window.padding, width as usize - 1);
            let pixel = (position.sample * height as usize + y) * width as usize + x;
            let value =
                Vector::<f32, N>::cast_from(input[pixel * column_count as usize + position.column]);
            let offset = (y + window.padding - top) * window.size + x + window.padding - left;
            if comptime![tap == 0] {
                maximum = value;
                argmax = Vector::new(offset as u32);
            } else {
                // As in PyTorch, the first maximum wins, and a NaN takes precedence over every number.
                let is_greater = value.greater_than(&maximum).or(value.not_equal(&value));
                maximum = select_many(is_greater, value, maximum);
                argmax = select_many(is_greater, Vector::new(offset as u32), argmax);
            }
        }
        output[index] = Vector::cast_from(maximum);
        indices[index] = Vector::cast_from(argmax);
    }
}

/// Pools `input`, an image of `dims`. Also returns each maximum's position in its window.
pub fn max_pool(
    launcher: &Launcher,
    input: &Matrix,
    dims @ [_, height, width, channel_count]: [usize; 4],
    window: PoolWindow,
) -> Result<(Matrix, Matrix)> {
    let [batch, output_height, output_width, _] = window.compute_output_dims(dims);
    let (element, pixel_count) = (input.element(), batch * output_height * output_width);
    let vector_size = choose_vector_size(channel_count, element);
    let column_count = channel_count / vector_size;
    assert!(input.element_count() / vector_size < 1 << 32);
    let [output, indices] = [element, Element::U8]
        .map(|element| launcher.allocate([pixel_count, channel_count], element));
    launch!(
        launcher, apply_max_pool::ApplyMaxPool, build_grid(pixel_count * column_count),
        buffers: [
            input.bind(dims.iter().product(), element),
            output.bind_all(),
            indices.bind_all(),
        ],
        scalars: [
            pixel_count * column_count, column_count, height, width, output_height, output_width,
        ],
        constants: [window, element.into(), vector_size],
    )?;
    Ok((output, indices))
}

#[cube(launch_unchecked)]
fn backpropagate_max_pool<F: Float, N: Size>(
    output_gradient: &[Vector<F, N>],
    indices: &[Vector<u8, N>],
    input_gradient: &mut [Vector<F, N>],
    vector_count: u32,
    column_count: u32,
    height: u32,
    width: u32,
    output_height: u32,
    output_width: u32,
    #[comptime] window: PoolWindow,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let index = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    if index < vector_count as usize {
        let position = locate_vector(index, height, width, column_count);
        let padded_y = position.y + window.padding;
        let padded_x = position.x + window.padding;
        let zero = Vector::<f32, N>::new(0.0f32);
        let mut sum = zero;
        // At most this many windows along each axis contain the pixel.
        let overlap = comptime![window.size.div_ceil(window.stride)];
        #[unroll]
        for candidate in 0..comptime![overlap * overlap] {
            let tap_y = padded_y % window.stride + comptime![candidate / overlap * window.stride];
            let tap_x = padded_x % window.stride + comptime![candidate % overlap * window.stride];
            // Before the first window, these wrap around to numbers beyond the last.
            let y = (padded_y - tap_y) / window.stride;
            let x = (padded_x - tap_x) / window.stride;
            let is_inside = max(tap_y, tap_x) < window.size;
            if is_inside && y < output_height as usize && x < output_width as usize {
                let line = position.sample * output_height as usize + y;
                let source =
                    (line * output_width as usize + x) * column_count as usize + position.column;
                let offset = Vector::<u32, N>::new((tap_y * window.size + tap_x) as u32);
                let is_maximum = Vector::<u32, N>::cast_from(indices[source]).equal(&offset);
                sum += select_many(is_maximum, Vector::cast_from(output_gradient[source]), zero);
            }
        }
        input_gradient[index] = Vector::cast_from(sum);
    }
}

/// The gradient of [`max_pool`]'s input, an image of `dims`.
pub fn compute_max_pool_gradient(
    launcher: &Launcher,
    output_gradient: &Matrix,
    indices: &Matrix,
    dims @ [batch, height, width, channel_count]: [usize; 4],
    window: PoolWindow,
) -> Result<Matrix> {
    let output_dims @ [_, output_height, output_width, _] = window.compute_output_dims(dims);
    let (element, pixel_count) = (output_gradient.element(), batch * height * width);
    let vector_size = choose_vector_size(channel_count, element);
    let column_count = channel_count / vector_size;
    let input_gradient = launcher.allocate([pixel_count, channel_count], element);
    launch!(
        launcher, backpropagate_max_pool::BackpropagateMaxPool,
        build_grid(pixel_count * column_count),
        buffers: [
            output_gradient.bind(output_dims.iter().product(), element),
            indices.bind(output_dims.iter().product(), Element::U8),
            input_gradient.bind_all(),
        ],
        scalars: [
            pixel_count * column_count, column_count, height, width, output_height, output_width,
        ],
        constants: [window, element.into(), vector_size],
    )?;
    Ok(input_gradient)
}
