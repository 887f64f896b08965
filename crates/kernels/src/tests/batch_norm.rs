//! Batch norm, in its stages.

use super::*;

/// Rounding may put a value near zero on either side of the ReLU, so those get no gradient.
fn mask_near_relu_threshold(
    dy: Tensor<4>,
    x: &Tensor<4>,
    norm: &BatchNormParameters,
    residual: &Option<Tensor<4>>,
) -> Tensor<4> {
    let exact = portable::batch_norm(x.clone().cast(DType::F32), norm, residual.clone(), false);
    dy.mask_fill(exact.abs().lower_elem(0.0501), 0.0)
}

pub fn run_batch_norm(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let dims = fixture.draw_image_dims(5);
    let (x, dy, channels) = (fixture.draw_image(dims), fixture.draw_image(dims), dims[3]);
    let moments = Tensor::cat(
        vec![
            fixture.draw_finite_floats([1, channels]),
            fixture.draw_finite_floats([1, channels]).abs() + 0.1,
        ],
        0,
    );
    let norm = BatchNormParameters {
        moments,
        gamma: fixture.draw_finite_floats([channels]),
        beta: fixture.draw_floats([channels]),
    };
    let (relu, residual) = (fixture.rng.bool(), fixture.rng.bool());
    let residual_input = residual.then(|| fixture.draw_image(dims));
    let dy = mask_near_relu_threshold(dy, &x, &norm, &residual_input);
    let backend = &fixture.backend;
    let (y, mask) = if relu {
        let (y, mask) = backend.apply_batch_norm_with_mask(x.clone(), &norm, residual_input);
        (y, Some(mask))
    } else {
        (
            backend.batch_norm(x.clone(), &norm, residual_input, false),
            None,
        )
    };
    let (moments, mask) = (backend.compute_moments(x.clone()), mask.as_ref());
    let (dy, sums) = backend.compute_batch_norm_parameter_grads(dy, x.clone(), &norm, mask);
    let pixel_count = dims[..3].iter().product();
    let [dx, residual_gradient] =
        backend.compute_batch_norm_data_grad(dy, x, &norm, mask, sums.clone(), pixel_count);
    let mut results = vec![
        read_values(y),
        read_values(moments),
        read_values(sums),
        read_values(dx),
    ];
    results.extend(residual.then(|| read_values(residual_gradient)));
    results
}

#[test]
fn batch_norm_matches_its_portable_implementation() {
    compare_with_non_finite_inputs(60, get_default_tolerance, run_batch_norm);
    assert_deterministic(run_batch_norm);
}

/// Splits a batch among ranks, as sync-BN does. The reference takes the moments of the entire
/// batch.
pub fn run_merged_moments(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let [_, height, width, channel_count] = fixture.draw_image_dims(1);
    let sizes: Vec<_> = (0..fixture.rng.usize(1..5))
        .map(|_| fixture.rng.usize(1..4))
        .collect();
    let (sample_count, backend) = (sizes.iter().sum(), fixture.backend.clone());
    let x = fixture.draw_floats([sample_count, height, width, channel_count]);
    if fixture.is_reference() {
        return vec![read_values(portable::compute_moments(x))];
    }
    let rows = x.split_with_sizes(sizes, 0).into_iter().map(|part| {
        let fraction = create_flat_tensor(
            vec![part.dims()[0] as f32 / sample_count as f32],
            &backend.device(),
        );
        Tensor::cat(
            vec![backend.compute_moments(part).flatten(0, 1), fraction],
            0,
        )
    });
    vec![read_values(
        backend.merge_moments(Tensor::stack(rows.collect(), 0)),
    )]
}

#[test]
fn merged_moments_equal_those_of_the_entire_batch() {
    compare_with_non_finite_inputs(18, |_| 2e-5, run_merged_moments);
}
