//! The matching of priors to objects.

use baton_detect::{Corners, Match, Matcher, Object, ObjectKind, compute_iou};

use crate::support::{create_object, generate_random_box};

/// Caffe's two steps, on the full IoU matrix.
fn match_naively(priors: &[Corners], objects: &[Object], threshold: f32) -> Vec<Match> {
    let get_iou = |prior_index: usize, object_index: usize| {
        compute_iou(priors[prior_index], objects[object_index].corners)
    };
    let find_best_pair = |pairs: &mut dyn Iterator<Item = (usize, usize)>, min_iou: f32| {
        let candidates = pairs.filter(|&(prior, object)| get_iou(prior, object) >= min_iou);
        candidates.reduce(|a, b| {
            if get_iou(b.0, b.1) > get_iou(a.0, a.1) {
                b
            } else {
                a
            }
        })
    };
    let (mut matches, mut unmatched_objects) = (
        vec![Match::Background; priors.len()],
        Vec::from_iter(0..objects.len()),
    );
    loop {
        let priors = (0..priors.len()).filter(|&prior| matches[prior] == Match::Background);
        let Some((prior, object)) = find_best_pair(
            &mut priors
                .flat_map(|prior| unmatched_objects.iter().map(move |&object| (prior, object))),
            1e-6,
        ) else {
            break;
        };
        matches[prior] = Match::Object(object);
        unmatched_objects.retain(|&other| other != object);
    }
    for (prior, matched) in matches
        .iter_mut()
        .enumerate()
        .filter(|entry| *entry.1 == Match::Background)
    {
        if let Some((_, object)) = find_best_pair(
            &mut (0..objects.len()).map(|object| (prior, object)),
            threshold,
        ) {
            *matched = Match::Object(object);
        }
    }
    matches
}

#[test]
fn matcher_equals_naive_matching() {
    let rng = &mut fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let priors: Vec<_> = (0..rng.usize(1..70))
            .map(|_| generate_random_box(rng))
            .collect();
        let objects: Vec<_> = (0..rng.usize(0..25))
            .map(|_| create_object(0, generate_random_box(rng)))
            .collect();
        let threshold = rng.choice([0.25, 0.5]).unwrap();
        assert_eq!(
            Matcher::new(priors.clone()).assign_targets(&objects, threshold),
            match_naively(&priors, &objects, threshold)
        );
    }
}

#[test]
fn only_unmatched_priors_inside_a_crowd_are_ignored() {
    let priors = vec![
        [0.0, 0.0, 0.1, 0.1],
        [0.2, 0.2, 0.3, 0.3],
        [0.4, 0.4, 0.9, 0.9],
    ];
    let objects = [
        Object {
            kind: ObjectKind::Crowd,
            ..create_object(0, [0.0, 0.0, 0.5, 0.5])
        },
        create_object(0, priors[1]),
    ];
    assert_eq!(
        Matcher::new(priors).assign_targets(&objects, 0.5),
        [Match::Ignored, Match::Object(1), Match::Background]
    );
}
