//! The differentiable operations on rows, on every backend, against Burn's autodiff of their
//! definitions.

use burn::tensor::activation::{gelu, relu, softmax};

use super::*;

/// `x` normalized along `axis`, times gamma, plus beta.
fn normalize_along_axis(
    x: Tensor<2>,
    axis: usize,
    [gamma, beta]: [Tensor<1>; 2],
    epsilon: f32,
) -> Tensor<2> {
    let (variance, mean) = x.clone().var_mean_bias(axis);
    (x - mean) / (variance + epsilon).sqrt() * gamma.unsqueeze() + beta.unsqueeze()
}

pub fn run_layer_norm(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (dims, has_fp32_output) = (
        [
            fixture.draw_channel_count(),
            fixture.rng.choice([5, 20, 68, 515, 2052]).unwrap(),
        ],
        fixture.rng.bool(),
    );
    let mut case = GradientCase::new(fixture);
    let x = case.create_leaf(dims, 1.0) + 3.0;
    let weights = [(); 2].map(|()| case.create_leaf([dims[1]], 1.0));
    // The second use adds to the gradient that the first gave.
    let [first, second] = [(); 2].map(|()| match &case.ops {
        Some(ops) => ops.layer_norm(x.clone(), weights.clone(), 1e-3, has_fp32_output),
        None => normalize_along_axis(x.clone(), 1, weights.clone(), 1e-3),
    });
    case.collect_results(Tensor::cat(vec![first, second], 0))
}

#[test]
fn layer_norm_matches_its_definition() {
    compare_with_non_finite_inputs(16, get_default_tolerance, run_layer_norm);
    assert_deterministic(run_layer_norm);
}

pub fn run_row_batch_norm(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let dims @ [row_count, feature_count] = [
        fixture.draw_channel_count() + 4,
        fixture.draw_channel_count(),
    ];
    let [has_relu, has_mask, has_dropout] = [(); 3].map(|()| fixture.rng.bool());
    // The rows that count come first, so that the reference can select them.
    let valid_count = if has_mask {
        fixture.rng.usize(4..=row_count)
    } else {
        row_count
    };
    let mask = (0..row_count)
        .map(|row| f32::from(row < valid_count))
        .collect();
    let row_mask = has_mask.then(|| create_tensor(mask, [row_count, 1], &fixture.backend.device()));
    let dropout = has_dropout.then(|| {
        fixture
            .draw_finite_floats([row_count, 3 * feature_count])
            .narrow(1, feature_count, feature_count)
    });
    let mut case = GradientCase::new(fixture);
    let x = case.create_leaf(dims, 1.0) * 1.001;
    let weights = [(); 2].map(|()| case.create_leaf([feature_count], 1.0));
    let (y, moments) = match &case.ops {
        Some(ops) => {
            let options = RowBatchNormOptions {
                row_mask,
                relu: has_relu,
                dropout,
            };
            let (y, statistics) = ops.batch_norm(x, weights, None, options);
            let BatchStatistics {
                moments,
                correction,
                is_valid,
            } = statistics.unwrap();
            assert_eq!(is_valid.map(read_values), has_mask.then(|| vec![1.0]));
            let factors = create_tensor(vec![1.0, correction], [2, 1], &moments.device());
            (y.slice(..valid_count), moments * factors)
        }
        None => {
            // A masked row is multiplied by 0, so its NaN propagates.
            let nan_marker = (x.clone().without_autodiff().sum_dim(0) * 0.0)
                .expand([valid_count, feature_count]);
            let x = x.slice(..valid_count) + nan_marker;
            let (variance, mean) = x.clone().without_autodiff().var_mean(0);
            let y = normalize_along_axis(x, 0, weights, BATCH_NORM_EPSILON);
            let y = if has_relu { relu(y) } else { y };
            let scaled_mask = dropout.map(|scaled_mask| scaled_mask.slice(..valid_count));
            (
                scaled_mask.into_iter().fold(y, Tensor::mul),
                Tensor::cat(vec![mean, variance], 0),
            )
        }
    };
    if case.fixture.has_non_finite_input {
        // The masked rows' gradients then differ from those of rows that were never selected.
        return vec![read_values(y), read_values(moments)];
    }
    [case.collect_results(y), vec![read_values(moments)]].concat()
}

#[test]
fn batch_norm_of_rows_is_fp32_on_every_backend() {
    compare_with_non_finite_inputs(24, |_| 1e-4, run_row_batch_norm);
}

#[test]
fn one_unmasked_row_gives_invalid_statistics_and_finite_outputs() {
    for (name, backend) in list_backends() {
        let device = backend.device();
        let options = RowBatchNormOptions {
            row_mask: Some(create_tensor(vec![0.0, 1.0, 0.0], [3, 1], &device)),
            ..RowBatchNormOptions::default()
        };
        let (x, weights) = (
            create_tensor(vec![1.0, 5.0, 3.0], [3, 1], &device),
            [2.0, 0.5].map(|value| create_flat_tensor(vec![value], &device)),
        );
        let (y, statistics) =
            Ops::new(backend, ForwardOptions::default()).batch_norm(x, weights, None, options);
        assert_eq!(read_values(y), [0.5; 3], "{name}");
        assert_eq!(
            read_values(statistics.unwrap().is_valid.unwrap()),
            [0.0],
            "{name}"
        );
    }
}

pub fn run_attention(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (batch_size, head_count) = (fixture.rng.usize(1..3), fixture.rng.usize(1..4));
    let head_width = fixture.rng.choice([5, 16, 64, 80]).unwrap();
    let (width, token_count) = (
        head_count * head_width,
        fixture.rng.choice([1, 2, 17, 64, 77, 257, 261]).unwrap(),
    );

    let mut case = GradientCase::new(fixture);
    let x = case.create_compute_dtype_leaf([batch_size * token_count, 16]);
    let projection = Affine {
        weight: case.create_leaf([3 * width, 16], 0.125),
        bias: Some(case.create_leaf([3 * width], 0.125)),
    };
    let y = match &case.ops {
        Some(ops) => ops.self_attention(x, projection, token_count, head_count),
        None => {
            let parts: Vec<_> = linear::apply_affine_fp32(x, projection)
                .split(width, 1)
                .into_iter()
                .map(|part| {
                    part.reshape([batch_size as i32, -1, head_count as i32, head_width as i32])
                })
                .map(|part| part.swap_dims(1, 2))
                .collect();
            let scores = parts[0].clone().matmul(parts[1].clone().t()) / (head_width as f32).sqrt();
            let y = softmax(scores, 3).matmul(parts[2].clone());
            y.swap_dims(1, 2).reshape([-1, width as i32])
        }
    };
    case.collect_results(y)
}

#[test]
fn attention_matches_its_definition() {
    // In 16 bits, the projection rounds the queries and the keys.
    compare_within(
        30,
        |dtype| 2.0 * get_default_tolerance(dtype),
        run_attention,
    );
}

#[test]
fn attention_is_stable_for_scores_whose_exponential_overflows() {
    for (name, backend) in list_backends() {
        let rows = [[300.0, 300.0, 1.0], [-300.0, -300.0, 2.0]];
        let packed = rows.as_flattened().iter().flat_map(|&value| [value; 8]);
        let (y, _) = backend.attention(Attention {
            packed: backend.cast_to_compute_dtype(create_tensor(
                packed.collect(),
                [2, 24],
                &backend.device(),
            )),
            batch_size: 1,
            head_count: 1,
        });
        assert_eq!(
            read_values(y),
            [[1.0; 8], [2.0; 8]].as_flattened(),
            "{name}"
        );
    }
}

/// A random mask, or none, and each row's factor.
fn draw_mask(
    fixture: &mut Fixture,
    sample_count: usize,
    token_count: usize,
) -> (Option<DropPathMask>, Tensor<2>) {
    let drop_rate = fixture.rng.choice([0.0, 0.3, 0.5, 0.9]).unwrap();
    let (sampler, device) = (
        DropPathSampler::new(drop_rate, fixture.rng.f32()),
        fixture.backend.device(),
    );
    let mask = sampler.build_mask(0..sample_count, fixture.rng.bool());
    let factors = (0..sample_count * token_count)
        .map(|row| f32::from(sampler.is_kept(row / token_count)) / (1.0 - drop_rate as f32));
    (
        (drop_rate > 0.0).then(|| mask.map(|array| create_flat_tensor(array, &device))),
        create_tensor(factors.collect(), [sample_count * token_count, 1], &device),
    )
}

/// A linear branch, an MLP and another linear branch, each followed by a layer norm. Each may have
/// a layer scale.
pub fn run_branches(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (sample_count, token_count) = (fixture.rng.usize(1..6), fixture.rng.usize(1..70));
    let (width, hidden) = (
        fixture.rng.choice([9, 24, 132]).unwrap(),
        fixture.rng.choice([7, 40, 136]).unwrap(),
    );
    let [(mlp_mask, mlp_factors), (last_mask, last_factors)] =
        [(); 2].map(|()| draw_mask(fixture, sample_count, token_count));
    let has_layer_scales = [(); 3].map(|()| fixture.rng.bool());
    let mut case = GradientCase::new(fixture);
    let layer_scales =
        has_layer_scales.map(|has_scale| has_scale.then(|| case.create_leaf([width], 1.0)));
    let [stream, x] = [(); 2].map(|()| {
        case.create_leaf([sample_count * token_count, width], 1.0)
            .neg()
    });
    let [first, expansion, contraction, last] = [
        [width, width],
        [hidden, width],
        [width, hidden],
        [width, width],
    ]
    .map(|dims| case.create_layer(dims));
    let norms = [(); 3].map(|()| [(); 2].map(|()| case.create_leaf([width], 0.5)));
    let y = match &case.ops {
        Some(ops) => {
            let bind_norm = |index: usize, mask| NextLayerNorm {
                weights: norms[index].clone(),
                epsilon: 1e-3,
                has_fp32_output: index == 2,
                mask,
            };
            let [first_scale, mlp_scale, last_scale] = layer_scales;
            let (stream, x) = ops.end_branch_with_linear(
                stream.into(),
                x,
                first,
                first_scale,
                bind_norm(0, mlp_mask),
            );
            let (stream, x) = ops.end_branch_with_mlp(
                stream,
                x,
                [expansion, contraction],
                mlp_scale,
                bind_norm(1, last_mask),
            );
            ops.end_branch_with_linear(stream, x, last, last_scale, bind_norm(2, None))
                .1
        }
        None => {
            let apply_norm = |x: &Tensor<2>, index: usize| {
                normalize_along_axis(x.clone(), 1, norms[index].clone(), 1e-3)
            };
            let apply_last_layer = |x, layer, index: usize| {
                let scale = layer_scales[index].clone().map(Tensor::unsqueeze::<2>);
                (scale.into_iter()).fold(linear::apply_affine_fp32(x, layer), Tensor::mul)
            };
            let stream = stream + apply_last_layer(x, first, 0);
            let hidden = gelu(linear::apply_affine_fp32(apply_norm(&stream, 0), expansion));
            let stream = stream + apply_last_layer(hidden, contraction, 1) * mlp_factors;
            let branch = apply_last_layer(apply_norm(&stream, 1), last, 2) * last_factors;
            apply_norm(&(stream + branch), 2)
        }
    };
    case.collect_results(y)
}

#[test]
fn branches_with_stochastic_depth_and_layer_scale_match_their_definition() {
    compare_within(24, |dtype| 2.0 * get_default_tolerance(dtype), run_branches);
    assert_deterministic(run_branches);
}

/// GELU alone, between two identity layers, and its gradient.
pub fn run_gelu(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let ([row_count, width], backend) = (
        [fixture.rng.usize(1..400), fixture.draw_channel_count()],
        fixture.backend.clone(),
    );
    let [x, dy] = [4.0, 1.0].map(|scale| {
        backend.cast_to_compute_dtype(fixture.draw_floats([row_count, width]) * scale)
    });
    let layer = Affine {
        weight: Tensor::eye(width, &backend.device()),
        bias: Some(fixture.draw_floats([width])),
    };
    let (y, saved) = backend.linear_gelu(x, layer.clone(), true);
    let (dz, bias_gradient) =
        backend.compute_gelu_data_grad(dy, layer.weight, saved.unwrap(), layer.bias);
    vec![read_values(y), read_values(dz), read_values(bias_gradient)]
}

#[test]
fn gelu_matches_its_portable_implementation() {
    compare_with_non_finite_inputs(18, get_default_tolerance, run_gelu);
}

#[test]
fn attention_keeps_a_nan_within_its_sample() {
    for (name, backend) in list_backends() {
        let mut fixture = Fixture::new(backend.clone(), 0);
        let packed = fixture
            .draw_floats([2 * 5, 48])
            .slice_fill([1..2, 16..17], f32::NAN);
        let packed = backend.cast_to_compute_dtype(packed);
        let (y, backward) = backend.attention(Attention {
            packed,
            batch_size: 2,
            head_count: 2,
        });
        let gradient = read_values(backward(y.clone()).0);
        let (first, second) = gradient.split_at(5 * 48);
        assert!(first.iter().any(|value| value.is_nan()), "{name}");
        assert!(second.iter().all(|value| value.is_finite()), "{name}");
    }
}

#[test]
fn a_convolution_with_a_bias_matches_its_definition() {
    compare(24, |fixture| {
        let (size, stride, padding) = fixture
            .rng
            .choice([(3, 1, 1), (1, 1, 0), (8, 8, 0), (8, 8, 2), (14, 14, 0)])
            .unwrap();
        let window = Window {
            size,
            stride,
            padding,
        };
        let (dims, output_count) = (
            fixture.draw_image_dims(size + 4),
            fixture.draw_channel_count(),
        );
        let (has_relu, has_fp32_output) = (fixture.rng.bool(), fixture.rng.bool());
        let mut case = GradientCase::new(fixture);
        let (x, layer) = (
            case.create_compute_dtype_leaf(dims),
            case.create_layer([output_count, size, size, dims[3]]),
        );
        let exact = portable::conv(x.clone().cast(DType::F32), layer.weight.clone(), window);
        let exact = linear::add_bias(exact, layer.bias.clone());
        let y = match &case.ops {
            Some(ops) => ops.conv(x, layer, window, has_relu, has_fp32_output),
            None if has_relu => relu(exact.clone()),
            None => exact.clone(),
        };
        // Rounding may put a value near zero on either side of the ReLU.
        case.collect_results(y.mask_fill(exact.abs().lower_elem(0.0501), 0.0))
    });
}
