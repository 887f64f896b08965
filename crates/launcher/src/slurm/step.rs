//! Distinguishes a task of srun from a process that only inherited a job step's variables.

use std::fs::{self, File};

/// Whether this process is, or runs inside, one of the tasks that srun started together.
///
/// A command in the shell of `srun --pty` or salloc has no peers, nor has one in a batch script that
/// was submitted from there. Both inherit that shell's variables, and so does a nested srun.
pub fn is_srun_task(get_variable: &dyn Fn(&str) -> Option<String>) -> bool {
    let task_pid = get_variable("SLURM_TASK_PID").and_then(|pid| pid.parse().ok());
    // Only `--pty` gives a task a controlling terminal. A redirection or nohup does not remove it.
    let is_in_shell = get_variable("SLURM_PTY_PORT").is_some()
        && task_pid != Some(std::process::id())
        && File::open("/dev/tty").is_ok();
    let is_in_batch_script = (task_pid.and_then(read_parent_title))
        .is_some_and(|title| title.starts_with("slurmstepd") && title.contains(".batch"));
    !is_in_shell && !is_in_batch_script
}

/// The command line of the parent of the process `pid`, such as `slurmstepd: [7.batch]`.
fn read_parent_title(pid: u32) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let parent_pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    fs::read_to_string(format!("/proc/{}/cmdline", parent_pid.trim())).ok()
}
