//! The batch script, run against mocks of Slurm's commands.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use crate::test_directory::{TestDirectory, assert_exit_code};

/// Runs `command` as part of Slurm job 7, with `mocks` (name, shell code) on its `PATH`.
pub fn run_in_job(
    directory: &TestDirectory,
    mut command: Command,
    mocks: &[(&str, &str)],
) -> std::io::Result<Output> {
    for (name, body) in mocks {
        fs::write(directory.get_path(name), format!("#!/bin/bash\n{body}\n"))?;
        fs::set_permissions(directory.get_path(name), Permissions::from_mode(0o755))?;
    }
    let path = format!("{}:/usr/bin:/bin", directory.get_path("").display());
    command.env("PATH", path).env("SLURM_JOB_ID", "7").output()
}

pub fn generate_script(mut baton: Command) -> String {
    let output = baton.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn run_script(
    directory: &TestDirectory,
    script: &str,
    srun: &str,
    scontrol: &str,
) -> std::io::Result<Output> {
    let mut bash = directory.create_command("bash");
    bash.args(["-c", script]).current_dir("/");
    run_in_job(directory, bash, &[("srun", srun), ("scontrol", scontrol)])
}

#[test]
fn job_is_requeued_only_after_a_stop_with_progress() {
    let save = "mkdir -p checkpoints/tiny/step-00000090";
    for (srun, exit_code, expects_requeue) in [
        (format!("{save}; exit 75"), 0, true),
        (format!("{save}; exit 0"), 0, false),
        (format!("{save}; exit 1"), 1, false),
        ("exit 2".into(), 2, false),
        ("exit 75".into(), 1, false),
        (
            format!("{save}; kill -TERM $PPID; sleep 0.2; exit 75"),
            75,
            false,
        ),
        (
            format!(
                "trap '{save}; exit 75' USR1; sleep 0.2; kill -USR1 $PPID; for _ in {{1..300}}; do sleep 0.1; done"
            ),
            0,
            true,
        ),
    ] {
        let directory = TestDirectory::new();
        fs::create_dir_all(directory.get_path("checkpoints/tiny/step-00000008")).unwrap();
        let script = generate_script(directory.create_baton_command("slurm"));
        assert_exit_code(
            exit_code,
            run_script(
                &directory,
                &script,
                &srun,
                "[[ $1 == show ]] || echo $@ >calls",
            ),
        );
        assert_eq!(
            directory.read_text("calls"),
            if expects_requeue { "requeue 7\n" } else { "" },
            "{srun}"
        );
    }
}

#[test]
fn failed_requeue_fails_the_job() {
    let directory = TestDirectory::new();
    let srun = "mkdir -p checkpoints/tiny/step-00000001; exit 75";
    assert_exit_code(
        1,
        run_script(
            &directory,
            &generate_script(directory.create_baton_command("slurm")),
            srun,
            "exit 1",
        ),
    );
}

#[test]
fn options_become_sbatch_directives() {
    let directory = TestDirectory::new();
    let arguments = "slurm --nodes 2 --gpus 4 --cpus 6 --time 1-2 --sbatch qos=long GENERAL.ALLOW_CUDA=true GENERAL.BACKEND=auto";
    let long_job = generate_script(directory.create_baton_command(arguments));
    for option in [
        "nodes=2",
        "ntasks-per-node=4",
        "cpus-per-task=6",
        "gres=gpu:4",
        "time=1-02:00:00",
        "signal=USR1@60",
        "open-mode=append",
        "requeue",
        "qos=long",
    ] {
        assert!(
            long_job.contains(&format!("\n#SBATCH --{option}\n")),
            "{option}: {long_job}"
        );
    }
    let short_job =
        generate_script(directory.create_baton_command("slurm --gpus 2 --cpus 3 --time 1"));
    assert!(short_job.contains("--ntasks-per-node=1\n#SBATCH --cpus-per-task=6\n"));
    assert!(!short_job.contains("--signal") && !short_job.contains("--gres"));
}

#[test]
fn arguments_are_quoted_losslessly_or_rejected() {
    let directory = TestDirectory::new();
    let fragments = [
        "'",
        "\"",
        "$(echo x)",
        "`echo y`",
        "\\",
        " ",
        ";",
        "#",
        "*",
        "!",
        "é",
        "$HOME",
        ")",
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..20 {
        let text: String = (0..6).map(|_| rng.choice(fragments).unwrap()).collect();
        let override_argument = format!("MODEL.WEIGHTS=!!str {}", serde_json::Value::from(text));
        let mut baton = directory.create_baton_command("slurm");
        baton.arg(&override_argument);
        assert_exit_code(
            0,
            run_script(
                &directory,
                &generate_script(baton),
                r#"printf %s "${!#}" >last"#,
                "",
            ),
        );
        assert_eq!(directory.read_text("last"), override_argument);
    }
    for argument in [
        "--partition=a\nb",
        "--account=a\"b",
        "--sbatch=a b",
        "MODEL.WEIGHTS=!!str 'a\nb'",
        "GENERAL.RESUME=false",
        "--time=0",
    ] {
        assert_exit_code(
            2,
            directory
                .create_baton_command("slurm")
                .arg(argument)
                .output(),
        );
    }
    let mut baton = directory.create_baton_command("slurm");
    baton.arg("GENERAL.RUN_NAME=my run's");
    assert!(generate_script(baton).contains("#SBATCH --job-name=\"my run's\"\n"));
}

#[test]
fn run_stops_before_the_job_end_time() {
    let directory = TestDirectory::new();
    let mut expired_job = directory.create_baton_command("GENERAL.TIME_TO_RUN=0");
    expired_job.env("SLURM_JOB_END_TIME", "1000");
    assert_exit_code(75, run_in_job(&directory, expired_job, &[]));

    let mock_squeue = |body| [("squeue", body)];
    let group = directory.create_baton_command("GENERAL.RUN_NAME=group GENERAL.NUM_GPUS=2");
    assert_exit_code(
        75,
        run_in_job(
            &directory,
            group,
            &mock_squeue("echo $@ >>calls; echo 0:00"),
        ),
    );
    assert_eq!(directory.read_text("calls"), "-h -j 7 -o %L\n");
    let mut array_job = directory.create_baton_command("");
    array_job.envs([("SLURM_ARRAY_JOB_ID", "7"), ("SLURM_ARRAY_TASK_ID", "2")]);
    assert_exit_code(
        0,
        run_in_job(
            &directory,
            array_job,
            &mock_squeue("echo $@ >calls; echo UNLIMITED"),
        ),
    );
    assert_eq!(directory.read_text("calls"), "-h -j 7_2 -o %L\n");
}
