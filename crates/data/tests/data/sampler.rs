use baton_data::random::Rng;
use baton_data::{Part, SampleId, Sampler, select_evenly_spaced_samples};

use crate::support::assert_fails;

fn create_parts(sizes: &[(usize, Option<f64>)]) -> Vec<Part> {
    let part = |(index, &(len, weight))| Part {
        name: format!("SET{index}"),
        len,
        weight,
    };
    sizes.iter().enumerate().map(part).collect()
}

fn list_samples(sampler: &Sampler, range: std::ops::Range<u64>) -> Vec<SampleId> {
    range.map(|n| sampler.get_sample(n)).collect()
}

#[test]
fn each_epoch_is_a_permutation_of_the_file_order() {
    for len in [1, 2, 3, 63, 64, 65, 1000] {
        let parts = create_parts(&[(len / 3, None), (0, None), (len - len / 3, None)]);
        let all_samples: Vec<_> = (0..3)
            .flat_map(|part| (0..parts[part].len).map(move |index| SampleId { part, index }))
            .collect();
        let epoch = |sampler: &Sampler, epoch: u64| {
            list_samples(sampler, epoch * len as u64..(epoch + 1) * len as u64)
        };
        assert_eq!(
            epoch(&Sampler::new(&parts, 1, false).unwrap(), 5),
            all_samples
        );

        let sampler = Sampler::new(&parts, 1, true).unwrap();
        assert_eq!(sampler.epoch_len(), len);
        let other_seed = Sampler::new(&parts, 2, true).unwrap();
        let mut epochs = [
            epoch(&sampler, 0),
            epoch(&sampler, 1 << 40),
            epoch(&other_seed, 0),
        ];
        if len > 3 {
            assert!(epochs[0] != all_samples && epochs[0] != epochs[1] && epochs[0] != epochs[2]);
        }
        for epoch in &mut epochs {
            epoch.sort();
            assert_eq!(*epoch, all_samples);
        }
    }
}

#[test]
fn every_sample_is_equally_likely_at_every_position() {
    let sampler = Sampler::new(&create_parts(&[(5, None)]), 0, true).unwrap();
    let mut counts = [[0i32; 5]; 5];
    for n in 0..50_000 {
        counts[n as usize % 5][sampler.get_sample(n).index] += 1;
    }
    assert!(
        counts
            .as_flattened()
            .iter()
            .all(|count| (count - 2000).abs() < 160),
        "{counts:?}"
    );
}

#[test]
fn weights_7_and_3_hold_in_every_window_of_10() {
    let sampler =
        Sampler::new(&create_parts(&[(5, Some(7.0)), (5000, Some(3.0))]), 0, true).unwrap();
    for window in list_samples(&sampler, 0..500).windows(10) {
        assert_eq!(window.iter().filter(|id| id.part == 0).count(), 7);
    }
}

#[test]
fn weighted_subsets_keep_their_proportion_and_have_separate_permutations() {
    for seed in 0..30 {
        let mut rng = Rng::new(seed, "mix", 0, 0);
        let mut sizes = vec![(20, Some(1.0))];
        for _ in 0..rng.below(8) {
            sizes.push((1 + rng.below(40), Some(rng.below(5) as f64 * 0.37)));
        }
        let total: f64 = sizes.iter().filter_map(|size| size.1).sum();
        let sampler = Sampler::new(&create_parts(&sizes), seed, true).unwrap();
        let mut seen = vec![Vec::new(); sizes.len()];
        for n in 0..2000 {
            let id = sampler.get_sample(n);
            assert_ne!(sizes[id.part].1, Some(0.0));
            seen[id.part].push(id.index);
            for (seen, (_, weight)) in seen.iter().zip(&sizes) {
                assert!(
                    (seen.len() as f64 - (n + 1) as f64 * weight.unwrap() / total).abs() <= 1.5
                );
            }
        }
        assert_ne!(seen[0][..20], seen[0][20..40]);
        for (seen, &(len, _)) in seen.iter_mut().zip(&sizes) {
            for epoch in seen.chunks_exact_mut(len) {
                epoch.sort();
                assert!(epoch.iter().copied().eq(0..len));
            }
        }
    }
}

#[test]
fn invalid_weights_and_empty_datasets_are_rejected() {
    let create_sampler = |sizes: &[_]| Sampler::new(&create_parts(sizes), 0, true);
    assert_fails(create_sampler(&[]), &["no samples"]);
    assert_fails(
        create_sampler(&[(5, Some(1.0)), (5, None)]),
        &["SET1", "no WEIGHT"],
    );
    assert_fails(
        create_sampler(&[(5, Some(1.0)), (0, Some(1.0))]),
        &["SET1", "no samples"],
    );
    assert_fails(create_sampler(&[(5, Some(f64::NAN))]), &["SET0", "NaN"]);
    assert_fails(create_sampler(&[(5, Some(0.0))]), &["sum to 0"]);
}

#[test]
fn evenly_spaced_samples_span_all_subsets() {
    let parts = create_parts(&[(3, None), (0, None), (7, None)]);
    let select_samples = |count| {
        Vec::from_iter(
            select_evenly_spaced_samples(&parts, count)
                .iter()
                .map(|id| (id.part, id.index)),
        )
    };
    assert_eq!(select_samples(4), [(0, 0), (0, 2), (2, 2), (2, 4)]);
    assert_eq!([0, 99].map(|count| select_samples(count).len()), [0, 10]);
}
