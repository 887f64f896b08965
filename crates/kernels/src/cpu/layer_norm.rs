//! Layer norm, from fp32 to the format `F`: one pass over memory in each direction.

use burn::tensor::Tensor;

use super::buffer::{Contiguous, SharedPtr, create_vec_with, map_in_place, to_tensor};
use super::rows::for_each_row;
use super::simd::{Format, Vector, for_each_vector, math};
use crate::LayerNormBackward;

pub fn forward<F: Format>(
    x: Tensor<2>,
    weights: [Tensor<1>; 2],
    epsilon: f64,
) -> (Tensor<2>, LayerNormBackward) {
    let [row_count, len] = x.dims();
    let (x, [gamma, beta]) = (
        Contiguous::<f32>::from_tensor(x),
        weights.map(Contiguous::<f32>::from_tensor),
    );
    assert!(gamma.len() == len && beta.len() == len);
    let mut moments = vec![[0f32; 2]; row_count];
    let saved = SharedPtr::new(&mut moments);
    let [from, gain, shift] = [&x, &gamma, &beta].map(|values| SharedPtr::read_only(values));
    // SAFETY: the lengths were checked, and each row is written entirely, by one job.
    let y = unsafe {
        create_vec_with(row_count * len, |y| {
            for_each_row::<F>(
                row_count,
                0,
                #[inline(always)]
                move |row, _| {
                    let x = from.get_ptr(row * len);
                    let moments = compute_row_moments::<F>(x, len, epsilon as f32);
                    saved.get_ptr(row).write(moments);
                    let (mean, inverse_std) = (F::V::splat(moments[0]), F::V::splat(moments[1]));
                    for_each_vector::<F>(
                        len,
                        #[inline(always)]
                        |offset, count| {
                            let value = ((F::V::load(x.add(offset), count) - mean) * inverse_std)
                                .mul_add(
                                    F::V::load(gain.get_ptr(offset), count),
                                    F::V::load(shift.get_ptr(offset), count),
                                );
                            F::store(value, y.get_ptr(row * len + offset), count);
                        },
                    );
                },
            );
        })
    };
    let backward = move |dy, accumulated_gradient| {
        backward::<F>(dy, accumulated_gradient, &x, &gamma, &moments)
    };
    (to_tensor(y, [row_count, len]), Box::new(backward))
}

/// The mean and the inverse standard deviation of the `len` values at `x`, which must be valid for
/// reads.
#[inline(always)]
unsafe fn compute_row_moments<F: Format>(x: *const f32, len: usize, epsilon: f32) -> [f32; 2] {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let (mut sum, mut squares) = (F::V::splat(0.0), F::V::splat(0.0));
        for_each_vector::<F>(
            len,
            #[inline(always)]
            |offset, count| sum = sum + F::V::load(x.add(offset), count),
        );
        let mean = math::reduce_sum(sum) / F::V::splat(len as f32);
        // The masked load zeroes the mean too in the lanes past the end of the row.
        let means = mean.to_array();
        for_each_vector::<F>(
            len,
            #[inline(always)]
            |offset, count| {
                let centered = F::V::load(x.add(offset), count) - F::V::load(means.as_ptr(), count);
                squares = centered.mul_add(centered, squares);
            },
        );
        let variance = math::reduce_sum(squares).to_array()[0] / len as f32;
        [means[0], (variance + epsilon).sqrt().recip()]
    }
}

fn backward<F: Format>(
    dy: Tensor<2>,
    accumulated_gradient: Option<Tensor<2>>,
    x: &[f32],
    gamma: &[f32],
    moments: &[[f32; 2]],
) -> (Tensor<2>, [Tensor<1>; 2]) {
    let dims @ [row_count, len] = [moments.len(), gamma.len()];
    assert!(
        accumulated_gradient
            .iter()
            .chain([&dy])
            .all(|grad| grad.dims() == dims)
    );
    let dy = Contiguous::<F::Elem>::from_tensor(dy);
    let (dy, x, gamma) = (
        SharedPtr::read_only(&dy),
        SharedPtr::read_only(x),
        SharedPtr::read_only(gamma),
    );
    let mut sums = Vec::new();
    // SAFETY: the shapes were checked, and each element is read, then written, by one job.
    let mut run_pass = |accumulated_gradient: Option<SharedPtr<f32>>, dx: SharedPtr<f32>| unsafe {
        sums = for_each_row::<F>(
            row_count,
            2 * len,
            #[inline(always)]
            move |row, sums| {
                let (start, [mean, inverse_std]) = (row * len, moments[row]);
                let (mean, inverse_std) = (F::V::splat(mean), F::V::splat(inverse_std));
                let (mut gradient_sum, mut projection_sum) = (F::V::splat(0.0), F::V::splat(0.0));
                for_each_vector::<F>(
                    len,
                    #[inline(always)]
                    |index, count| {
                        let normalized =
                            (F::V::load(x.get_ptr(start + index), count) - mean) * inverse_std;
                        let dy = F::load(dy.get_ptr(start + index), count);
                        sums.add(index, dy * normalized, count);
                        sums.add(len + index, dy, count);
                        let scaled = dy * F::V::load(gamma.get_ptr(index), count);
                        (gradient_sum, projection_sum) = (
                            gradient_sum + scaled,
                            scaled.mul_add(normalized, projection_sum),
                        );
                    },
                );
                let negative_inverse_len = F::V::splat(-1.0 / len as f32);
                let offset = math::reduce_sum(gradient_sum) * negative_inverse_len;
                let slope = math::reduce_sum(projection_sum) * negative_inverse_len * inverse_std;
                for_each_vector::<F>(
                    len,
                    #[inline(always)]
                    |index, count| {
                        let centered = F::V::load(x.get_ptr(start + index), count) - mean;
                        let mut value = F::load(dy.get_ptr(start + index), count).mul_add(
                            F::V::load(gamma.get_ptr(index), count),
                            centered.mul_add(slope, offset),
                        ) * inverse_std;
                        if let Some(accumulated_gradient) = accumulated_gradient {
                            value = value
                                + F::V::load(accumulated_gradient.get_ptr(start + index), count);
                        }
                        value.store(dx.get_ptr(start + index), count);
                    },
                );
            },
        );
    };
    // SAFETY: the pass writes each element after reading the input at the same index.
    let dx = unsafe {
        match accumulated_gradient {
            Some(accumulated_gradient) => {
                map_in_place(accumulated_gradient, |accumulated_gradient, dx| {
                    run_pass(Some(accumulated_gradient), dx)
                })
            }
            None => to_tensor(
                create_vec_with(row_count * len, |dx| run_pass(None, dx)),
                dims,
            ),
        }
    };
    let beta = sums.split_off(len);
    (dx, [sums, beta].map(|sums| to_tensor(sums, [len])))
}
