//! Sweeps as job arrays, against mocks of Slurm's commands.

use std::fs;

use crate::slurm::{generate_script, run_in_job};
use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

/// Runs `script` as index `index` of the array 5. Returns the calls to scontrol that change a job.
#[track_caller]
fn run_index(
    directory: &TestDirectory,
    script: &str,
    index: usize,
    srun: &str,
    expected_exit_code: i32,
) -> String {
    fs::write(directory.get_path("calls"), "").unwrap();
    let mut bash = directory.create_command("bash");
    bash.args(["-c", script])
        .env("SLURM_ARRAY_JOB_ID", "5")
        .env("SLURM_ARRAY_TASK_ID", index.to_string());
    let mocks = [
        ("srun", srun),
        ("scontrol", "[[ $1 == show ]] || echo $@ >>calls"),
        ("squeue", "echo UNLIMITED"),
    ];
    assert_exit_code(expected_exit_code, run_in_job(directory, bash, &mocks));
    directory.read_text("calls")
}

fn format_mock_stop(run_name: &str, step: u32) -> String {
    format!("mkdir -p checkpoints/{run_name}/step-{step:08}; exit 75")
}

#[test]
fn each_index_trains_its_own_overrides_under_its_own_name() {
    let directory = TestDirectory::new();
    let script = generate_script(directory.create_baton_command(
        "slurm -m --max-parallel 2 TRAIN.LR=1e-3,1e-2 GENERAL.TOTAL_STEPS=1 GENERAL.SEED=range(2)",
    ));
    assert_contains(
        &script,
        &[
            "--job-name=tiny\n",
            "--array=0-3%2\n",
            "--output=%x-%A_%a.log\n",
        ],
    );
    for (index, learning_rate, seed) in [(1, "1e-3", 1), (2, "1e-2", 0)] {
        run_index(&directory, &script, index, r#"shift 2; exec "$@""#, 0);
        let arguments =
            format!("TRAIN.LR={learning_rate} GENERAL.TOTAL_STEPS=1 GENERAL.SEED={seed}");
        let expected = directory.run_training(&format!("single-{index}"), &arguments);
        let run = directory.get_run(&format!(
            "tiny-GENERAL.SEED={seed},TRAIN.LR={learning_rate}"
        ));
        assert!(run.read_weights(1) == expected.read_weights(1));
    }
    run_index(&directory, &script, 4, "exit 0", 2);
}

#[test]
fn each_index_requeues_by_its_own_progress() {
    for (arguments, names) in [
        (
            "-m GENERAL.SEED=0,1",
            ["tiny-GENERAL.SEED=0", "tiny-GENERAL.SEED=1"],
        ),
        (
            "-m GENERAL.SEED=0,1 GENERAL.RUN_NAME=s${GENERAL.SEED}",
            ["s0", "s1"],
        ),
        (
            "--sbatch array=0-1 GENERAL.RUN_NAME=r${oc.env:SLURM_ARRAY_TASK_ID,0}",
            ["r0", "r1"],
        ),
    ] {
        let directory = TestDirectory::new();
        let script = generate_script(directory.create_baton_command(&format!("slurm {arguments}")));
        // Only the other index advances.
        let calls = run_index(&directory, &script, 1, &format_mock_stop(names[0], 9), 1);
        assert_eq!(calls, "");
        let calls = run_index(&directory, &script, 1, &format_mock_stop(names[1], 3), 0);
        assert_eq!(calls, "requeue 5_1\n");
    }
}

#[test]
fn array_requests_the_largest_resources_of_its_runs() {
    let script = generate_script(TestDirectory::new().create_baton_command(
        "slurm -m --mem 1G GENERAL.NUM_WORKERS=1,7,3 GENERAL.TIME_TO_RUN=3480,60",
    ));
    assert_contains(&script, &["--cpus-per-task=9\n", "--time=0-01:00:00\n"]);
}

#[test]
fn invalid_sweep_prints_no_script() {
    let directory = TestDirectory::new();
    for (arguments, expected) in [
        ("-m TRAIN.LR=1e-3,1e-2,fast", "index 2 (TRAIN.LR=fast): "),
        ("-m MODEL.BACKBONE.NUM_HEADS=2,3", "NUM_HEADS=3"),
        ("-m TRAIN.LRR=1,2", "did you mean"),
        ("-m TRAIN.LR=1e-3,0.001", "have the same config"),
        ("-m --gpus 2 GENERAL.NUM_GPUS=1,2", "have the same config"),
        ("-m GENERAL.NUM_GPUS=1,2", "differ in GENERAL.NUM_GPUS"),
        (
            "-m GENERAL.RESUME=true,false",
            "index 1 (GENERAL.RESUME=false)",
        ),
        ("-m --sbatch array=0-9 GENERAL.SEED=0,1", "--max-parallel"),
        ("TRAIN.LR=1e-3,1e-2", "add --multirun"),
    ] {
        let output = (directory.create_baton_command(&format!("slurm {arguments}"))).output();
        assert!(output.as_ref().unwrap().stdout.is_empty(), "{arguments}");
        assert_contains(&assert_exit_code(2, output), &[expected]);
    }
}
