//! When the ranks stop early, and their one agreement to do so.

use std::ops::ControlFlow;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_collective::Collective;
use baton_data::{Batch, Loader};

use crate::deadline::Deadline;
use crate::stop::{Signals, StopReason};

/// How often a rank that waits for its loader checks for a stop request.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SLOW_LOAD_WARNING_DELAY: Duration = Duration::from_secs(60);

/// The status that each rank sends to the others before each batch.
#[derive(Clone, Copy)]
#[repr(u8)]
enum RankStatus {
    Ready,
    Stopping,
    /// Ready, with replacements for samples that failed to load.
    HasFailedSamples,
    /// Its interval between saves has elapsed. All ranks save, and then send their status again.
    RequestsSave,
}

/// Collective, with [`StopConditions::synchronize`] or with itself. The caller then saves.
pub fn request_save(group: &dyn Collective) -> Result<()> {
    group
        .all_gather(&[RankStatus::RequestsSave as u8])
        .map(drop)
}

/// The signals and the time limit of one rank.
#[derive(Clone)]
pub struct StopConditions {
    pub signals: Signals,
    pub deadline: Deadline,
    /// The time before the deadline that is reserved until the last checkpoint is durable.
    pub reserved_save_seconds: f64,
}

impl StopConditions {
    pub fn without_deadline(signals: Signals) -> Self {
        Self {
            signals,
            deadline: Deadline::new(Instant::now(), None),
            reserved_save_seconds: 0.0,
        }
    }

    fn get_stop_request(
        &self,
        checks_deadline: bool,
        reserved_save_seconds: f64,
    ) -> Option<StopReason> {
        let is_late = checks_deadline && !self.deadline.allows_step(reserved_save_seconds);
        self.signals
            .received()
            .map(StopReason::Signal)
            .or(is_late.then_some(StopReason::TimeLimit))
    }

    /// The next batch of `loader`, or `None` at its end. A blocked read does not delay a stop
    /// request, nor `on_wait`, which is called periodically and returns the new `reserved_save_seconds`.
    pub fn wait_for_batch(
        &self,
        loader: &mut Loader,
        mut on_wait: impl FnMut() -> Result<f64>,
    ) -> Result<ControlFlow<StopReason, Option<Batch>>> {
        let mut warning_time = Some(Instant::now() + SLOW_LOAD_WARNING_DELAY);
        loop {
            let reserved_save_seconds = match loader.poll_next(POLL_INTERVAL).map(Option::transpose)
            {
                Poll::Ready(Ok(batch)) => return Ok(ControlFlow::Continue(batch)),
                Poll::Ready(Err(error)) => {
                    return Ok(ControlFlow::Break(StopReason::DataError(error)));
                }
                Poll::Pending => on_wait()?,
            };
            if let Some(stop) = self.get_stop_request(true, reserved_save_seconds) {
                return Ok(ControlFlow::Break(stop));
            }
            if warning_time
                .take_if(|time| Instant::now() > *time)
                .is_some()
            {
                log::warn!(
                    "a batch has been loading for {} s; a file system may be unresponsive",
                    SLOW_LOAD_WARNING_DELAY.as_secs()
                );
            }
        }
    }

    /// Collective. Continues with what this rank has `loaded` if no rank has a reason to stop, along
    /// with whether any rank `has_failed_samples`. It calls `save` if another rank [requests that](request_save).
    /// `save` returns the new `reserved_save_seconds`.
    pub fn synchronize<T>(
        &self,
        group: &dyn Collective,
        mut loaded: ControlFlow<StopReason, T>,
        has_failed_samples: bool,
        mut save: impl FnMut() -> Result<f64>,
    ) -> Result<ControlFlow<StopReason, (T, bool)>> {
        let mut reserved_save_seconds = self.reserved_save_seconds;
        let statuses = loop {
            // One rank's clock decides.
            if loaded.is_continue()
                && let Some(stop) = self.get_stop_request(group.rank() == 0, reserved_save_seconds)
            {
                loaded = ControlFlow::Break(stop);
            }
            let status = match loaded {
                ControlFlow::Break(_) => RankStatus::Stopping,
                _ if has_failed_samples => RankStatus::HasFailedSamples,
                _ => RankStatus::Ready,
            };
            let statuses = group.all_gather(&[status as u8])?;
            if !statuses.contains(&(RankStatus::RequestsSave as u8)) {
                break statuses;
            }
            reserved_save_seconds = save()?;
        };
        let has_status = |status: RankStatus| statuses.contains(&(status as u8));
        Ok(match loaded {
            ControlFlow::Continue(_) if has_status(RankStatus::Stopping) => {
                ControlFlow::Break(StopReason::AnotherRank)
            }
            loaded => {
                loaded.map_continue(|value| (value, has_status(RankStatus::HasFailedSamples)))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex, mpsc};

    use baton_collective::SingleProcessGroup;
    use baton_config::Size;
    use baton_data::{BatchRequest, Dataset, LoaderOptions, Part, SampleId, random::Rng};

    use super::*;

    /// Each load blocks until the channel's sender is dropped.
    struct BlockingDataset([Part; 1], Mutex<mpsc::Receiver<()>>);

    impl Dataset for BlockingDataset {
        fn parts(&self) -> &[Part] {
            &self.0
        }

        fn label_len(&self) -> usize {
            1
        }

        fn load(
            &self,
            _: SampleId,
            _: Option<&mut Rng>,
            _: Size,
            _: &mut [u8],
            _: &mut [f32],
        ) -> Result<()> {
            // The timeout turns a regression into a failed assertion instead of a hang.
            _ = self.1.lock().unwrap().recv_timeout(Duration::from_secs(30));
            Ok(())
        }

        fn describe(&self, id: SampleId) -> String {
            format!("{id:?}")
        }
    }

    fn create_conditions(time_limit_seconds: f64) -> StopConditions {
        StopConditions {
            signals: Signals::default(),
            deadline: Deadline::new(Instant::now(), Some(time_limit_seconds)),
            reserved_save_seconds: 0.0,
        }
    }

    #[test]
    fn pending_loader_returns_the_stop_reason() {
        let (sender, receiver) = mpsc::channel();
        let part = Part {
            name: "BLOCKING".into(),
            len: 1,
            weight: None,
        };
        let size = Size {
            height: 1,
            width: 1,
        };
        let request = BatchRequest::for_evaluation(size, &[SampleId { part: 0, index: 0 }]);
        let mut loader = Loader::new(
            Arc::new(BlockingDataset([part], Mutex::new(receiver))),
            [request].into_iter(),
            LoaderOptions {
                worker_count: 1,
                prefetch_batch_count: 1,
            },
        );
        let mut wait_count = 0;
        let result = create_conditions(3600.0).wait_for_batch(&mut loader, || {
            wait_count += 1;
            // The second call starts a save that takes the remaining time.
            Ok(if wait_count == 2 { 3600.0 } else { 0.0 })
        });
        drop(sender);
        assert!(matches!(
            result,
            Ok(ControlFlow::Break(StopReason::TimeLimit))
        ));
        assert_eq!(wait_count, 2);
    }

    /// Rank 0 of two ranks. The other one sends these statuses, last first.
    struct ScriptedGroup(Mutex<Vec<RankStatus>>);

    impl Collective for ScriptedGroup {
        fn rank(&self) -> usize {
            0
        }

        fn world_size(&self) -> usize {
            2
        }

        fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
            let status = self.0.lock().unwrap().pop().unwrap();
            Ok([bytes, &[status as u8]].concat())
        }

        fn duplicate(&self) -> Result<Arc<dyn Collective>> {
            unreachable!()
        }

        fn all_reduce(&self, _: &mut [f32]) -> Result<()> {
            unreachable!()
        }

        fn broadcast(&self, _: &mut [u8]) -> Result<()> {
            unreachable!()
        }
    }

    #[test]
    fn time_limit_is_checked_again_after_a_requested_save() {
        for (reserved_save_seconds, is_late) in [(1.0, false), (3600.0, true)] {
            let statuses = vec![RankStatus::Ready, RankStatus::RequestsSave];
            let result = create_conditions(3600.0).synchronize(
                &ScriptedGroup(Mutex::new(statuses)),
                ControlFlow::Continue(()),
                false,
                || Ok(reserved_save_seconds),
            );
            let reason = result.unwrap().break_value();
            assert_eq!(matches!(reason, Some(StopReason::TimeLimit)), is_late);
        }
    }

    #[test]
    fn synchronize_continues_only_without_a_stop_reason() {
        use ControlFlow::{Break, Continue};

        let unlimited = StopConditions::without_deadline(Signals::default());
        for has_failed_samples in [false, true] {
            let result =
                unlimited.synchronize(&SingleProcessGroup, Continue(7), has_failed_samples, || {
                    Ok(0.0)
                });
            assert_eq!(
                result.unwrap().continue_value(),
                Some((7, has_failed_samples))
            );
        }
        let expired = create_conditions(0.0);
        let synchronize_status = |loaded| {
            expired
                .synchronize(&SingleProcessGroup, loaded, false, || Ok(0.0))
                .unwrap()
        };
        assert!(matches!(
            synchronize_status(Continue(7)),
            Break(StopReason::TimeLimit)
        ));
        // The loader's reason takes precedence over the time limit.
        let data_error = StopReason::DataError(anyhow::anyhow!("unreadable"));
        assert!(matches!(
            synchronize_status(Break(data_error)),
            Break(StopReason::DataError(_))
        ));
    }
}
