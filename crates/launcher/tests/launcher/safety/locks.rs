//! Either of a run's two locks excludes another process, since a file system may honor only one.

use std::fs::File;

use nix::sys::signal::Signal;
use rustix::fs::{FlockOperation, fcntl_lock};

use crate::process::{BatonProcess, UNBOUNDED_STEPS};
use crate::test_directory::TestDirectory;

#[test]
fn flock_and_record_lock_each_exclude_another_process() {
    let directory = TestDirectory::new();
    let process = BatonProcess::spawn_and_wait_for_step(&directory, UNBOUNDED_STEPS);
    let try_lock = |name: &str| {
        let path = directory.get_run("tiny").checkpoint_directory.join(name);
        let file = File::options().append(true).open(path).unwrap();
        let is_locked = match name {
            // The only lock of version 0.2.0.
            ".lock" => file.try_lock().is_ok(),
            // The only lock that another node sees on GPFS.
            _ => fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_ok(),
        };
        is_locked.then_some(file)
    };
    let names = [".lock", ".lock-fcntl"];
    assert!(names.into_iter().all(|name| try_lock(name).is_none()));
    let holder = format!("in use by pid {}", process.pid());
    process.stop_with_signal(Signal::SIGTERM);
    for name in names {
        let file = try_lock(name).unwrap();
        directory.assert_command(UNBOUNDED_STEPS, 2, &[&holder]);
        file.unlock().unwrap();
    }
}
