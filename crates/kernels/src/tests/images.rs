//! Pooling and standardization.

use super::*;

pub fn run_pooling(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    // The host executor compiles each window, so these are few: overlapping, adjacent and with
    // gaps.
    let (size, stride, padding) = fixture
        .rng
        .choice([(3, 2, 1), (3, 1, 0), (2, 2, 1), (2, 3, 0)])
        .unwrap();
    let window = Window {
        size,
        stride,
        padding,
    };
    let dims = fixture.draw_image_dims(size);
    let x = fixture.draw_image(dims);
    let (y, indices) = fixture.backend.max_pool(x.clone(), window);
    let (dy, features) = (
        fixture.draw_image(y.dims()),
        fixture.draw_floats([dims[0], dims[3]]),
    );
    let dx = fixture
        .backend
        .compute_max_pool_grad(dy, dims, indices, window);
    vec![
        read_values(y),
        read_values(dx),
        read_values(fixture.backend.mean_pool(x)),
        read_values(fixture.backend.compute_mean_pool_grad(features, dims)),
    ]
}

#[test]
fn pooling_matches_its_portable_implementation() {
    compare_with_non_finite_inputs(60, get_default_tolerance, run_pooling);
}

pub fn run_standardization(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let dims = [
        fixture.rng.usize(1..4),
        fixture.rng.usize(2..30),
        fixture.rng.usize(2..30),
        3,
    ];
    let pixels: Vec<_> = (0..dims.iter().product())
        .map(|_| fixture.rng.u8(..))
        .collect();
    let fixed = Standardization::Fixed {
        mean: [0.485, 0.456, 0.406],
        std: [0.229, 0.224, 0.225],
    };
    [fixed, Standardization::PerImage]
        .map(|standardization| {
            read_values(
                fixture
                    .backend
                    .standardize(fixture.backend.upload(&pixels, dims), standardization),
            )
        })
        .into()
}

#[test]
fn standardizing_matches_its_portable_implementation() {
    compare(10, run_standardization);
}

/// One seed, since wgpu compiles its shaders for each shape.
#[cfg(feature = "wgpu")]
#[test]
fn wgpu_matches_the_portable_operations_of_a_resnet() {
    let request = DeviceRequest {
        backend: BackendKind::Wgpu,
        allow_gpu: true,
        ..DeviceRequest::default()
    };
    let backends = vec![name_backend(open_backend(request, create_group()).unwrap())];
    for case in [
        gemm::run_convolution,
        batch_norm::run_batch_norm,
        run_pooling,
    ] {
        compare_backends(&backends, 1, get_default_tolerance, &[None], case);
    }
}
