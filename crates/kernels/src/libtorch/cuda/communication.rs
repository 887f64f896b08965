//! A GPU's NCCL communicators, and the stream on which buckets are transferred.
//!
//! Events order that stream against the compute stream, so a graph captures both as parallel
//! branches. NCCL serializes the calls of one communicator, so buckets have their own: sync-BN's
//! small exchanges do not wait behind them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use baton_collective::Collective;
use baton_collective::nccl::{Communicator, Element, wait_for_device};
use cudarc::driver::sys::{
    self, CUevent_flags, CUevent_record_flags, CUevent_wait_flags, CUstream, CUstreamCaptureStatus,
};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};
use tch::Kind;

use super::transport::{CommunicationStream, Completion};
use crate::errors::unwrap_or_unwind;
use crate::libtorch::bindings::Stream;
use crate::libtorch::convert::RawTensor;

/// Above the compute stream's 0, so that NCCL's few blocks do not queue behind a large GEMM.
const STREAM_PRIORITY: i32 = -1;
/// The first step whose waits are measured. Earlier ones connect, tune and capture.
const FIRST_SAMPLED_STEP: u64 = 3;
/// A graph overwrites its events, so reading them leaves the GPU idle for one launch.
const SAMPLE_INTERVAL_STEPS: u64 = 50;

pub struct Communication {
    context: Arc<CudaContext>,
    compute_stream: Stream,
    bucket_stream: Arc<CudaStream>,
    /// For calls on the compute stream.
    pub compute_communicator: Communicator,
    bucket_communicator: Communicator,
    timer: Mutex<WaitTimer>,
}

/// Measures the compute stream's waits for buckets.
#[derive(Default)]
struct WaitTimer {
    /// The start and end of each wait of a step. Graphs refer to them, so none is ever freed.
    events: Vec<[CudaEvent; 2]>,
    /// The index of the next wait, while a step is run or captured.
    next_index: Option<usize>,
    step_count: u64,
    sampled_step_time: Duration,
    total_time: Duration,
}

pub fn to_element(kind: Kind) -> Element {
    match kind {
        Kind::BFloat16 => Element::Bf16,
        _ => Element::F32,
    }
}

/// Makes `stream`'s next operations wait for `event`.
pub fn wait_for_event(stream: CUstream, event: &CudaEvent) -> Result<()> {
    let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
    // SAFETY: both handles are alive, and the wait outlives the event's handle.
    Ok(unsafe { result::stream::wait_event(stream, event.cu_event(), flags) }?)
}

impl Communication {
    /// Collective.
    pub fn open(
        context: Arc<CudaContext>,
        compute_stream: Stream,
        group: &dyn Collective,
    ) -> Result<Self> {
        let join_communicator = || {
            Communicator::join(context.ordinal(), group.rank(), group.world_size(), |id| {
                group.broadcast(id)
            })
        };
        Ok(Self {
            compute_communicator: join_communicator()?,
            bucket_communicator: join_communicator()?,
            bucket_stream: context.new_stream_with_priority(STREAM_PRIORITY)?,
            context,
            compute_stream,
            timer: Mutex::default(),
        })
    }

    /// Blocks until `event` is complete, or a connection has failed.
    pub fn synchronize(&self, event: &CudaEvent) -> Result<()> {
        let communicators = [&self.compute_communicator, &self.bucket_communicator];
        // SAFETY: the event is alive.
        wait_for_device(&communicators, || unsafe {
            sys::cuEventQuery(event.cu_event())
        })
    }

    /// Collective. No graph may exist.
    pub fn close(&self) -> Result<()> {
        self.synchronize(&self.record_event(self.compute_stream.raw)?)?;
        self.bucket_communicator.close()?;
        self.compute_communicator.close()
    }

    fn record_event(&self, stream: CUstream) -> Result<CudaEvent> {
        let event = self.context.new_event(None)?;
        // SAFETY: both handles are alive.
        unsafe { result::event::record(event.cu_event(), stream) }?;
        Ok(event)
    }

    fn lock_timer(&self) -> MutexGuard<'_, WaitTimer> {
        self.timer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The estimated total of all steps' waits for buckets.
    pub fn get_wait_time(&self) -> Duration {
        self.lock_timer().total_time
    }

    /// Call it before each step is queued. Periodically, it waits for the previous step and reads
    /// that step's events.
    pub fn count_step(&self) -> Result<()> {
        let timer = &mut *self.lock_timer();
        if timer.step_count % SAMPLE_INTERVAL_STEPS == FIRST_SAMPLED_STEP {
            self.synchronize(&self.record_event(self.compute_stream.raw)?)?;
            let mut milliseconds = 0.0;
            for [start, end] in &timer.events {
                milliseconds += start.elapsed_ms(end)?.max(0.0);
            }
            timer.sampled_step_time = Duration::from_secs_f32(milliseconds / 1e3);
        }
        timer.step_count += 1;
        timer.total_time += timer.sampled_step_time;
        Ok(())
    }

    /// Surrounds each wait in `step` with timing events.
    pub fn time_waits<T>(&self, step: impl FnOnce() -> T) -> T {
        self.lock_timer().next_index = Some(0);
        let result = step();
        self.lock_timer().next_index = None;
        result
    }

    fn record_timestamp(&self, event: &CudaEvent) -> Result<()> {
        let stream = self.compute_stream.raw;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the handles are alive, and `status` is a local.
        unsafe {
            sys::cuStreamIsCapturing(stream, &mut status).result()?;
            // Without the flag, a captured event is only an edge of the graph.
            let flags = match status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                true => CUevent_record_flags::CU_EVENT_RECORD_DEFAULT,
                false => CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL,
            };
            Ok(sys::cuEventRecordWithFlags(event.cu_event(), stream, flags as u32).result()?)
        }
    }

    /// Makes the compute stream wait for `done`.
    fn wait_for_bucket(&self, done: &CudaEvent) -> Result<()> {
        let timer = &mut *self.lock_timer();
        let Some(index) = timer.next_index else {
            return wait_for_event(self.compute_stream.raw, done);
        };
        timer.next_index = Some(index + 1);
        if index == timer.events.len() {
            let create_event = || {
                self.context
                    .new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            };
            timer.events.push([create_event()?, create_event()?]);
        }
        let [start, end] = &timer.events[index];
        self.record_timestamp(start)?;
        wait_for_event(self.compute_stream.raw, done)?;
        self.record_timestamp(end)
    }

    /// Queues `call` on the bucket stream, with its input and its output.
    fn queue_transfer(
        self: &Arc<Self>,
        tensors: [RawTensor; 2],
        call: impl FnOnce(&Communicator, &[RawTensor; 2], CUstream) -> Result<()>,
    ) -> Result<Completion> {
        let stream = self.bucket_stream.cu_stream();
        wait_for_event(stream, &self.record_event(self.compute_stream.raw)?)?;
        call(&self.bucket_communicator, &tensors, stream)?;
        let (done, communication) = (self.record_event(stream)?, self.clone());
        Ok(Box::new(move || {
            unwrap_or_unwind(communication.wait_for_bucket(&done));
            drop(tensors);
        }))
    }
}

// SAFETY (both blocks): libtorch reuses a tensor's memory only later on the compute stream. A
// completion keeps its tensors until that stream waits for it, or for a later call.
impl CommunicationStream for Arc<Communication> {
    fn queue_all_gather(&self, chunk: RawTensor, bucket: RawTensor) -> Completion {
        unwrap_or_unwind(self.queue_transfer(
            [chunk, bucket],
            |communicator, [chunk, bucket], stream| unsafe {
                let byte_count = chunk.numel() * chunk.kind().elt_size_in_bytes();
                communicator.all_gather(chunk.data_ptr(), bucket.data_ptr(), byte_count, stream)
            },
        ))
    }

    fn queue_reduce_scatter(&self, bucket: RawTensor, chunk: RawTensor) -> Completion {
        unwrap_or_unwind(self.queue_transfer(
            [bucket, chunk],
            |communicator, [bucket, chunk], stream| unsafe {
                let (count, element) = (chunk.numel(), to_element(chunk.kind()));
                communicator.reduce_scatter(
                    bucket.data_ptr(),
                    chunk.data_ptr(),
                    count,
                    element,
                    stream,
                )
            },
        ))
    }
}
