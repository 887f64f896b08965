//! SIGKILL at random times. `BATON_KILLS` sets the kill count (default 4), and `BATON_KILL_RANKS` the
//! world size (default 2).

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Instant;

use nix::sys::signal::{Signal, kill};

use crate::process::{BatonProcess, wait_until};
use crate::test_directory::TestDirectory;

const ARGUMENTS: &str = "GENERAL.TOTAL_STEPS=6 GENERAL.CHECKPOINT_STEPS=2 GENERAL.CHECKPOINT_SAVE_TOP_K=1 \
                     GENERAL.VAL_STEPS=2 GENERAL.MAX_RESTARTS=0 TRAIN.OPTIMIZER=sgd";

#[test]
fn random_kills_do_not_change_the_result() {
    let read_count =
        |name, default| std::env::var(name).map_or(default, |count| count.parse().unwrap());
    let (target_kill_count, world_size) = (
        read_count("BATON_KILLS", 4),
        read_count("BATON_KILL_RANKS", 2),
    );
    let arguments = &format!("{ARGUMENTS} GENERAL.NUM_GPUS={world_size}");
    // The ResNet's checkpoints take long enough to write for a kill to interrupt them.
    let (directory, start_time) = (TestDirectory::with_resnet(), Instant::now());
    let (uninterrupted, run) = (
        directory.run_training("uninterrupted", arguments),
        directory.get_run("tiny"),
    );
    let (mut run_duration, mut rng) = (start_time.elapsed(), fastrand::Rng::with_seed(7));
    let (mut kill_count, mut interrupted_save_count, mut run_count) = (0, 0, 1);
    while kill_count < target_kill_count {
        let (stale_directories, process) = (
            run.list_staging_directories(),
            BatonProcess::spawn(&directory, arguments),
        );
        if kill_count % 3 == 0 {
            wait_until(|| {
                run.list_staging_directories()
                    .iter()
                    .any(|name| !stale_directories.contains(name))
                    || process.has_exited()
            });
            sleep(run_duration.mul_f64(0.03 * rng.f64()));
        } else {
            sleep(run_duration.mul_f64(0.7 * rng.f64()));
        }
        let saved_step = run.find_latest_step();
        let rank = rng
            .bool()
            .then(|| rng.choice(process.list_children()))
            .flatten();
        // The process may have exited already.
        let _ = kill(rank.unwrap_or(process.pid()), Signal::SIGKILL);
        let output = process.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !stderr.contains("damaged") && !stderr.contains("corrupt"),
            "{stderr}"
        );
        if output.status.success() {
            run.assert_identical(&uninterrupted);
            [&run.checkpoint_directory, &run.log_directory]
                .into_iter()
                .try_for_each(fs::remove_dir_all)
                .unwrap();
            // If `run_duration` was measured under higher load, every kill would come too late.
            (run_duration, run_count) = (run_duration.mul_f64(0.98), run_count + 1);
            continue;
        }
        assert!(
            output.status.signal() == Some(Signal::SIGKILL as i32)
                || stderr.contains("was killed by SIGKILL"),
            "{output:?}"
        );
        assert!(run.find_latest_step() >= saved_step);
        kill_count += 1;
        interrupted_save_count += usize::from(
            run.list_staging_directories()
                .iter()
                .any(|name| !stale_directories.contains(name)),
        );
    }
    directory
        .run_training("tiny", arguments)
        .assert_identical(&uninterrupted);
    assert!(run.list_staging_directories().is_empty());
    println!(
        "{kill_count} kills over {run_count} runs; {interrupted_save_count} interrupted a save"
    );
}
