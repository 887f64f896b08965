//! Max and mean pooling, forward and backward.

use super::buffer::{SharedPtr, create_vec_with, run_parallel};
use super::plan::{ConvPlan, PixelPair};
use super::simd::{Format, Vector, for_each_vector};

/// The pixel count per job.
const JOB_PIXELS: usize = 256;

/// Calls `body(row, taps, channel, count)` for every vector of every target pixel, in parallel.
/// `taps` holds each tap that reaches the pixel, and its offset in elements.
#[inline(always)]
fn for_each_pixel_vector<F: Format>(
    plan: &ConvPlan,
    channel_count: usize,
    body: impl Fn(PixelPair, &[(f32, isize)], usize, usize) + Sync + Send + Copy,
) {
    assert!(F::is_available());
    let chunks = plan.split_into_chunks(JOB_PIXELS);
    run_parallel(chunks.len(), |job| {
        let taps: Vec<_> = (chunks[job].class.runs.iter())
            .flat_map(|run| {
                (0..run.len).map(move |offset| {
                    (
                        (run.tap + offset) as f32,
                        (run.offset + offset as isize) * channel_count as isize,
                    )
                })
            })
            .collect();
        let rows = plan.list_rows(&chunks[job]);
        // SAFETY: CPU support for `F` was checked.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                move || {
                    for row in rows {
                        for_each_vector::<F>(
                            channel_count,
                            #[inline(always)]
                            |channel, count| body(row, &taps, channel, count),
                        );
                    }
                },
            )
        }
    });
}

/// Returns the maxima, and the tap index of each, which is the first in a tie. `plan` must come
/// from [`ConvPlan::for_forward`].
pub fn max_pool<F: Format>(
    plan: &ConvPlan,
    x: &[F::Elem],
    channel_count: usize,
) -> [Vec<F::Elem>; 2] {
    // Tap indices are stored as elements, and bfloat16 represents integers exactly up to 256.
    assert!(x.len() == plan.source_pixel_count() * channel_count && plan.tap_count <= 256);
    let (x, len) = (
        SharedPtr::read_only(x),
        plan.target_pixel_count() * channel_count,
    );
    let mut indices = Vec::new();
    // SAFETY: a plan's taps stay inside the source, and each target pixel is written by one job.
    let maxima = unsafe {
        create_vec_with(len, |maxima| {
            indices = create_vec_with(len, |indices| {
                for_each_pixel_vector::<F>(
                    plan,
                    channel_count,
                    #[inline(always)]
                    move |row, taps, channel, count| {
                        let from = x.get_ptr(row.source * channel_count + channel);
                        let (mut maximum, mut argmax) =
                            (F::load(from, count), F::V::splat(taps[0].0));
                        for &(tap, offset) in &taps[1..] {
                            let value = F::load(from.offset(offset), count);
                            (maximum, argmax) = (
                                value.select_if_greater(maximum, value, maximum),
                                value.select_if_greater(maximum, F::V::splat(tap), argmax),
                            );
                        }
                        F::store(
                            maximum,
                            maxima.get_ptr(row.target * channel_count + channel),
                            count,
                        );
                        F::store(
                            argmax,
                            indices.get_ptr(row.target * channel_count + channel),
                            count,
                        );
                    },
                );
            });
        })
    };
    [maxima, indices]
}

/// The gradient of [`max_pool`]'s input. `plan` must come from [`ConvPlan::for_backward`].
pub fn compute_max_pool_grad<F: Format>(
    plan: &ConvPlan,
    dy: &[F::Elem],
    indices: &[F::Elem],
    channel_count: usize,
) -> Vec<F::Elem> {
    assert!(dy.len() == plan.source_pixel_count() * channel_count && indices.len() == dy.len());
    let (dy, indices) = (SharedPtr::read_only(dy), SharedPtr::read_only(indices));
    // SAFETY: a plan's taps stay inside the source, and each target pixel is written by one job.
    unsafe {
        create_vec_with(plan.target_pixel_count() * channel_count, |dx| {
            for_each_pixel_vector::<F>(
                plan,
                channel_count,
                #[inline(always)]
                move |row, taps, channel, count| {
                    let (index, zero) = (row.source * channel_count + channel, F::V::splat(0.0));
                    let mut sum = zero;
                    for &(tap, offset) in taps {
                        let tap_difference = F::load(indices.get_ptr(index).offset(offset), count)
                            - F::V::splat(tap);
                        sum = sum
                            + (tap_difference * tap_difference).select_if_greater(
                                zero,
                                zero,
                                F::load(dy.get_ptr(index).offset(offset), count),
                            );
                    }
                    F::store(sum, dx.get_ptr(row.target * channel_count + channel), count);
                },
            );
        })
    }
}

/// Calls `body(image, channel, count)` for every vector of `[batch_size, channel_count]`, in
/// parallel.
#[inline(always)]
fn for_each_feature_vector<F: Format>(
    batch_size: usize,
    channel_count: usize,
    body: impl Fn(usize, usize, usize) + Sync + Send + Copy,
) {
    assert!(F::is_available());
    // SAFETY: CPU support for `F` was checked.
    run_parallel(batch_size, |image| unsafe {
        F::run_vectorized(
            #[inline(always)]
            move || {
                for_each_vector::<F>(
                    channel_count,
                    #[inline(always)]
                    |channel, count| body(image, channel, count),
                )
            },
        )
    });
}

/// The mean over each image of `x`.
pub fn mean_pool<F: Format>(
    x: &[F::Elem],
    [batch_size, height, width, channel_count]: [usize; 4],
) -> Vec<f32> {
    let pixel_count = height * width;
    assert_eq!(x.len(), batch_size * pixel_count * channel_count);
    let x = SharedPtr::read_only(x);
    // SAFETY: the size was checked, and each feature is written by one job.
    unsafe {
        create_vec_with(batch_size * channel_count, |means| {
            for_each_feature_vector::<F>(
                batch_size,
                channel_count,
                #[inline(always)]
                move |image, channel, count| {
                    let mut sum = F::V::splat(0.0);
                    for pixel in image * pixel_count..(image + 1) * pixel_count {
                        sum = sum + F::load(x.get_ptr(pixel * channel_count + channel), count);
                    }
                    (sum * F::V::splat(1.0 / pixel_count as f32))
                        .store(means.get_ptr(image * channel_count + channel), count);
                },
            );
        })
    }
}

/// The gradient of [`mean_pool`]'s input.
pub fn compute_mean_pool_grad<F: Format>(
    dy: &[f32],
    [batch_size, height, width, channel_count]: [usize; 4],
) -> Vec<F::Elem> {
    assert_eq!(dy.len(), batch_size * channel_count);
    let (dy, pixel_count) = (SharedPtr::read_only(dy), height * width);
    // SAFETY: the size was checked, and each image is written by one job.
    unsafe {
        create_vec_with(batch_size * pixel_count * channel_count, |dx| {
            for_each_feature_vector::<F>(
                batch_size,
                channel_count,
                #[inline(always)]
                move |image, channel, count| {
                    let gradient = F::V::load(dy.get_ptr(image * channel_count + channel), count)
                        * F::V::splat(1.0 / pixel_count as f32);
                    for pixel in image * pixel_count..(image + 1) * pixel_count {
                        F::store(gradient, dx.get_ptr(pixel * channel_count + channel), count);
                    }
                },
            );
        })
    }
}
