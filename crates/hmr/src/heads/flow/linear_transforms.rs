//! The flow's linear transforms, ActNorm and then an LU-factored matrix, for all layers at once.

use baton_kernels::{Affine, create_tensor};
use baton_models::{Builder, FlatParameters, Init, Param, ParameterKind, Pass};
use burn::tensor::activation::softplus;
use burn::tensor::{Device, Int, Tensor, TensorData};

/// The lower bound of the diagonal of U.
const MIN_DIAGONAL: f32 = 1e-3;

/// Constants for triangular `side` x `side` matrices.
struct TriangularMasks {
    side: usize,
    /// For the strict lower and upper triangle: the index of each matrix element among the
    /// triangle's entries, and `[1, side, side]`, 1 inside the triangle.
    gather_indices: [(Tensor<1, Int>, Tensor<3>); 2],
    /// Level `k` is 1 where two diagonal blocks of side `2^k` meet in one of twice that side.
    levels: Vec<Tensor<3>>,
    identity: Tensor<3>,
}

impl TriangularMasks {
    fn new(side: usize, device: &Device) -> Self {
        let list_elements = || (0..side * side).map(|index| (index / side, index % side));
        let create_mask = |is_inside: &dyn Fn(usize, usize) -> bool| {
            let values = list_elements().map(|(row, column)| f32::from(is_inside(row, column)));
            create_tensor(values.collect(), [1, side, side], device)
        };
        let create_gather_indices = |is_inside: &dyn Fn(usize, usize) -> bool| {
            let mut count = 0;
            let indices = list_elements().map(|(row, column)| {
                count += i64::from(is_inside(row, column));
                (count - 1).max(0)
            });
            let indices = TensorData::new(indices.collect(), [side * side]);
            (Tensor::from_data(indices, device), create_mask(is_inside))
        };
        Self {
            side,
            gather_indices: [
                create_gather_indices(&|row, column| column < row),
                create_gather_indices(&|row, column| column > row),
            ],
            levels: (0..side.next_power_of_two().ilog2())
                .map(|level| create_mask(&|row, column| (row ^ column) >> level == 1))
                .collect(),
            identity: create_mask(&|row, column| row == column),
        }
    }

    /// From the rows of `entries`, each a strict triangle in row-major order, to `[rows, side, side]`.
    fn unpack_triangles(&self, entries: Tensor<2>, upper: bool) -> Tensor<3> {
        let (indices, mask) = self.gather_indices[usize::from(upper)].clone();
        let dims = [entries.dims()[0], self.side, self.side];
        entries.select(1, indices).reshape(dims) * mask
    }

    /// The inverses of the identity plus each of `strict`, `[count, side, side]`, strictly triangular.
    ///
    /// Each level merges the inverses of two diagonal blocks into that of the block around them. Unlike
    /// a series in powers of `strict`, this has no intermediate value that is larger than a block of the result.
    fn invert_unit_triangular(&self, strict: Tensor<3>) -> Tensor<3> {
        let mask_off_diagonal = |level: &Tensor<3>| strict.clone() * level.clone();
        let pairs = self.identity.clone() - mask_off_diagonal(&self.levels[0]);
        self.levels[1..].iter().fold(pairs, |blocks, level| {
            blocks.clone()
                - blocks
                    .clone()
                    .matmul(mask_off_diagonal(level))
                    .matmul(blocks)
        })
    }
}

/// The tensors of all layers, one layer to a row.
pub struct LinearTransforms {
    log_scale: Param<2>,
    shift: Param<2>,
    initialized: Param<2>,
    lower: Param<2>,
    upper: Param<2>,
    diagonal: Param<2>,
    bias: Param<2>,
    masks: TriangularMasks,
}

/// Each layer's ActNorm and LU step, as one affine map and its inverse.
pub struct AffineTransforms {
    pub forward: Vec<Affine<2>>,
    pub inverse: Vec<Affine<2>>,
    /// `[1]`: the log-determinant of all forward maps together.
    pub log_determinant: Tensor<1>,
}

/// The log-scales and shifts that standardize values of these means and standard deviations.
fn compute_standardization(means: &[f32], stds: &[f32]) -> [Vec<f32>; 2] {
    let pairs = means.iter().zip(stds);
    [
        stds.iter().map(|std_dev| -std_dev.ln()).collect(),
        pairs.map(|(mean, std_dev)| -mean / std_dev).collect(),
    ]
}

impl LinearTransforms {
    /// The first layer standardizes values of these `means` and this `std_dev`; the others are the identity.
    pub fn new(
        builder: &mut Builder,
        layer_count: usize,
        means: &[f32],
        std_dev: f32,
        device: &Device,
    ) -> Self {
        let side = means.len();
        let list_layer_inits =
            |transform_index: usize, name: &'static str, first_init: Init, other_value: f32| {
                let inits = [first_init]
                    .into_iter()
                    .chain(std::iter::repeat(Init::Constant(other_value)));
                let names = (0..layer_count)
                    .map(move |layer| format!("{}.{name}", 3 * layer + transform_index));
                names.zip(inits)
            };
        let list_constant_inits = |transform_index, name, value| {
            list_layer_inits(transform_index, name, Init::Constant(value), value)
        };
        let [log_scale, shift] =
            compute_standardization(means, &vec![std_dev; side]).map(Init::Values);
        let (entries, unit_diagonal) = (side * (side - 1) / 2, (1.0 - MIN_DIAGONAL).exp_m1().ln());
        Self {
            log_scale: builder.declare_stacked_tensors(
                list_layer_inits(0, "log_scale", log_scale, 0.0),
                [side],
                ParameterKind::Trainable,
            ),
            shift: builder.declare_stacked_tensors(
                list_layer_inits(0, "shift", shift, 0.0),
                [side],
                ParameterKind::Trainable,
            ),
            initialized: builder.declare_stacked_tensors(
                list_constant_inits(0, "initialized", 0.0),
                [],
                ParameterKind::Frozen,
            ),
            lower: builder.declare_stacked_tensors(
                list_constant_inits(1, "lower_entries", 0.0),
                [entries],
                ParameterKind::Trainable,
            ),
            upper: builder.declare_stacked_tensors(
                list_constant_inits(1, "upper_entries", 0.0),
                [entries],
                ParameterKind::Trainable,
            ),
            diagonal: builder.declare_stacked_tensors(
                list_constant_inits(1, "unconstrained_upper_diag", unit_diagonal),
                [side],
                ParameterKind::Trainable,
            ),
            bias: builder.declare_stacked_tensors(
                list_constant_inits(1, "bias", 0.0),
                [side],
                ParameterKind::Trainable,
            ),
            masks: TriangularMasks::new(side, device),
        }
    }

    /// Each layer's flag that its ActNorm is initialized from data.
    pub fn get_initialized_flags<'a>(
        &self,
        weights: &'a mut FlatParameters<Vec<f32>>,
    ) -> &'a mut [f32] {
        self.initialized.get_values_mut(weights)
    }

    /// Initializes the first ActNorm to standardize values of these means and standard deviations.
    pub fn initialize_first_actnorm(
        &self,
        weights: &mut FlatParameters<Vec<f32>>,
        means: &[f32],
        stds: &[f32],
    ) {
        let values = compute_standardization(means, stds);
        for (param, values) in [self.log_scale, self.shift].into_iter().zip(values) {
            param
                .slice_rows(0..1)
                .get_values_mut(weights)
                .copy_from_slice(&values);
        }
    }

    pub fn compute_affine_transforms(&self, pass: &Pass) -> AffineTransforms {
        let TriangularMasks { identity, .. } = &self.masks;
        // Each is `[layers, side, 1]`.
        let [log_scale, shift, diagonal, bias] =
            [self.log_scale, self.shift, self.diagonal, self.bias]
                .map(|param| pass.get_parameter(param).unsqueeze_dim::<3>(2));
        let (scale, diagonal) = (
            log_scale.clone().exp(),
            softplus(diagonal, 1.0) + MIN_DIAGONAL,
        );
        let lower = self
            .masks
            .unpack_triangles(pass.get_parameter(self.lower), false);
        let upper = self
            .masks
            .unpack_triangles(pass.get_parameter(self.upper), true);
        let matrix = (lower.clone() + identity.clone())
            .matmul(upper.clone() + diagonal.clone() * identity.clone());

        // U is its diagonal times a triangle with ones on the diagonal.
        let (layer_count, pivots) = (lower.dims()[0], diagonal.clone().without_autodiff());
        let strict = vec![
            lower.without_autodiff(),
            upper.without_autodiff() / pivots.clone(),
        ];
        let inverses = self.masks.invert_unit_triangular(Tensor::cat(strict, 0));
        let [lower, upper] =
            [0, layer_count].map(|start| inverses.clone().narrow(0, start, layer_count));
        let mut inverse = upper.matmul(lower / pivots);
        if pass.is_training() {
            // This adds 0, and gives the inverse its derivative in two matmuls.
            let zero_with_gradient = matrix.clone() - matrix.clone().without_autodiff();
            inverse = inverse.clone() - inverse.clone().matmul(zero_with_gradient).matmul(inverse);
        }

        let split_layers = |weights: Tensor<3>, biases: Tensor<3>| {
            let get_layer = |layer| Affine {
                weight: weights.clone().narrow(0, layer, 1).flatten(0, 1),
                bias: Some(biases.clone().narrow(0, layer, 1).flatten(0, 2)),
            };
            (0..layer_count).map(get_layer).collect()
        };
        AffineTransforms {
            forward: split_layers(
                matrix.clone() * scale.clone().swap_dims(1, 2),
                matrix.matmul(shift.clone()) + bias.clone(),
            ),
            inverse: split_layers(
                inverse.clone() / scale.clone(),
                (inverse.matmul(bias) + shift).neg() / scale,
            ),
            log_determinant: (log_scale + diagonal.log()).sum(),
        }
    }
}
