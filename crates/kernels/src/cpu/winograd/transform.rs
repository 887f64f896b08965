//! Winograd's transforms. Each is separable: one 1D transform, applied along both axes.

use super::POINT_COUNT;
use crate::cpu::buffer::create_vec_with;
use crate::cpu::simd::{Format, Vector, for_each_vector, prefetch};

#[inline(always)]
fn apply_separable<V: Vector, const N: usize, const M: usize>(
    matrix: [[V; N]; N],
    transform_1d: impl Fn([V; N]) -> [V; M],
) -> [[V; M]; M] {
    let mut transposed = [[matrix[0][0]; N]; M];
    for (y, row) in matrix.into_iter().enumerate() {
        for (x, value) in transform_1d(row).into_iter().enumerate() {
            transposed[x][y] = value;
        }
    }
    let mut result = [[matrix[0][0]; M]; M];
    for (x, column) in transposed.into_iter().enumerate() {
        for (y, value) in transform_1d(column).into_iter().enumerate() {
            result[y][x] = value;
        }
    }
    result
}

/// The input transform, `Bᵀ d B`.
#[inline(always)]
pub fn transform_input<V: Vector>(pixels: [[V; 4]; 4]) -> [[V; 4]; 4] {
    apply_separable(
        pixels,
        #[inline(always)]
        |[a, b, c, d]| [a - c, b + c, c - b, d - b],
    )
}

/// The output transform, `Aᵀ m A`.
#[inline(always)]
pub fn inverse_transform_output<V: Vector>(points: [[V; 4]; 4]) -> [[V; 2]; 2] {
    apply_separable(
        points,
        #[inline(always)]
        |[a, b, c, d]| [a + b + c, b - c + d],
    )
}

/// Transforms a patch's output gradient: the adjoint of [`inverse_transform_output`].
#[inline(always)]
pub fn transform_gradient<V: Vector>(pixels: [[V; 2]; 2]) -> [[V; 4]; 4] {
    apply_separable(
        pixels,
        #[inline(always)]
        |[a, b]| [a, a + b, a - b, b],
    )
}

/// Computes the gradient of the taps: the adjoint of [`transform_weights`]. `half` is 0.5.
#[inline(always)]
pub fn inverse_transform_weights<V: Vector>(points: [[V; 4]; 4], half: V) -> [[V; 3]; 3] {
    apply_separable(
        points,
        #[inline(always)]
        |[a, b, c, d]| {
            [
                (b + c).mul_add(half, a),
                (b - c) * half,
                (b + c).mul_add(half, d),
            ]
        },
    )
}

/// The weight transform, `G g Gᵀ`, from `[output_channels, 9, input_channels]` to
/// `[output_channels, 16, input_channels]`. `is_flipped` rotates the window by 180°, as the data
/// gradient requires.
pub fn transform_weights<F: Format>(
    weight: &[f32],
    input_channels: usize,
    is_flipped: bool,
) -> Vec<f32> {
    assert!(F::is_available() && weight.len().is_multiple_of(9 * input_channels));
    // SAFETY: the CPU and the length were checked, and every point of every output is written.
    unsafe {
        create_vec_with::<f32>(weight.len() / 9 * POINT_COUNT, |to| {
            F::run_vectorized(
                #[inline(always)]
                || {
                    let half = F::V::splat(0.5);
                    for (output, from) in weight.chunks(9 * input_channels).enumerate() {
                        for_each_vector::<F>(
                            input_channels,
                            #[inline(always)]
                            |input, count| {
                                let mut taps = [[half; 3]; 3];
                                for (tap, value) in taps.as_flattened_mut().iter_mut().enumerate() {
                                    let tap = if is_flipped { 8 - tap } else { tap };
                                    let from = from.as_ptr().add(tap * input_channels + input);
                                    prefetch(from.wrapping_add(9 * input_channels));
                                    *value = F::V::load(from, count);
                                }
                                let points = apply_separable(
                                    taps,
                                    #[inline(always)]
                                    |[a, b, c]| [a, (a + c + b) * half, (a + c - b) * half, c],
                                );
                                for (point, value) in points.as_flattened().iter().enumerate() {
                                    let offset =
                                        (output * POINT_COUNT + point) * input_channels + input;
                                    value.store(to.get_ptr(offset), count);
                                }
                            },
                        );
                    }
                },
            )
        })
    }
}
