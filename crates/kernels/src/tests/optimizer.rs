//! The gradient buffer, the gradient's norm and the update.

use super::*;

/// Up to 12 groups with random hyperparameters. They start at multiples of `alignment`.
fn draw_groups(rng: &mut Rng, len: usize, alignment: usize) -> Vec<ParameterGroup> {
    let mut bounds: Vec<_> = (0..rng.usize(..12))
        .map(|_| rng.usize(..len) / alignment * alignment)
        .chain([0, len])
        .collect();
    bounds.sort_unstable();
    bounds.dedup();
    let groups = bounds.array_windows().map(|&[start, end]| ParameterGroup {
        range: start..end,
        learning_rate_multiplier: rng.f64(),
        weight_decay: rng.f64() / 2.0,
        is_clipped: rng.u8(..4) > 0,
        is_delayed: rng.u8(..4) == 0,
    });
    groups.collect()
}

pub fn run_update(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let alignment = fixture.rng.choice([1, PARAMETER_ALIGNMENT]).unwrap();
    let len = fixture.rng.usize(64..40_000).next_multiple_of(alignment);
    let backend = fixture.backend.clone();
    let split = fixture.rng.usize(1..len);
    let gradient = vec![
        fixture.draw_floats([split]),
        fixture.draw_floats([len - split]),
    ];
    let (kind, state_count, nesterov) = match fixture.rng.bool() {
        true => (OptimizerKind::AdamW, 2, false),
        false => (OptimizerKind::Sgd, 1, fixture.rng.bool()),
    };
    let config = OptimizerConfig {
        kind,
        betas: fixture.rng.choice([[0.9, 0.999], [0.0, 0.95]]).unwrap(),
        epsilon: fixture.rng.choice([1e-8, 0.1]).unwrap(),
        momentum: 0.9,
        nesterov,
        groups: draw_groups(&mut fixture.rng, len, alignment),
    };
    let config = match fixture.rng.bool() {
        true => config,
        false => config.exclude_delayed_groups(),
    };
    let weights = fixture.draw_floats([len]);
    let buffers = OptimizerBuffers {
        state: (0..state_count)
            .map(|_| fixture.draw_finite_floats([len]).abs() + 0.01)
            .collect(),
        ema: fixture.rng.bool().then(|| fixture.draw_floats([len])),
        autocast_weights: backend.cast_weights(&weights),
        weights,
    };
    let [
        learning_rate,
        update_count,
        loss_scale,
        clipping_divisor,
        skip,
    ] = [
        0.1,
        fixture.rng.choice([1.0, 7.0, 1e6]).unwrap(),
        2.0,
        3.0,
        f32::from(fixture.rng.u8(..4) == 0),
    ]
    .map(|value| create_flat_tensor(vec![value], &backend.device()));
    let inputs = OptimizerStepInputs {
        learning_rate,
        update_count,
        delayed_update_count: create_flat_tensor(vec![2.0], &backend.device()),
        loss_scale,
        clipping_divisor,
        skip,
        ema_weight: create_flat_tensor(vec![0.1], &backend.device()),
    };
    let norm = backend.compute_l2_norm(gradient.clone());
    let new = backend.update_weights(buffers, gradient, &config, &inputs);
    if let Some(copy) = new.autocast_weights {
        let rounded = new.weights.clone().cast(copy.dtype());
        assert_close(
            &read_values(copy),
            &read_values(rounded),
            0.0,
            "the autocast weights",
        );
    }
    let buffers = [new.weights, norm]
        .into_iter()
        .chain(new.state)
        .chain(new.ema);
    buffers.map(read_values).collect()
}

#[test]
fn updates_match_their_portable_implementation() {
    compare_with_non_finite_inputs(24, |_| 2e-5, run_update);
    assert_deterministic(run_update);
}

#[test]
fn each_group_has_its_own_rate_decay_and_divisor() {
    for (name, backend) in list_backends() {
        let create_filled_tensor =
            |value, len| create_flat_tensor(vec![value; len], &backend.device());
        let groups = [(0..64, 1.0, 0.0, true), (64..128, 0.5, 1.0, false)].map(
            |(range, learning_rate_multiplier, weight_decay, is_clipped)| ParameterGroup {
                range,
                is_delayed: false,
                learning_rate_multiplier,
                weight_decay,
                is_clipped,
            },
        );
        let config = OptimizerConfig {
            kind: OptimizerKind::Sgd,
            betas: [0.0; 2],
            epsilon: 0.0,
            momentum: 0.5,
            nesterov: false,
            groups: groups.into(),
        };
        let [
            learning_rate,
            update_count,
            loss_scale,
            clipping_divisor,
            skip,
        ] = [0.25, 1.0, 2.0, 8.0, 0.0].map(|value| create_filled_tensor(value, 1));
        let inputs = OptimizerStepInputs {
            learning_rate,
            update_count,
            loss_scale,
            clipping_divisor,
            skip,
            delayed_update_count: create_filled_tensor(1.0, 1),
            ema_weight: create_filled_tensor(0.0, 1),
        };
        let buffers = OptimizerBuffers {
            weights: create_filled_tensor(4.0, 128),
            state: vec![create_filled_tensor(0.0, 128)],
            ema: None,
            autocast_weights: None,
        };
        let new = backend.update_weights(
            buffers,
            vec![create_filled_tensor(16.0, 128)],
            &config,
            &inputs,
        );
        let [weights, state] = [new.weights, new.state[0].clone()].map(read_values);
        // 4 - 0.25 * (16 / 8), and 4 - 0.125 * (16 / 2 + 4)
        assert_eq!(weights, [[3.5; 64], [2.5; 64]].concat(), "{name}");
        assert_eq!(state, [[2.0; 64], [12.0; 64]].concat(), "{name}");
    }
}

#[test]
fn a_gradient_buffer_sums_each_step_alone_and_zeroes_unused_parameters() {
    for (name, backend) in list_backends() {
        let (buffer, device) = (backend.create_gradient_buffer(3 * 64), backend.device());
        // The weight at `offset` is used `use_count` times in each of two micro-batches. cuBLAS may
        // take a single row for a bias instead of an accumulator, so one weight has that shape.
        for (offset, use_count, row_count) in [(0, 1, 2), (128, 2, 2), (64, 1, 2), (0, 2, 1)] {
            for _ in 0..2 {
                let ops = Ops::new(backend.clone(), ForwardOptions::default());
                let weight = ops.create_parameter(
                    create_tensor(vec![1.0; 3 * row_count], [row_count, 3], &device),
                    buffer.clone(),
                    offset,
                );
                let apply_layer = |_| {
                    let layer = Affine {
                        weight: weight.clone(),
                        bias: None,
                    };
                    let x = create_tensor(vec![1.0, 2.0, 3.0], [1, 3], &device);
                    ops.linear(x, layer, LinearPrecision::Fp32Output).sum()
                };
                // Burn's own operations add 1 to each element.
                let loss = (0..use_count)
                    .map(apply_layer)
                    .fold(weight.clone().sum(), Tensor::add);
                let values = weight
                    .grad_remove(&mut loss.backward())
                    .unwrap()
                    .flatten(0, 1);
                buffer.add_parts(vec![GradientPart { offset, values }]);
            }
            let mut expected = vec![0.0; 3 * 64];
            let row = [1.0, 2.0, 3.0].map(|x| 2.0 * (use_count as f32 * x + 1.0));
            expected[offset..][..3 * row_count].copy_from_slice(&row.repeat(row_count));
            assert_eq!(
                read_values(backend.flatten(buffer.take_gradient())),
                expected,
                "{name}"
            );
        }
    }
}
