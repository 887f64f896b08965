//! The watchdog, around a single-process group.

use std::sync::mpsc;

use baton_collective::{Collective, SingleProcessGroup, StallLocation, WatchdogGroup};

use crate::{LONG_TIMEOUT, SHORT_TIMEOUT};

#[test]
fn reports_a_stall_between_collectives() {
    let (sender, receiver) = mpsc::channel();
    let on_stall = move |location| sender.send(location).unwrap();
    let group = WatchdogGroup::join(5 * SHORT_TIMEOUT, on_stall, || {
        Ok(Box::new(SingleProcessGroup))
    })
    .unwrap();
    group.all_reduce(&mut [1.0]).unwrap();
    assert_eq!(
        receiver.recv_timeout(LONG_TIMEOUT),
        Ok(StallLocation::BetweenCollectives)
    );
}

#[test]
fn reports_a_stall_while_joining() {
    let (sender, receiver) = mpsc::channel();
    let join_after_stall = || {
        assert_eq!(
            receiver.recv_timeout(LONG_TIMEOUT),
            Ok(StallLocation::InCollective)
        );
        Ok(Box::new(SingleProcessGroup) as _)
    };
    WatchdogGroup::join(
        SHORT_TIMEOUT,
        move |location| sender.send(location).unwrap(),
        join_after_stall,
    )
    .unwrap();
}

#[test]
fn thread_exits_when_the_group_is_dropped() {
    let (sender, receiver) = mpsc::channel();
    let on_stall = move |location| sender.send(location).unwrap();
    drop(WatchdogGroup::join(LONG_TIMEOUT, on_stall, || Ok(Box::new(SingleProcessGroup))).unwrap());
    assert!(receiver.recv().is_err());
}
