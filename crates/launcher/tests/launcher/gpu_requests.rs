//! A run that requests a GPU never falls back to the CPU.

use std::process::Command;

use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

/// `baton ARGUMENTS`, allowed to use a GPU but with none visible.
fn build_command(directory: &TestDirectory, arguments: &str) -> Command {
    let mut command =
        directory.create_baton_command(&format!("{arguments} GENERAL.ALLOW_CUDA=true"));
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env_remove("BATON_HOST_EXECUTOR");
    command.env("VK_DRIVER_FILES", "/nonexistent");
    command
}

#[test]
fn gpu_allocated_by_slurm_must_be_usable() {
    let directory = TestDirectory::new();
    for (name, value) in [
        ("SLURM_JOB_GPUS", "0"),
        ("SLURM_STEP_GPUS", "2,3"),
        ("SLURM_GPUS_ON_NODE", "4"),
    ] {
        for arguments in ["GENERAL.BACKEND=auto", "bench step GENERAL.BACKEND=auto"] {
            let stderr = assert_exit_code(
                2,
                build_command(&directory, arguments)
                    .env(name, value)
                    .output(),
            );
            assert_contains(
                &stderr,
                &[
                    "Slurm allocated a GPU",
                    "no GPU is usable: ",
                    "GENERAL.ALLOW_CUDA=false",
                ],
            );
        }
    }
    assert!(!directory.get_path("checkpoints/tiny").exists());
}

#[test]
fn cpu_is_used_if_selected_or_no_gpu_is_allocated() {
    let directory = TestDirectory::new();
    for (arguments, gpu_count) in [
        ("GENERAL.BACKEND=auto GENERAL.RUN_NAME=first", "0"),
        ("GENERAL.BACKEND=cpu GENERAL.RUN_NAME=second", "1"),
        ("check GENERAL.BACKEND=libtorch", "1"),
    ] {
        assert_exit_code(
            0,
            build_command(&directory, arguments)
                .env("SLURM_GPUS_ON_NODE", gpu_count)
                .output(),
        );
    }
    let mut command =
        directory.create_baton_command("GENERAL.BACKEND=auto GENERAL.ALLOW_CUDA=false");
    assert_exit_code(0, command.env("SLURM_GPUS_ON_NODE", "1").output());
}

#[cfg(feature = "libtorch")]
#[test]
fn libtorch_without_a_gpu_is_an_error_in_each_command_that_runs_the_model() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    for command in ["", "GENERAL.NUM_GPUS=2", "eval", "bench infer"] {
        let arguments = format!("{command} GENERAL.BACKEND=libtorch");
        let stderr = assert_exit_code(2, build_command(&directory, &arguments).output());
        assert_contains(
            &stderr,
            &["GENERAL.BACKEND is libtorch", "no GPU is usable: "],
        );
    }
}

#[test]
fn profile_requires_cuda() {
    TestDirectory::new().assert_command("bench step --profile", 2, &["--profile needs", "on CUDA"]);
}
