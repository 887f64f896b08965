//! Iterative error feedback, shared by the regressor and the decoder: an estimate starts at the mean
//! parameters, and each iteration adds a residual.

use baton_models::{Builder, Init, Linear, Param, ParameterKind, Pass};
use burn::tensor::Tensor;

use super::mean_params::MeanParams;

/// The readouts and the means of the pose, the betas and the camera.
pub struct IterativeReadout {
    readouts: [Linear; 3],
    means: [Param<2>; 3],
}

impl IterativeReadout {
    /// The readouts take `width` features, and are initialized near zero if `use_xavier_init`. The
    /// means are model tensors named `names`, so a checkpoint overrides them.
    pub fn new(
        builder: &mut Builder,
        width: usize,
        use_xavier_init: bool,
        means: MeanParams,
        names: [&str; 3],
    ) -> Self {
        Self {
            readouts: std::array::from_fn(|index| {
                let (builder, len) = (
                    builder.at(["decpose", "decshape", "deccam"][index]),
                    means[index].len(),
                );
                match use_xavier_init {
                    true => Linear::with_xavier_init(builder, width, len, 0.01),
                    false => Linear::new(builder, width, len),
                }
            }),
            means: std::array::from_fn(|index| {
                let values = means[index].clone();
                builder.declare_tensor(
                    names[index],
                    [1, values.len()],
                    ParameterKind::Frozen,
                    Init::Values(values),
                )
            }),
        }
    }

    /// The means, each as `[batch, len]`.
    pub fn get_initial_estimate(&self, pass: &Pass, batch: usize) -> [Tensor<2>; 3] {
        self.means.map(|mean| pass.get_parameter(mean)).map(|mean| {
            let len = mean.dims()[1];
            mean.expand([batch, len])
        })
    }

    /// Adds to `estimate` the readouts' residuals for `hidden`, `[batch, width]`.
    pub fn refine(
        &self,
        pass: &Pass,
        mut estimate: [Tensor<2>; 3],
        hidden: Tensor<2>,
    ) -> [Tensor<2>; 3] {
        for (value, readout) in estimate.iter_mut().zip(&self.readouts) {
            *value = readout.forward(pass, hidden.clone()) + value.clone();
        }
        estimate
    }
}
