use baton_trainer::{Metrics, Sample};

use crate::{FIRST_SAMPLE, TestDirectory};

/// Returns the metrics and the sample metrics' length. Each sample has probabilities, also used as logits, and labels.
fn compute_metrics(overrides: &str, samples: &[(&[f32], &[f32])]) -> (Metrics, usize) {
    let classes = Vec::from_iter(0..samples[0].0.len());
    let yaml = format!("MODEL: {{CLASSES: {classes:?}}}");
    let task = TestDirectory::with_images(&[])
        .build_task(&yaml, overrides)
        .unwrap();
    let rows = Vec::from_iter(samples.iter().map(|(scores, labels)| {
        task.measure(Sample {
            id: FIRST_SAMPLE,
            labels,
            prediction: &scores.repeat(2),
        })
    }));
    (
        task.metrics(&Vec::from_iter(rows.iter().map(Vec::as_slice))),
        rows[0].len(),
    )
}

fn get_metric(metrics: &Metrics, name: &str) -> Option<f64> {
    metrics
        .values
        .iter()
        .find(|(metric_name, _)| metric_name == name)
        .map(|(_, value)| *value)
}

#[test]
fn map_matches_scikit_learn_with_ties_and_absent_classes() {
    // The first class is the example in the docs of `average_precision_score`: 5/6. In the second all tie.
    let (metrics, _) = compute_metrics(
        "CLASSIFY.MULTI_LABEL=true",
        &[
            (&[0.1, 0.0, 0.9], &[0.0, 1.0, 0.0]),
            (&[0.4, 0.0, 0.9], &[0.0, 0.0, 0.0]),
            (&[0.35, 0.0, 0.1], &[1.0, 0.0, 0.0]),
            (&[0.8, 0.0, 0.9], &[1.0, 0.0, 0.0]),
        ],
    );
    let map = get_metric(&metrics, "map").unwrap();
    assert!((map - (5.0 / 6.0 + 0.25) / 2.0).abs() < 1e-12);
    assert_eq!(
        (get_metric(&metrics, "top1"), metrics.score),
        (Some(0.25), Some(1.0 - map))
    );
}

#[test]
fn many_classes_need_two_values_per_sample_and_nan_is_a_miss() {
    let descending_scores = Vec::from_iter((0..1000).map(|class| 1.0 / (1 + class) as f32));
    let labels =
        [0, 4, 5].map(|label| Vec::from_iter((0..1000).map(|class| f32::from(class == label))));
    let (metrics, row_len) = compute_metrics(
        "",
        &[
            (&descending_scores, &labels[0]),
            (&descending_scores, &labels[1]),
            (&descending_scores, &labels[2]),
            (&[f32::NAN; 1000], &labels[0]),
        ],
    );
    assert_eq!(row_len, 2);
    assert_eq!(
        ["top1", "top5", "map"].map(|name| get_metric(&metrics, name)),
        [Some(0.25), Some(0.5), None]
    );
}
