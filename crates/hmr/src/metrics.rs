//! The columns of a sample's metrics, the errors of its keypoints, and their means over a dataset.

use baton_people::{Labels, Skeleton};
use baton_trainer::Metrics;
use glam::{DVec3, Vec2, Vec3};
use rayon::prelude::*;

use crate::camera_metrics;
use crate::conventions::Conventions;
use crate::evaluation::point_sets::{align_procrustes, compute_mean_error_mm};
use crate::outputs::Prediction;

/// The names of the first values of a sample's metrics. Each keypoint's 2D error follows.
pub const METRIC_NAMES: [&str; 10] = [
    "mpjpe",
    "pa_mpjpe",
    "min_mpjpe",
    "min_pa_mpjpe",
    "pve",
    "pa_pve",
    "pa_f_5",
    "pa_f_15",
    "pa_auc_joints",
    "pa_auc_vertices",
];
/// The prefixes of the metrics that are rates. The others are distances in millimeters.
const RATE_PREFIXES: [&str; 3] = ["pck", "pa_f_", "pa_auc"];
/// The threshold of the PCK that ranks checkpoints if there are no 3D labels.
const SCORE_PCK_THRESHOLD: f32 = 0.1;
/// The error of an unlabeled keypoint or sample. NaN means a non-finite prediction.
pub const UNLABELED: f32 = -1.0;

/// One sample's [`METRIC_NAMES`], of which only the first four are set, and its 2D errors in units of the
/// longer side of the dataset's box.
pub fn compute_sample_metrics(
    prediction: &Prediction,
    labels: &Labels,
    keypoint_indices: &[usize],
    pelvis_index: usize,
) -> Vec<f32> {
    let center_on_pelvis = |point: &dyn Fn(usize) -> Vec3| -> Vec<_> {
        let labeled_indices = keypoint_indices
            .iter()
            .filter(|&&index| labels.keypoints_3d[index][3] > 0.0);
        labeled_indices
            .map(|&index| point(index).as_dvec3() - point(pelvis_index).as_dvec3())
            .collect()
    };
    let targets = center_on_pelvis(&|index| Vec3::from_slice(&labels.keypoints_3d[index]));
    let compute_error_mm = |points: &[DVec3]| match targets.is_empty() {
        true => UNLABELED,
        false => compute_mean_error_mm(points, &targets),
    };
    let compute_errors = |keypoints: &&[[f32; 3]]| {
        let points = center_on_pelvis(&|index| keypoints[index].into());
        (
            compute_error_mm(&points),
            compute_error_mm(&align_procrustes(&points, &targets)),
        )
    };
    let (errors, aligned_errors): (Vec<_>, Vec<_>) =
        prediction.hypotheses.par_iter().map(compute_errors).unzip();
    let find_min = |errors: &[f32]| errors.iter().copied().fold(f32::NAN, f32::min);

    let errors_2d = (labels.keypoints_2d.iter().zip(prediction.keypoints_2d)).map(
        |(&[x, y, confidence], &predicted)| match confidence > 0.5 {
            true => Vec2::new(x, y).distance(predicted.into()) * labels.expansion,
            false => UNLABELED,
        },
    );
    [
        errors[0],
        aligned_errors[0],
        find_min(&errors),
        find_min(&aligned_errors),
    ]
    .into_iter()
    .chain(std::iter::repeat(UNLABELED))
    .take(METRIC_NAMES.len())
    .chain(errors_2d)
    .collect()
}

/// Sets the metric `name` in a result of [`compute_sample_metrics`].
pub fn set_metric(values: &mut [f32], name: &str, value: f32) {
    let column = METRIC_NAMES.iter().position(|&known| known == name);
    values[column.expect("the name is one of METRIC_NAMES")] = value;
}

pub fn is_higher_better(name: &str) -> bool {
    RATE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn compute_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// Omits the metrics that no sample has labels for, and the `min_` metrics unless
/// `has_several_hypotheses`.
pub fn aggregate_metrics(
    samples: &[&[f32]],
    skeleton: &Skeleton,
    conventions: &Conventions,
    has_several_hypotheses: bool,
) -> Metrics {
    let list_labeled_errors = |column: usize| {
        let errors = samples
            .iter()
            .filter_map(move |sample| sample.get(column).copied());
        errors.filter(|&error| error != UNLABELED)
    };
    let compute_mean_error = |column| compute_mean(list_labeled_errors(column).map(f64::from));
    // As upstream: each keypoint's rate, then the mean over keypoints.
    let compute_pck = |threshold: f32| {
        let is_correct =
            |error: f32| error < threshold || (conventions.is_pck_inclusive && error == threshold);
        let compute_rate = |keypoint| {
            compute_mean(
                list_labeled_errors(METRIC_NAMES.len() + keypoint)
                    .map(is_correct)
                    .map(f64::from),
            )
        };
        compute_mean((0..skeleton.keypoint_count()).filter_map(compute_rate))
    };
    let distances = (METRIC_NAMES.iter().enumerate())
        .filter(|(_, name)| has_several_hypotheses || !name.starts_with("min_"))
        .map(|(column, &name)| (name.into(), compute_mean_error(column)));
    let rates = conventions
        .pck_thresholds
        .iter()
        .map(|&threshold| (format!("pck_{threshold}"), compute_pck(threshold)));
    let camera_errors = (camera_metrics::NAMES
        .iter()
        .zip(METRIC_NAMES.len() + skeleton.keypoint_count()..))
    .map(|(&name, column)| (name.into(), compute_mean_error(column)));
    Metrics {
        values: (distances.chain(rates).chain(camera_errors))
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        score: compute_mean_error(0).or(compute_pck(SCORE_PCK_THRESHOLD).map(|rate| 1.0 - rate)),
    }
}
