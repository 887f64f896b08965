//! One GPU: its streams, its events and its NCCL communicators. Uploads run on their own stream.
//!
//! Batches are uploaded as uint8 and normalized on the GPU. The step of each image size is captured at
//! its second occurrence, NCCL calls included, and the graphs share one memory pool.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_collective::Collective;
use burn::tensor::Tensor;
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, result};
use tch::Kind;

use super::communication::{Communication, to_element, wait_for_event};
use super::graphs::{GraphCache, UploadedInputs, run_eagerly};
use crate::errors::{catch_device_error, unwrap_or_unwind};
use crate::libtorch::bindings::{self, Stream};
use crate::libtorch::convert::RawTensor;
use crate::{DeviceInputs, DeviceRequest, HostInputs, StepFn, StepFuture, unpack_metrics};

const MEASURED_RUN_COUNT: usize = 5;
/// About 5 ms, in which the host queues the measured runs. Its own time then does not count.
const SLEEP_CYCLES: i64 = 10_000_000;

pub struct Gpu {
    pub context: Arc<CudaContext>,
    compute: Stream,
    upload: Stream,
    request: DeviceRequest,
    graphs: Mutex<GraphCache>,
    /// The total duration of the steps that were awaited.
    busy_nanoseconds: Arc<AtomicU64>,
    /// If there are other ranks.
    pub communication: Option<Arc<Communication>>,
}

impl Gpu {
    /// Must be called on the thread that will compute.
    pub fn open(index: usize, request: DeviceRequest, group: &dyn Collective) -> Result<Self> {
        let (compute, upload) = (Stream::new(index)?, Stream::new(index)?);
        let context =
            CudaContext::new(index).with_context(|| format!("cannot open GPU {index}"))?;
        let uuid = context.uuid()?.bytes.map(|byte| byte as u8);
        let rank_count_on_gpu = group
            .all_gather(&uuid)?
            .chunks(uuid.len())
            .filter(|other| *other == uuid)
            .count();
        // Tests pass NCCL's own check of this by giving each rank a host id.
        ensure!(
            rank_count_on_gpu == 1 || std::env::var_os("NCCL_HOSTID").is_some(),
            "{rank_count_on_gpu} ranks would share GPU {index}; lower GENERAL.NUM_GPUS, or make more GPUs visible"
        );
        compute.enter();
        bindings::configure_cudnn()?;
        let communication = (group.world_size() > 1)
            .then(|| Communication::open(context.clone(), compute, group).map(Arc::new))
            .transpose()?;
        Ok(Self {
            context,
            compute,
            upload,
            request,
            graphs: Mutex::default(),
            busy_nanoseconds: Arc::default(),
            communication,
        })
    }

    /// Collective.
    pub fn close_communicators(&self) -> Result<()> {
        let Some(communication) = &self.communication else {
            return Ok(());
        };
        // NCCL destroys a communicator only once no graph has captured it.
        catch_device_error(|| self.lock_graphs().release_memory())?;
        communication.close()
    }

    pub fn get_busy_time(&self) -> Duration {
        Duration::from_nanos(self.busy_nanoseconds.load(Ordering::Relaxed))
    }

    fn lock_graphs(&self) -> MutexGuard<'_, GraphCache> {
        self.graphs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn device(&self) -> tch::Device {
        tch::Device::Cuda(self.context.ordinal())
    }

    /// Records an event after the work queued on `stream` so far. A thread that waits for it
    /// sleeps.
    fn record_event(&self, stream: Stream) -> CudaEvent {
        let event = unwrap_or_unwind(
            self.context
                .new_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC))
                .map_err(Into::into),
        );
        // SAFETY: both handles are alive.
        unwrap_or_unwind(
            unsafe { result::event::record(event.cu_event(), stream.raw) }.map_err(Into::into),
        );
        event
    }

    /// The GPU's time for one call of `queue_work`, after a first call that is not timed.
    pub fn measure_milliseconds(&self, queue_work: &dyn Fn()) -> f32 {
        queue_work();
        bindings::queue_sleep(SLEEP_CYCLES);
        let stream = unwrap_or_unwind(Stream::get_current(self.context.ordinal()));
        let start = self.record_event(stream);
        (0..MEASURED_RUN_COUNT).for_each(|_| queue_work());
        let elapsed = start.elapsed_ms(&self.record_event(stream));
        unwrap_or_unwind(elapsed.map_err(Into::into)) / MEASURED_RUN_COUNT as f32
    }

    /// Starts the copy of `inputs`, beside the step that is still running.
    fn upload(&self, inputs: &HostInputs) -> UploadedInputs {
        let arrays = inputs.pack_arrays();
        let upload_bytes = |bytes: &[u8], dims: &[usize], kind: Kind| {
            let dims: Vec<_> = dims.iter().map(|&len| len as i64).collect();
            // SAFETY: `bytes` has these dimensions, and is only read. Pinning copies it, and so
            // does the driver for a transfer from pageable memory, before either call returns.
            let host =
                unsafe { RawTensor::from_blob(bytes.as_ptr(), &dims, &[], kind, tch::Device::Cpu) };
            let host = if self.request.pin_memory {
                bindings::pin(&host)
            } else {
                host
            };
            host.to_device_(self.device(), kind, true, false)
        };
        assert_eq!(inputs.pixels.len(), inputs.dims.iter().product::<usize>());
        self.upload.enter();
        let tensors = [
            upload_bytes(inputs.pixels, &inputs.dims, Kind::Uint8),
            upload_bytes(bytemuck::cast_slice(&arrays), &[arrays.len()], Kind::Float),
        ];
        self.compute.enter();
        let uploaded_event = self.record_event(self.upload);
        unwrap_or_unwind(wait_for_event(self.compute.raw, &uploaded_event));
        tensors
    }

    pub fn run_step(
        &self,
        state: Vec<Tensor<1>>,
        inputs: &HostInputs,
        step: StepFn,
    ) -> (Vec<Tensor<1>>, StepFuture) {
        let uploaded_inputs = self.upload(inputs);
        let communication = self.communication.clone();
        if let Some(communication) = &communication {
            unwrap_or_unwind(communication.count_step());
        }
        let timed_step = |state: Vec<Tensor<1>>, inputs: DeviceInputs| match &self.communication {
            Some(communication) => communication.time_waits(|| step(state, inputs)),
            None => step(state, inputs),
        };
        let start_event = self.record_event(self.compute);
        let (state, (metrics, metric_lengths)) = if self.request.graphs {
            (self.lock_graphs()).run_step(state, inputs, &uploaded_inputs, &timed_step)
        } else {
            run_eagerly(state, inputs, &uploaded_inputs, &timed_step)
        };

        let metrics = metrics.to_device_(tch::Device::Cpu, Kind::Float, true, false);
        let (end_event, busy_nanoseconds) = (
            self.record_event(self.compute),
            self.busy_nanoseconds.clone(),
        );
        let wait_for_metrics = move || {
            unwrap_or_unwind(match communication {
                Some(communication) => communication.synchronize(&end_event),
                None => end_event.synchronize().map_err(Into::into),
            });
            let milliseconds =
                unwrap_or_unwind(start_event.elapsed_ms(&end_event).map_err(Into::into));
            busy_nanoseconds.fetch_add((milliseconds * 1e6) as u64, Ordering::Relaxed);
            // Freed any sooner, the upload stream could write to them while the step reads them.
            drop(uploaded_inputs);
            unpack_metrics(
                &unwrap_or_unwind(Vec::try_from(metrics).map_err(Into::into)),
                &metric_lengths,
            )
        };
        (state, Box::new(wait_for_metrics))
    }

    /// Sums fp32 `flat` over all ranks, in place.
    pub fn all_reduce(&self, mut flat: RawTensor, as_bf16: bool) -> RawTensor {
        let kind = if as_bf16 { Kind::BFloat16 } else { Kind::Float };
        let sent = flat.to_kind(kind);
        if let Some(communication) = &self.communication {
            let communicator = &communication.compute_communicator;
            // SAFETY: libtorch reuses a tensor's memory only later on the same stream.
            unwrap_or_unwind(unsafe {
                communicator.all_reduce(
                    sent.data_ptr(),
                    sent.numel(),
                    to_element(kind),
                    self.compute.raw,
                )
            });
        }
        if as_bf16 {
            flat.copy_(&sent);
        }
        flat
    }

    pub fn all_gather(&self, flat: RawTensor, world_size: usize) -> RawTensor {
        let (flat, len) = (flat.contiguous(), flat.numel());
        let Some(communication) = &self.communication else {
            return flat.copy().unsqueeze(0);
        };
        let all = RawTensor::empty(
            [world_size as i64, len as i64],
            (Kind::Float, self.device()),
        );
        // SAFETY: libtorch reuses a tensor's memory only later on the same stream.
        unwrap_or_unwind(unsafe {
            communication.compute_communicator.all_gather(
                flat.data_ptr(),
                all.data_ptr(),
                len * size_of::<f32>(),
                self.compute.raw,
            )
        });
        all
    }
}
