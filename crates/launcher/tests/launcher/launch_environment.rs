//! Ranks in the environments that an interactive Slurm shell and mpirun create.

use nix::sched::sched_getaffinity;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::process::wait_until;
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

/// The variables of rank `rank` of `srun -n 2 --pty`, or of an `srun -n 2` inside its shell.
fn list_pty_variables(rank: &str) -> [(&str, &str); 6] {
    [
        ("SLURM_PTY_PORT", "1"),
        ("SLURM_STEP_NUM_TASKS", "2"),
        ("SLURM_STEP_TASKS_PER_NODE", "2"),
        ("SLURM_NODEID", "0"),
        ("SLURM_PROCID", rank),
        ("SLURM_LOCALID", rank),
    ]
}

#[test]
fn nested_srun_forms_a_group_which_reports_its_step_times() {
    let directory = TestDirectory::new();
    let ranks = ["0", "1"].map(|rank| {
        // Like slurmstepd, setsid starts a process without a controlling terminal.
        let mut command = directory.create_command("setsid");
        command.args([
            "--wait",
            BATON,
            "--config",
            "tiny.yaml",
            "GENERAL.TOTAL_STEPS=15",
        ]);
        command.envs(list_pty_variables(rank)).spawn().unwrap()
    });
    let [stderr, _] = ranks.map(|rank| assert_exit_code(0, rank.wait_with_output()));
    assert_contains(
        &stderr,
        &["ranks: 2", "left  data ", "Step time: data ", "% sync "],
    );
}

#[test]
fn command_in_an_interactive_shell_is_a_single_process_even_with_redirected_input() {
    let directory = TestDirectory::new();
    let baton = format!("'{BATON}' --config tiny.yaml GENERAL.STALL_SECONDS=20 </dev/null 2>log");
    let mut command = directory.create_command("script");
    command.args(["--quiet", "--return", "--command", &baton, "/dev/null"]);
    assert_exit_code(0, command.envs(list_pty_variables("0")).output());
    assert_contains(&directory.read_text("log"), &["ranks: 1"]);
}

#[test]
fn default_binding_of_mpirun_is_undone_and_a_requested_one_is_kept() {
    let get_cpus = |pid: u32| {
        let set = sched_getaffinity(Pid::from_raw(pid as i32)).unwrap();
        Vec::from_iter((0..1024).filter(|&cpu| set.is_set(cpu) == Ok(true)))
    };
    let all_cpus = get_cpus(std::process::id());
    for (policy, expected) in [("", &all_cpus[..]), ("core", &all_cpus[..1])] {
        let directory = TestDirectory::new();
        let mut command = directory.create_command("taskset");
        command
            .args(["--cpu-list", &all_cpus[0].to_string(), BATON])
            .args(["--config", "tiny.yaml", "GENERAL.TOTAL_STEPS=1000"])
            .env("OMPI_COMM_WORLD_SIZE", "1")
            .env("OMPI_MCA_hwloc_base_binding_policy", policy);
        let rank = command.spawn().unwrap();
        wait_until(|| {
            !directory
                .read_text("tensorboard/tiny/metrics.jsonl")
                .is_empty()
        });
        let cpus = get_cpus(rank.id());
        kill(Pid::from_raw(rank.id() as i32), Signal::SIGTERM).unwrap();
        assert_exit_code(75, rank.wait_with_output());
        assert_eq!(cpus, expected, "{policy:?}");
    }
}

#[test]
fn node_without_its_allocated_gpu_names_that_cause() {
    let directory = TestDirectory::new();
    let mut command =
        directory.create_baton_command("GENERAL.ALLOW_CUDA=true GENERAL.BACKEND=auto");
    command
        .envs([
            ("RANK", "1"),
            ("WORLD_SIZE", "2"),
            ("LOCAL_RANK", "0"),
            ("LOCAL_WORLD_SIZE", "1"),
        ])
        .envs([("SLURM_GPUS_ON_NODE", "1"), ("CUDA_VISIBLE_DEVICES", "")])
        .env("VK_DRIVER_FILES", "/nonexistent")
        .env_remove("BATON_HOST_EXECUTOR");
    assert_contains(
        &assert_exit_code(2, command.output()),
        &["no GPU is usable"],
    );
}
