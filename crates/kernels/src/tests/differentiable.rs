//! Test cases whose results are an output and the gradients of their inputs.

use super::*;

/// The inputs of one case.
pub struct GradientCase<'a> {
    pub fixture: &'a mut Fixture,
    leaves: Vec<Tensor<1>>,
    /// `None` for the reference.
    pub ops: Option<Ops>,
}

impl<'a> GradientCase<'a> {
    pub fn new(fixture: &'a mut Fixture) -> Self {
        let options = ForwardOptions {
            sync_batch_norm: None,
            recompute: fixture.rng.bool(),
        };
        let is_optimized = !fixture.is_reference();
        Self {
            ops: is_optimized.then(|| Ops::new(fixture.backend.clone(), options)),
            leaves: Vec::new(),
            fixture,
        }
    }

    /// Random values times `scale`, which should be a power of 2.
    pub fn create_leaf<const D: usize>(&mut self, dims: [usize; D], scale: f32) -> Tensor<D> {
        let flat = self.fixture.draw_floats([dims.iter().product()]) * scale;
        self.leaves.push(flat.autodiff().require_grad());
        self.leaves[self.leaves.len() - 1].clone().reshape(dims)
    }

    pub fn create_compute_dtype_leaf<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        self.create_leaf(dims, 0.5)
            .cast(self.fixture.backend.dtype())
    }

    pub fn create_layer<const D: usize>(&mut self, dims: [usize; D]) -> Affine<D> {
        Affine {
            weight: self.create_leaf(dims, 0.125),
            bias: self
                .fixture
                .rng
                .bool()
                .then(|| self.create_leaf([dims[0]], 1.0)),
        }
    }

    /// `y`, and each input's gradient.
    pub fn collect_results<const D: usize>(self, y: Tensor<D>) -> Vec<Vec<f32>> {
        let y = y.cast(DType::F32);
        let all_gradients = (y.clone() * self.fixture.draw_finite_floats(y.dims()))
            .sum()
            .backward();
        let get_gradient = |leaf: &Tensor<1>| {
            leaf.grad(&all_gradients)
                .unwrap_or_else(|| leaf.zeros_like())
        };
        let gradients = self.leaves.iter().map(get_gradient);
        [read_values(y)]
            .into_iter()
            .chain(gradients.map(read_values))
            .collect()
    }
}
