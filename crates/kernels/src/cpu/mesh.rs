//! Skins two batches of meshes and sums their differences, in one pass that stores no posed vertex.
//!
//! A vector holds one value of several samples. Joints with a skinning weight of 0 are skipped.

use burn::tensor::Tensor;

use super::buffer::{Contiguous, SharedPtr, create_vec_with, to_tensor};
use super::rows::for_each_row;
use super::simd::{Format, Vector, for_each_vector};
use crate::mesh::TRANSFORM_LEN;
use crate::{FusedOutput, VertexErrorInputs};

/// The operands, in the layout of [`UnskinnedMeshes`](crate::UnskinnedMeshes). Each pair is the
/// prediction, then the target.
struct Operands {
    rest_vertices: [Contiguous<f32>; 2],
    transforms: [Contiguous<f32>; 2],
    skinning_weights: Contiguous<f32>,
    vertex_count: usize,
    joint_count: usize,
    sample_count: usize,
}

/// One vertex of a vector of samples.
struct SkinnedVertex<V> {
    /// The prediction at rest.
    rest: [V; 3],
    /// The prediction's blended transform.
    transform: [V; TRANSFORM_LEN],
    /// The posed prediction minus the posed target.
    difference: [V; 3],
}

impl Operands {
    fn new([rest_vertices, transforms]: [Tensor<2>; 2], inputs: VertexErrorInputs) -> Self {
        let [vertex_count, joint_count] = inputs.skinning_weights.dims();
        let sample_count = transforms.dims()[1];
        let read_pair = |pair: [Tensor<2>; 2], row_count: usize| {
            pair.map(|tensor| {
                assert_eq!(tensor.dims(), [row_count, sample_count]);
                Contiguous::from_tensor(tensor.without_autodiff())
            })
        };
        let targets = inputs.targets;
        Self {
            rest_vertices: read_pair([rest_vertices, targets.rest_vertices], 3 * vertex_count),
            transforms: read_pair(
                [transforms, targets.transforms],
                TRANSFORM_LEN * joint_count,
            ),
            skinning_weights: Contiguous::from_tensor(inputs.skinning_weights.without_autodiff()),
            vertex_count,
            joint_count,
            sample_count,
        }
    }

    fn get_pointers(&self) -> Pointers<'_> {
        Pointers {
            rest_vertices: (self.rest_vertices.each_ref())
                .map(|values| SharedPtr::read_only(values)),
            transforms: (self.transforms.each_ref()).map(|values| SharedPtr::read_only(values)),
            skinning_weights: &self.skinning_weights,
            joint_count: self.joint_count,
            sample_count: self.sample_count,
        }
    }

    /// `[1, samples]`
    fn compute_errors<F: Format>(&self) -> Tensor<2> {
        let (pointers, sample_count) = (self.get_pointers(), self.sample_count);
        let errors = for_each_row::<F>(
            self.vertex_count,
            sample_count,
            #[inline(always)]
            move |vertex, sums| {
                for_each_vector::<F>(
                    sample_count,
                    #[inline(always)]
                    // SAFETY: `for_each_row` checks CPU support, and the ranges are within the shapes.
                    |sample, count| unsafe {
                        let zero = F::V::splat(0.0);
                        let mut sum = zero;
                        for value in pointers.skin::<F::V>(vertex, sample, count).difference {
                            sum = sum + value.select_if_greater(zero, value, zero - value);
                        }
                        sums.add(sample, sum, count);
                    },
                );
            },
        );
        to_tensor(errors, [1, sample_count])
    }

    /// The gradients of the predicted rest vertices and transforms. `dy` is `[1, samples]`.
    fn compute_gradients<F: Format>(&self, dy: Tensor<2>) -> [Tensor<2>; 2] {
        let (pointers, sample_count) = (self.get_pointers(), self.sample_count);
        assert_eq!(dy.dims(), [1, sample_count]);
        let dy = Contiguous::<f32>::from_tensor(dy);
        let (dy, transform_rows) = (SharedPtr::read_only(&dy), TRANSFORM_LEN * self.joint_count);
        let mut transform_gradient = Vec::new();
        // SAFETY: `for_each_row` checks CPU support, the ranges are within the shapes, and each
        // vertex's rows are written entirely, by one job.
        let rest_gradient = unsafe {
            create_vec_with(3 * self.vertex_count * sample_count, |rest_gradient| {
                transform_gradient = for_each_row::<F>(
                    self.vertex_count,
                    transform_rows * sample_count,
                    #[inline(always)]
                    move |vertex, sums| {
                        for_each_vector::<F>(
                            sample_count,
                            #[inline(always)]
                            |sample, count| {
                                let skinned = pointers.skin::<F::V>(vertex, sample, count);
                                let dy = F::V::load(dy.get_ptr(sample), count);
                                let (rest, transform) = skinned.backpropagate(dy);
                                for (axis, value) in rest.into_iter().enumerate() {
                                    let offset = pointers.get_offset(3 * vertex + axis, sample);
                                    value.store(rest_gradient.get_ptr(offset), count);
                                }
                                for (joint, weight) in pointers.iter_influences(vertex) {
                                    for (index, &value) in transform.iter().enumerate() {
                                        let row = TRANSFORM_LEN * joint + index;
                                        let offset = pointers.get_offset(row, sample);
                                        sums.add(offset, value * F::V::splat(weight), count);
                                    }
                                }
                            },
                        );
                    },
                );
            })
        };
        [
            to_tensor(rest_gradient, [3 * self.vertex_count, sample_count]),
            to_tensor(transform_gradient, [transform_rows, sample_count]),
        ]
    }
}

/// [`Operands`] in a form that jobs copy.
#[derive(Clone, Copy)]
struct Pointers<'a> {
    rest_vertices: [SharedPtr<f32>; 2],
    transforms: [SharedPtr<f32>; 2],
    skinning_weights: &'a [f32],
    joint_count: usize,
    sample_count: usize,
}

impl Pointers<'_> {
    #[inline(always)]
    fn get_offset(self, row: usize, sample: usize) -> usize {
        row * self.sample_count + sample
    }

    /// The joints that move `vertex_index`, with their weights.
    #[inline(always)]
    fn iter_influences(self, vertex_index: usize) -> impl Iterator<Item = (usize, f32)> {
        let weights = &self.skinning_weights[vertex_index * self.joint_count..][..self.joint_count];
        (weights.iter().copied().enumerate()).filter(|&(_, weight)| weight != 0.0)
    }

    /// Skins `vertex_index` of `count` samples from `sample` on.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`, and the vertex and the samples must exist.
    #[inline(always)]
    unsafe fn skin<V: Vector>(
        self,
        vertex_index: usize,
        sample: usize,
        count: usize,
    ) -> SkinnedVertex<V> {
        // SAFETY: guaranteed by the caller; `Operands::new` checked the shapes.
        unsafe {
            let zero = V::splat(0.0);
            let (mut rest, mut transform) = ([zero; 3], [zero; TRANSFORM_LEN]);
            let mut posed_vertices = [[zero; 3]; 2];
            // The prediction comes last, so that its values remain.
            for mesh in [1, 0] {
                transform = [zero; TRANSFORM_LEN];
                for (joint, weight) in self.iter_influences(vertex_index) {
                    for (index, sum) in transform.iter_mut().enumerate() {
                        let offset = self.get_offset(TRANSFORM_LEN * joint + index, sample);
                        let value = V::load(self.transforms[mesh].get_ptr(offset), count);
                        *sum = value.mul_add(V::splat(weight), *sum);
                    }
                }
                for (axis, value) in rest.iter_mut().enumerate() {
                    let offset = self.get_offset(3 * vertex_index + axis, sample);
                    *value = V::load(self.rest_vertices[mesh].get_ptr(offset), count);
                }
                for (axis, sum) in posed_vertices[mesh].iter_mut().enumerate() {
                    *sum = transform[9 + axis];
                    for (column, &value) in rest.iter().enumerate() {
                        *sum = transform[3 * column + axis].mul_add(value, *sum);
                    }
                }
            }
            let [mut difference, target] = posed_vertices;
            for (value, target) in difference.iter_mut().zip(target) {
                *value = *value - target;
            }
            SkinnedVertex {
                rest,
                transform,
                difference,
            }
        }
    }
}

impl<V: Vector> SkinnedVertex<V> {
    /// The gradients of `rest` and `transform`, where `dy` is that of the error.
    #[inline(always)]
    fn backpropagate(&self, dy: V) -> ([V; 3], [V; TRANSFORM_LEN]) {
        // SAFETY: `dy` exists only on a CPU that supports `V`.
        let zero = unsafe { V::splat(0.0) };
        let (mut rest, mut transform) = ([zero; 3], [zero; TRANSFORM_LEN]);
        for (axis, &difference) in self.difference.iter().enumerate() {
            let unless_positive = zero.select_if_greater(difference, zero - dy, zero);
            let position_gradient = difference.select_if_greater(zero, dy, unless_positive);
            transform[9 + axis] = position_gradient;
            for (column, sum) in rest.iter_mut().enumerate() {
                *sum = self.transform[3 * column + axis].mul_add(position_gradient, *sum);
                transform[3 * column + axis] = self.rest[column] * position_gradient;
            }
        }
        (rest, transform)
    }
}

pub fn compute_vertex_errors<F: Format>(
    predictions: &[Tensor<2>; 2],
    inputs: &VertexErrorInputs,
) -> FusedOutput<2> {
    let operands = Operands::new(predictions.clone(), inputs.clone());
    FusedOutput {
        output: operands.compute_errors::<F>(),
        backward: Box::new(move |dy| operands.compute_gradients::<F>(dy)),
    }
}
