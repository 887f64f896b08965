//! Collectives for CUDA ranks over NCCL, within and across nodes.
//!
//! [`Communicator`] queues collectives on device memory, so a CUDA graph can capture them. [`Nccl`]
//! implements [`Collective`] on one, for ranks that have no other transport.

#![allow(unsafe_code, reason = "calls into the NCCL library")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::{CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, sys};

use crate::Collective;

/// cudarc has NCCL bindings too, but never looks for this name, the only one that PyTorch ships.
const LIBRARY: &str = "libnccl.so.2";
/// The size of `ncclUniqueId`, which rank 0 creates and all ranks need.
const ID_BYTES: usize = 128;
const SUM: c_int = 0;
/// `ncclInProgress`, which calls return under `NCCL_COMM_BLOCKING=0`.
const IN_PROGRESS: Status = 7;
/// The sleep between two queries of a busy stream or event.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// `ncclDataType_t`
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub enum Element {
    /// `ncclUint8`
    U8 = 1,
    /// `ncclFloat32`
    F32 = 7,
    /// `ncclBfloat16`
    Bf16 = 9,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; ID_BYTES]);

type Handle = *mut c_void;
type Status = c_int;

/// Calls the function `$name` of `nccl.h`, whose parameters have the given types.
macro_rules! call {
    ($library:expr, $name:literal, $($argument:expr => $type:ty),*) => {
        check_status($library, $name, $library.get::<unsafe extern "C" fn($($type),*) -> Status>($name.as_bytes())?($($argument),*))
    };
}

fn check_status(library: &libloading::Library, operation: &str, status: Status) -> Result<()> {
    if matches!(status, 0 | IN_PROGRESS) {
        return Ok(());
    }
    // SAFETY: the signature is that of `nccl.h`, and the text is static.
    let message = unsafe {
        CStr::from_ptr(library
            .get::<unsafe extern "C" fn(Status) -> *const c_char>(
                b"ncclGetErrorString",
            )?(status))
    };
    bail!(
        "{operation}: {}; NCCL_DEBUG=WARN shows more",
        message.to_string_lossy()
    )
}

/// One rank's NCCL communicator. Dropping it without [`close`](Self::close) leaks it until the
/// process exits, since a failed group cannot shut down cleanly.
pub struct Communicator {
    /// Never unloaded: NCCL's threads outlive the handle.
    library: &'static libloading::Library,
    /// Null once closed or aborted. NCCL allows one thread at a time.
    handle: Mutex<Handle>,
    context: Arc<CudaContext>,
}

// SAFETY: the handle is only used under its lock.
unsafe impl Send for Communicator {}
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Joins the group on GPU `device`. `broadcast_id` must replace its argument by rank 0's bytes.
    pub fn join(
        device: usize,
        rank: usize,
        world_size: usize,
        broadcast_id: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: this only tries to load the driver.
        ensure!(
            unsafe { sys::is_culib_present() },
            "NCCL needs an NVIDIA driver, but libcuda cannot be loaded"
        );
        let context =
            CudaContext::new(device).with_context(|| format!("cannot open GPU {device}"))?;
        let (mut id, mut handle) = (UniqueId([0; ID_BYTES]), std::ptr::null_mut());
        // SAFETY: NCCL is safe to load; the signatures are those of `nccl.h`, and the pointers are
        // to locals.
        unsafe {
            let library = &*Box::leak(Box::new(
                libloading::Library::new(LIBRARY)
                    .with_context(|| format!("cannot load {LIBRARY}"))?,
            ));
            if rank == 0 {
                call!(library, "ncclGetUniqueId", &mut id => *mut UniqueId)?;
            }
            broadcast_id(&mut id.0)?;
            call!(library, "ncclCommInitRank", &mut handle => *mut Handle, world_size as c_int => c_int, id => UniqueId, rank as c_int => c_int)?;
            let communicator = Self {
                library,
                handle: Mutex::new(handle),
                context,
            };
            communicator.wait_until_ready()?;
            Ok(communicator)
        }
    }

    fn with_handle<T>(&self, call: impl FnOnce(&mut Handle) -> Result<T>) -> Result<T> {
        let mut handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            !handle.is_null(),
            "the NCCL communicator is closed or aborted"
        );
        self.context.bind_to_thread()?;
        call(&mut handle)
    }

    /// Makes a call, and returns once NCCL has queued its work on the stream.
    fn queue_call(&self, call: impl FnOnce(&mut Handle) -> Result<()>) -> Result<()> {
        self.with_handle(call)?;
        self.wait_until_ready()
    }

    fn wait_until_ready(&self) -> Result<()> {
        while self.poll_status()? == IN_PROGRESS {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// NCCL's asynchronous status. If it is an error, the communicator is aborted.
    fn poll_status(&self) -> Result<Status> {
        // SAFETY: the signatures are those of `nccl.h`, and an aborted handle is reset to null.
        self.with_handle(|handle| unsafe {
            let mut status = 0;
            call!(self.library, "ncclCommGetAsyncError", *handle => Handle, &mut status => *mut Status)?;
            let result = check_status(self.library, "the connection to another rank failed", status);
            if result.is_err() {
                // The abort waits for every graph that captured a call, and the caller holds those.
                let (library, address) = (self.library, std::mem::take(handle).expose_provenance());
                std::thread::spawn(move || -> Result<()> { call!(library, "ncclCommAbort", address as Handle => Handle) });
            }
            result.map(|()| status)
        })
    }

    /// Queues the sum of `count` elements at `values` over all ranks, in place.
    ///
    /// # Safety
    ///
    /// `values` must be device memory that stays valid until `stream` has completed the call.
    pub unsafe fn all_reduce(
        &self,
        values: *mut c_void,
        count: usize,
        element: Element,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller, and the signature is that of `nccl.h`.
        self.queue_call(|handle| unsafe {
            call!(self.library, "ncclAllReduce", values => *const c_void, values => *mut c_void, count => usize, element => Element, SUM => c_int, *handle => Handle, stream => CUstream)
        })
    }

    /// Queues an all-gather of `byte_count` bytes from each rank's `send_buffer` into
    /// `receive_buffer`.
    ///
    /// # Safety
    ///
    /// Both buffers must satisfy the contract of [`all_reduce`](Self::all_reduce).
    pub unsafe fn all_gather(
        &self,
        send_buffer: *const c_void,
        receive_buffer: *mut c_void,
        byte_count: usize,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller, and the signature is that of `nccl.h`.
        self.queue_call(|handle| unsafe {
            call!(self.library, "ncclAllGather", send_buffer => *const c_void, receive_buffer => *mut c_void, byte_count => usize, Element::U8 => Element, *handle => Handle, stream => CUstream)
        })
    }

    /// Queues a reduce-scatter: `receive_buffer` gets the sum over all ranks of this rank's `count`
    /// elements of `send_buffer`, which has that many for each rank.
    ///
    /// # Safety
    ///
    /// Both buffers must satisfy the contract of [`all_reduce`](Self::all_reduce).
    pub unsafe fn reduce_scatter(
        &self,
        send_buffer: *const c_void,
        receive_buffer: *mut c_void,
        count: usize,
        element: Element,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller, and the signature is that of `nccl.h`.
        self.queue_call(|handle| unsafe {
            call!(self.library, "ncclReduceScatter", send_buffer => *const c_void, receive_buffer => *mut c_void, count => usize, element => Element, SUM => c_int, *handle => Handle, stream => CUstream)
        })
    }

    /// Destroys the communicator. All ranks enter, with no work queued and no graph that captured a
    /// call.
    pub fn close(&self) -> Result<()> {
        // SAFETY: the signature is that of `nccl.h`, and the handle is reset to null.
        self.with_handle(|handle| unsafe {
            call!(self.library, "ncclCommDestroy", std::mem::take(handle) => Handle)
        })
    }
}

/// Polls `query`, of a stream or an event, until the work is complete. After a network error the
/// work never completes, so this also polls the asynchronous errors of `communicators`.
pub fn wait_for_device(
    communicators: &[&Communicator],
    query: impl Fn() -> CUresult,
) -> Result<()> {
    loop {
        match query() {
            CUresult::CUDA_ERROR_NOT_READY => std::thread::sleep(POLL_INTERVAL),
            done => return Ok(done.result()?),
        }
        for communicator in communicators {
            communicator.poll_status()?;
        }
    }
}

/// A group that stages host buffers in device memory.
///
/// It has its own communicator and stream, so its calls run beside a queued step. That cannot
/// deadlock as long as all ranks launch steps and calls in the same order.
pub struct Nccl {
    communicator: Communicator,
    stream: Arc<CudaStream>,
    rank: usize,
    world_size: usize,
}

impl Nccl {
    /// See [`Communicator::join`].
    pub fn join(
        device: usize,
        rank: usize,
        world_size: usize,
        broadcast_id: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let communicator = Communicator::join(device, rank, world_size, broadcast_id)?;
        Ok(Self {
            stream: communicator.context.new_stream()?,
            communicator,
            rank,
            world_size,
        })
    }

    /// Copies `bytes` to the device, runs `queue` on their address there, and copies them back.
    fn run_on_device(
        &self,
        bytes: &mut [u8],
        queue: impl FnOnce(*mut c_void, CUstream) -> Result<()>,
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (buffer, stream) = (self.stream.clone_htod(&*bytes)?, self.stream.cu_stream());
        queue(buffer.device_ptr(&self.stream).0 as *mut c_void, stream)?;
        // SAFETY: the stream lives as long as `self`.
        wait_for_device(&[&self.communicator], || unsafe {
            sys::cuStreamQuery(stream)
        })?;
        self.stream.memcpy_dtoh(&buffer, bytes)?;
        Ok(self.stream.synchronize()?)
    }
}

// SAFETY (all blocks): `run_on_device` keeps its buffer, of the length of the bytes given, until
// the stream is done.
impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn duplicate(&self) -> Result<Arc<dyn Collective>> {
        let device = self.communicator.context.ordinal();
        let group = Self::join(device, self.rank, self.world_size, |id| self.broadcast(id))?;
        Ok(Arc::new(group))
    }

    fn all_reduce(&self, values: &mut [f32]) -> Result<()> {
        let count = values.len();
        self.run_on_device(
            bytemuck::cast_slice_mut(values),
            |device_pointer, stream| unsafe {
                self.communicator
                    .all_reduce(device_pointer, count, Element::F32, stream)
            },
        )
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut gathered = bytes.repeat(self.world_size);
        self.run_on_device(&mut gathered, |device_pointer, stream| unsafe {
            self.communicator.all_gather(
                device_pointer.byte_add(self.rank * bytes.len()),
                device_pointer,
                bytes.len(),
                stream,
            )
        })?;
        Ok(gathered)
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        let (count, Communicator { library, .. }) = (bytes.len(), &self.communicator);
        self.run_on_device(bytes, |device_pointer, stream| {
            self.communicator.queue_call(|handle| unsafe {
                call!(library, "ncclBroadcast", device_pointer => *const c_void, device_pointer => *mut c_void, count => usize, Element::U8 => Element, 0 => c_int, *handle => Handle, stream => CUstream)
            })
        })
    }

    fn finish(&self) -> Result<()> {
        self.all_gather(&[0])?;
        self.communicator.close()
    }
}
