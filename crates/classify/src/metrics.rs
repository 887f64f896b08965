//! Top-1, top-5 and mean average precision.

use baton_trainer::Metrics;

/// Above this class count, a single-label run skips mAP, for which validation must gather every
/// probability.
const MAX_MAP_CLASS_COUNT: usize = 100;

/// The model's output for one image: a logit and a probability for each class.
#[derive(Clone, Copy)]
pub struct Prediction<'a> {
    pub logits: &'a [f32],
    pub probabilities: &'a [f32],
}

impl<'a> From<&'a [f32]> for Prediction<'a> {
    fn from(row: &'a [f32]) -> Self {
        let (logits, probabilities) = row.split_at(row.len() / 2);
        Self {
            logits,
            probabilities,
        }
    }
}

impl Prediction<'_> {
    /// The `k` most probable classes, with their probabilities. Ties go to the lower class index.
    pub fn find_top_k(self, k: usize) -> Vec<(usize, f32)> {
        let compare_classes =
            |a: &usize, b: &usize| self.logits[*b].total_cmp(&self.logits[*a]).then(a.cmp(b));
        let mut classes = Vec::from_iter(0..self.logits.len());
        if k < classes.len() {
            classes.select_nth_unstable_by(k, compare_classes);
            classes.truncate(k);
        }
        classes.sort_unstable_by(compare_classes);
        let attach_probability = |class| (class, self.probabilities[class]);
        classes.into_iter().map(attach_probability).collect()
    }
}

/// Whether the top 1 and the top 5 contain a true class. For mAP each class's probability follows,
/// with its sign bit set if the class is false.
pub fn compute_sample_metrics(
    prediction: Prediction,
    labels: &[f32],
    multi_label: bool,
) -> Vec<f32> {
    let is_true_positive =
        |&(class, probability): &(usize, f32)| labels[class] > 0.0 && !probability.is_nan();
    let first_true_positive = prediction.find_top_k(5).iter().position(is_true_positive);
    let mut row = vec![
        (first_true_positive == Some(0)).into(),
        first_true_positive.is_some().into(),
    ];
    if multi_label || labels.len() <= MAX_MAP_CLASS_COUNT {
        let pairs = prediction.probabilities.iter().zip(labels);
        row.extend(pairs.map(|(probability, label)| probability.copysign(label - 0.5)));
    }
    row
}

/// Aggregates the rows of [`compute_sample_metrics`].
pub fn aggregate_metrics(rows: &[&[f32]], multi_label: bool) -> Metrics {
    let get_column = |index: usize| rows.iter().map(move |row| row[index]);
    let [top1, top5] =
        [0, 1].map(|index| get_column(index).map(f64::from).sum::<f64>() / rows.len() as f64);
    let precisions: Vec<_> = (2..rows.first().map_or(0, |row| row.len()))
        .filter_map(|index| compute_average_precision(get_column(index).collect()))
        .collect();
    let map =
        (!precisions.is_empty()).then(|| precisions.iter().sum::<f64>() / precisions.len() as f64);
    let values = [("top1", Some(top1)), ("top5", Some(top5)), ("map", map)];
    Metrics {
        values: Vec::from_iter(
            values
                .into_iter()
                .filter_map(|(name, value)| Some((name.into(), value?))),
        ),
        score: Some(1.0 - map.filter(|_| multi_label).unwrap_or(top1)),
    }
}

/// scikit-learn's average precision: the precision at each distinct score, weighted by the increase in
/// recall. Returns `None` for a class without a positive sample.
fn compute_average_precision(mut scores: Vec<f32>) -> Option<f64> {
    scores.sort_unstable_by(|a, b| b.abs().total_cmp(&a.abs()));
    if scores.first()?.is_nan() {
        return Some(f64::NAN);
    }
    let (mut sample_count, mut true_positive_count, mut sum) = (0, 0, 0.0);
    for tied in scores.chunk_by(|a, b| a.abs() == b.abs()) {
        let tied_true_positive_count = tied.iter().filter(|score| score.is_sign_positive()).count();
        (sample_count, true_positive_count) = (
            sample_count + tied.len(),
            true_positive_count + tied_true_positive_count,
        );
        sum += (tied_true_positive_count * true_positive_count) as f64 / sample_count as f64;
    }
    (true_positive_count > 0).then(|| sum / true_positive_count as f64)
}
