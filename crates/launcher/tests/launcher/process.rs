//! Controls a running `baton` process.

use std::fs;
use std::process::{Child, Output};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

/// A step count that no test reaches.
pub const UNBOUNDED_STEPS: &str = "GENERAL.TOTAL_STEPS=1000000";

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..12_000 {
        if condition() {
            return;
        }
        sleep(Duration::from_millis(10));
    }
    panic!("the condition was not met within the timeout of 120 s");
}

pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|text| !text.contains("zombie"))
}

/// A `baton` process that trains the run `tiny`. It is killed on drop, so a failed test leaks none.
pub struct BatonProcess(Option<Child>);

impl BatonProcess {
    pub fn spawn(directory: &TestDirectory, arguments: &str) -> Self {
        Self(Some(
            directory.create_baton_command(arguments).spawn().unwrap(),
        ))
    }

    /// Spawns the process and waits until it logs a step after its initial checkpoint.
    pub fn spawn_and_wait_for_step(directory: &TestDirectory, arguments: &str) -> Self {
        let run = directory.get_run("tiny");
        let first_step = run.find_latest_step();
        let process = Self::spawn(directory, arguments);
        let has_stepped = || run.list_logged_steps("train/loss").last() > Some(&first_step);
        wait_until(|| has_stepped() || process.has_exited());
        assert!(has_stepped(), "{:?}", process.wait_with_output());
        process
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.as_ref().unwrap().id() as i32)
    }

    /// Does not reap the process, so its PID cannot be reused.
    pub fn has_exited(&self) -> bool {
        !is_alive(self.pid())
    }

    /// The PIDs of its unreaped child processes, in rank order.
    pub fn list_children(&self) -> Vec<Pid> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid()));
        let parse_pid = |text: &str| Pid::from_raw(text.parse().unwrap());
        children
            .unwrap()
            .split_whitespace()
            .map(parse_pid)
            .collect()
    }

    /// Waits until it has two child processes, and returns their PIDs.
    pub fn wait_for_ranks(&self) -> [Pid; 2] {
        let mut ranks = Vec::new();
        wait_until(|| {
            ranks = self.list_children();
            ranks.len() == 2
        });
        [ranks[0], ranks[1]]
    }

    /// Sends `signal`, asserts a graceful stop (exit code 75), and returns stderr.
    #[track_caller]
    pub fn stop_with_signal(self, signal: Signal) -> String {
        kill(self.pid(), signal).unwrap();
        let stderr = assert_exit_code(75, self.wait_with_output());
        assert_contains(&stderr, &["Stopped by"]);
        stderr
    }

    pub fn wait_with_output(mut self) -> std::io::Result<Output> {
        self.0.take().unwrap().wait_with_output()
    }
}

impl Drop for BatonProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
