//! How the batch script ends after a preemption or failed launches, against mocks of Slurm's commands.

use std::fs;

use crate::slurm::{generate_script, run_in_job};
use crate::test_directory::{TestDirectory, assert_exit_code};

const STOP_WITH_PROGRESS: &str = "mkdir -p checkpoints/tiny/step-00000001; exit 75";
const PREEMPTED: &str = "PreemptTime=2027-01-09T04:00:00";
const REQUEUE: &str = "scontrol requeue 7\n";
const DISABLE_REQUEUE: &str = "scontrol update JobId=7 Requeue=0\n";

/// What the mocks report.
#[derive(Clone, Copy, Default)]
struct Cluster<'a> {
    job_fields: &'a str,
    config: &'a str,
    partition_mode: &'a str,
    qos_mode: &'a str,
    restart_count: u32,
}

/// Runs the script with `srun` as its training command. Returns its calls that change a job.
#[track_caller]
fn run_job(cluster: Cluster, srun: &str, expected_exit_code: i32) -> String {
    let directory = TestDirectory::new();
    let script = generate_script(directory.create_baton_command("slurm --mem 1G"));
    fs::write(directory.get_path("job.sh"), script).unwrap();
    let scontrol = format!(
        "case $* in
        'show job 7') echo 'JobId=7 QOS=low\n   Partition=gpu TimeLimit=04:00:00\n   {}' ;;
        'show partition gpu') echo 'PartitionName=gpu\n   OverTimeLimit=NONE PreemptMode={}' ;;
        'show config') echo '{}' ;;
        *) echo scontrol $@ >>calls ;;
        esac",
        cluster.job_fields, cluster.partition_mode, cluster.config
    );
    let sacctmgr = format!("[[ $* == *'qos low '* ]] && echo {}", cluster.qos_mode);
    let mut bash = directory.create_command("bash");
    bash.arg("job.sh")
        .env("SLURM_RESTART_COUNT", cluster.restart_count.to_string())
        .env("SLURM_JOB_PARTITION", "gpu")
        .env_remove("SLURM_JOB_ACCOUNT")
        .env_remove("SLURM_JOB_QOS");
    let mocks = [
        ("srun", srun),
        ("scontrol", &scontrol),
        ("sacctmgr", &sacctmgr),
        ("sbatch", "echo sbatch $@ >>calls"),
    ];
    assert_exit_code(expected_exit_code, run_in_job(&directory, bash, &mocks));
    directory.read_text("calls")
}

#[test]
fn preempted_job_follows_the_preempt_mode_with_or_without_progress() {
    let by_partition = "PreemptMode   = REQUEUE\nPreemptType   = preempt/partition_prio";
    let by_qos = "PreemptMode   = CANCEL\nPreemptType   = preempt/qos";
    for (config, partition_mode, qos_mode, expects_requeue) in [
        (by_partition, "GANG,REQUEUE", "cancel", true),
        (by_partition, "CANCEL", "requeue", false),
        (by_qos, "CANCEL", "requeue", true),
        (by_qos, "REQUEUE", "cluster", false),
    ] {
        let cluster = Cluster {
            job_fields: PREEMPTED,
            config,
            partition_mode,
            qos_mode,
            restart_count: 0,
        };
        for srun in [STOP_WITH_PROGRESS, "exit 75"] {
            match expects_requeue {
                true => assert_eq!(run_job(cluster, srun, 0), REQUEUE),
                false => assert_eq!(run_job(cluster, srun, 75), DISABLE_REQUEUE),
            }
        }
    }
}

#[test]
fn run_that_ends_after_a_restart_cannot_be_requeued() {
    let cluster = Cluster {
        job_fields: "PreemptTime=None",
        restart_count: 1,
        ..Cluster::default()
    };
    assert_eq!(run_job(cluster, "exit 0", 0), DISABLE_REQUEUE);
    assert_eq!(run_job(cluster, "exit 2", 2), DISABLE_REQUEUE);
    assert_eq!(run_job(cluster, STOP_WITH_PROGRESS, 0), REQUEUE);
    // Slurm requeues a job that it preempts without a grace time.
    assert_eq!(
        run_job(cluster, "kill -TERM $PPID; sleep 0.2; exit 75", 75),
        ""
    );
}

#[test]
fn job_at_the_limit_of_failed_launches_continues_under_a_new_id() {
    let submit = format!("sbatch --time=04:00:00 --partition=gpu job.sh\n{DISABLE_REQUEUE}");
    for (job_fields, config, exit_code, expected) in [
        ("BatchFlag=4", "", 0, REQUEUE),
        ("BatchFlag=5", "", 75, &submit),
        ("BatchFlag=2", "MaxBatchRequeue   = 2", 75, &submit),
        ("BatchFlag=1", "MaxBatchRequeue   = 1", 0, REQUEUE),
    ] {
        let cluster = Cluster {
            job_fields,
            config,
            restart_count: 9,
            ..Cluster::default()
        };
        assert_eq!(run_job(cluster, STOP_WITH_PROGRESS, exit_code), expected);
    }
}
