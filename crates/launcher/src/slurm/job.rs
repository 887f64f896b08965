//! Queries the Slurm job that this process belongs to.

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use super::time;

/// If the controller is down, a query is retried for minutes.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// Seconds from `start_time` to the job's end; `None` outside a job, or in one without a limit.
pub fn read_job_time_limit(start_time: Instant) -> Option<f64> {
    let job_id = env::var("SLURM_JOB_ID").ok()?;
    // The variable exists since Slurm 23.02.
    let end = env::var("SLURM_JOB_END_TIME").ok();
    let remaining_seconds = match end.and_then(|end| end.parse::<u64>().ok()) {
        Some(end) => end as f64 - SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs_f64(),
        None => query_remaining_seconds(job_id)? as f64,
    };
    // A cluster may let a job overrun its end time, and a limit of 0 would mean no limit.
    Some((start_time.elapsed().as_secs_f64() + remaining_seconds).max(0.001))
}

/// The stdout of one of Slurm's commands, if it succeeds within [`QUERY_TIMEOUT`].
pub(super) fn run_query(program: &str, arguments: &[&str]) -> Option<String> {
    let (sender, receiver) = mpsc::channel();
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    let run_command = move || _ = sender.send(command.output());
    thread::Builder::new().spawn(run_command).ok()?;
    let output = receiver.recv_timeout(QUERY_TIMEOUT).ok()?.ok()?;
    (output.status.success()).then(|| String::from_utf8_lossy(&output.stdout).into())
}

fn query_remaining_seconds(job_id: String) -> Option<u64> {
    // One job of an array has the array's own ID, for which squeue would list all of them.
    let job_id = match ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(env::var) {
        [Ok(array_id), Ok(index)] => format!("{array_id}_{index}"),
        _ => job_id,
    };
    let Some(text) = run_query("squeue", &["-h", "-j", &job_id, "-o", "%L"]) else {
        log::warn!(
            "cannot get the job's end time from squeue, so only GENERAL.TIME_TO_RUN \
             and signals can stop the run in time"
        );
        return None;
    };
    time::parse_duration(text.trim())
}

/// The first hostname in a node list such as `gpu[008-010,15],r[0-1]n[1-2]`.
pub fn parse_first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let end = list.find(['[', ',']).unwrap_or(list.len());
        host += &list[..end];
        let Some(rest) = list[end..].strip_prefix('[') else {
            return (!host.is_empty()).then_some(host);
        };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split(['-', ',']).next()?;
        list = rest;
    }
}

/// The task count of node `node_index` in a list such as `4(x2),1`, which expands to 4, 4, 1.
pub fn parse_task_count(list: &str, mut node_index: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (task_count, node_count) = entry.split_once("(x").unwrap_or((entry, "1)"));
        match node_index.checked_sub(node_count.strip_suffix(')')?.parse().ok()?) {
            Some(remaining_index) => node_index = remaining_index,
            None => return task_count.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_lists_are_parsed() {
        let lists = [
            "gpu[008-010,15]",
            "r[0-1]n[1-2]",
            "a1,b[2-3]",
            "n[4,7]-ib,c",
        ];
        let first_hosts = lists.map(|list| parse_first_host(list).unwrap());
        assert_eq!(first_hosts, ["gpu008", "r0n1", "a1", "n4-ib"]);
        assert_eq!(["", "gpu[1"].map(parse_first_host), [None, None]);
        let task_counts = [0, 1, 2, 3].map(|node_index| parse_task_count("4(x2),1", node_index));
        assert_eq!(task_counts, [Some(4), Some(4), Some(1), None]);
    }
}
