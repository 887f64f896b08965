//! The capture device as a backend.

use baton_collective::{Collective, SingleProcessGroup};
use baton_kernels::{
    BATCH_NORM_EPSILON, BatchNormParameters, Collectives, DeviceContext, LayerNormBackward,
    Operations, Optimizer, StepExecutor,
};
use burn::tensor::{DType, Device, Tensor, activation, module};

pub const NHWC_TO_NCHW: [usize; 4] = [0, 3, 1, 2];
pub const NCHW_TO_NHWC: [usize; 4] = [0, 2, 3, 1];

/// Uses the portable implementations, except for three that are single operations in both Burn and
/// ONNX.
pub struct RecordingBackend(pub Device);

impl StepExecutor for RecordingBackend {}
impl Optimizer for RecordingBackend {}

impl DeviceContext for RecordingBackend {
    fn device(&self) -> Device {
        self.0.clone()
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn device_name(&self) -> String {
        "the recorder for ONNX".into()
    }
}

impl Collectives for RecordingBackend {
    fn group(&self) -> &dyn Collective {
        &SingleProcessGroup
    }
}

impl Operations for RecordingBackend {
    fn batch_norm(
        &self,
        x: Tensor<4>,
        norm: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        let [mean, variance] = [0, 1].map(|row| norm.moments.clone().narrow(0, row, 1));
        let y = module::batch_norm(
            x.permute(NHWC_TO_NCHW),
            norm.gamma.clone(),
            norm.beta.clone(),
            mean.squeeze_dim(0),
            variance.squeeze_dim(0),
            BATCH_NORM_EPSILON.into(),
        );
        let y = (residual.into_iter()).fold(y.permute(NCHW_TO_NHWC), Tensor::add);
        if relu { activation::relu(y) } else { y }
    }

    fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        module::adaptive_avg_pool2d(x.permute(NHWC_TO_NCHW), [1, 1]).flatten(1, 3)
    }

    fn layer_norm(
        &self,
        x: Tensor<2>,
        [gamma, beta]: [Tensor<1>; 2],
        epsilon: f64,
        _dtype: DType,
    ) -> (Tensor<2>, LayerNormBackward) {
        (
            module::layer_norm(x, gamma, Some(beta), epsilon),
            Box::new(|_, _| unreachable!("a recording has no backward pass")),
        )
    }
}
