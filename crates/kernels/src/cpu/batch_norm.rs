//! Batch norm with its residual and ReLU, forward and backward: one pass over memory each.

use burn::tensor::Tensor;

use super::buffer::{
    Contiguous, SharedPtr, create_vec_with, map_in_place, run_parallel_blocks, to_tensor,
};
use super::epilogue::PrefetchTarget;
use super::gemm::Gemm;
use super::simd::{Format, Vector, for_each_vector, math};
use crate::{BATCH_NORM_EPSILON, BatchNormParameters, ReluMask};

/// The norm as `y = (x - mean) * scale + beta`, and the shape that it is applied to.
struct ChannelParameters {
    mean: Vec<f32>,
    inverse_std: Vec<f32>,
    scale: Vec<f32>,
    beta: Vec<f32>,
    len: usize,
    pixel_count: usize,
}

impl ChannelParameters {
    fn new<F: Format>(norm: &BatchNormParameters, dims: [usize; 4]) -> Self {
        let len = dims[3];
        assert!(
            F::is_available()
                && norm.moments.dims() == [2, len]
                && norm.gamma.dims() == [len]
                && norm.beta.dims() == [len]
        );
        let moments = Contiguous::<f32>::from_tensor(norm.moments.clone());
        let inverse_std: Vec<_> = moments[len..]
            .iter()
            .map(|variance| (variance + BATCH_NORM_EPSILON).sqrt().recip())
            .collect();
        let scale = Contiguous::<f32>::from_tensor(norm.gamma.clone())
            .iter()
            .zip(&inverse_std)
            .map(|(gamma, inverse_std)| gamma * inverse_std)
            .collect();
        let beta = Contiguous::from_tensor(norm.beta.clone()).to_vec();
        Self {
            mean: moments[..len].to_vec(),
            inverse_std,
            scale,
            beta,
            len,
            pixel_count: dims[..3].iter().product(),
        }
    }

    /// The pixel count per job.
    fn pixels_per_job(&self) -> usize {
        ((1 << 16) / self.len).max(64)
    }

    /// Calls `body(job, element, channel, count)` for every vector of every pixel, in parallel.
    #[inline(always)]
    fn for_each_pixel_vector<F: Format>(
        &self,
        body: impl Fn(usize, usize, usize, usize) + Sync + Send + Copy,
    ) {
        let len = self.len;
        run_parallel_blocks(self.pixel_count, self.pixels_per_job(), |job, pixels| {
            // SAFETY: `new` checked the CPU.
            unsafe {
                F::run_vectorized(
                    #[inline(always)]
                    move || {
                        // A copy on the stack cannot be aliased by the stores, so it stays in
                        // registers.
                        let body = body;
                        for pixel in pixels {
                            for_each_vector::<F>(
                                len,
                                #[inline(always)]
                                |channel, count| body(job, pixel * len + channel, channel, count),
                            );
                        }
                    },
                )
            }
        });
    }
}

/// The forward pass of one vector. It points into a [`ChannelParameters`] and a residual, which
/// must outlive it.
struct Normalizer<F: Format> {
    coefficients: [SharedPtr<f32>; 3],
    residual: Option<SharedPtr<F::Elem>>,
    lower_bound: f32,
}

impl<F: Format> Normalizer<F> {
    fn with_parameters<R>(
        norm: &BatchNormParameters,
        dims: [usize; 4],
        residual: Option<Tensor<4>>,
        relu: bool,
        run: impl FnOnce(&ChannelParameters, Self) -> R,
    ) -> R {
        assert!(residual.iter().all(|residual| residual.dims() == dims));
        let (channels, residual) = (
            ChannelParameters::new::<F>(norm, dims),
            residual.map(Contiguous::from_tensor),
        );
        let normalizer = Self {
            coefficients: [&channels.mean, &channels.scale, &channels.beta]
                .map(|values| SharedPtr::read_only(values)),
            residual: residual.as_deref().map(SharedPtr::read_only),
            lower_bound: if relu { 0.0 } else { f32::NEG_INFINITY },
        };
        run(&channels, normalizer)
    }

    /// # Safety
    ///
    /// The `count` elements from `offset`, which is in `channel`, must be within the `dims` given
    /// to [`with_parameters`](Self::with_parameters).
    #[inline(always)]
    unsafe fn normalize(self, x: F::V, offset: usize, channel: usize, count: usize) -> F::V {
        let [mean, scale, beta] = self.coefficients;
        // SAFETY: guaranteed by the caller.
        unsafe {
            let mut value = (x - F::V::load(mean.get_ptr(channel), count)).mul_add(
                F::V::load(scale.get_ptr(channel), count),
                F::V::load(beta.get_ptr(channel), count),
            );
            if let Some(residual) = self.residual {
                value = value + F::load(residual.get_ptr(offset), count);
            }
            math::clamp_min(value, F::V::splat(self.lower_bound))
        }
    }
}

impl<F: Format> Clone for Normalizer<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F: Format> Copy for Normalizer<F> {}

pub fn forward<F: Format>(
    x: Tensor<4>,
    norm: &BatchNormParameters,
    residual: Option<Tensor<4>>,
    relu: bool,
) -> Tensor<4> {
    // SAFETY: the shapes were checked, and each element is read, then written, by one job.
    Normalizer::<F>::with_parameters(
        norm,
        x.dims(),
        residual,
        relu,
        |channels, normalizer| unsafe {
            map_in_place::<F::Elem, 4>(x, |x, y| {
                channels.for_each_pixel_vector::<F>(
                    #[inline(always)]
                    move |_, offset, channel, count| {
                        let value = normalizer.normalize(
                            F::load(x.get_ptr(offset), count),
                            offset,
                            channel,
                            count,
                        );
                        F::store(value, y.get_ptr(offset), count);
                    },
                );
            })
        },
    )
}

/// [`forward`] as the epilogue of `gemm`, whose output of shape `dims` is then never stored.
pub fn forward_as_epilogue<F: Format>(
    gemm: &Gemm<F>,
    dims: [usize; 4],
    norm: &BatchNormParameters,
    residual: Option<Tensor<4>>,
    relu: bool,
) -> Tensor<4> {
    // SAFETY: the shapes were checked, and the epilogue's vectors cover the result once.
    let y = Normalizer::<F>::with_parameters(norm, dims, residual, relu, |_, normalizer| unsafe {
        create_vec_with(dims.iter().product(), |y| {
            let prefetch_targets: Vec<_> = normalizer
                .residual
                .into_iter()
                .chain([y])
                .map(PrefetchTarget::new)
                .collect();
            gemm.run_with_epilogue(
                &prefetch_targets,
                #[inline(always)]
                move |sum, location| {
                    let value =
                        normalizer.normalize(sum, location.offset, location.column, location.count);
                    F::store(value, y.get_ptr(location.offset), location.count);
                },
            )
        })
    });
    to_tensor(y, dims)
}

pub fn compute_parameter_grads<F: Format>(
    dy: Tensor<4>,
    x: Tensor<4>,
    norm: &BatchNormParameters,
    mask: Option<&ReluMask>,
) -> (Tensor<4>, Tensor<2>) {
    let output = mask
        .filter(|mask| mask.has_residual)
        .map(|mask| Tensor::<4>::from_dispatch(mask.values.clone()));
    assert!(
        output
            .iter()
            .chain([&dy])
            .all(|image| image.dims() == x.dims())
    );
    let channels = ChannelParameters::new::<F>(norm, x.dims());
    let len = channels.len;
    let [mean, scale, beta] = [&channels.mean, &channels.scale, &channels.beta]
        .map(|values| SharedPtr::read_only(values));
    let has_relu = mask.is_some();
    let output = output.map(Contiguous::<F::Elem>::from_tensor);
    let output = output.as_deref().map(SharedPtr::read_only);
    let x = Contiguous::<F::Elem>::from_tensor(x);
    let x = SharedPtr::read_only(&x);
    // A cache line of padding prevents false sharing between jobs.
    let stride = 2 * len + 16;
    let mut partials =
        vec![0f32; channels.pixel_count.div_ceil(channels.pixels_per_job()) * stride];
    let partial = SharedPtr::new(&mut partials);

    // SAFETY: the shapes were checked; each element and each partial sum belongs to one job.
    // `to` is written only if `has_relu`, and then comes from `map_in_place`.
    let run_pass = |dy: SharedPtr<F::Elem>, to: SharedPtr<F::Elem>| unsafe {
        channels.for_each_pixel_vector::<F>(
            #[inline(always)]
            move |job, offset, channel, count| {
                let centered =
                    F::load(x.get_ptr(offset), count) - F::V::load(mean.get_ptr(channel), count);
                let mut gradient = F::load(dy.get_ptr(offset), count);
                if has_relu {
                    let value = match output {
                        Some(output) => F::load(output.get_ptr(offset), count),
                        None => centered.mul_add(
                            F::V::load(scale.get_ptr(channel), count),
                            F::V::load(beta.get_ptr(channel), count),
                        ),
                    };
                    gradient =
                        value.select_if_greater(F::V::splat(0.0), gradient, F::V::splat(0.0));
                    F::store(gradient, to.get_ptr(offset), count);
                }
                let (sum, product_sum) = (
                    partial.get_ptr(job * stride + channel),
                    partial.get_ptr(job * stride + len + channel),
                );
                (F::V::load(sum, count) + gradient).store(sum, count);
                gradient
                    .mul_add(centered, F::V::load(product_sum, count))
                    .store(product_sum, count);
            },
        );
    };
    let dy = if has_relu {
        // SAFETY: with `has_relu`, the pass writes each element after reading it.
        unsafe { map_in_place(dy, run_pass) }
    } else {
        let values = Contiguous::from_tensor(dy.clone());
        run_pass(SharedPtr::read_only(&values), SharedPtr::read_only(&[]));
        dy
    };

    let mut totals = vec![0f64; 2 * len];
    for partial in partials.chunks(stride) {
        totals
            .iter_mut()
            .zip(partial)
            .for_each(|(total, &value)| *total += f64::from(value));
    }
    totals[len..]
        .iter_mut()
        .zip(&channels.inverse_std)
        .for_each(|(total, &inverse_std)| *total *= f64::from(inverse_std));
    (
        dy,
        to_tensor(
            totals.into_iter().map(|total| total as f32).collect(),
            [2, len],
        ),
    )
}

pub fn compute_data_grad<F: Format>(
    dy: Tensor<4>,
    x: Tensor<4>,
    norm: &BatchNormParameters,
    sums: Tensor<2>,
    pixel_count: usize,
) -> Tensor<4> {
    let channels = ChannelParameters::new::<F>(norm, x.dims());
    assert!(dy.dims() == x.dims() && sums.dims() == [2, channels.len]);
    let sums = Contiguous::<f32>::from_tensor(sums);
    let compute_term = |channel: usize, row: usize| {
        -channels.scale[channel] * sums[row * channels.len + channel] / pixel_count as f32
    };
    let intercept: Vec<_> = (0..channels.len)
        .map(|channel| compute_term(channel, 0))
        .collect();
    let slope: Vec<_> = (0..channels.len)
        .map(|channel| compute_term(channel, 1) * channels.inverse_std[channel])
        .collect();
    let [mean, scale, intercept, slope] = [&channels.mean, &channels.scale, &intercept, &slope]
        .map(|values| SharedPtr::read_only(values));
    let dy = Contiguous::<F::Elem>::from_tensor(dy);
    let dy = SharedPtr::read_only(&dy);
    // SAFETY: the shapes were checked, and each element is read, then written, by one job.
    unsafe {
        map_in_place::<F::Elem, 4>(x, |x, dx| {
            channels.for_each_pixel_vector::<F>(
                #[inline(always)]
                move |_, offset, channel, count| {
                    let centered = F::load(x.get_ptr(offset), count)
                        - F::V::load(mean.get_ptr(channel), count);
                    let moment_terms = centered.mul_add(
                        F::V::load(slope.get_ptr(channel), count),
                        F::V::load(intercept.get_ptr(channel), count),
                    );
                    F::store(
                        F::load(dy.get_ptr(offset), count)
                            .mul_add(F::V::load(scale.get_ptr(channel), count), moment_terms),
                        dx.get_ptr(offset),
                        count,
                    );
                },
            );
        })
    }
}
