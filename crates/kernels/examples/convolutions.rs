//! Times the CPU's convolution kernels on ResNet's layers: `convolutions [BATCH [IMAGE_SIZE]]`.
//!
//! GFLOP/s are based on a direct convolution's operation count, although the kernels skip the
//! padding and Winograd's algorithm needs fewer multiplications.

use std::sync::Arc;
use std::time::Instant;

use baton_kernels::{Allocator, BackendKind, DeviceRequest, Window, create_tensor};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn main() -> anyhow::Result<()> {
    baton_kernels::prepare_process();
    let parse_argument = |index, default| {
        std::env::args()
            .nth(index)
            .map_or(Ok(default), |text| text.parse::<usize>())
    };
    let (batch_size, image_size) = (parse_argument(1, 32)?, parse_argument(2, 224)?);
    let request = DeviceRequest {
        backend: BackendKind::Cpu,
        mixed_precision: true,
        ..DeviceRequest::default()
    };
    let backend =
        baton_kernels::open_backend(request, Arc::new(baton_collective::SingleProcessGroup))?;
    let create_random_tensor = |dims: [usize; 4]| {
        create_tensor(
            (0..dims.iter().product())
                .map(|_| fastrand::f32() - 0.5)
                .collect(),
            dims,
            &backend.device(),
        )
    };

    let mut layers = vec![(image_size, 3, 64, Window::centred(7, 2))];
    for stage in 0..4 {
        let (feature_map_size, channel_count) = (image_size >> (stage + 2), 64 << stage);
        layers.extend([
            (
                feature_map_size,
                channel_count,
                channel_count,
                Window::centred(3, 1),
            ),
            (
                feature_map_size,
                channel_count,
                4 * channel_count,
                Window::POINTWISE,
            ),
            (
                feature_map_size,
                4 * channel_count,
                channel_count,
                Window::POINTWISE,
            ),
        ]);
        layers.extend((stage > 0).then_some((
            2 * feature_map_size,
            channel_count,
            channel_count,
            Window::centred(3, 2),
        )));
    }
    println!(
        "{}\nside   in  out window  GFLOP/s: forward, data gradient, weight gradient",
        backend.device_name()
    );
    for (feature_map_size, input_channels, output_channels, window) in layers {
        let (dims, weight) = (
            [
                batch_size,
                feature_map_size,
                feature_map_size,
                input_channels,
            ],
            create_random_tensor([output_channels, window.size, window.size, input_channels]),
        );
        let x = create_random_tensor(dims).cast(backend.dtype());
        let dy = backend.conv(x.clone(), weight.clone(), window);
        let gigaflop_count =
            2e-9 * (dy.shape().num_elements() * window.size.pow(2) * input_channels) as f64;
        let measure_throughput = |run: &dyn Fn()| {
            let measure_duration = |_| {
                let start_time = Instant::now();
                run();
                start_time.elapsed()
            };
            let mut durations: Vec<_> = (0..15).map(measure_duration).collect();
            durations.sort();
            gigaflop_count / durations[7].as_secs_f64()
        };
        println!(
            "{feature_map_size:4} {input_channels:4} {output_channels:4} {0}x{0}/{1} {2:18.0} {3:14.0} {4:16.0}",
            window.size,
            window.stride,
            measure_throughput(&|| drop(backend.compute_conv_moments(
                x.clone(),
                weight.clone(),
                window
            ))),
            measure_throughput(&|| drop(backend.compute_conv_data_grad(
                dy.clone(),
                weight.clone(),
                window,
                dims,
                None
            ))),
            measure_throughput(&|| drop(backend.compute_conv_weight_grad(
                x.clone(),
                dy.clone(),
                window
            ))),
        );
    }
    Ok(())
}
