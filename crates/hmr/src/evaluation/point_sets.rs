//! Distances between a predicted and a labeled set of points, in meters.

use glam::{DMat3, DMat4, DQuat, DVec3};

/// FreiHAND's PCK curve has this many intervals between 0 and [`MAX_PCK_DISTANCE`].
const PCK_INTERVAL_COUNT: f64 = 99.0;
const MAX_PCK_DISTANCE: f64 = 0.05;

fn list_distances(points: &[DVec3], targets: &[DVec3]) -> impl Iterator<Item = f64> {
    (points.iter().zip(targets)).map(|(point, target)| point.distance(*target))
}

/// The mean distance of corresponding points, in millimeters.
pub fn compute_mean_error_mm(points: &[DVec3], targets: &[DVec3]) -> f32 {
    (1000.0 * list_distances(points, targets).sum::<f64>() / points.len() as f64) as f32
}

/// The area under FreiHAND's PCK curve by the trapezoid rule, from 0 to 1.
pub fn compute_auc(points: &[DVec3], targets: &[DVec3]) -> f32 {
    // A point's curve rises from 0 to 1 in the interval that ends at the first threshold that it meets.
    let compute_area = |distance: f64| {
        let threshold_index = (distance / MAX_PCK_DISTANCE * PCK_INTERVAL_COUNT).ceil();
        (1.0 - (threshold_index - 0.5) / PCK_INTERVAL_COUNT).clamp(0.0, 1.0)
    };
    (list_distances(points, targets)
        .map(compute_area)
        .sum::<f64>()
        / points.len() as f64) as f32
}

/// For each threshold, the harmonic mean of the fractions of both sets whose nearest point in the other
/// set is closer than it.
pub fn compute_f_scores<const N: usize>(
    points: &[DVec3],
    targets: &[DVec3],
    thresholds: [f64; N],
) -> [f32; N] {
    let mut target_minima = vec![f64::INFINITY; targets.len()];
    let find_nearest = |point: &DVec3| {
        let mut point_minimum = f64::INFINITY;
        for (target, target_minimum) in targets.iter().zip(&mut target_minima) {
            let squared_distance = point.distance_squared(*target);
            *target_minimum = target_minimum.min(squared_distance);
            point_minimum = point_minimum.min(squared_distance);
        }
        point_minimum
    };
    let point_minima: Vec<_> = points.iter().map(find_nearest).collect();
    thresholds.map(|threshold| {
        let [precision, recall] = [&point_minima, &target_minima].map(|minima| {
            let matches = minima
                .iter()
                .filter(|&&minimum| minimum < threshold * threshold);
            matches.count() as f32 / minima.len() as f32
        });
        2.0 * precision * recall / (precision + recall).max(f32::MIN_POSITIVE)
    })
}

/// Like [`align_procrustes`], but the transform may be a reflection, as in FreiHAND's evaluation script.
pub fn align_orthogonal(points: &[DVec3], targets: &[DVec3]) -> Vec<DVec3> {
    let reflected: Vec<_> = points.iter().map(|point| -*point).collect();
    let compute_residual = |points: &[DVec3]| {
        list_distances(points, targets)
            .map(|distance| distance * distance)
            .sum::<f64>()
    };
    std::cmp::min_by(
        align_procrustes(points, targets),
        align_procrustes(&reflected, targets),
        |a, b| compute_residual(a).total_cmp(&compute_residual(b)),
    )
}

/// Applies the similarity transform that brings `points` closest to `targets`.
///
/// This is Horn's method: the rotation is the leading eigenvector of a symmetric 4x4 matrix. Being
/// a quaternion, it is never a reflection.
pub fn align_procrustes(points: &[DVec3], targets: &[DVec3]) -> Vec<DVec3> {
    let [centroid, target_centroid] =
        [points, targets].map(|set| set.iter().sum::<DVec3>() / set.len() as f64);
    let centered_pairs = || {
        points
            .iter()
            .zip(targets)
            .map(|(point, target)| (*point - centroid, *target - target_centroid))
    };
    let covariance: DMat3 = centered_pairs()
        .map(|(point, target)| {
            DMat3::from_cols(point * target.x, point * target.y, point * target.z)
        })
        .sum();
    let cross_sum: DVec3 = centered_pairs()
        .map(|(point, target)| point.cross(target))
        .sum();
    let trace: f64 = centered_pairs()
        .map(|(point, target)| point.dot(target))
        .sum();
    let block = covariance + covariance.transpose() - DMat3::IDENTITY * trace;
    let horn = DMat4::from_cols(
        block.x_axis.extend(cross_sum.x),
        block.y_axis.extend(cross_sum.y),
        block.z_axis.extend(cross_sum.z),
        cross_sum.extend(trace),
    );

    // With no negative eigenvalue left, repeated squaring leaves the leading eigenvector in each column.
    let compute_norm = |matrix: DMat4| {
        matrix
            .to_cols_array()
            .iter()
            .map(|value| value * value)
            .sum::<f64>()
            .sqrt()
    };
    let mut power = horn + DMat4::IDENTITY * (compute_norm(horn) + 1e-12);
    for _ in 0..40 {
        power /= compute_norm(power);
        power *= power;
    }
    let leading = (0..4)
        .map(|column| power.col(column))
        .max_by(|a, b| a.length().total_cmp(&b.length()))
        .unwrap_or_default();
    let rotation = DQuat::from_vec4(leading).normalize();
    let sum_of_squares: f64 = centered_pairs()
        .map(|(point, _)| point.length_squared())
        .sum();
    let scale = centered_pairs()
        .map(|(point, target)| (rotation * point).dot(target))
        .sum::<f64>()
        / sum_of_squares.max(f64::MIN_POSITIVE);
    centered_pairs()
        .map(|(point, _)| rotation * point * scale + target_centroid)
        .collect()
}
