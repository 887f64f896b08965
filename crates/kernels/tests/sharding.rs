//! The partition into shards, and the time at which each bucket is transferred.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use baton_collective::{Collective, SingleProcessGroup};
use baton_kernels::{
    Backend, BackendKind, BucketTransport, DeviceRequest, ForwardOptions, Ops, PARAMETER_ALIGNMENT,
    PendingBuffer, PendingTensor, ShardExchange, ShardLayout, create_flat_tensor, open_backend,
    read_values,
};
use burn::tensor::Tensor;

fn open_cpu(group: Arc<dyn Collective>) -> Arc<dyn Backend> {
    let request = DeviceRequest {
        backend: BackendKind::Cpu,
        ..DeviceRequest::default()
    };
    open_backend(request, group).unwrap()
}

#[test]
fn shards_partition_the_buffer_and_shrink_with_the_world_size() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (len, world_size) = (PARAMETER_ALIGNMENT * rng.usize(1..200), rng.usize(1..9));
        let layout = ShardLayout::new(len, 0, world_size, Some(rng.usize(1..40)));
        assert!(layout.shard_len() < len / world_size + PARAMETER_ALIGNMENT + 1);
        let (mut owner_counts, start) = (vec![0; len], rng.usize(..len));
        for layout in (0..world_size).map(|rank| layout.with_rank(rank)) {
            let shard: Vec<_> = (0..layout.buckets().len())
                .flat_map(|bucket| layout.get_chunk(bucket).flat)
                .collect();
            assert_eq!(shard.len(), layout.shard_len());
            for owned in layout.list_owned_ranges(&(start..len)) {
                assert_eq!(shard[owned.shard], Vec::from_iter(owned.flat.clone()));
                owned.flat.for_each(|index| owner_counts[index] += 1);
            }
        }
        assert!((0..len).all(|index| owner_counts[index] == usize::from(index >= start)));
    }
}

type EventLog = Arc<Mutex<Vec<String>>>;

/// Logs each reduction, and returns the entire bucket.
struct LoggingTransport(EventLog);

impl BucketTransport for LoggingTransport {
    fn start_all_gather(&self, _: &ShardLayout, _: Tensor<1>) -> PendingBuffer {
        unreachable!("the test gathers no weights")
    }

    fn start_reduce_scatter(&self, bucket: Tensor<1>, _: bool) -> PendingTensor {
        self.0.lock().unwrap().push("reduce".into());
        Box::new(|| bucket)
    }
}

#[test]
fn buckets_start_during_the_backward_pass_once_their_parameters_are_complete() {
    const LEN: usize = 128;
    let (backend, log) = (open_cpu(Arc::new(SingleProcessGroup)), EventLog::default());
    let exchange = ShardExchange::new(
        backend.clone(),
        Box::new(LoggingTransport(log.clone())),
        ShardLayout::new(6 * LEN, 0, 2, Some(6)),
    );
    let reducer = exchange.create_gradient_reducer(backend.create_gradient_buffer(6 * LEN), false);
    let ops = Ops::new(backend.clone(), ForwardOptions::default());
    let create_vector = |value: f32| create_flat_tensor(vec![value; LEN], &backend.device());

    // Each parameter is one bucket. Parameter 1 is used twice, 4 is read but unused, and 5 is never
    // read.
    let (mut x, mut parameters) = (create_vector(1.0).unsqueeze::<2>(), BTreeMap::new());
    for (layer, index) in [0, 1, 2, 1, 3, 4].into_iter().enumerate() {
        let parameter = parameters.entry(index).or_insert_with(|| {
            ops.create_reduced_parameter(create_vector(2.0), reducer.clone(), index * LEN)
        });
        if index == 4 {
            continue;
        }
        let weight = parameter.clone().unsqueeze::<2>();
        let (product, log) = (if layer == 0 { weight } else { x * weight }, log.clone());
        x = ops.with_gradient(
            product.clone(),
            product.without_autodiff(),
            move |gradient| {
                log.lock().unwrap().push(format!("layer {layer}"));
                gradient
            },
        );
    }
    ops.attach_parameters(x.sum()).backward();

    // Layer 3 reads no new parameter, so it is deeper than parameter 3's node, and runs before it.
    assert_eq!(
        log.lock().unwrap().join(", "),
        "reduce, reduce, layer 4, layer 3, reduce, layer 2, reduce, layer 1, reduce, layer 0, reduce"
    );
    // The loss is the sum of w0 * w1 * w2 * w1 * w3.
    let gradient: Vec<_> = reducer
        .wait_for_gradient()
        .into_iter()
        .map(read_values)
        .collect();
    assert_eq!(
        gradient,
        [16.0, 32.0, 16.0, 16.0, 0.0, 0.0].map(|value| vec![value; LEN])
    );
}

/// The second step gathers the fp32 ranges in one call. With the larger ones it gathers all weights
/// in fp32 instead.
#[cfg(target_os = "linux")]
#[test]
fn fp32_reads_are_exact_beside_a_16_bit_gather() {
    use burn::tensor::DType;

    const LEN: usize = 37 * PARAMETER_ALIGNMENT;
    let get_weight = |index: usize| (index as f32 + 0.5).sin();
    let run_rank = move |rank: usize| {
        let (name, timeout) = (
            format!("sharding {}", std::process::id()),
            std::time::Duration::from_secs(120),
        );
        let group: Arc<dyn Collective> =
            Arc::new(baton_collective::SharedMemory::join(&name, rank, 3, timeout).unwrap());
        let (backend, layout) = (
            open_cpu(group.clone()),
            ShardLayout::new(LEN, rank, 3, Some(4)),
        );
        let upload_values = |values: Vec<f32>| create_flat_tensor(values, &backend.device());
        let indices = (0..4).flat_map(|bucket| layout.get_chunk(bucket).flat);
        let shard = upload_values(indices.map(get_weight).collect());
        for fp32_ranges in [[0..10, 500..700, 2300..LEN], [0..10, 64..1500, 2300..LEN]] {
            let exchange =
                ShardExchange::open(backend.clone(), group.clone(), layout.clone()).unwrap();
            for _ in 0..2 {
                let autocast_shard = shard.clone().cast(DType::BF16);
                let weights = exchange.start_weight_gather(shard.clone(), Some(autocast_shard));
                for range in fp32_ranges.clone() {
                    let actual = read_values(weights.read_range(range.clone(), false));
                    assert_eq!(actual, Vec::from_iter(range.map(get_weight)));
                }
                // This backend has no autocast copy, so it would not round an fp32 gather.
                let actual = weights.read_range(100..LEN, true).cast(DType::BF16);
                let expected =
                    upload_values((100..LEN).map(get_weight).collect()).cast(DType::BF16);
                assert_eq!(read_values(actual), read_values(expected));
            }
        }
        group.finish().unwrap();
    };
    std::thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || run_rank(rank));
        }
    });
}
