//! Loads and prefetches batches on worker threads.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use baton_config::Size;
use self_cell::{MutBorrow, self_cell};

use crate::random::Rng;
use crate::{Dataset, SampleError, SampleId, try_load_sample};

/// The maximum number of replacements tried for a sample that fails to load.
const MAX_REPLACEMENT_COUNT: usize = 32;
/// How long a dropped loader waits for its workers. A read from an unresponsive mount never returns.
const JOIN_TIMEOUT: Duration = Duration::from_millis(250);

/// A request for one sample of a batch.
#[derive(Clone, Debug)]
pub struct SampleRequest {
    /// The sample to load.
    pub id: SampleId,
    /// The RNG of its augmentation, or `None` for evaluation.
    pub augment: Option<Rng>,
}

/// A request for one batch.
#[derive(Clone, Debug)]
pub struct BatchRequest {
    /// The size of the images.
    pub size: Size,
    /// The samples, in order.
    pub samples: Vec<SampleRequest>,
}

impl BatchRequest {
    /// Requests `ids` without augmentation.
    pub fn for_evaluation(size: Size, ids: &[SampleId]) -> Self {
        let samples = ids
            .iter()
            .map(|&id| SampleRequest { id, augment: None })
            .collect();
        Self { size, samples }
    }
}

/// The result of one [`BatchRequest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The size of the images.
    pub size: Size,
    /// `[batch]`
    pub ids: Vec<SampleId>,
    /// `[batch, height, width, 3]`, in the channels of `MODEL.COLOR_FORMAT`.
    pub images: Vec<u8>,
    /// `[batch, label_len]`
    pub labels: Vec<f32>,
    /// The samples that failed to load, in batch order.
    pub sample_errors: Vec<SampleError>,
}

/// The concurrency of a [`Loader`]. Neither field changes the batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoaderOptions {
    /// The number of worker threads. With 0, one thread loads each batch on demand.
    pub worker_count: usize,
    /// The number of prefetched batches, at least 1. This bounds memory.
    pub prefetch_batch_count: usize,
}

/// Yields one batch per request, in order.
///
/// All workers take samples from one queue, oldest batch first, and write them directly into the batch. An
/// augmented sample that fails or panics is replaced by another of its subset, and any other is omitted. A
/// batch for which no replacement loads is an error; later batches still follow.
pub struct Loader {
    dataset: Arc<dyn Dataset>,
    requests: Box<dyn Iterator<Item = BatchRequest> + Send>,
    prefetch_batch_count: usize,
    is_prefetching: bool,
    pending_results: VecDeque<Receiver<Result<Batch>>>,
    free_buffers: Vec<Batch>,
    /// The queue of (batch, position) for the workers. It is `None` only during `drop`.
    queue: Option<Sender<(Arc<PendingBatch>, usize)>>,
    is_stopping: Arc<AtomicBool>,
    workers: Vec<JoinHandle<()>>,
    start_error: Option<Error>,
}

impl Loader {
    /// Starts the workers, and begins to prefetch.
    pub fn new(
        dataset: Arc<dyn Dataset>,
        requests: impl Iterator<Item = BatchRequest> + Send + 'static,
        options: LoaderOptions,
    ) -> Self {
        let (sender, receiver) = channel();
        let receiver = Arc::new(Mutex::new(receiver));
        let is_stopping = Arc::new(AtomicBool::new(false));
        let mut workers = Vec::new();
        let start_result = (0..options.worker_count.max(1)).try_for_each(|index| {
            let (dataset, queue, is_stopping) =
                (dataset.clone(), receiver.clone(), is_stopping.clone());
            let thread = thread::Builder::new().name(format!("loader-{index}"));
            let worker = thread.spawn(move || run_worker(&*dataset, &queue, &is_stopping));
            workers
                .push(worker.context("cannot start a loader thread; lower GENERAL.NUM_WORKERS")?);
            Ok(())
        });
        let mut loader = Self {
            dataset,
            requests: Box::new(requests.fuse()),
            prefetch_batch_count: options.prefetch_batch_count.max(1),
            is_prefetching: options.worker_count > 0 && start_result.is_ok(),
            pending_results: VecDeque::new(),
            free_buffers: Vec::new(),
            queue: Some(sender),
            is_stopping,
            workers,
            start_error: start_result.err(),
        };
        loader.prefetch();
        loader
    }

    /// Returns the buffers of `batch` for reuse, which avoids the page faults of a new allocation.
    pub fn recycle(&mut self, batch: Batch) {
        if self.free_buffers.len() < self.prefetch_batch_count {
            self.free_buffers.push(batch);
        }
    }

    /// Like [`next`](Iterator::next), but returns `Pending` if the batch is not ready within `timeout`.
    pub fn poll_next(&mut self, timeout: Duration) -> Poll<Option<Result<Batch>>> {
        if let Some(error) = self.start_error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let Some(receiver) = self
            .pending_results
            .pop_front()
            .or_else(|| self.start_batch())
        else {
            return Poll::Ready(None);
        };
        let batch = match receiver.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => {
                self.pending_results.push_front(receiver);
                return Poll::Pending;
            }
            result => result.context("a loader thread died").flatten(),
        };
        self.prefetch();
        Poll::Ready(Some(batch))
    }

    fn prefetch(&mut self) {
        while self.is_prefetching
            && self.pending_results.len() < self.prefetch_batch_count
            && let Some(result) = self.start_batch()
        {
            self.pending_results.push_back(result);
        }
    }

    fn start_batch(&mut self) -> Option<Receiver<Result<Batch>>> {
        let request = self.requests.next()?;
        let (result_sender, result) = channel();
        let buffers = self.free_buffers.pop().unwrap_or_default();
        let pending_batch = Arc::new(PendingBatch::new(
            request,
            self.dataset.label_len(),
            buffers,
            result_sender,
        ));
        for position in 0..pending_batch.request.samples.len() {
            self.queue
                .as_ref()?
                .send((pending_batch.clone(), position))
                .ok()?;
        }
        pending_batch.release_and_send();
        Some(result)
    }
}

impl Iterator for Loader {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        loop {
            if let Poll::Ready(batch) = self.poll_next(Duration::MAX) {
                return batch;
            }
        }
    }
}

impl Drop for Loader {
    /// Waits only for the samples in progress, and at most for `JOIN_TIMEOUT`.
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.queue = None;
        let start_time = Instant::now();
        while !self.workers.iter().all(JoinHandle::is_finished)
            && start_time.elapsed() < JOIN_TIMEOUT
        {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

fn run_worker(
    dataset: &dyn Dataset,
    queue: &Mutex<Receiver<(Arc<PendingBatch>, usize)>>,
    is_stopping: &AtomicBool,
) {
    let receive_work = || lock(queue).recv();
    while let Ok((pending_batch, position)) = receive_work()
        && !is_stopping.load(Ordering::Relaxed)
    {
        pending_batch.load_sample(dataset, position);
        pending_batch.release_and_send();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each sample's ID, image and labels. The locks are never contended: they provide `&mut` through `&`.
type SampleSlots<'a> = Vec<Mutex<(&'a mut SampleId, &'a mut [u8], &'a mut [f32])>>;

/// The errors at each batch position, and whether a replacement loaded. Sorted, to be independent of thread
/// timing.
type ErrorsByPosition = BTreeMap<usize, (Vec<SampleError>, bool)>;

self_cell!(
    /// A batch, with mutable borrows of its samples.
    struct SplitBatch {
        owner: MutBorrow<Batch>,
        #[not_covariant]
        dependent: SampleSlots,
    }
);

/// A batch in progress, shared by the threads that load its samples.
struct PendingBatch {
    request: BatchRequest,
    batch: SplitBatch,
    errors: Mutex<ErrorsByPosition>,
    result_sender: Sender<Result<Batch>>,
}

impl PendingBatch {
    fn new(
        request: BatchRequest,
        label_len: usize,
        mut batch: Batch,
        result_sender: Sender<Result<Batch>>,
    ) -> Self {
        let (sample_count, image_len) = (request.samples.len(), request.size.byte_count());
        batch.size = request.size;
        batch.sample_errors.clear();
        batch.ids.clear();
        batch
            .ids
            .extend(request.samples.iter().map(|sample| sample.id));
        resize_buffer(&mut batch.images, sample_count * image_len);
        resize_buffer(&mut batch.labels, sample_count * label_len);
        let batch = SplitBatch::new(MutBorrow::new(batch), |batch| {
            let Batch {
                ids,
                images,
                labels,
                ..
            } = batch.borrow_mut();
            let slots = split_rows(images, image_len).zip(split_rows(labels, label_len));
            let slots = ids.iter_mut().zip(slots);
            slots
                .map(|(id, (image, labels))| Mutex::new((id, image, labels)))
                .collect()
        });
        Self {
            request,
            batch,
            errors: Mutex::default(),
            result_sender,
        }
    }

    fn load_sample(&self, dataset: &dyn Dataset, position: usize) {
        let SampleRequest { id, augment } = &self.request.samples[position];
        self.batch.with_dependent(|_, slots| {
            let (id_slot, image, labels) = &mut *lock(&slots[position]);
            let mut errors = Vec::new();
            let replacement_ids = augment
                .iter()
                .flat_map(|rng| draw_replacement_samples(dataset, *id, rng.clone()));
            let loaded_id = [*id].into_iter().chain(replacement_ids).find(|&id| {
                let load = || {
                    dataset.load(
                        id,
                        augment.clone().as_mut(),
                        self.request.size,
                        image,
                        labels,
                    )
                };
                try_load_sample(dataset, id, load)
                    .map_err(|error| errors.push(error))
                    .is_ok()
            });
            **id_slot = loaded_id.unwrap_or(*id);
            if !errors.is_empty() {
                lock(&self.errors).insert(position, (errors, loaded_id.is_some()));
            }
        });
    }

    /// Drops this reference. The thread that drops the last one sends the batch.
    fn release_and_send(self: Arc<Self>) {
        if let Some(pending_batch) = Arc::into_inner(self) {
            let errors = std::mem::take(&mut *lock(&pending_batch.errors));
            // There is no receiver if the loader has been dropped.
            let _ = pending_batch.result_sender.send(finish_batch(
                pending_batch.batch.into_owner().into_inner(),
                &pending_batch.request,
                errors,
            ));
        }
    }
}

/// The replacements for `id`, from the same subset. They depend only on `rng`.
fn draw_replacement_samples(
    dataset: &dyn Dataset,
    id: SampleId,
    mut rng: Rng,
) -> impl Iterator<Item = SampleId> {
    let mut rng = Rng::new(rng.next_u64(), "spare", 0, 0);
    (0..MAX_REPLACEMENT_COUNT).map(move |_| SampleId {
        index: rng.below(dataset.parts()[id.part].len),
        ..id
    })
}

fn finish_batch(
    mut batch: Batch,
    request: &BatchRequest,
    errors: ErrorsByPosition,
) -> Result<Batch> {
    let mut omitted_positions = Vec::new();
    for (position, (errors, is_replaced)) in errors {
        if !is_replaced {
            ensure!(
                request.samples[position].augment.is_none(),
                "{}; {MAX_REPLACEMENT_COUNT} replacement samples of its dataset failed to load too",
                errors[0].message
            );
            omitted_positions.push(position);
        }
        batch.sample_errors.extend(errors);
    }
    for position in omitted_positions.into_iter().rev() {
        let (image_len, label_len) = (
            batch.size.byte_count(),
            batch.labels.len() / batch.ids.len(),
        );
        batch.ids.remove(position);
        batch
            .images
            .drain(position * image_len..(position + 1) * image_len);
        batch
            .labels
            .drain(position * label_len..(position + 1) * label_len);
    }
    Ok(batch)
}

fn resize_buffer<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) {
    if len > buffer.capacity() {
        // Zeroed pages are mapped on first use, so the page faults occur on the workers.
        *buffer = vec![T::default(); len];
    }
    buffer.resize(len, T::default());
}

/// Like `chunks_exact_mut`, but rows may be empty.
fn split_rows<T>(mut values: &mut [T], len: usize) -> impl Iterator<Item = &mut [T]> {
    std::iter::from_fn(move || values.split_off_mut(..len))
}
