//! Converts pixels and features to a format's element type.

use burn::tensor::ElementConversion;
use rayon::prelude::*;

use super::buffer::{SharedPtr, create_vec_with, run_parallel_blocks};
use super::simd::{Format, Vector, for_each_vector};
use crate::{IMAGE_EPSILON, Standardization};

/// Casts `values` to `F`'s element type.
pub fn cast_from_fp32<F: Format>(values: &[f32]) -> Vec<F::Elem> {
    assert!(F::is_available());
    let from = SharedPtr::read_only(values);
    // SAFETY: CPU support for `F` was checked, and the blocks cover the result once.
    unsafe {
        create_vec_with(values.len(), |to| {
            run_parallel_blocks(values.len(), 1 << 16, |_, range| {
                F::run_vectorized(
                    #[inline(always)]
                    move || {
                        for_each_vector::<F>(
                            range.len(),
                            #[inline(always)]
                            |offset, count| {
                                F::store(
                                    F::V::load(from.get_ptr(range.start + offset), count),
                                    to.get_ptr(range.start + offset),
                                    count,
                                );
                            },
                        )
                    },
                )
            })
        })
    }
}

/// Standardizes RGB images of `area` pixels each, with a 256-entry lookup table for each channel.
pub fn standardize<F: Format>(
    pixels: &[u8],
    area: usize,
    standardization: Standardization,
) -> Vec<F::Elem> {
    let build_tables = |mean: [f32; 3], std: [f32; 3]| -> [[F::Elem; 256]; 3] {
        [0, 1, 2].map(|channel| {
            std::array::from_fn(|level| {
                ((level as f32 / 255.0 - mean[channel]) / std[channel]).elem()
            })
        })
    };
    let fixed_tables = match standardization {
        Standardization::Fixed { mean, std } => Some(build_tables(mean, std)),
        Standardization::PerImage => None,
    };
    let mut result = bytemuck::zeroed_vec(pixels.len());
    result
        .par_chunks_mut(3 * area)
        .zip(pixels.par_chunks(3 * area))
        .for_each(|(result, image)| {
            let image = image.as_chunks::<3>().0;
            let tables = fixed_tables.unwrap_or_else(|| {
                let (mean, std) = compute_channel_statistics(image);
                build_tables(mean, std)
            });
            for (result, pixel) in result.as_chunks_mut::<3>().0.iter_mut().zip(image) {
                *result = [0, 1, 2].map(|channel| tables[channel][usize::from(pixel[channel])]);
            }
        });
    result
}

/// Each channel's mean, and its standard deviation plus [`IMAGE_EPSILON`], on the 0..1 scale.
fn compute_channel_statistics(image: &[[u8; 3]]) -> ([f32; 3], [f32; 3]) {
    let compute_raw_moment = |channel: usize, power: u32| {
        image
            .iter()
            .map(|pixel| u64::from(pixel[channel]).pow(power))
            .sum::<u64>() as f64
            / image.len() as f64
    };
    let mean = [0, 1, 2].map(|channel| compute_raw_moment(channel, 1));
    let std = [0, 1, 2].map(|channel| {
        (compute_raw_moment(channel, 2) - mean[channel].powi(2))
            .max(0.0)
            .sqrt()
    });
    (
        mean.map(|mean| mean as f32 / 255.0),
        std.map(|std| std as f32 / 255.0 + IMAGE_EPSILON),
    )
}
