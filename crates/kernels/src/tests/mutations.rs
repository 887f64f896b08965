//! Negative controls: a mistake in any one kernel's CUDA text must fail that kernel's comparison.

use std::panic::{AssertUnwindSafe, catch_unwind};

use baton_fused::executor::{HostExecutor, LoadedKernel};
use baton_fused::{Executor, KernelSource};

use super::*;

/// Each test case, and the kernels that it must check.
const CASES: [(TestCase, &[&str]); 12] = [
    (
        batch_norm::run_batch_norm,
        &[
            "sum_batch_norm_input",
            "finish_batch_norm_moments",
            "apply_batch_norm",
            "sum_batch_norm_gradient",
            "backpropagate_batch_norm",
            "merge_partial_sums",
        ],
    ),
    (
        batch_norm::run_merged_moments,
        &["merge_batch_norm_moments"],
    ),
    (
        transformer::run_row_batch_norm,
        &["apply_row_batch_norm", "backpropagate_row_batch_norm"],
    ),
    (
        transformer::run_branches,
        &["apply_layer_norm", "backpropagate_layer_norm"],
    ),
    (
        transformer::run_gelu,
        &["apply_epilogue", "backpropagate_epilogue"],
    ),
    (transformer::run_attention, &["pack_attention_gradients"]),
    (
        images::run_pooling,
        &["apply_max_pool", "backpropagate_max_pool"],
    ),
    (images::run_standardization, &["standardize_pixels"]),
    (
        optimizer::run_update,
        &["sum_gradient_squares", "update_weights"],
    ),
    (
        body::run_rotations,
        &["convert_6d_rotations", "backpropagate_6d_rotations"],
    ),
    (
        body::run_skinning,
        &["skin_keypoints", "backpropagate_skinning"],
    ),
    (
        body::run_pose_errors,
        &["compute_pose_errors", "backpropagate_pose_errors"],
    ),
];

/// Runs the kernel `kernel_name` with `mutate` applied to its text.
struct MutatingExecutor {
    kernel_name: &'static str,
    mutate: fn(&str) -> String,
}

impl Executor for MutatingExecutor {
    fn multiprocessor_count(&self) -> usize {
        HostExecutor.multiprocessor_count()
    }

    fn load_kernel(&self, mut source: KernelSource) -> anyhow::Result<Arc<dyn LoadedKernel>> {
        if source.name == self.kernel_name {
            source.text = (self.mutate)(&source.text);
        }
        HostExecutor.load_kernel(source)
    }
}

/// Makes the last fp32 value that the kernel computes 1% too large.
fn scale_last_value(text: &str) -> String {
    let definition = text
        .rfind("\nfloat const v")
        .expect("every kernel computes in fp32");
    let start = definition + text[definition..].find("= ").unwrap() + 2;
    let end = start + text[start..].find(';').unwrap();
    format!(
        "{}1.01f * ({}){}",
        &text[..start],
        &text[start..end],
        &text[end..]
    )
}

fn assert_detected(case: TestCase, executor: MutatingExecutor) {
    let kernel_name = executor.kernel_name;
    let backend = libtorch::open_host_executor(
        DeviceRequest::default(),
        &create_group(),
        Box::new(executor),
    );
    let backends = vec![name_backend(backend)];
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        compare_backends(&backends, 12, |_| 1e-4, &[None], case)
    }));
    let payload = outcome.expect_err(kernel_name);
    // A compiler's error is not a detection.
    let message = payload.downcast_ref::<String>().expect(kernel_name);
    assert!(message.contains(", element "), "{kernel_name}: {message}");
}

#[test]
fn a_small_error_in_any_kernel_fails_its_comparison() {
    for (case, kernel_names) in CASES {
        for &kernel_name in kernel_names {
            let mutate = scale_last_value;
            assert_detected(
                case,
                MutatingExecutor {
                    kernel_name,
                    mutate,
                },
            );
        }
    }
}

#[test]
fn a_missing_barrier_fails_the_comparison() {
    let executor = MutatingExecutor {
        kernel_name: "apply_layer_norm",
        mutate: |text| text.replace("__syncthreads();", "__syncwarp();"),
    };
    assert_detected(transformer::run_layer_norm, executor);
}
