//! Linear layers, and convolutions with a bias.

use burn::tensor::{DType, Tensor};

use super::buffer::{Contiguous, SharedPtr, create_vec_with, map_in_place, to_tensor};
use super::epilogue::PrefetchTarget;
use super::gemm::Gemm;
use super::pack::{PackedMatrix, Weight};
use super::plan::ConvPlan;
use super::rows::for_each_row;
use super::simd::{Format, Fp32, Vector, for_each_vector, math};
use super::weight_cache::PackedWeightCache;
use super::winograd::ConvAlgorithm;
use crate::{Affine, Epilogue, EpilogueGradient, Window};

fn plan_linear(x: &Tensor<2>) -> ConvPlan {
    let [row_count, column_count] = x.dims();
    ConvPlan::for_forward([row_count, 1, 1, column_count], Window::POINTWISE)
}

pub enum Direction<'a> {
    Forward(&'a PackedWeightCache),
    Backward,
}

/// Calls `run` with the GEMM of `x` and `weight`. `Direction::Forward` transposes `weight`.
pub fn with_gemm<F: Format, R>(
    x: Tensor<2>,
    weight: Tensor<2>,
    direction: Direction,
    run: impl FnOnce(&Gemm<F>) -> R,
) -> R {
    let ([output_count, input_count], depth) = (weight.dims(), x.dims()[1]);
    let is_forward = matches!(direction, Direction::Forward(_));
    assert_eq!(
        depth,
        if is_forward {
            input_count
        } else {
            output_count
        }
    );
    let weight = Weight {
        values: &Contiguous::from_tensor(weight),
        dims: [output_count, 1, input_count],
        algorithm: ConvAlgorithm::Direct,
    };
    let packed = match direction {
        Direction::Forward(weight_cache) => weight_cache.get_or_pack::<F>(weight),
        Direction::Backward => PackedMatrix::pack_backward::<F>(weight).into(),
    };
    run(&Gemm::new(
        &plan_linear(&x),
        &Contiguous::from_tensor(x),
        depth,
        packed,
    ))
}

/// `bias`, or zeros: one value for each column of `gemm`.
pub fn read_bias<F: Format>(gemm: &Gemm<F>, bias: Option<Tensor<1>>) -> Vec<f32> {
    let column_count = gemm.dims()[1];
    let bias = bias.map_or_else(
        || vec![0.0; column_count],
        |bias| Contiguous::from_tensor(bias).to_vec(),
    );
    assert_eq!(bias.len(), column_count);
    bias
}

/// Computes `gemm + bias`, then the ReLU if `relu`, as `[row_count, column_count]` of `dtype`.
pub fn compute_with_bias<F: Format>(
    gemm: &Gemm<F>,
    bias: Option<Tensor<1>>,
    relu: bool,
    dtype: DType,
) -> Tensor<2> {
    fn write_output<F: Format, G: Format<V = F::V>>(
        gemm: &Gemm<F>,
        bias: &[f32],
        lower_bound: f32,
    ) -> Tensor<2> {
        let (dims, bias) = (gemm.dims(), SharedPtr::read_only(bias));
        // SAFETY: the epilogue's vectors cover the result once, and the bias has a value for each
        // column.
        let y = unsafe {
            create_vec_with(dims[0] * dims[1], |y| {
                gemm.run_with_epilogue(
                    &[PrefetchTarget::new(y)],
                    #[inline(always)]
                    move |sum, location| {
                        let value = sum + F::V::load(bias.get_ptr(location.column), location.count);
                        G::store(
                            math::clamp_min(value, F::V::splat(lower_bound)),
                            y.get_ptr(location.offset),
                            location.count,
                        );
                    },
                )
            })
        };
        to_tensor(y, dims)
    }
    let bias = read_bias(gemm, bias);
    let lower_bound = if relu { 0.0 } else { f32::NEG_INFINITY };
    match dtype {
        DType::F32 => write_output::<F, Fp32<F::V>>(gemm, &bias, lower_bound),
        _ => write_output::<F, F>(gemm, &bias, lower_bound),
    }
}

fn apply_epilogue<F: Format>(
    gemm: &Gemm<F>,
    bias: Option<Tensor<1>>,
    epilogue: Epilogue,
) -> Tensor<2> {
    let residual = match epilogue {
        Epilogue::Cast(dtype) => return compute_with_bias(gemm, bias, false, dtype),
        Epilogue::AddResidual(residual) => residual,
    };
    assert_eq!(residual.dims(), gemm.dims());
    let bias = read_bias(gemm, bias);
    let bias = SharedPtr::read_only(&bias);
    // SAFETY: the shapes were checked, and each element is read, then written, once.
    unsafe {
        map_in_place::<f32, 2>(residual, |residual, y| {
            gemm.run_with_epilogue(
                &[residual, y].map(PrefetchTarget::new),
                #[inline(always)]
                move |sum, location| {
                    let value = sum
                        + F::V::load(bias.get_ptr(location.column), location.count)
                        + F::V::load(residual.get_ptr(location.offset), location.count);
                    value.store(y.get_ptr(location.offset), location.count);
                },
            )
        })
    }
}

pub fn forward<F: Format>(
    weight_cache: &PackedWeightCache,
    x: Tensor<2>,
    layer: Affine<2>,
    epilogue: Epilogue,
) -> Tensor<2> {
    with_gemm::<F, _>(x, layer.weight, Direction::Forward(weight_cache), |gemm| {
        apply_epilogue(gemm, layer.bias, epilogue)
    })
}

pub fn compute_data_grad<F: Format>(
    dy: Tensor<2>,
    weight: Tensor<2>,
    epilogue: Epilogue,
) -> Tensor<2> {
    with_gemm::<F, _>(dy, weight, Direction::Backward, |gemm| {
        apply_epilogue(gemm, None, epilogue)
    })
}

pub fn compute_weight_grad<F: Format>(x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
    let (input_count, output_count, plan) = (x.dims()[1], dy.dims()[1], plan_linear(&x));
    let (x, dy) = (Contiguous::from_tensor(x), Contiguous::from_tensor(dy));
    let gradient = super::compute_weight_grad::<F>(&plan, &x, input_count, &dy, output_count);
    to_tensor(gradient, [output_count, input_count])
}

/// If `saves_derivative`, also returns the GELU's derivative, which shares most of its computation
/// with the value.
pub fn gelu<F: Format>(
    weight_cache: &PackedWeightCache,
    x: Tensor<2>,
    layer: Affine<2>,
    saves_derivative: bool,
) -> (Tensor<2>, Option<Tensor<2>>) {
    with_gemm::<F, _>(x, layer.weight, Direction::Forward(weight_cache), |gemm| {
        let (dims, bias) = (gemm.dims(), read_bias(gemm, layer.bias));
        let (len, bias) = (dims[0] * dims[1], SharedPtr::read_only(&bias));
        // SAFETY: the epilogue's vectors cover both results once, and the bias has a value for each
        // column.
        let run_pass = |y: SharedPtr<F::Elem>, derivatives: SharedPtr<F::Elem>| unsafe {
            gemm.run_with_epilogue(
                &[y, derivatives].map(PrefetchTarget::new)[..1 + usize::from(saves_derivative)],
                #[inline(always)]
                move |sum, location| {
                    let [value, derivative] =
                        math::gelu(sum + F::V::load(bias.get_ptr(location.column), location.count));
                    F::store(value, y.get_ptr(location.offset), location.count);
                    if saves_derivative {
                        F::store(
                            derivative,
                            derivatives.get_ptr(location.offset),
                            location.count,
                        );
                    }
                },
            )
        };
        let mut y = Vec::new();
        // SAFETY: see above.
        let derivatives = unsafe {
            create_vec_with(if saves_derivative { len } else { 0 }, |derivatives| {
                y = create_vec_with(len, |y| run_pass(y, derivatives));
            })
        };
        (
            to_tensor(y, dims),
            saves_derivative.then(|| to_tensor(derivatives, dims)),
        )
    })
}

pub fn compute_gelu_data_grad<F: Format>(
    dy: Tensor<2>,
    weight: Tensor<2>,
    derivatives: Tensor<2>,
) -> Tensor<2> {
    with_gemm::<F, _>(dy, weight, Direction::Backward, |gemm| {
        assert_eq!(derivatives.dims(), gemm.dims());
        // SAFETY: the shapes were checked, and each element is read, then written, once.
        unsafe {
            map_in_place::<F::Elem, 2>(derivatives, |derivatives, dx| {
                gemm.run_with_epilogue(
                    &[PrefetchTarget::new(derivatives)],
                    #[inline(always)]
                    move |sum, location| {
                        F::store(
                            sum * F::load(derivatives.get_ptr(location.offset), location.count),
                            dx.get_ptr(location.offset),
                            location.count,
                        )
                    },
                )
            })
        }
    })
}

/// `dy` has the format `F`, and the returned gradient has the format `G`.
pub fn backpropagate_epilogue<F: Format, G: Format<V = F::V>>(
    dy: Tensor<2>,
    epilogue: EpilogueGradient,
) -> (Tensor<2>, Tensor<1>) {
    let dims @ [row_count, len] = dy.dims();
    let is_identity = matches!(epilogue, EpilogueGradient::Identity) && F::PACK == G::PACK;
    let output = match epilogue {
        EpilogueGradient::Identity => None,
        EpilogueGradient::Relu(output) => Some(Contiguous::<F::Elem>::from_tensor(output)),
    };
    let dy = Contiguous::<F::Elem>::from_tensor(dy);
    assert!(output.iter().all(|output| output.len() == dy.len()));
    let from = SharedPtr::read_only(&dy);
    let output = output.as_deref().map(SharedPtr::read_only);
    let mut sums = Vec::new();
    // SAFETY: the shapes were checked, and each row is written entirely, by one job.
    let converted = unsafe {
        create_vec_with(if is_identity { 0 } else { row_count * len }, |to| {
            sums = for_each_row::<G>(
                row_count,
                len,
                #[inline(always)]
                move |row, sums| {
                    let zero = F::V::splat(0.0);
                    for_each_vector::<F>(
                        len,
                        #[inline(always)]
                        |column, count| {
                            let offset = row * len + column;
                            let mut value = F::load(from.get_ptr(offset), count);
                            if let Some(output) = output {
                                value = F::load(output.get_ptr(offset), count)
                                    .select_if_greater(zero, value, zero);
                            }
                            sums.add(column, value, count);
                            if !is_identity {
                                G::store(value, to.get_ptr(offset), count);
                            }
                        },
                    );
                },
            );
        })
    };
    let dy = match is_identity {
        true => dy.into_tensor(),
        false => to_tensor(converted, dims),
    };
    (dy, to_tensor(sums, [len]))
}
