//! Multi-head attention. Each job computes one head of one sample, through strided views.
//!
//! Scores are stored as `[keys, queries]`, one panel of queries at a time. Each query is one SIMD
//! lane, so the softmax needs no horizontal reduction. The backward pass recomputes the scores.

mod matrix;

use std::f32::consts::LOG2_E;

use burn::tensor::Tensor;

use super::buffer::{
    Contiguous, ScratchBuffer, SharedPtr, create_vec_with, run_parallel, to_tensor,
};
use super::simd::{Format, Fp32, Vector, math};
use crate::{Attention, AttentionBackward};
use matrix::{LeftMatrix, MatrixView, multiply_matrices, pack_transposed, pack_view};

/// The layout of the heads in the matrices of an [`Attention`].
#[derive(Clone, Copy)]
struct HeadLayout {
    batch_size: usize,
    head_count: usize,
    head_width: usize,
    token_count: usize,
}

impl HeadLayout {
    fn width(self) -> usize {
        self.head_count * self.head_width
    }

    fn output_dims(self) -> [usize; 2] {
        [self.batch_size * self.token_count, self.width()]
    }

    fn packed_dims(self) -> [usize; 2] {
        [self.batch_size * self.token_count, 3 * self.width()]
    }

    /// The view of head `job` in the first of `matrix`'s `parts` column blocks.
    fn get_head_view<E>(self, job: usize, matrix: SharedPtr<E>, parts: usize) -> MatrixView<E> {
        let (sample, head, stride) = (
            job / self.head_count,
            job % self.head_count,
            parts * self.width(),
        );
        MatrixView {
            start: matrix.offset(sample * self.token_count * stride + head * self.head_width),
            stride,
            row_count: self.token_count,
            column_count: self.head_width,
        }
    }

    /// The queries, keys and values of the head `job`.
    fn get_qkv_views<E>(self, job: usize, packed: SharedPtr<E>) -> [MatrixView<E>; 3] {
        [0, 1, 2].map(|part| self.get_head_view(job, packed.offset(part * self.width()), 3))
    }
}

pub fn apply_attention<F: Format>(inputs: Attention) -> (Tensor<2>, AttentionBackward) {
    let layout = HeadLayout {
        batch_size: inputs.batch_size,
        head_count: inputs.head_count,
        head_width: inputs.head_width(),
        token_count: inputs.packed.dims()[0] / inputs.batch_size,
    };
    assert!(F::is_available() && inputs.packed.dims() == layout.packed_dims());

    let (job_count, len) = (
        layout.batch_size * layout.head_count,
        layout.output_dims().iter().product(),
    );
    let packed = Contiguous::<F::Elem>::from_tensor(inputs.packed);
    let get_inputs = move |job| layout.get_qkv_views(job, SharedPtr::read_only(&packed));

    // SAFETY: the CPU and the shapes were checked, and the heads cover the result once.
    let y = unsafe {
        create_vec_with(len, |y| {
            run_parallel(job_count, |job| {
                forward::<F>(get_inputs(job), layout.get_head_view(job, y, 1))
            })
        })
    };
    let backward = move |dy: Tensor<2>| {
        assert_eq!(dy.dims(), layout.output_dims());
        let dy = Contiguous::<F::Elem>::from_tensor(dy);
        // SAFETY: as above.
        let packed = unsafe {
            create_vec_with(layout.packed_dims().iter().product(), |packed| {
                run_parallel(job_count, |job| {
                    let dy = layout.get_head_view(job, SharedPtr::read_only(&dy), 1);
                    backward::<F>(get_inputs(job), dy, layout.get_qkv_views(job, packed))
                })
            })
        };
        (to_tensor(packed, layout.packed_dims()), None)
    };
    (to_tensor(y, layout.output_dims()), Box::new(backward))
}

/// An fp32 `[keys, queries]` matrix for one panel of queries.
struct ScorePanel {
    words: ScratchBuffer,
    key_count: usize,
    /// The queries in use, rounded up to a multiple of the lane count.
    query_count: usize,
}

// SAFETY (the rest of this file): every `unsafe fn` needs a CPU with `F`'s instructions, and views
// that are valid and of one head. All scratch is written before it is read.
impl ScorePanel {
    fn new<F: Format>(key_count: usize) -> Self {
        Self {
            words: ScratchBuffer::new(key_count * F::PANEL),
            key_count,
            query_count: 0,
        }
    }

    #[inline(always)]
    fn get_ptr<F: Format>(&self, key: usize, query: usize) -> *mut f32 {
        self.words.get_ptr(key * F::PANEL + query)
    }

    /// Computes the dot products of `keys` and `queries`.
    unsafe fn compute_scores<F: Format>(
        &mut self,
        keys: &LeftMatrix,
        queries: &MatrixView<F::Elem>,
    ) {
        self.query_count = queries.row_count.next_multiple_of(F::LANES);
        let to = MatrixView {
            start: self.words.as_shared_ptr(),
            stride: F::PANEL,
            row_count: self.key_count,
            column_count: self.query_count,
        };
        unsafe { multiply_matrices::<F, Fp32<F::V>>(keys, &pack_transposed::<F>(queries), &to) };
    }

    /// Turns the dot products of one vector of queries into the softmax's numerators. Returns the
    /// factor that makes them sum to 1.
    #[inline(always)]
    unsafe fn exponentiate<F: Format>(&self, query: usize, scale: f32) -> F::V {
        unsafe {
            let (first, scale) = (self.get_ptr::<F>(0, query), F::V::splat(scale * LOG2_E));
            let mut max_score = F::V::splat(f32::NEG_INFINITY);
            for key in 0..self.key_count {
                max_score =
                    math::clamp_min(F::V::load(first.add(key * F::PANEL), F::LANES), max_score);
            }
            let mut sum = F::V::splat(0.0);
            for key in 0..self.key_count {
                let offset = first.add(key * F::PANEL);
                let exponential = math::exp2((F::V::load(offset, F::LANES) - max_score) * scale);
                exponential.store(offset, F::LANES);
                sum = sum + exponential;
            }
            F::V::splat(1.0) / sum
        }
    }

    /// Allocates a left operand with one row for each of the panel's queries.
    fn allocate_transposed<F: Format>(&self) -> LeftMatrix {
        LeftMatrix {
            words: ScratchBuffer::new(self.key_count.div_ceil(F::PACK) * F::PANEL),
            strides: [1, F::PANEL],
        }
    }

    /// Writes `value(key)` for one vector of queries to `to`, which must come from
    /// [`allocate_transposed`](Self::allocate_transposed).
    #[inline(always)]
    unsafe fn store_transposed<F: Format>(
        &self,
        to: &LeftMatrix,
        query: usize,
        value: impl Fn(usize) -> F::V,
    ) {
        let (key_count, to) = (self.key_count, to.words.get_ptr(query));
        unsafe {
            for word in 0..key_count.div_ceil(F::PACK) {
                let key = word * F::PACK;
                let next_value = match F::PACK == 2 && key + 1 < key_count {
                    true => value(key + 1),
                    false => F::V::splat(0.0),
                };
                F::pack_rows([value(key), next_value]).store(to.add(word * F::PANEL), F::LANES);
            }
        }
    }
}

unsafe fn forward<F: Format>(
    [queries, keys, values]: [MatrixView<F::Elem>; 3],
    y: MatrixView<F::Elem>,
) {
    let scale = (keys.column_count as f32).sqrt().recip();
    let mut scores = ScorePanel::new::<F>(keys.row_count);
    let weights = scores.allocate_transposed::<F>();
    unsafe {
        let (keys, values) = (LeftMatrix::from_view::<F>(&keys), pack_view::<F>(&values));
        for top in (0..queries.row_count).step_by(F::PANEL) {
            scores.compute_scores::<F>(&keys, &queries.slice_rows(top, F::PANEL));
            F::run_vectorized(
                #[inline(always)]
                || {
                    for query in (0..scores.query_count).step_by(F::LANES) {
                        let inverse_sum = scores.exponentiate::<F>(query, scale);
                        let exponentials = scores.get_ptr::<F>(0, query);
                        scores.store_transposed::<F>(
                            &weights,
                            query,
                            #[inline(always)]
                            move |key| {
                                F::V::load(exponentials.add(key * F::PANEL), F::LANES) * inverse_sum
                            },
                        );
                    }
                },
            );
            multiply_matrices::<F, F>(&weights, &values, &y.slice_rows(top, F::PANEL));
        }
    }
}

unsafe fn backward<F: Format>(
    [queries, keys, values]: [MatrixView<F::Elem>; 3],
    dy: MatrixView<F::Elem>,
    [d_queries, d_keys, d_values]: [MatrixView<F::Elem>; 3],
) {
    let scale = (keys.column_count as f32).sqrt().recip();
    let [mut scores, mut d_weights] = [(); 2].map(|()| ScorePanel::new::<F>(keys.row_count));
    let [weights, d_scores] =
        [(); 2].map(|()| LeftMatrix::new_row_major::<F>(keys.row_count, queries.row_count));
    let d_scores_by_query = scores.allocate_transposed::<F>();
    unsafe {
        let [key_rows, value_rows] = [&keys, &values].map(|view| LeftMatrix::from_view::<F>(view));
        let packed_keys = pack_view::<F>(&keys);
        for top in (0..queries.row_count).step_by(F::PANEL) {
            scores.compute_scores::<F>(&key_rows, &queries.slice_rows(top, F::PANEL));
            d_weights.compute_scores::<F>(&value_rows, &dy.slice_rows(top, F::PANEL));
            F::run_vectorized(
                #[inline(always)]
                || {
                    for query in (0..scores.query_count).step_by(F::LANES) {
                        let inverse_sum = scores.exponentiate::<F>(query, scale);
                        let from = [&scores, &d_weights].map(|panel| panel.get_ptr::<F>(0, query));
                        let to = [&weights, &d_scores]
                            .map(|left| left.get_element_ptr::<F>(0, top + query));
                        let stride = weights.strides[0] * F::PACK;
                        let mut mean = F::V::splat(0.0);
                        for key in 0..keys.row_count {
                            let exponential = F::V::load(from[0].add(key * F::PANEL), F::LANES);
                            let gradient = F::V::load(from[1].add(key * F::PANEL), F::LANES);
                            mean = mean + exponential * gradient;
                        }
                        let (mean, scale) = (mean * inverse_sum, F::V::splat(scale));
                        scores.store_transposed::<F>(
                            &d_scores_by_query,
                            query,
                            #[inline(always)]
                            move |key| {
                                let offset = key * F::PANEL;
                                let weight =
                                    F::V::load(from[0].add(offset), F::LANES) * inverse_sum;
                                let gradient = F::V::load(from[1].add(offset), F::LANES);
                                let d_score = (gradient - mean) * weight * scale;
                                F::store(weight, to[0].add(key * stride), F::LANES);
                                F::store(d_score, to[1].add(key * stride), F::LANES);
                                d_score
                            },
                        );
                    }
                },
            );
            let d_queries = d_queries.slice_rows(top, F::PANEL);
            multiply_matrices::<F, F>(&d_scores_by_query, &packed_keys, &d_queries);
        }
        multiply_matrices::<F, F>(&d_scores, &pack_view::<F>(&queries), &d_keys);
        multiply_matrices::<F, F>(&weights, &pack_view::<F>(&dy), &d_values);
    }
}
