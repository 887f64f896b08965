//! The arguments of the fused operations.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor, TensorData};

/// The epsilon that batch norm adds to a variance before the square root, as in PyTorch.
pub const BATCH_NORM_EPSILON: f32 = 1e-5;

/// Added to the standard deviation in per-image standardization, on the 0..1 scale, so that a
/// constant image stays finite.
pub const IMAGE_EPSILON: f32 = 1e-6;

/// The geometry of a convolution or a pooling layer: a square kernel's size, stride and padding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(alias = "ConvGeometry")]
pub struct Window {
    /// Its height and width, in pixels.
    pub size: usize,
    /// The stride, in pixels.
    pub stride: usize,
    /// Pixels added on every side.
    pub padding: usize,
}

impl Window {
    /// The window of a linear layer seen as a convolution.
    pub const POINTWISE: Self = Self::centred(1, 1);

    /// A window of odd `size`, padded so that a stride of 1 keeps the image's size.
    #[doc(alias = "with_same_padding")]
    pub const fn centred(size: usize, stride: usize) -> Self {
        Self {
            size,
            stride,
            padding: size / 2,
        }
    }

    /// The output size along an axis of `input` pixels.
    pub fn compute_output_size(&self, input: usize) -> usize {
        (input + 2 * self.padding - self.size) / self.stride + 1
    }
}

/// How 8-bit pixels become network input. Values are on the 0..1 scale.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standardization {
    /// The same mean and standard deviation for each channel of every image.
    Fixed {
        /// The mean of the red, green and blue channel.
        mean: [f32; 3],
        /// The standard deviation of each channel.
        std: [f32; 3],
    },
    /// Each image's own channel means and standard deviations.
    PerImage,
}

/// Batch norm's per-channel parameters, all fp32.
#[derive(Debug, Clone)]
pub struct BatchNormParameters {
    /// `[2, channels]`: the mean, then the biased variance.
    pub moments: Tensor<2>,
    /// `[channels]`
    pub gamma: Tensor<1>,
    /// `[channels]`
    pub beta: Tensor<1>,
}

/// The ReLU that followed a batch norm, as its backward pass needs it.
#[derive(Debug, Clone)]
pub struct ReluMask {
    /// In a form that only the same backend reads. The portable one is the ReLU's output.
    pub(crate) values: DispatchTensor,
    /// Whether a residual was added. If not, a backend may derive the sign from the norm's input.
    pub(crate) has_residual: bool,
}

/// The result of a kernel with `N` differentiable inputs.
pub struct FusedOutput<const N: usize> {
    /// The kernel's output.
    pub output: Tensor<2>,
    /// From the output's gradient to those of the inputs.
    pub backward: Box<dyn FnOnce(Tensor<2>) -> [Tensor<2>; N] + Send>,
}

/// Which pixels max pooling chose, in a form that only the same backend reads.
#[derive(Debug, Clone)]
pub struct MaxPoolIndices(pub(crate) DispatchTensor);

/// An fp32 tensor of `values`.
pub fn create_tensor<const D: usize>(
    values: Vec<f32>,
    dims: [usize; D],
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, dims), (device, DType::F32))
}

/// The values of `tensor` on the host, in row-major order. Waits for the device.
pub fn read_values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor
        .cast(DType::F32)
        .into_data()
        .try_into_vec()
        .expect("the tensor was just cast to fp32")
}

/// An fp32 tensor of rank 1.
pub fn create_flat_tensor(values: Vec<f32>, device: &Device) -> Tensor<1> {
    let len = values.len();
    create_tensor(values, [len], device)
}
