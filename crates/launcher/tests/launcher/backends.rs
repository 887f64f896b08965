//! A run can be resumed on another backend.

use crate::test_directory::TestDirectory;

/// Trains two steps on the CPU, two with `backend_overrides`, and two on the CPU again.
fn assert_backend_round_trip(directory: &TestDirectory, backend_overrides: &str) {
    // SGD, because AdamW's normalization would amplify rounding errors in near-zero gradients.
    let arguments = "GENERAL.BACKEND=cpu GENERAL.MIXED_PRECISION=false TRAIN.BATCH_SIZE=8 TRAIN.OPTIMIZER=sgd TRAIN.LR=1e-3 TRAIN.EMA=0.5 GENERAL.VAL_STEPS=2";
    directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
    directory.assert_command(
        &format!("{arguments} GENERAL.TOTAL_STEPS=4 {backend_overrides}"),
        0,
        &["resuming from 2"],
    );
    let [migrated, uninterrupted] = ["tiny", "uninterrupted"]
        .map(|name| directory.run_training(name, &format!("{arguments} GENERAL.TOTAL_STEPS=6")));
    for tag in ["train/loss", "val/loss"] {
        migrated.assert_curve_close(&uninterrupted, tag, 0.01);
    }
}

#[cfg(feature = "libtorch")]
#[test]
fn run_resumes_on_libtorch_and_then_on_cpu() {
    assert_backend_round_trip(&TestDirectory::with_resnet(), "GENERAL.BACKEND=libtorch");
}

#[cfg(feature = "wgpu-untuned")]
#[test]
fn run_resumes_on_wgpu_and_then_on_cpu() {
    // The kernels' tests cover convolutions and batch norm.
    assert_backend_round_trip(
        &TestDirectory::new(),
        "GENERAL.BACKEND=wgpu GENERAL.ALLOW_CUDA=true",
    );
}
