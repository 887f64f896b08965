//! The differentiable operations against Burn's own autodiff.

use super::*;

#[test]
fn backward_passes_match_autodiff_through_a_residual_block() {
    for seed in 0..8 {
        let fixed_moments = seed % 4 == 3;
        let compute_gradients = |is_fused: bool| {
            let rng = &mut Rng::with_seed(seed);
            let ops = Ops::new(
                cpu::open(false, &create_group()).unwrap(),
                ForwardOptions {
                    sync_batch_norm: None,
                    recompute: seed % 2 == 0,
                },
            );
            let x = create_random_tensor(rng, [3, 9, 8, 5])
                .autodiff()
                .require_grad();
            let convs = [(); 3].map(|()| {
                create_random_tensor(rng, [5, 3, 3, 5])
                    .autodiff()
                    .require_grad()
            });
            let vectors =
                [(); 7].map(|()| create_random_tensor(rng, [5]).autodiff().require_grad());
            let matrix = create_random_tensor(rng, [5, 5]).autodiff().require_grad();
            let moments = fixed_moments.then(|| create_random_tensor(rng, [2, 5]).abs() + 9.0);
            let window = Window::centred(3, 1);
            let apply_layer = |x: Tensor<4>, index: usize, residual: Option<Tensor<4>>| {
                let (conv, gamma, beta) = (
                    convs[index].clone(),
                    vectors[2 * index].clone(),
                    vectors[2 * index + 1].clone(),
                );
                if is_fused {
                    return ops
                        .conv_batch_norm(
                            x,
                            ConvBatchNormWeights {
                                conv,
                                gamma,
                                beta,
                                moments: moments.clone(),
                            },
                            window,
                            residual,
                            true,
                        )
                        .0;
                }
                let z = portable::conv(x, conv, window);
                let moments = moments
                    .clone()
                    .unwrap_or_else(|| portable::compute_moments(z.clone()));
                portable::batch_norm(
                    z,
                    &BatchNormParameters {
                        moments,
                        gamma,
                        beta,
                    },
                    residual,
                    true,
                )
            };
            let fork = apply_layer(x.clone(), 0, None);
            let joined = apply_layer(apply_layer(fork.clone(), 1, None), 2, Some(fork));
            let pool = Window::centred(3, 2);
            let last = Affine {
                weight: matrix.clone(),
                bias: Some(vectors[6].clone()),
            };
            let y = if is_fused {
                ops.linear(
                    ops.mean_pool(ops.max_pool(joined, pool)),
                    last,
                    LinearPrecision::Fp32Output,
                )
            } else {
                linear::apply_affine_fp32(
                    portable::mean_pool(portable::max_pool(joined, pool).0),
                    last,
                )
            };
            let all_gradients = (y * create_random_tensor(rng, [3, 5])).sum().backward();
            let images = [x]
                .into_iter()
                .chain(convs)
                .map(|leaf| read_values(leaf.grad(&all_gradients).unwrap()));
            let vectors = vectors.map(|leaf| read_values(leaf.grad(&all_gradients).unwrap()));
            images
                .chain(vectors)
                .chain([read_values(matrix.grad(&all_gradients).unwrap())])
                .collect::<Vec<_>>()
        };
        for (index, (actual, expected)) in compute_gradients(true)
            .iter()
            .zip(compute_gradients(false))
            .enumerate()
        {
            assert_close(
                actual,
                &expected,
                1e-4,
                &format!("seed {seed}, gradient {index}"),
            );
        }
    }
}
