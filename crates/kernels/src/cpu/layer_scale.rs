//! Layer scale, applied in a GEMM's epilogue and in the backward pass that sums its bias gradient.

use burn::tensor::Tensor;

use super::buffer::{Contiguous, SharedPtr, create_vec_with, map_in_place, to_tensor};
use super::epilogue::PrefetchTarget;
use super::linear::{Direction, read_bias, with_gemm};
use super::rows::for_each_row;
use super::simd::{Format, Vector, for_each_vector};
use super::weight_cache::PackedWeightCache;
use crate::{Affine, LayerScale};

pub fn forward<F: Format>(
    weight_cache: &PackedWeightCache,
    x: Tensor<2>,
    layer: Affine<2>,
    scale: &LayerScale,
    residual: Option<Tensor<2>>,
) -> (Tensor<2>, Option<Tensor<2>>) {
    let (gamma, saves_output) = (
        Contiguous::<f32>::from_tensor(scale.gamma.clone()),
        scale.saves_output,
    );
    with_gemm::<F, _>(x, layer.weight, Direction::Forward(weight_cache), |gemm| {
        let (dims, bias) = (gemm.dims(), read_bias(gemm, layer.bias));
        assert!(gamma.len() == dims[1] && residual.iter().all(|rows| rows.dims() == dims));
        let (len, bias, gamma) = (
            dims[0] * dims[1],
            SharedPtr::read_only(&bias),
            SharedPtr::read_only(&gamma),
        );
        let mut output = Vec::new();
        // SAFETY: the shapes were checked, and the epilogue's vectors cover both results once.
        let mut run_pass = |residual: Option<SharedPtr<f32>>, y: SharedPtr<f32>| unsafe {
            output = create_vec_with::<F::Elem>(if saves_output { len } else { 0 }, |output| {
                let mut targets = Vec::from_iter(residual.map(PrefetchTarget::new));
                targets.push(PrefetchTarget::new(y));
                targets.extend(saves_output.then(|| PrefetchTarget::new(output)));
                gemm.run_with_epilogue(
                    &targets,
                    #[inline(always)]
                    move |sum, location| {
                        let (offset, count) = (location.offset, location.count);
                        let mut value = sum + F::V::load(bias.get_ptr(location.column), count);
                        if saves_output {
                            F::store(value, output.get_ptr(offset), count);
                        }
                        value = value * F::V::load(gamma.get_ptr(location.column), count);
                        if let Some(residual) = residual {
                            value = value + F::V::load(residual.get_ptr(offset), count);
                        }
                        value.store(y.get_ptr(offset), count);
                    },
                )
            });
        };
        // SAFETY: the pass writes each element after reading the residual at the same index.
        let y = unsafe {
            match residual {
                Some(residual) => {
                    map_in_place::<f32, 2>(residual, |residual, y| run_pass(Some(residual), y))
                }
                None => to_tensor(create_vec_with(len, |y| run_pass(None, y)), dims),
            }
        };
        (y, saves_output.then(|| to_tensor(output, dims)))
    })
}

/// The gradient of the GEMM's output overwrites `output`.
pub fn backward<F: Format>(
    dy: Tensor<2>,
    gamma: Tensor<1>,
    output: Tensor<2>,
) -> (Tensor<2>, [Tensor<1>; 2]) {
    let dims @ [row_count, width] = dy.dims();
    assert!(output.dims() == dims && gamma.dims() == [width]);
    let (dy, gamma) = (
        Contiguous::<f32>::from_tensor(dy),
        Contiguous::<f32>::from_tensor(gamma),
    );
    let (dy, gamma) = (SharedPtr::read_only(&dy), SharedPtr::read_only(&gamma));
    let mut sums = Vec::new();
    // SAFETY: the shapes were checked, and each element is read, then written, by one job.
    let dz = unsafe {
        map_in_place::<F::Elem, 2>(output, |output, dz| {
            sums = for_each_row::<F>(
                row_count,
                2 * width,
                #[inline(always)]
                move |row, sums| {
                    for_each_vector::<F>(
                        width,
                        #[inline(always)]
                        |column, count| {
                            let offset = row * width + column;
                            let dy = F::V::load(dy.get_ptr(offset), count);
                            let output = F::load(output.get_ptr(offset), count);
                            let scaled = dy * F::V::load(gamma.get_ptr(column), count);
                            sums.add(column, scaled, count);
                            sums.add(width + column, dy * output, count);
                            F::store(scaled, dz.get_ptr(offset), count);
                        },
                    );
                },
            );
        })
    };
    let gamma_gradient = sums.split_off(width);
    let gradients = [sums, gamma_gradient].map(|sums| to_tensor(sums, [width]));
    (dz, gradients)
}
