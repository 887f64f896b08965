//! The transports, the watchdog and the rendezvous.

#[cfg(feature = "mpi")]
mod mpi;
mod rendezvous;
#[cfg(target_os = "linux")]
mod shared_memory;
mod watchdog;

use std::time::Duration;

use baton_collective::{SingleProcessGroup, conformance};

/// A timeout that only a hang reaches.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);
/// A timeout for tests that wait for it to expire.
const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

/// Runs `work` for each rank on a separate thread.
fn run_on_ranks<T: Send>(world_size: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..world_size)
            .map(|rank| scope.spawn(move || work(rank)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn single_process_group_conforms() {
    conformance::check_contract(&SingleProcessGroup).unwrap();
    conformance::check_rank_order(&SingleProcessGroup).unwrap();
}
