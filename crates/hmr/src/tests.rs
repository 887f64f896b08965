use baton_body::Body;
use baton_data::random::Rng;
use baton_kernels::{Ops, create_tensor, read_values};
use baton_people::BODY;
use baton_trainer::ProcessContext;
use glam::{DQuat, DVec3, Mat3, Vec3};

use crate::conventions::BODY_CONVENTIONS;
use crate::outputs::BodyParameters;
use crate::*;

const JOINT_COUNT: usize = BODY.joint_count();
const BETA_COUNT: usize = BODY.beta_count;

fn sample_vector(rng: &mut Rng) -> Vec3 {
    Vec3::new(rng.normal(), rng.normal(), rng.normal())
}

#[test]
fn keypoints_match_full_mesh_skinning() {
    let backend =
        baton_kernels::open_backend(Default::default(), ProcessContext::single_process().group)
            .unwrap();
    let (device, ops) = (backend.device(), Ops::new(backend, Default::default()));
    for seed in 0..4 {
        let rng = &mut Rng::new(seed, "test", 0, 0);
        let mut body = Body::builtin();
        body.pose_dirs = (seed % 2 == 1).then(|| {
            (0..body.template.len() * 3 * BODY.pose_feature_count())
                .map(|_| 0.01 * rng.normal())
                .collect()
        });
        let rotations = [(); JOINT_COUNT]
            .map(|()| Mat3::from_quat(glam::Quat::from_scaled_axis(sample_vector(rng))));
        let betas = [(); BETA_COUNT].map(|()| rng.normal());
        // Any two columns that span the same plane give the same rotation.
        let pose = rotations
            .iter()
            .flat_map(|matrix| [2.0 * matrix.x_axis, 0.5 * matrix.y_axis + matrix.x_axis])
            .flat_map(|column| column.to_array());
        let matrices =
            ops.convert_6d_rotations(create_tensor(pose.collect(), [1, 6 * JOINT_COUNT], &device));
        let shape = create_tensor(betas.into(), [1, BETA_COUNT], &device);
        let actual =
            read_values(Skinning::new(&body, &device).compute_keypoints(&ops, matrices, shape));
        for (actual, expected) in actual
            .chunks(3)
            .zip(body.pose(&rotations, &betas).keypoints)
        {
            assert!(
                Vec3::from_slice(actual).distance(expected) < 1e-5,
                "{actual:?} != {expected}"
            );
        }
    }
}

#[test]
fn procrustes_alignment_inverts_a_similarity_but_not_a_reflection() {
    for seed in 0..50 {
        let rng = &mut Rng::new(seed, "test", 0, 0);
        let points: Vec<_> = (0..14).map(|_| sample_vector(rng).as_dvec3()).collect();
        let (rotation, shift) = (
            DQuat::from_scaled_axis(2.0 * sample_vector(rng).as_dvec3()),
            sample_vector(rng).as_dvec3(),
        );
        let compute_max_error = |axis_signs: DVec3| {
            let targets: Vec<_> = points
                .iter()
                .map(|point| rotation * (*point * axis_signs) * 1.7 + shift)
                .collect();
            evaluation::point_sets::align_procrustes(&points, &targets)
                .iter()
                .zip(&targets)
                .map(|(a, b)| a.distance(*b))
                .fold(0.0, f64::max)
        };
        assert!(
            compute_max_error(DVec3::ONE) < 1e-9
                && compute_max_error(DVec3::new(-1.0, 1.0, 1.0)) > 0.5
        );
    }
}

/// Computes the metrics of label rows, for hypotheses whose 2D keypoints are all at the center.
fn compute_metrics(
    rows: &[Vec<f32>],
    layout: &LabelLayout,
    hypotheses: &[Vec<[f32; 3]>],
    pelvis_index: usize,
) -> Vec<(String, f64)> {
    let prediction = Prediction {
        parameters: BodyParameters {
            rotations: &[],
            betas: &[],
        },
        translation: Vec3::ZERO,
        keypoints_2d: &vec![[0.0; 2]; layout.skeleton.keypoint_count()],
        hypotheses: hypotheses.iter().map(Vec::as_slice).collect(),
    };
    let keypoint_indices = Vec::from_iter(BODY_CONVENTIONS.evaluated_keypoints);
    let errors: Vec<_> = rows
        .iter()
        .map(|row| {
            metrics::compute_sample_metrics(
                &prediction,
                &layout.view(row),
                &keypoint_indices,
                pelvis_index,
            )
        })
        .collect();
    let errors: Vec<_> = errors.iter().map(Vec::as_slice).collect();
    metrics::aggregate_metrics(
        &errors,
        layout.skeleton,
        &BODY_CONVENTIONS,
        hypotheses.len() > 1,
    )
    .values
}

#[test]
fn metrics_count_labeled_keypoints_only_and_take_the_best_hypothesis() {
    let layout = LabelLayout::new(&BODY, 0);
    let mut rows = [(); 2].map(|()| vec![0.0; layout.row_len()]);
    rows[0][layout.keypoints_3d.start + 4 * 25..][..8]
        .copy_from_slice(&[0.03, 0.04, 0.0, 1.0, 0.0, 0.0, 0.15, 1.0]);
    // The first crop is twice as wide as its box, which makes its first error 0.07 boxes.
    rows[0][..6].copy_from_slice(&[0.035, 0.0, 1.0, 0.0, 0.01, 1.0]);
    rows[1][..6].copy_from_slice(&[0.3, 0.0, 1.0, 0.3, 0.0, 0.4]);
    (
        rows[0][layout.expansion.start],
        rows[1][layout.expansion.start],
    ) = (2.0, 1.0);
    let mut hypotheses = [(); 3].map(|()| vec![[5.0, 0.0, 0.0]; BODY.keypoint_count()]);
    (hypotheses[1][26][2], hypotheses[2][26][2]) = (0.15, -1.0);
    let values = compute_metrics(&rows, &layout, &hypotheses, 39);
    let get_metric = |name: &str| values.iter().find(|(tag, _)| tag == name).unwrap().1;
    assert!(
        (get_metric("mpjpe") - 100.0).abs() < 1e-3 && (get_metric("min_mpjpe") - 25.0).abs() < 1e-3
    );
    assert_eq!((get_metric("pck_0.05"), get_metric("pck_0.1")), (0.5, 0.75));
    let only_2d = compute_metrics(&rows[1..], &layout, &hypotheses, 39);
    assert!(only_2d.iter().all(|(tag, _)| tag.starts_with("pck")));
}
