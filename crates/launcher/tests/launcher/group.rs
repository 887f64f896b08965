//! Process groups: launch, rendezvous, shutdown and failure handling.

use nix::sys::signal::{Signal, kill};

use crate::process::{BatonProcess, is_alive, wait_until};
use crate::test_directory::{TestDirectory, assert_exit_code};

const UNBOUNDED_TWO_RANKS: &str = "GENERAL.NUM_GPUS=2 GENERAL.TOTAL_STEPS=1000000";

#[test]
fn every_launcher_produces_the_same_weights() {
    let directory = TestDirectory::new();
    assert_exit_code(
        0,
        directory
            .create_baton_command("GENERAL.NUM_GPUS=2")
            .output(),
    );
    let expected = directory.get_run("tiny").read_weights(4);
    for (run, arguments, variables) in [
        (
            "manual",
            "GENERAL.DISTRIBUTED=true GENERAL.WORLD_SIZE=2 GENERAL.LOCAL_RANK=#",
            "",
        ),
        (
            "torchrun",
            "",
            "RANK=# LOCAL_RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
        ),
        (
            "srun",
            "",
            "SLURM_PROCID=# SLURM_LOCALID=# SLURM_NODEID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2",
        ),
    ] {
        let ranks = ["0", "1"].map(|rank| {
            let mut command = directory.create_baton_command(&format!(
                "GENERAL.RUN_NAME={run} {}",
                arguments.replace('#', rank)
            ));
            let variables = variables.replace('#', rank);
            command.envs(
                variables
                    .split(' ')
                    .filter_map(|assignment| assignment.split_once('=')),
            );
            command.spawn().unwrap()
        });
        for rank in ranks {
            assert_exit_code(0, rank.wait_with_output());
        }
        assert!(directory.get_run(run).read_weights(4) == expected, "{run}");
    }
    #[cfg(feature = "mpi")]
    {
        let mut mpirun = directory.create_command("mpirun");
        mpirun.args([
            "--allow-run-as-root",
            "--oversubscribe",
            "-n",
            "2",
            crate::test_directory::BATON,
        ]);
        mpirun.args(["--config", "tiny.yaml", "GENERAL.RUN_NAME=mpi"]);
        assert_exit_code(0, mpirun.env("BATON_ENGINE", "mpi").output());
        assert!(directory.get_run("mpi").read_weights(4) == expected);
    }
}

#[test]
fn restart_resumes_the_same_run_exactly() {
    // The ResNet's slower steps leave time to kill a rank before the run finishes.
    let directory = TestDirectory::with_resnet();
    let arguments = "GENERAL.NUM_GPUS=2 GENERAL.TOTAL_STEPS=12 GENERAL.CHECKPOINT_STEPS=3";
    assert_exit_code(0, directory.create_baton_command(arguments).output());
    let supervisor = BatonProcess::spawn(&directory, &format!("{arguments} GENERAL.RESUME=false"));
    wait_until(|| {
        directory
            .get_path("checkpoints/tiny-2/step-00000003")
            .exists()
    });
    kill(supervisor.wait_for_ranks()[1], Signal::SIGKILL).unwrap();
    let stderr = assert_exit_code(0, supervisor.wait_with_output());
    assert!(stderr.contains("restart 1 of 3"), "{stderr}");
    assert!(
        directory.get_run("tiny-2").read_weights(12) == directory.get_run("tiny").read_weights(12)
    );
}

#[test]
fn killed_or_suspended_rank_terminates_the_group_and_is_reported_once() {
    for (rank, signal, expected_message) in [
        (0, Signal::SIGKILL, "error: rank 0 was killed by SIGKILL"),
        (1, Signal::SIGSTOP, "error: rank 1 stalled"),
    ] {
        let directory = TestDirectory::new();
        let arguments =
            format!("{UNBOUNDED_TWO_RANKS} GENERAL.MAX_RESTARTS=0 GENERAL.STALL_SECONDS=10");
        let supervisor = BatonProcess::spawn_and_wait_for_step(&directory, &arguments);
        let ranks = supervisor.wait_for_ranks();
        kill(ranks[rank], signal).unwrap();
        let stderr = assert_exit_code(1, supervisor.wait_with_output());
        assert!(stderr.contains(expected_message), "{stderr}");
        assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
        assert!(!ranks.into_iter().any(is_alive));
    }
}

#[test]
fn killed_supervisor_leaves_no_orphans() {
    let directory = TestDirectory::new();
    let supervisor = BatonProcess::spawn_and_wait_for_step(&directory, UNBOUNDED_TWO_RANKS);
    let ranks = supervisor.wait_for_ranks();
    kill(ranks[1], Signal::SIGSTOP).unwrap();
    drop(supervisor);
    wait_until(|| !ranks.into_iter().any(is_alive));
}

#[test]
fn signal_during_startup_stops_the_group() {
    let directory = TestDirectory::new();
    let supervisor = BatonProcess::spawn(&directory, UNBOUNDED_TWO_RANKS);
    supervisor.wait_for_ranks();
    kill(supervisor.pid(), Signal::SIGUSR1).unwrap();
    let stderr = assert_exit_code(75, supervisor.wait_with_output());
    assert!(stderr.contains("Stopped by"), "{stderr}");
}

#[test]
fn error_on_rank_0_is_printed_once_and_not_retried() {
    let directory = TestDirectory::new();
    let stderr = assert_exit_code(
        2,
        directory
            .create_baton_command("GENERAL.NUM_GPUS=3 MODEL.WEIGHTS=missing.safetensors")
            .output(),
    );
    assert!(
        stderr.starts_with("error: rank 0: MODEL.WEIGHTS"),
        "{stderr}"
    );
    assert!(
        !stderr.contains("restart") && !stderr.contains("[rank"),
        "{stderr}"
    );
}

#[test]
fn group_prints_one_benchmark_result() {
    let directory = TestDirectory::new();
    let output = directory
        .create_baton_command("bench step --json --seconds 0.1 GENERAL.NUM_GPUS=2")
        .output()
        .unwrap();
    let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(line["images_per_second"].as_f64().unwrap() > 0.0);
}
