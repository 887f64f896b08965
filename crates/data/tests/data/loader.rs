use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use anyhow::{Result, ensure};
use baton_config::Size;
use baton_data::random::Rng;
use baton_data::{BatchRequest, Dataset, Loader, LoaderOptions, Part, SampleId, SampleRequest};

use crate::support::assert_fails;

/// Fills each sample with its index, after calling a hook.
struct IndexDataset<F>(F);

impl<F: Fn(usize) -> Result<()> + Send + Sync> Dataset for IndexDataset<F> {
    fn parts(&self) -> &[Part] {
        static PARTS: [Part; 1] = [Part {
            name: String::new(),
            len: 200,
            weight: None,
        }];
        &PARTS
    }

    fn label_len(&self) -> usize {
        2
    }

    fn load(
        &self,
        id: SampleId,
        augment: Option<&mut Rng>,
        _: Size,
        image: &mut [u8],
        labels: &mut [f32],
    ) -> Result<()> {
        self.0(id.index)?;
        image.fill(id.index as u8);
        labels.copy_from_slice(&[id.index as f32, augment.map_or(-1.0, Rng::uniform)]);
        Ok(())
    }

    fn describe(&self, id: SampleId) -> String {
        format!("sample {}", id.index)
    }
}

fn create_request(size: usize, indices: std::ops::Range<usize>) -> BatchRequest {
    let request_sample = |index| SampleRequest {
        id: SampleId { part: 0, index },
        augment: (index % 3 > 0).then(|| Rng::new(0, "augment", index as u64, 0)),
    };
    BatchRequest {
        size: Size::square(size),
        samples: indices.map(request_sample).collect(),
    }
}

fn create_options(worker_count: usize, prefetch_batch_count: usize) -> LoaderOptions {
    LoaderOptions {
        worker_count,
        prefetch_batch_count,
    }
}

#[test]
fn batches_match_their_requests_for_any_worker_and_prefetch_count() {
    let requests: Vec<_> = (0..30)
        .map(|step| create_request(1 + step % 4, step * 7..step * 7 + step % 7))
        .collect();
    for (worker_count, prefetch_batch_count) in [(0, 0), (1, 1), (3, 0), (3, 2), (8, 50)] {
        let dataset = Arc::new(IndexDataset(|_| Ok(())));
        let mut loader = Loader::new(
            dataset,
            requests.clone().into_iter(),
            create_options(worker_count, prefetch_batch_count),
        );
        for BatchRequest { size, samples } in requests.clone() {
            let batch = loader.next().unwrap().unwrap();
            let (mut ids, mut images, mut labels) = (vec![], vec![], vec![]);
            for SampleRequest { id, augment } in samples {
                ids.push(id);
                images.extend(vec![id.index as u8; size.byte_count()]);
                labels.extend([
                    id.index as f32,
                    augment.map_or(-1.0, |mut rng| rng.uniform()),
                ]);
            }
            assert_eq!(
                batch,
                baton_data::Batch {
                    size,
                    ids,
                    images,
                    labels,
                    sample_errors: Vec::new()
                }
            );
            loader.recycle(batch);
        }
        assert!(loader.next().is_none());
    }
}

#[test]
fn workers_share_one_batch() {
    // The barrier opens only if all four samples are being loaded at once.
    let barrier = Barrier::new(4);
    let dataset = Arc::new(IndexDataset(move |_| {
        barrier.wait();
        Ok(())
    }));
    let mut loader = Loader::new(
        dataset,
        [create_request(2, 0..4)].into_iter(),
        create_options(4, 1),
    );
    assert_eq!(loader.next().unwrap().unwrap().ids.len(), 4);
}

#[test]
fn memory_is_bounded_by_the_prefetch_and_reused() {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let requests = std::iter::repeat_with(move || {
        counter.fetch_add(1, Ordering::Relaxed);
        create_request(2, 0..4)
    });
    let mut loader = Loader::new(
        Arc::new(IndexDataset(|_| Ok(()))),
        requests,
        create_options(8, 2),
    );
    for step in 1..10 {
        let mut batch = loader.next().unwrap().unwrap();
        assert_eq!(request_count.load(Ordering::Relaxed), step + 2);
        // Extra capacity identifies a recycled buffer.
        assert_eq!(batch.images.capacity() >= 1000, step > 3);
        batch.images.reserve(1000);
        loader.recycle(batch);
    }
}

#[test]
fn failed_samples_are_replaced_in_training_and_omitted_in_evaluation() {
    let batches = |worker_count| {
        let dataset = Arc::new(IndexDataset(|index| {
            ensure!(index != 1 && index != 3, "corrupt file");
            assert!(index != 6, "broken renderer");
            Ok(())
        }));
        let requests = (0..3).map(|step| create_request(2, step * 4..step * 4 + 4));
        Loader::new(dataset, requests, create_options(worker_count, 2))
            .map(Result::unwrap)
            .collect::<Vec<_>>()
    };
    let (batches, threaded) = (batches(0), batches(3));
    assert_eq!(batches, threaded);
    // Every third sample has no augmentation.
    assert_eq!(
        batches
            .iter()
            .map(|batch| batch.ids.len())
            .collect::<Vec<_>>(),
        [3, 3, 4]
    );
    for batch in &batches {
        for ((id, image), labels) in batch
            .ids
            .iter()
            .zip(batch.images.chunks(12))
            .zip(batch.labels.chunks(2))
        {
            assert!(![1, 3, 6].contains(&id.index));
            assert_eq!(
                (image, labels[0]),
                (&[id.index as u8; 12][..], id.index as f32)
            );
        }
    }
    assert_eq!(
        batches[0].sample_errors[0].message,
        "cannot load sample 1: corrupt file"
    );
    assert_eq!(batches[0].sample_errors.last().unwrap().id.index, 3);
    assert!(
        batches[1].sample_errors[0]
            .message
            .contains("sample 6: panicked: broken renderer")
    );
    assert!(batches[2].sample_errors.is_empty());
}

#[test]
fn a_dataset_without_a_loadable_sample_is_an_error() {
    let dataset = Arc::new(IndexDataset(|_| anyhow::bail!("corrupt file")));
    let mut loader = Loader::new(
        dataset,
        [create_request(2, 0..4)].into_iter(),
        create_options(2, 2),
    );
    assert_fails(
        loader.next().unwrap(),
        &["sample 1", "corrupt file", "32 replacement samples"],
    );
}

#[test]
fn drop_discards_queued_samples_and_joins_the_threads() {
    let loaded = Arc::new(AtomicUsize::new(0));
    let counter = loaded.clone();
    let dataset = Arc::new(IndexDataset(move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(std::time::Duration::from_millis(5));
        Ok(())
    }));
    drop(Loader::new(
        dataset.clone(),
        std::iter::repeat(create_request(1, 0..5000)),
        create_options(2, 2),
    ));
    assert!(loaded.load(Ordering::Relaxed) < 5000);
    assert_eq!(Arc::strong_count(&dataset), 1);
}
