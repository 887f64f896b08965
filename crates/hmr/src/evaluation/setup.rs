//! Decides how a validation set is evaluated, and loads the models and regressors for that.

use anyhow::{Context, Result, bail, ensure};
use baton_body::Regressor;
use baton_config::{DatasetEntry, DatasetKind, Gender, Protocol};
use baton_data::Digester;
use baton_people::{BODY, LabelRules, LabelSummary};

use super::label_models::{LabelFamily, LabelModels};
use super::{DatasetEvaluator, JointDefinition};
use crate::Hmr;

const H36M_JOINT_COUNT: usize = 17;
/// The 14 joints of LSP among those of Human3.6M, whose pelvis is joint 0.
const H36M_TO_LSP: [usize; 14] = [6, 5, 4, 1, 2, 3, 16, 15, 14, 11, 12, 13, 8, 10];
const SMPL_HIP_JOINTS: [usize; 2] = [1, 2];

impl DatasetEvaluator {
    /// `summary` describes the labels of `entry`, if its format has one.
    pub fn new(
        task: &Hmr,
        entry: &DatasetEntry,
        summary: Option<&LabelSummary>,
        models: &mut LabelModels,
    ) -> Result<Self> {
        let default_keypoints = Vec::from_iter(task.conventions.evaluated_keypoints.clone());
        let mut evaluator = Self {
            protocol: entry.protocol,
            keypoint_indices: (entry.keypoint_list.clone()).unwrap_or(default_keypoints.clone()),
            label_models: Vec::new(),
            poses_missing_keypoints: false,
            joints: None,
        };
        ensure!(
            entry.protocol.is_none() || evaluator.keypoint_indices == default_keypoints,
            "KEYPOINT_LIST conflicts with PROTOCOL, which defines the joints; set one of them to null"
        );
        let family = match entry.has_smpl_labels() {
            true => LabelFamily::Smpl,
            false => LabelFamily::Trained,
        };
        for gender in list_posed_genders(task, entry, summary)? {
            evaluator
                .label_models
                .push((gender, models.get_model(family, gender)?));
        }
        evaluator.poses_missing_keypoints = !evaluator.label_models.is_empty()
            && entry.kind != DatasetKind::Synthetic
            && !summary.is_some_and(LabelSummary::has_keypoints_3d);
        if entry.has_smpl_labels() {
            evaluator.joints = Some(evaluator.load_joint_definition(task, models)?);
        }
        Ok(evaluator)
    }

    fn load_joint_definition(
        &self,
        task: &Hmr,
        models: &mut LabelModels,
    ) -> Result<JointDefinition> {
        let body = &task.body;
        let vertex_count =
            (body.to_smpl_vertices.as_ref()).map_or(body.template.len(), |map| map.rows.len());
        let neutral_model = (self.protocol == Some(Protocol::Emdb))
            .then(|| models.get_model(LabelFamily::Smpl, Some(Gender::Neutral)))
            .transpose()?;
        for model in self
            .label_models
            .iter()
            .map(|(_, model)| model)
            .chain(&neutral_model)
        {
            ensure!(
                model.template.len() == vertex_count,
                "the predicted mesh has {vertex_count} vertices, and the labels' SMPL model {}; set \
                 SMPL.SMPLX_TO_SMPL to the matrix that maps the former to the latter",
                model.template.len()
            );
        }
        if let Some(model) = neutral_model {
            return Ok(JointDefinition {
                regressor: Regressor {
                    rows: model.joint_regressor.clone(),
                },
                evaluated_joints: (0..BODY.joint_count()).collect(),
                origin_joints: SMPL_HIP_JOINTS,
            });
        }
        let path = (task.config.smpl.joint_regressor_h36m.as_deref()).context(
            "PROTOCOL 3dpw needs J_regressor_h36m.npy; set SMPL.JOINT_REGRESSOR_H36M to that file",
        )?;
        Ok(JointDefinition {
            regressor: Regressor::load(
                path,
                "J_regressor_h36m",
                Some(H36M_JOINT_COUNT),
                vertex_count,
            )
            .context("SMPL.JOINT_REGRESSOR_H36M")?,
            evaluated_joints: H36M_TO_LSP.into(),
            origin_joints: [0; 2],
        })
    }

    /// A digest of what defines the score, unless that is only the labeled keypoints.
    pub fn compute_digest(&self, task: &Hmr) -> Option<String> {
        if self.protocol.is_none() && !self.poses_missing_keypoints {
            return None;
        }
        let mut digester = Digester::new("evaluation protocol");
        digester.add_bytes(self.protocol.map_or("", Protocol::as_str));
        for (_, model) in &self.label_models {
            digester.add_bytes(model.compute_model_digest());
        }
        match &self.joints {
            Some(joints) => (task.body.to_smpl_vertices.iter().chain([&joints.regressor]))
                .for_each(|regressor| regressor.add_to_digest(&mut digester)),
            None => _ = digester.add_integer(task.config.extra.pelvis_ind as u64),
        }
        Some(digester.finish())
    }
}

/// The genders of the samples of `entry` whose parameters are posed. `None` is for those that state none.
fn list_posed_genders(
    task: &Hmr,
    entry: &DatasetEntry,
    summary: Option<&LabelSummary>,
) -> Result<Vec<Option<Gender>>> {
    let (config, body) = (&task.config, &task.body);
    let has_parameters = match (summary, entry.kind) {
        (Some(summary), _) => summary.has_parameters(entry),
        (None, DatasetKind::Synthetic) => !entry.has_smpl_labels() || *body.skeleton == BODY,
        (None, DatasetKind::ImageDataset) if entry.has_smpl_labels() => {
            bail!(
                "its pack is from Baton 0.2.0 and lacks the genders that PROTOCOL needs; run `baton pack` again"
            )
        }
        (None, DatasetKind::ImageDataset) => config.is_hand(),
        (None, kind) => kind == DatasetKind::Custom,
    };
    if !has_parameters {
        ensure!(
            !entry.has_smpl_labels(),
            "PROTOCOL needs SMPL's pose and 10 betas as labels, which the entry lacks or drops (USE_POSE, USE_BETAS)"
        );
        return Ok(Vec::new());
    }
    let Some(summary) = summary.filter(|_| !config.is_hand()) else {
        // A program's dataset may state any gender.
        let is_gendered = entry.kind == DatasetKind::Custom
            && (entry.has_smpl_labels() || config.smpl.label_model_path.is_some());
        let genders = [Gender::Neutral, Gender::Male, Gender::Female].map(Some);
        return Ok([None]
            .into_iter()
            .chain(genders.into_iter().filter(|_| is_gendered))
            .collect());
    };

    let rules = LabelRules {
        shape_space: body.get_shape_space(config),
        ..LabelRules::new(body.skeleton, config.extra.pelvis_ind)
    };
    match summary.check_shape_space(entry, rules.for_entry(entry).shape_space) {
        // The keypoints are still a basis for metrics.
        Err(_) if entry.protocol.is_none() && summary.has_keypoints() => return Ok(Vec::new()),
        result => result?,
    }
    let has_genders = !summary.genders.as_ref().is_ok_and(Vec::is_empty);
    // Labeled 3D keypoints give MPJPE, so further model files are required only on request.
    let is_requested = entry.protocol.is_some() || config.smpl.label_model_path.is_some();
    match &summary.genders {
        _ if !has_genders => Ok(vec![None]),
        _ if summary.has_keypoints_3d() && !is_requested => Ok(Vec::new()),
        Ok(genders) => Ok(genders.iter().copied().map(Some).collect()),
        Err(cause) => bail!("cannot select the body models that pose the labels: {cause}"),
    }
}
