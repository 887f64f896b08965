//! Random chains of operations, which mix transposes and reshapes with operations that must propagate the axis order.

use baton_kernels::create_tensor;
use burn::tensor::ops::PadMode;
use burn::tensor::{Tensor, activation};
use fastrand::Rng;

/// The same chain for one `seed` at any batch size. The batch is the first axis of `x` and of the result.
pub fn apply_random_chain(mut x: Tensor<4>, seed: u64) -> Tensor<4> {
    let (mut rng, mut batch_axis) = (Rng::with_seed(seed), 0);
    for _ in 0..10 {
        let (mut dims, mut axes) = (x.dims(), [0, 1, 2, 3]);
        rng.shuffle(&mut axes);
        let permuted_batch_axis = axes.iter().position(|&axis| axis == batch_axis).unwrap();
        let other_axis = (batch_axis + rng.usize(1..4)) % 4;
        x = match rng.usize(..12) {
            0..3 => {
                batch_axis = permuted_batch_axis;
                x.permute(axes)
            }
            3 | 4 => {
                batch_axis = permuted_batch_axis;
                x.reshape(axes.map(|axis| dims[axis]))
            }
            5 => x.flip([axes[0]]),
            6 => x.narrow(
                other_axis,
                dims[other_axis] / 3,
                dims[other_axis].div_ceil(2),
            ),
            7 => x.mean_dim(other_axis),
            8 => activation::softmax(x, other_axis) * dims[other_axis] as f32,
            9 => Tensor::cat(vec![x.clone().flip([other_axis]).neg(), x], other_axis),
            10 => {
                let mut padding = [(0, 0); 4];
                padding[other_axis] = (1, 2);
                x.pad(padding, PadMode::Constant(0.5))
            }
            _ => {
                (dims[batch_axis], dims[other_axis]) = (1, 1);
                let values = (0..dims.iter().product()).map(|_| rng.f32());
                create_tensor(values.collect(), dims, &x.device()) - x
            }
        };
    }
    x.swap_dims(0, batch_axis)
}
