//! Compiles every kernel with NVRTC, which needs no GPU. `baton-kernels` tests their results.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::executor::{LoadedKernel, Nvrtc};
use crate::kernels::epilogue::{Activation, SavedActivation};
use crate::kernels::*;
use crate::{Allocator, Element, Executor, KernelSource, Launcher, Matrix};

/// Turing, Ampere, Hopper and Blackwell.
const ARCHITECTURES: [u32; 4] = [75, 80, 90, 100];

/// Collects the source of each kernel variant, and runs nothing.
#[derive(Clone, Default)]
struct SourceCollector(Arc<Mutex<Vec<KernelSource>>>);

impl Executor for SourceCollector {
    fn multiprocessor_count(&self) -> usize {
        132
    }

    fn load_kernel(&self, source: KernelSource) -> Result<Arc<dyn LoadedKernel>> {
        self.0.lock().unwrap().push(source);
        Ok(Arc::new(self.clone()))
    }
}

impl LoadedKernel for SourceCollector {
    unsafe fn launch(&self, _: [u32; 2], _: &mut [*mut c_void]) -> Result<()> {
        Ok(())
    }
}

impl Allocator for SourceCollector {
    fn allocate(&self, dims: [usize; 2], element: Element) -> Matrix {
        create_matrix(dims, element)
    }
}

fn create_matrix(dims: [usize; 2], element: Element) -> Matrix {
    // SAFETY: `SourceCollector` never accesses memory.
    unsafe { Matrix::from_raw_parts(Arc::new(()), 0, dims, dims[1], element) }
}

fn create_fp32(row_count: usize, column_count: usize) -> Matrix {
    create_matrix([row_count, column_count], Element::F32)
}

fn launch_resnet_kernels(launcher: &Launcher, element: Element) -> Result<()> {
    let (dims, x) = ([32, 56, 56, 64], create_matrix([32 * 56 * 56, 64], element));
    let parameters = batch_norm::Parameters {
        moments: batch_norm::compute_moments(launcher, &x)?,
        gamma: create_fp32(1, 64),
        beta: create_fp32(1, 64),
        epsilon: 1e-5,
    };
    batch_norm::merge_moments(launcher, &create_fp32(2, 129))?;
    let (_, mask) = batch_norm::forward(launcher, &x, &parameters, Some(&x), true, true)?;
    let mask = mask.as_ref();
    let sums = batch_norm::compute_parameter_gradients(launcher, &x, &x, &parameters, mask)?;
    batch_norm::compute_input_gradient(launcher, &x, &x, &parameters, mask, true, &sums, 1)?;

    let window = image::PoolWindow {
        size: 3,
        stride: 2,
        padding: 1,
    };
    let (y, indices) = image::max_pool(launcher, &x, dims, window)?;
    image::compute_max_pool_gradient(launcher, &y, &indices, dims, window)?;
    let pixels = create_matrix([224 * 224, 3], Element::U8);
    image::standardize(launcher, &pixels, [1.0; 3], [0.0; 3], element).map(drop)
}

fn launch_transformer_kernels(launcher: &Launcher, element: Element, width: usize) -> Result<()> {
    let samples = Some(layer_norm::SampleSlots {
        slots: create_fp32(1, 48),
        scales: create_fp32(1, 30),
    });
    let (stream, bias) = (create_fp32(48 * 192, width), create_fp32(1, width));
    let x = create_matrix([30 * 192, width], element);
    let norm = layer_norm::LayerNormParameters {
        gamma: bias.clone(),
        beta: bias.clone(),
        epsilon: 1e-6,
        element,
        samples: samples.clone(),
    };
    let branch = layer_norm::Branch {
        element,
        bias: Some(bias.clone()),
        layer_scale: Some(bias.clone()),
        samples,
    };
    let (_, saved) = layer_norm::forward(launcher, &stream, Some((&branch, &x)), &norm)?;
    layer_norm::backward(launcher, &x, Some(stream), &saved, Some(&branch), &norm)?;

    epilogue::forward(launcher, &x, Some(&bias), Activation::Gelu, None, element)?;
    epilogue::backward(
        launcher,
        &x,
        SavedActivation::Gelu(&x, Some(&bias)),
        element,
    )?;
    attention::pack_gradients(launcher, [&x; 3]).map(drop)
}

fn launch_optimizer_kernels(launcher: &Launcher, element: Element) -> Result<()> {
    let buffer = create_fp32(1, 1 << 24);
    optimizer::sum_squares(launcher, &buffer)?;
    let adamw = optimizer::Algorithm::AdamW {
        moments: [buffer.clone(), buffer.clone()],
        betas: [0.9, 0.999],
        epsilon: 1e-8,
    };
    let sgd = optimizer::Algorithm::Sgd {
        velocity: buffer.clone(),
        momentum: 0.9,
        nesterov: true,
    };
    let group = optimizer::Group {
        range: 0..1 << 24,
        learning_rate_multiplier: 1.0,
        weight_decay: 0.1,
        is_clipped: true,
        is_delayed: false,
    };
    let upload_bytes = |bytes: &[u8]| create_matrix([1, bytes.len()], Element::U8);
    let plan = optimizer::UpdatePlan::new(&[group], upload_bytes);
    [adamw, sgd].into_iter().try_for_each(|algorithm| {
        let update = optimizer::Update {
            algorithm,
            weights: buffer.clone(),
            gradient: buffer.clone(),
            ema: Some(buffer.clone()),
            autocast_weights: Some(create_matrix(buffer.dims(), element)),
            learning_rate: create_fp32(1, 1),
            update_counts: [(); 2].map(|()| create_fp32(1, 1)),
            divisors: [(); 2].map(|()| create_fp32(1, 1)),
            skip: create_fp32(1, 1),
            ema_weight: create_fp32(1, 1),
        };
        optimizer::apply_update(launcher, &plan, &update)
    })
}

fn launch_head_kernels(launcher: &Launcher) -> Result<()> {
    let inputs = row_batch_norm::RowBatchNormInputs {
        values: create_fp32(32, 1024),
        gamma: create_fp32(1, 1024),
        beta: create_fp32(1, 1024),
        row_mask: Some(create_fp32(32, 1)),
        dropout: Some(create_fp32(32, 1024)),
        has_relu: true,
        epsilon: 1e-5,
    };
    let (y, saved) = row_batch_norm::forward(launcher, &inputs)?;
    row_batch_norm::backward(launcher, &inputs, &saved, &y)?;

    let poses = create_fp32(32, 24 * 6);
    rotation::backward(launcher, &poses, &rotation::forward(launcher, &poses)?)?;
    let inputs = skinning::SkinningInputs {
        rotations: create_fp32(32, 24 * 9),
        rest_joints: create_fp32(32, 24 * 3),
        points: create_fp32(32, 44 * 24 * 4),
        parents: create_fp32(1, 24),
    };
    let keypoints = skinning::forward(launcher, &inputs)?;
    skinning::backward(launcher, &inputs, &keypoints)?;
    let inputs = keypoint_errors::KeypointErrorInputs {
        keypoints,
        rotations: inputs.rotations,
        betas: create_fp32(32, 10),
        translation: create_fp32(32, 3),
        labels: create_fp32(32, 536),
        columns: keypoint_errors::LabelColumns {
            keypoints_2d: 0,
            keypoints_3d: 132,
            rotations: 308,
            has_pose: 524,
            betas: 525,
            has_betas: 535,
        },
        pelvis_index: 39,
        focal_ratio: 20.0,
    };
    keypoint_errors::backward(
        launcher,
        &inputs,
        &keypoint_errors::forward(launcher, &inputs)?,
    )
    .map(drop)
}

/// The variants of real models in each type, with the most inputs and so the most registers.
fn collect_sources() -> Result<Vec<KernelSource>> {
    let collector = SourceCollector::default();
    let launcher = Launcher::new(Box::new(collector.clone()), Box::new(collector.clone()));
    for element in [Element::Bf16, Element::F16, Element::F32] {
        launch_resnet_kernels(&launcher, element)?;
        launch_transformer_kernels(&launcher, element, 1280)?;
        launch_optimizer_kernels(&launcher, element)?;
    }
    // Several vectors per thread, and no vectors.
    for width in [4096, 77] {
        launch_transformer_kernels(&launcher, Element::Bf16, width)?;
    }
    launch_head_kernels(&launcher)?;
    Ok(collector.0.lock().unwrap().clone())
}

/// The name of each function in `src/kernels` that is marked as launchable.
fn list_kernel_names() -> BTreeSet<String> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/kernels");
    let mut names = BTreeSet::new();
    for entry in directory.read_dir().unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        let functions = text.split("#[cube(launch_unchecked)]\nfn ").skip(1);
        names.extend(functions.filter_map(|rest| rest.split(['<', '(']).next().map(String::from)));
    }
    names
}

#[test]
fn nvrtc_compiles_every_kernel_for_each_architecture_without_spills() {
    let libtorch = std::env::var("LIBTORCH").expect("scripts/setup-libtorch sets LIBTORCH");
    let open_nvrtc = |major| Nvrtc::open(&Path::new(&libtorch).join("lib"), major);
    let (nvrtc, sources) = (
        open_nvrtc(13).or_else(|_| open_nvrtc(12)).unwrap(),
        collect_sources().unwrap(),
    );
    let names = sources.iter().map(|source| source.name.to_string());
    assert_eq!(names.collect::<BTreeSet<_>>(), list_kernel_names());
    let compile_all = |architecture| {
        for source in &sources {
            let log = nvrtc.compile(source, architecture).unwrap().log;
            let usage = log
                .lines()
                .find(|line| line.contains("registers"))
                .unwrap_or_default();
            println!("{}, sm_{architecture}: {usage}", source.name);
            assert!(
                log.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"),
                "{} on sm_{architecture}: {log}",
                source.name
            );
        }
    };
    std::thread::scope(|scope| {
        for architecture in ARCHITECTURES {
            scope.spawn(move || compile_all(architecture));
        }
    });
}
