//! The metrics that pose meshes: PVE, the keypoint errors of labels that are parameters, and the
//! protocols of 3DPW, EMDB and FreiHAND.

mod label_models;
pub mod point_sets;
mod setup;

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_body::{Body, PosedBody, Regressor};
use baton_config::{DatasetEntry, Gender, Protocol};
use baton_data::Dataset;
use baton_people::{BODY, Labels};
use baton_trainer::Sample;
use glam::{DVec3, Vec3};
use rayon::prelude::*;

use crate::metrics::{METRIC_NAMES, UNLABELED, compute_sample_metrics, set_metric};
use crate::outputs::{BodyParameters, Prediction};
use crate::{Hmr, camera_metrics};
use label_models::LabelModels;
use point_sets::{
    align_orthogonal, align_procrustes, compute_auc, compute_f_scores, compute_mean_error_mm,
};

/// The maximum number of samples whose meshes are in memory at once.
pub const MAX_POSED_SAMPLE_COUNT: usize = 128;
/// In meters.
const F_SCORE_THRESHOLDS: [f64; 2] = [0.005, 0.015];

/// Computes the metrics of the samples of one validation set.
pub struct DatasetEvaluator {
    protocol: Option<Protocol>,
    keypoint_indices: Vec<usize>,
    /// The model that poses the labels of each gender. It is empty if no label is posed.
    label_models: Vec<(Option<Gender>, Arc<Body>)>,
    /// Whether a sample without 3D keypoints gets those of its posed parameters.
    poses_missing_keypoints: bool,
    /// The protocol's joints, if they replace the keypoints.
    joints: Option<JointDefinition>,
}

/// Joints that are regressed from SMPL's posed vertices.
struct JointDefinition {
    regressor: Regressor,
    evaluated_joints: Vec<usize>,
    /// The origin is their midpoint.
    origin_joints: [usize; 2],
}

/// One evaluator for each validation set in `data`.
pub fn create_evaluators(task: &Hmr, data: &dyn Dataset) -> Result<Vec<DatasetEvaluator>> {
    let mut models = LabelModels::new(&task.config, &task.body);
    let create_evaluator = |(part, entry): (usize, &DatasetEntry)| {
        let summary = data
            .summarize_labels(part)
            .and_then(|summary| serde_json::from_value(summary).ok());
        DatasetEvaluator::new(task, entry, summary.as_ref(), &mut models)
            .with_context(|| format!("DATASETS.VAL.{}", entry.name))
    };
    task.config
        .datasets
        .val
        .iter()
        .enumerate()
        .map(create_evaluator)
        .collect()
}

/// Poses each of `inputs` that is present, in one batch for each body model.
fn pose_bodies(inputs: &[Option<(&Body, BodyParameters)>]) -> Vec<Option<PosedBody>> {
    let mut meshes = vec![None; inputs.len()];
    for (first_index, input) in inputs.iter().enumerate() {
        let (Some((body, _)), None) = (*input, &meshes[first_index]) else {
            continue;
        };
        let (indices, batch): (Vec<_>, Vec<_>) = (inputs.iter().enumerate())
            .filter_map(|(index, input)| {
                let (_, parameters) = input.filter(|(other, _)| std::ptr::eq(*other, body))?;
                Some((
                    index,
                    (parameters.iter_rotations().collect(), parameters.betas),
                ))
            })
            .unzip();
        for (index, mesh) in indices.into_iter().zip(body.pose_batch(&batch)) {
            meshes[index] = Some(mesh);
        }
    }
    meshes
}

fn subtract_origin(points: impl IntoIterator<Item = Vec3>, origin: Vec3) -> Vec<DVec3> {
    (points
        .into_iter()
        .map(|point| point.as_dvec3() - origin.as_dvec3()))
    .collect()
}

impl JointDefinition {
    /// The evaluated joints and `vertices`, both relative to the origin.
    fn center_mesh(&self, vertices: Vec<Vec3>) -> [Vec<DVec3>; 2] {
        let joints = self.regressor.apply(&vertices);
        let origin = joints[self.origin_joints[0]].midpoint(joints[self.origin_joints[1]]);
        let evaluated_joints = self.evaluated_joints.iter().map(|&joint| joints[joint]);
        [
            subtract_origin(evaluated_joints, origin),
            subtract_origin(vertices, origin),
        ]
    }
}

impl DatasetEvaluator {
    /// For each sample, the values of [`compute_sample_metrics`] and the camera's errors. With FreiHAND's
    /// protocol, the predicted parameters follow.
    pub fn measure_samples(&self, task: &Hmr, samples: &[Sample]) -> Vec<Vec<f32>> {
        let labels = Vec::from_iter(samples.iter().map(|sample| task.layout.view(sample.labels)));
        let predictions = Vec::from_iter(
            samples
                .iter()
                .map(|sample| Prediction::from_row(sample.prediction, task.body.skeleton)),
        );
        let label_inputs = Vec::from_iter(
            labels
                .iter()
                .map(|labels| self.find_label_parameters(labels)),
        );
        let predicted_inputs =
            (label_inputs.iter().zip(&predictions)).map(|(label_input, prediction)| {
                label_input.map(|_| (&*task.body, prediction.parameters))
            });
        let (predicted_meshes, label_meshes) = (
            pose_bodies(&Vec::from_iter(predicted_inputs)),
            pose_bodies(&label_inputs),
        );
        (&predictions, &labels, predicted_meshes, label_meshes)
            .into_par_iter()
            .map(|(prediction, labels, mesh, label_mesh)| {
                self.measure_sample(task, prediction, labels, mesh.zip(label_mesh))
            })
            .collect()
    }

    fn find_label_parameters<'a>(
        &'a self,
        labels: &Labels<'a>,
    ) -> Option<(&'a Body, BodyParameters<'a>)> {
        let (_, body) = self
            .label_models
            .iter()
            .find(|(gender, _)| *gender == labels.gender)?;
        let &Labels {
            rotations, betas, ..
        } = labels;
        let parameters = match self.joints {
            Some(_) => BodyParameters::split_row(labels.smpl_parameters?, &BODY).0,
            None if labels.has_pose > 0.0 && labels.has_betas > 0.0 => {
                BodyParameters { rotations, betas }
            }
            None => return None,
        };
        Some((body, parameters))
    }

    /// `meshes` are the predicted and the labeled one.
    fn measure_sample(
        &self,
        task: &Hmr,
        prediction: &Prediction,
        labels: &Labels,
        meshes: Option<(PosedBody, PosedBody)>,
    ) -> Vec<f32> {
        let pelvis_index = task.config.extra.pelvis_ind;
        let mut keypoints_3d = labels.keypoints_3d.to_vec();
        if self.joints.is_some() {
            keypoints_3d.fill([0.0; 4]);
        } else if let Some((_, label_mesh)) = &meshes
            && self.poses_missing_keypoints
            && keypoints_3d.iter().all(|point| point[3] == 0.0)
        {
            keypoints_3d = (label_mesh
                .keypoints
                .iter()
                .map(|point| point.extend(1.0).into()))
            .collect();
        }
        let labels = Labels {
            keypoints_3d: &keypoints_3d,
            ..*labels
        };
        let mut values =
            compute_sample_metrics(prediction, &labels, &self.keypoint_indices, pelvis_index);

        let camera_errors =
            camera_metrics::compute_errors(&task.config, &task.body, prediction, &labels);
        values.extend(camera_errors.map(|error| error.unwrap_or(UNLABELED)));

        let vertex_sets = meshes.map(|(mesh, label_mesh)| match &self.joints {
            Some(definition) => {
                let smpl_vertices =
                    (task.body.to_smpl_vertices.as_ref()).map(|map| map.apply(&mesh.vertices));
                let [[joints, vertices], [label_joints, label_vertices]] =
                    [smpl_vertices.unwrap_or(mesh.vertices), label_mesh.vertices]
                        .map(|vertices| definition.center_mesh(vertices));
                let aligned = align_procrustes(&joints, &label_joints);
                set_metric(
                    &mut values,
                    "mpjpe",
                    compute_mean_error_mm(&joints, &label_joints),
                );
                set_metric(
                    &mut values,
                    "pa_mpjpe",
                    compute_mean_error_mm(&aligned, &label_joints),
                );
                [vertices, label_vertices]
            }
            None => [mesh, label_mesh]
                .map(|mesh| subtract_origin(mesh.vertices, mesh.keypoints[pelvis_index])),
        });
        if let Some([vertices, targets]) = &vertex_sets {
            set_metric(&mut values, "pve", compute_mean_error_mm(vertices, targets));
        }
        if self.protocol == Some(Protocol::FreiHand) {
            set_freihand_metrics(&mut values, prediction, &labels, vertex_sets);
            values.extend(prediction.parameters.rotations.as_flattened());
            values.extend(prediction.parameters.betas);
        } else if let Some([vertices, targets]) = &vertex_sets {
            let aligned = align_procrustes(vertices, targets);
            set_metric(
                &mut values,
                "pa_pve",
                compute_mean_error_mm(&aligned, targets),
            );
        }
        values
    }

    /// FreiHAND's `pred.json`, if that is the protocol: the keypoints of all samples, then their vertices, in meters.
    pub fn create_submission(
        &self,
        task: &Hmr,
        measurements: &[&[f32]],
    ) -> Option<(&'static str, Vec<u8>)> {
        if self.protocol != Some(Protocol::FreiHand) {
            return None;
        }
        let skeleton = task.body.skeleton;
        let pose_sample = |values: &&[f32]| {
            let row = &values
                [METRIC_NAMES.len() + skeleton.keypoint_count() + camera_metrics::NAMES.len()..];
            let mesh = BodyParameters::split_row(row, skeleton)
                .0
                .apply_to(&task.body);
            let to_arrays = |points: &[Vec3]| Vec::from_iter(points.iter().map(Vec3::to_array));
            (to_arrays(&mesh.keypoints), to_arrays(&mesh.vertices))
        };
        let lists: (Vec<_>, Vec<_>) = measurements.par_iter().map(pose_sample).unzip();
        Some((
            "pred.json",
            serde_json::to_vec(&lists).expect("lists of numbers are serializable"),
        ))
    }
}

/// The metrics of FreiHAND's `eval.py` that align each point set. `vertex_sets` are the predicted and the labeled one.
fn set_freihand_metrics(
    values: &mut [f32],
    prediction: &Prediction,
    labels: &Labels,
    vertex_sets: Option<[Vec<DVec3>; 2]>,
) {
    let (joints, targets): (Vec<_>, Vec<_>) =
        (prediction.hypotheses[0].iter().zip(labels.keypoints_3d))
            .filter(|(_, label)| label[3] > 0.0)
            .map(|(&point, label)| {
                (
                    Vec3::from(point).as_dvec3(),
                    Vec3::from_slice(label).as_dvec3(),
                )
            })
            .unzip();
    if !targets.is_empty() {
        let aligned = align_orthogonal(&joints, &targets);
        set_metric(
            values,
            "pa_mpjpe",
            compute_mean_error_mm(&aligned, &targets),
        );
        set_metric(values, "pa_auc_joints", compute_auc(&aligned, &targets));
    }
    if let Some([vertices, targets]) = vertex_sets {
        let aligned = align_orthogonal(&vertices, &targets);
        let [f_score_5, f_score_15] = compute_f_scores(&aligned, &targets, F_SCORE_THRESHOLDS);
        set_metric(values, "pa_pve", compute_mean_error_mm(&aligned, &targets));
        set_metric(values, "pa_auc_vertices", compute_auc(&aligned, &targets));
        set_metric(values, "pa_f_5", f_score_5);
        set_metric(values, "pa_f_15", f_score_15);
    }
}
