//! Convolutions and linear layers.

use super::*;

pub fn run_convolution(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let size = fixture.rng.choice([1, 2, 3, 3, 5, 7]).unwrap();
    let window = Window {
        size,
        stride: fixture.rng.usize(1..4),
        padding: fixture.rng.usize(0..=size / 2),
    };
    let (dims, output_count) = (
        fixture.draw_image_dims(size - 2 * window.padding + usize::from(size == 2)),
        fixture.draw_channel_count(),
    );
    run_convolution_with_shape(fixture, dims, output_count, window)
}

/// Shapes that the CPU mostly computes by Winograd's algorithm.
pub fn run_winograd_convolution(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let [input_count, output_count] =
        [[32, 48, 64, 144], [32, 42, 80, 128]].map(|choices| fixture.rng.choice(choices).unwrap());
    let [batch_size, height, width, _] = fixture.draw_image_dims(4);
    run_convolution_with_shape(
        fixture,
        [batch_size, height, width, input_count],
        output_count,
        Window::centred(3, 1),
    )
}

fn run_convolution_with_shape(
    fixture: &mut Fixture,
    dims: [usize; 4],
    output_count: usize,
    window: Window,
) -> Vec<Vec<f32>> {
    let size = window.size;
    let (x, weight) = (
        fixture.draw_image(dims),
        fixture.draw_floats([output_count, size, size, dims[3]]),
    );
    let backend = fixture.backend.clone();
    println!("{dims:?} to {output_count} channels through {window:?}");
    let (y, moments) = backend.compute_conv_moments(x.clone(), weight.clone(), window);
    let (dy, accumulated_gradient) = (fixture.draw_image(y.dims()), fixture.draw_image(dims));
    let norm = BatchNormParameters {
        moments: fixture.draw_floats([2, output_count]).abs() + 0.5,
        gamma: fixture.draw_floats([output_count]),
        beta: fixture.draw_floats([output_count]),
    };
    let (residual, relu) = (fixture.rng.bool().then(|| dy.clone()), fixture.rng.bool());
    vec![
        read_values(backend.apply_conv_batch_norm(
            x.clone(),
            weight.clone(),
            window,
            &norm,
            residual,
            relu,
        )),
        read_values(y),
        read_values(moments),
        read_values(backend.conv(x.clone(), weight.clone(), window)),
        read_values(backend.compute_conv_data_grad(dy.clone(), weight.clone(), window, dims, None)),
        read_values(backend.compute_conv_data_grad(
            dy.clone(),
            weight,
            window,
            dims,
            Some(accumulated_gradient.clone()),
        )),
        read_values(backend.compute_conv_weight_grad(x, dy, window)),
        read_values(accumulated_gradient),
    ]
}

#[test]
fn convolution_matches_its_portable_implementation() {
    compare(120, run_convolution);
    compare(30, run_winograd_convolution);
}

#[test]
fn modified_weights_are_not_read_from_the_cache() {
    for (name, backend) in list_backends() {
        let mut buffer = create_flat_tensor(vec![1.0, 2.0, 3.0, 4.0], &backend.device());
        let compute_sums = |buffer: &Tensor<1>| {
            let x =
                create_tensor(vec![1.0; 2], [1, 1, 1, 2], &backend.device()).cast(backend.dtype());
            [0, 2, 0].map(|start| {
                let weight = buffer.clone().narrow(0, start, 2).reshape([1, 1, 1, 2]);
                read_values(backend.conv(x.clone(), weight, Window::POINTWISE))[0]
            })
        };
        backend.mark_weights_constant(vec![buffer.clone()]);
        assert_eq!(compute_sums(&buffer), [3.0, 7.0, 3.0], "{name}");
        buffer.inplace(|buffer| buffer + 1.0);
        assert_eq!(compute_sums(&buffer), [5.0, 9.0, 5.0], "{name}");
    }
}

#[test]
fn the_variance_is_exact_with_a_large_mean() {
    for (name, backend) in list_backends() {
        let pixels = (0..1000).map(|index| 4096.0 + (index % 2) as f32).collect();
        let x = create_tensor(pixels, [10, 10, 10, 1], &backend.device());
        let moments = match backend.dtype() {
            DType::F32 => {
                backend
                    .compute_conv_moments(
                        x,
                        Tensor::ones([1; 4], &backend.device()),
                        Window::POINTWISE,
                    )
                    .1
            }
            _ => backend.compute_moments(x),
        };
        assert_eq!(read_values(moments), [4096.5, 0.25], "{name}");
    }
}

pub fn run_linear(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (batch_size, input_count) = (
        fixture.rng.usize(1..4),
        fixture.draw_channel_count() * fixture.rng.usize(1..10),
    );
    let (row_count, output_count) = (
        batch_size * fixture.draw_channel_count(),
        fixture.draw_channel_count(),
    );
    let (backend, is_fp32) = (fixture.backend.clone(), fixture.rng.u8(..4) == 0);
    let [x, dy] = [input_count, output_count].map(|column_count| {
        match fixture.draw_floats([row_count, column_count]) {
            operand if is_fp32 => operand,
            operand => backend.cast_to_compute_dtype(operand),
        }
    });
    let layer = fixture.draw_affine([output_count, input_count]);
    let mut list_epilogues = |column_count| {
        let residual = fixture.draw_floats([row_count, column_count]);
        [
            Epilogue::Cast(DType::F32),
            Epilogue::Cast(x.dtype()),
            Epilogue::AddResidual(residual),
        ]
    };
    let y = list_epilogues(output_count)
        .map(|epilogue| backend.linear(x.clone(), layer.clone(), epilogue));
    let dx = list_epilogues(input_count).map(|epilogue| {
        backend.compute_linear_data_grad(dy.clone(), layer.weight.clone(), epilogue)
    });
    let weight = backend.compute_linear_weight_grad(x, dy);
    y.into_iter()
        .chain(dx)
        .chain([weight])
        .map(read_values)
        .collect()
}

#[test]
fn linear_matches_its_portable_implementation() {
    compare(40, run_linear);
}

#[test]
fn an_fp32_linear_layer_does_not_round_its_operands() {
    for (name, backend) in list_backends() {
        let create_operand = || create_tensor(vec![1.0 + 1.0 / 2048.0], [1, 1], &backend.device());
        let layer = Affine {
            weight: create_operand(),
            bias: None,
        };
        let y = Ops::new(backend.clone(), ForwardOptions::default()).linear(
            create_operand(),
            layer,
            LinearPrecision::Fp32,
        );
        assert_eq!(read_values(y), [(1f32 + 1.0 / 2048.0).powi(2)], "{name}");
    }
}

#[test]
fn a_samples_convolution_does_not_depend_on_its_batch() {
    for (name, backend) in cpu::list_backends(&create_group()) {
        let mut fixture = Fixture::new(backend.clone(), 0);
        for size in [2, 6, 7, 11] {
            let (x, weight) = (
                fixture.draw_image([9, size, size, 32]),
                fixture.draw_floats([48, 3, 3, 32]),
            );
            let apply_conv = |x| backend.conv(x, weight.clone(), Window::centred(3, 1));
            let expected = read_values(apply_conv(x.clone().narrow(0, 5, 1)));
            assert_eq!(
                read_values(apply_conv(x).narrow(0, 5, 1)),
                expected,
                "{name}, {size}"
            );
        }
    }
}
