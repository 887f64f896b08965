//! The CPU's convolution gradients when the output gradient is zero at most pixels.

use std::sync::Arc;

use baton_kernels::{BackendKind, DeviceRequest, Window, create_tensor, open_backend, read_values};

#[test]
fn sparse_gradients_match_the_dense_path() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for iteration in 0..60 {
        let request = DeviceRequest {
            backend: BackendKind::Cpu,
            mixed_precision: iteration % 2 == 0,
            ..DeviceRequest::default()
        };
        let backend =
            open_backend(request, Arc::new(baton_collective::SingleProcessGroup)).unwrap();
        let size = rng.usize(2..6);
        let window = Window {
            size,
            stride: rng.usize(1..3),
            padding: rng.usize(0..=size / 2),
        };
        let (dims, output_count) = (
            [3, rng.usize(5..14), rng.usize(5..14), rng.usize(1..40)],
            rng.usize(1..40),
        );
        // Values that are exact in 16 bits, and whose sums nearly are.
        let mut create_random_tensor = |dims: [usize; 4]| {
            let values = (0..dims.iter().product()).map(|_| f32::from(rng.i8(-1..=1)));
            create_tensor(values.collect(), dims, &backend.device())
        };
        let [x, accumulated_gradient] =
            [dims; 2].map(|dims| create_random_tensor(dims).cast(backend.dtype()));
        let (weight, [output_height, output_width]) = (
            create_random_tensor([output_count, size, size, dims[3]]),
            [1, 2].map(|axis| window.compute_output_size(dims[axis])),
        );
        let nonzero_mask = (create_random_tensor([3, output_height, output_width, 1])
            + create_random_tensor([3, output_height, output_width, 1]))
        .equal_elem(2.0)
        .float();
        let dy =
            create_random_tensor([3, output_height, output_width, output_count]) * nonzero_mask;
        let [sparse, dense] = [0.0, 1e-20].map(|offset| {
            let dy = (dy.clone() + offset).cast(backend.dtype());
            let compute_data_grad = |accumulated_gradient| {
                read_values(backend.compute_conv_data_grad(
                    dy.clone(),
                    weight.clone(),
                    window,
                    dims,
                    accumulated_gradient,
                ))
            };
            [
                compute_data_grad(None),
                compute_data_grad(Some(accumulated_gradient.clone())),
                read_values(backend.compute_conv_weight_grad(x.clone(), dy.clone(), window)),
            ]
            .concat()
        });
        let is_close = sparse.len() == dense.len()
            && sparse.iter().zip(dense).all(|(a, b)| (a - b).abs() < 1e-6);
        assert!(is_close, "{dims:?} to {output_count} through {window:?}");
    }
}
