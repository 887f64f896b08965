//! Times all-reduce over shared memory, one process and one core for each rank.
//!
//! `cargo run -p baton-collective --example all_reduce -- [RANKS]` prints a JSON line for each
//! case.

use std::env;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use baton_collective::{Collective, SharedMemory};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The buffer size in bytes, and the number of calls in one measurement.
const CASES: [(usize, u32); 2] = [(100_000_000, 1), (1024, 1000)];
const MEASUREMENT_COUNT: usize = 21;

fn main() -> Result<()> {
    let arguments = env::args().skip(1).map(|argument| argument.parse());
    let arguments: Vec<usize> = arguments.collect::<Result<_, _>>()?;
    let world_size = arguments.first().copied().unwrap_or(2);
    if let [_, rank, parent_pid] = arguments[..] {
        return run_benchmark(parent_pid, rank, world_size);
    }
    let (program, parent_pid) = (env::current_exe()?, process::id() as usize);
    let spawn_rank = |rank: usize| {
        let arguments = [world_size, rank, parent_pid].map(|number| number.to_string());
        Command::new(&program).args(arguments).spawn()
    };
    let children: Vec<_> = (1..world_size).map(spawn_rank).collect::<Result<_, _>>()?;
    run_benchmark(parent_pid, 0, world_size)?;
    for mut child in children {
        let status = child.wait()?;
        ensure!(status.success(), "a rank ended with {status}");
    }
    Ok(())
}

fn run_benchmark(parent_pid: usize, rank: usize, world_size: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .collect();
    let mut affinity = CpuSet::new();
    affinity.set(cores[rank % cores.len()]);
    sched_setaffinity(None, &affinity)?;

    let name = format!("all_reduce {parent_pid}");
    let group = SharedMemory::join(&name, rank, world_size, Duration::from_secs(60))?;
    for (bytes, call_count) in CASES {
        let mut values = vec![0.0; bytes / size_of::<f32>()];
        for wire in ["f32", "bf16"] {
            let mut seconds = Vec::new();
            for _ in 0..MEASUREMENT_COUNT {
                values.fill(1.0);
                group.all_gather(&[0])?;
                let start = Instant::now();
                for _ in 0..call_count {
                    match wire {
                        "f32" => group.all_reduce(&mut values)?,
                        _ => group.all_reduce_bf16(&mut values)?,
                    }
                }
                seconds.push(start.elapsed().as_secs_f64() / f64::from(call_count));
            }
            seconds.sort_by(f64::total_cmp);
            let median = seconds[MEASUREMENT_COUNT / 2];
            if rank == 0 {
                println!(
                    r#"{{"ranks": {world_size}, "bytes": {bytes}, "wire": "{wire}", "seconds": {median:.3e}}}"#
                );
            }
        }
    }
    group.finish()
}
