//! The shared-memory transport, with a thread for each rank. The launcher's tests use processes.

use std::sync::Barrier;
use std::time::Duration;

use anyhow::Result;
use baton_collective::{Collective, PeerError, SharedMemory, WatchdogGroup, conformance};

use crate::{LONG_TIMEOUT, SHORT_TIMEOUT, run_on_ranks};

fn join_group(
    test_name: &str,
    rank: usize,
    world_size: usize,
    timeout: Duration,
) -> Result<SharedMemory> {
    SharedMemory::join(
        &format!("{test_name} {}", std::process::id()),
        rank,
        world_size,
        timeout,
    )
}

#[test]
fn conforms() {
    for world_size in [1, 2, 3, 5] {
        run_on_ranks(world_size, |rank| {
            let group = join_group(
                &format!("conforms {world_size}"),
                rank,
                world_size,
                LONG_TIMEOUT,
            )
            .unwrap();
            conformance::check_contract(&group).unwrap();
            conformance::check_rank_order(&group).unwrap();
            group.finish().unwrap();
        });
    }
}

#[test]
fn every_remaining_rank_reports_the_rank_that_exited() {
    for exited_rank in 0..4 {
        let barrier = Barrier::new(3);
        run_on_ranks(4, |rank| {
            let join_transport = || {
                Ok(Box::new(join_group(
                    &format!("exited {exited_rank}"),
                    rank,
                    4,
                    LONG_TIMEOUT,
                )?) as _)
            };
            let group = WatchdogGroup::join(LONG_TIMEOUT, |_| (), join_transport).unwrap();
            group.all_gather(&[0]).unwrap();
            if rank != exited_rank {
                assert!(group.all_reduce(&mut [1.0; 100_000]).is_err());
                assert_eq!(
                    group.peer_error(),
                    Some(PeerError::Exited { rank: exited_rank })
                );
                assert!(group.broadcast(&mut [0]).is_err());
                barrier.wait();
            }
        });
    }
}

#[test]
fn a_stalled_rank_is_reported() {
    let barrier = Barrier::new(2);
    run_on_ranks(2, |rank| {
        let timeout = 10 * SHORT_TIMEOUT;
        let group = join_group("stalled", rank, 2, timeout).unwrap();
        let result = (rank == 0).then(|| group.all_reduce(&mut [1.0]));
        barrier.wait();
        if let Some(result) = result {
            let peer_error = result.unwrap_err().downcast::<PeerError>().unwrap();
            assert_eq!(peer_error, PeerError::Stalled { rank: 1, timeout });
        }
    });
}

#[test]
fn a_rank_that_never_joins_is_reported() {
    for rank in 0..2 {
        let error = join_group("missing", rank, 2, SHORT_TIMEOUT).err().unwrap();
        let expected = PeerError::Stalled {
            rank: 1 - rank,
            timeout: SHORT_TIMEOUT,
        };
        assert_eq!(error.downcast_ref(), Some(&expected));
    }
}

#[test]
fn mismatched_lengths_and_world_sizes_are_errors() {
    let errors = run_on_ranks(2, |rank| {
        let group = join_group("lengths", rank, 2, LONG_TIMEOUT).unwrap();
        group
            .all_reduce(&mut vec![1.0; 3 + rank])
            .unwrap_err()
            .to_string()
    });
    assert!(errors[0].contains(
        "rank 1 called all_reduce with length 4, but rank 0 called all_reduce with length 3"
    ));

    let errors = run_on_ranks(2, |rank| {
        join_group("sizes", rank, 2 + rank, LONG_TIMEOUT)
            .err()
            .unwrap()
    });
    assert!(errors[0].to_string().contains("has world size 3"));
    assert_eq!(
        errors[1].downcast_ref(),
        Some(&PeerError::Exited { rank: 0 })
    );
}
