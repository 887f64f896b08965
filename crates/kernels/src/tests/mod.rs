//! Compares each optimized kernel with its portable implementation on random, irregular shapes, and
//! each backward pass with Burn's autodiff of the portable forward pass.

mod backward;
mod batch_norm;
mod body;
mod differentiable;
mod drop_path;
mod gemm;
mod images;
mod mesh;
#[cfg(feature = "host-executor")]
mod mutations;
mod optimizer;
mod transformer;

use std::sync::Arc;

use baton_collective::{Collective, SingleProcessGroup};
use burn::tensor::{DType, Device, Tensor};
use fastrand::Rng;

use crate::*;
use differentiable::GradientCase;

/// The portable implementations in fp32, on the CPU.
struct Reference;

impl StepExecutor for Reference {}
impl Operations for Reference {}
impl Optimizer for Reference {}

impl DeviceContext for Reference {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn device_name(&self) -> String {
        "portable".into()
    }
}

impl Collectives for Reference {
    fn group(&self) -> &dyn Collective {
        &SingleProcessGroup
    }
}

fn create_group() -> Arc<dyn Collective> {
    Arc::new(SingleProcessGroup)
}

/// Random values that bfloat16 represents exactly, so that every backend has the same inputs.
fn create_random_tensor<const D: usize>(rng: &mut Rng, dims: [usize; D]) -> Tensor<D> {
    let values = (0..dims.iter().product())
        .map(|_| rng.i32(-128..=128) as f32 / 64.0)
        .collect();
    create_tensor(values, dims, &Device::flex())
}

/// A backend under test, and the generator of its inputs. The same seed gives the reference the
/// same inputs.
struct Fixture {
    backend: Arc<dyn Backend>,
    rng: Rng,
    /// If set, one element of one of the next few random tensors is replaced by this value.
    non_finite_value: Option<f32>,
    has_non_finite_input: bool,
}

/// Computes some results from random inputs.
type TestCase = fn(&mut Fixture) -> Vec<Vec<f32>>;

impl Fixture {
    fn new(backend: Arc<dyn Backend>, seed: u64) -> Self {
        Self {
            backend,
            rng: Rng::with_seed(seed),
            non_finite_value: None,
            has_non_finite_input: false,
        }
    }

    fn is_reference(&self) -> bool {
        self.backend.device_name() == Reference.device_name()
    }

    fn draw_floats<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        let mut values = read_values(create_random_tensor(&mut self.rng, dims));
        if let Some(value) = self.non_finite_value.take_if(|_| self.rng.bool()) {
            let index = self.rng.usize(..values.len());
            (values[index], self.has_non_finite_input) = (value, true);
        }
        create_tensor(values, dims, &self.backend.device())
    }

    /// As [`draw_floats`](Self::draw_floats), for a tensor that is always finite.
    fn draw_finite_floats<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        create_tensor(
            read_values(create_random_tensor(&mut self.rng, dims)),
            dims,
            &self.backend.device(),
        )
    }

    fn draw_image(&mut self, dims: [usize; 4]) -> Tensor<4> {
        self.draw_floats(dims).cast(self.backend.dtype())
    }

    /// A layer with a weight of shape `dims`, and often a bias.
    fn draw_affine<const D: usize>(&mut self, dims: [usize; D]) -> Affine<D> {
        Affine {
            weight: self.draw_floats(dims),
            bias: (self.rng.u8(..4) > 0).then(|| self.draw_floats([dims[0]])),
        }
    }

    /// A size that is small, or just around a multiple of a vector, a panel or a block.
    fn draw_channel_count(&mut self) -> usize {
        self.rng
            .choice([1, 2, 3, 7, 16, 17, 24, 31, 33, 64, 65, 130, 136, 259])
            .unwrap()
    }

    fn draw_image_dims(&mut self, min_size: usize) -> [usize; 4] {
        [
            self.rng.usize(1..6),
            self.rng.usize(min_size..min_size + 12),
            self.rng.usize(min_size..min_size + 12),
            self.draw_channel_count(),
        ]
    }
}

/// Where `expected` is NaN or infinite, `actual` must be one of those too.
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    let finite_values = expected.iter().filter(|value| value.is_finite());
    let max_magnitude = finite_values.fold(1e-3f32, |max_magnitude, value| {
        max_magnitude.max(value.abs())
    });
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_close = match expected.is_finite() {
            true => (actual - expected).abs() <= tolerance * max_magnitude,
            false => !actual.is_finite(),
        };
        assert!(
            is_close,
            "{context}, element {index}: {actual} != {expected}"
        );
    }
}

type NamedBackends = Vec<(String, Arc<dyn Backend>)>;

fn name_backend(backend: Arc<dyn Backend>) -> (String, Arc<dyn Backend>) {
    (
        format!("{}, {:?}", backend.device_name(), backend.dtype()),
        backend,
    )
}

/// The CUDA backend in each type: on the GPU if there is one, else on the host executor if it is
/// built in.
fn open_cuda_backends() -> NamedBackends {
    let try_open_backend = |(mixed_precision, half_type)| {
        let request = DeviceRequest {
            allow_gpu: true,
            mixed_precision,
            half_type,
            ..DeviceRequest::default()
        };
        if request.find_cuda_device().unwrap().is_some() {
            return Some(open_backend(request, create_group()).unwrap());
        }
        cfg_select! {
            feature = "host-executor" => {
                let executor = Box::new(baton_fused::executor::HostExecutor);
                Some(libtorch::open_host_executor(request, &create_group(), executor))
            }
            _ => None,
        }
    };
    let precisions = [
        (false, HalfType::Auto),
        (true, HalfType::Auto),
        (true, HalfType::Fp16),
    ];
    precisions
        .into_iter()
        .filter_map(try_open_backend)
        .map(name_backend)
        .collect()
}

/// Every instruction set of this CPU, and every other backend and device that is built in and
/// present.
fn list_backends() -> NamedBackends {
    let mut available: Vec<_> = cpu::list_backends(&create_group())
        .into_iter()
        .map(|(name, backend)| (name.to_string(), backend))
        .collect();
    for mixed_precision in [false, true]
        .into_iter()
        .filter(|_| cfg!(feature = "libtorch"))
    {
        let request = DeviceRequest {
            backend: BackendKind::Libtorch,
            mixed_precision,
            ..DeviceRequest::default()
        };
        available.push(name_backend(open_backend(request, create_group()).unwrap()));
    }
    available.dedup_by(|(name, _), (previous_name, _)| name == previous_name);
    available.extend(open_cuda_backends());
    available
}

fn get_default_tolerance(dtype: DType) -> f32 {
    if dtype == DType::F32 { 2e-5 } else { 1e-2 }
}

/// Runs `case` on every optimized backend and on the reference, for many seeds, and compares the
/// results.
fn compare(seed_count: u64, case: TestCase) {
    compare_within(seed_count, get_default_tolerance, case);
}

fn compare_within(seed_count: u64, tolerance: fn(DType) -> f32, case: TestCase) {
    compare_backends(&list_backends(), seed_count, tolerance, &[None], case);
}

/// As [`compare`], and on the CUDA backend also with a NaN or an infinity among the inputs.
fn compare_with_non_finite_inputs(seed_count: u64, tolerance: fn(DType) -> f32, case: TestCase) {
    let mut backends = list_backends();
    compare_backends(&backends, seed_count, tolerance, &[None], case);
    backends.retain(|(name, _)| name.contains("CUDA"));
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(Some);
    compare_backends(&backends, seed_count, tolerance, &values, case);
}

/// Each seed takes the next of `non_finite_values`.
fn compare_backends(
    backends: &NamedBackends,
    seed_count: u64,
    tolerance: fn(DType) -> f32,
    non_finite_values: &[Option<f32>],
    case: TestCase,
) {
    for (seed, &non_finite_value) in (0..seed_count).zip(non_finite_values.iter().cycle()) {
        let run_case = |backend| {
            case(&mut Fixture {
                non_finite_value,
                ..Fixture::new(backend, seed)
            })
        };
        let expected = std::cell::LazyCell::new(|| run_case(Arc::new(Reference)));
        for (name, backend) in backends {
            let actual = run_case(backend.clone());
            assert_eq!(actual.len(), expected.len());
            for (index, (actual, expected)) in actual.iter().zip(&*expected).enumerate() {
                let context = format!("{name}, seed {seed}, {non_finite_value:?}, result {index}");
                assert_close(actual, expected, tolerance(backend.dtype()), &context);
            }
        }
    }
}

/// Checks that a repeated run on each backend gives the same bits.
fn assert_deterministic(case: TestCase) {
    for (name, backend) in list_backends() {
        for seed in 0..3 {
            let [first, second] = [(); 2].map(|()| case(&mut Fixture::new(backend.clone(), seed)));
            assert!(first == second, "{name}, seed {seed}");
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    for (name, backend) in cpu::list_backends(&create_group()) {
        for seed in 0..12 {
            let [serial, parallel] = [1, 5].map(|thread_count| {
                let pool = rayon::ThreadPoolBuilder::new()
                    .num_threads(thread_count)
                    .build()
                    .unwrap();
                let create_fixture = || Fixture::new(backend.clone(), seed);
                pool.install(|| {
                    [
                        gemm::run_convolution(&mut create_fixture()),
                        gemm::run_winograd_convolution(&mut create_fixture()),
                        gemm::run_linear(&mut create_fixture()),
                        batch_norm::run_batch_norm(&mut create_fixture()),
                        transformer::run_layer_norm(&mut create_fixture()),
                        transformer::run_attention(&mut create_fixture()),
                        transformer::run_branches(&mut create_fixture()),
                        mesh::run_vertex_errors(&mut create_fixture()),
                    ]
                })
            });
            assert!(serial == parallel, "{name}, seed {seed}");
        }
    }
}

#[cfg(feature = "libtorch")]
#[test]
#[ignore = "one rank of two on a GPU, as scripts/gpu-check starts them"]
fn nccl_conforms() {
    use baton_collective::{Rendezvous, conformance, nccl::Nccl};

    let read_variable = |name: &str| std::env::var(name).unwrap().parse::<u16>().unwrap();
    let (rank, port) = (
        read_variable("RANK").into(),
        read_variable("MASTER_PORT") + 1,
    );
    let secret_file = &std::env::temp_dir().join(format!("baton-test-{port}.secret"));
    let rendezvous = Rendezvous {
        host: "127.0.0.1",
        port,
        secret_file,
        launch_id: "",
        world_size: 2,
        timeout: std::time::Duration::from_secs(60),
    };
    let group = Nccl::join(0, rank, 2, |id| rendezvous.broadcast(rank, id)).unwrap();
    conformance::check_contract(&group).unwrap();
    group.finish().unwrap();
    if rank == 0 {
        std::fs::remove_file(secret_file).unwrap();
    }
}
