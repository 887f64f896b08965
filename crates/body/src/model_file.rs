//! Reads and writes bodies in the layout of SMPL, SMPL-X or MANO.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::{BodyModelType, Config, Gender};
use baton_people::{HAND, Skeleton};
use glam::Vec3;

use crate::Regressor;
use crate::array_file::{ArrayFile, with_file};
use crate::body::{Body, ModelArrays, SparseRow};
use crate::export::NpzWriter;
use crate::joint_flip::JOINT_FLIP;
use crate::model_arrays::{EXTRA_REGRESSOR, KEYPOINT_JOINTS, to_sparse_rows};
use crate::rig::{BODY_RIGS, EXTRA_KEYPOINT_COUNT, MANO, Rig, SMPL, update_hips};

/// How to load a body model.
#[derive(Clone, Copy, Default)]
pub struct ModelOptions<'a> {
    /// Whether the model is MANO's right hand.
    pub is_hand: bool,
    /// `SMPL.MODEL_TYPE`
    pub model_type: Option<BodyModelType>,
    /// The model to take from a directory. `None` is the neutral one.
    pub gender: Option<Gender>,
    /// `SMPL.NUM_BETAS`
    pub beta_count: Option<usize>,
    /// `SMPL.SMPLX_TO_SMPL`
    pub smplx_to_smpl: Option<&'a Path>,
    /// The definition of the keypoints.
    pub keypoints: KeypointSource<'a>,
}

/// Where the keypoints of a body model are defined.
#[derive(Clone, Copy, Default)]
pub enum KeypointSource<'a> {
    /// In the model's file, whose `joint_regressor_extra` gives a body's keypoints 25 to 43.
    #[default]
    ModelFile,
    /// Likewise, with that regressor in this file: `[19, vertices]`, or SPIN's `[9, vertices]`.
    ExtraRegressor(&'a Path),
    /// Nowhere: only the mesh is used.
    Unused,
}

impl Body {
    /// The model that `config` names: MANO for hands, else that of the `SMPL` section or the built-in body.
    pub fn open(config: &Config) -> Result<Self> {
        if config.is_hand() {
            let path = (config.mano.model_path.as_deref())
                .context("MANO.MODEL_PATH is not set, and there is no built-in hand")?;
            let options = ModelOptions {
                is_hand: true,
                ..Default::default()
            };
            return Self::load(path, options).context("MANO.MODEL_PATH");
        }
        let (smpl, extra) = (&config.smpl, config.smpl.joint_regressor_extra.as_deref());
        let mut body = match &smpl.model_path {
            Some(path) => {
                let options = ModelOptions {
                    is_hand: false,
                    model_type: smpl.model_type,
                    gender: Some(smpl.gender),
                    beta_count: smpl.num_betas,
                    smplx_to_smpl: smpl.smplx_to_smpl.as_deref(),
                    keypoints: extra
                        .map_or(KeypointSource::ModelFile, KeypointSource::ExtraRegressor),
                };
                Self::load(path, options).context("SMPL.MODEL_PATH")?
            }
            None => {
                ensure!(
                    extra.is_none(),
                    "SMPL.JOINT_REGRESSOR_EXTRA requires a model file, but SMPL.MODEL_PATH is unset"
                );
                Self::builtin()
            }
        };
        let (_, body_joint_count) = body.skeleton.pose_parts[0];
        ensure!(
            smpl.num_body_joints
                .is_none_or(|count| count == body_joint_count),
            "SMPL.NUM_BODY_JOINTS differs from the {body_joint_count} body joints of the model \
             (SMPL.MODEL_PATH); set it to null"
        );
        if smpl.update_hips {
            update_hips(&mut body.keypoints);
        }
        Ok(body)
    }

    /// Loads a model: a file, or a directory that has one with a name such as `SMPL_NEUTRAL.pkl`,
    /// `SMPLX_MALE.npz` or `MANO_RIGHT.pkl`. The file determines the joints.
    pub fn load(model: &Path, options: ModelOptions) -> Result<Self> {
        let path = match model.is_dir() {
            true => find_model_file(model, options)?,
            false => model.to_owned(),
        };
        with_file(&path, |file| Self::read(file, options))
    }

    /// Loads the model of `gender` from `directory`, with this body's family, betas and keypoints.
    pub fn load_other_gender(&self, directory: &Path, gender: Gender) -> Result<Self> {
        let options = ModelOptions {
            model_type: (BODY_RIGS.into_iter())
                .find_map(|(kind, rig)| (rig == self.rig).then_some(kind)),
            gender: Some(gender),
            beta_count: Some(self.skeleton.beta_count),
            keypoints: KeypointSource::Unused,
            ..Default::default()
        };
        let mut body = Self::load(directory, options)?;
        let (vertex_count, expected_count) = (body.template.len(), self.template.len());
        ensure!(
            vertex_count == expected_count && body.parents == self.parents,
            "the {gender} model in {} has {vertex_count} vertices and {} joints, expected the {expected_count} \
             vertices and the kinematic tree of SMPL.MODEL_PATH",
            directory.display(),
            body.parents.len()
        );
        body.keypoints = self.keypoints.clone();
        Ok(body)
    }

    fn read(file: &ArrayFile, options: ModelOptions) -> Result<Self> {
        let template = file.read_array("v_template", &[None, Some(3)])?.values;
        let template = template.as_chunks().0.to_vec();
        let vertex_count = template.len();
        ensure!(
            vertex_count > 0,
            "{} is empty",
            file.describe_array("v_template")
        );
        let parents = file.read_parents(options.is_hand.then_some(HAND.joint_count()))?;
        let joint_count = parents.len();
        let joint_regressor = Regressor {
            rows: to_sparse_rows(
                &file.read_array("J_regressor", &[Some(joint_count), Some(vertex_count)])?,
            ),
        };
        let known_rig = match options.is_hand {
            true => Some(&MANO),
            false => {
                Rig::find_by_joint_count(joint_count).filter(|_| !file.contains_array(JOINT_FLIP))
            }
        };
        let rig = known_rig.unwrap_or(&SMPL);
        if let Some(model_type) = options.model_type {
            ensure!(
                BODY_RIGS.contains(&(model_type, rig)),
                "{}: a model with {joint_count} joints is not of SMPL.MODEL_TYPE {model_type}",
                file.path.display()
            );
        }
        let (skeleton, keypoint_joints): (&Skeleton, _) = match known_rig {
            Some(rig) => (rig.skeleton, rig.list_keypoint_joints()),
            None => {
                let rest_joints = joint_regressor
                    .apply(&Vec::from_iter(template.iter().copied().map(Vec3::from)));
                (
                    file.read_custom_skeleton(&parents, &rest_joints)?,
                    file.read_keypoint_joints(&parents, rig)?,
                )
            }
        };
        let to_smpl_vertices = (options.smplx_to_smpl)
            .map(|path| Regressor::load(path, "matrix", None, vertex_count))
            .transpose()
            .context("SMPL.SMPLX_TO_SMPL")?;
        let read_regressor =
            |file: &ArrayFile| file.read_extra_regressor(vertex_count, to_smpl_vertices.as_ref());
        let shape_dirs = file.read_shape_dirs(vertex_count, skeleton, options.beta_count)?;
        let faces = file.read_indices("f", &[None, Some(3)], vertex_count)?;
        let arrays = ModelArrays {
            skeleton: skeleton.with_beta_count(shape_dirs.len() / (3 * vertex_count)),
            template,
            shape_dirs,
            pose_dirs: file.read_pose_dirs(vertex_count, skeleton)?,
            weights: file.read_weights(vertex_count, joint_count)?,
            joint_regressor: joint_regressor.rows,
            parents,
            faces: (faces.as_chunks().0.iter())
                .map(|face| face.map(|vertex| vertex as u32))
                .collect(),
            keypoint_joints,
            keypoint_vertices: match options.keypoints {
                KeypointSource::Unused => Vec::new(),
                _ => file.read_keypoint_vertices(vertex_count, rig)?,
            },
            extra_regressor: match options.keypoints {
                _ if options.is_hand => Vec::new(),
                KeypointSource::Unused => Vec::new(),
                KeypointSource::ExtraRegressor(path) => {
                    with_file(path, read_regressor).context("SMPL.JOINT_REGRESSOR_EXTRA")?
                }
                KeypointSource::ModelFile if file.contains_array(EXTRA_REGRESSOR) => {
                    read_regressor(file)?
                }
                KeypointSource::ModelFile => bail!(
                    "{}: keypoints 25 to 43 need a [{EXTRA_KEYPOINT_COUNT}, {vertex_count}] regressor (SMPL_to_J19.pkl, \
                     and for SMPL-X also SMPL.SMPLX_TO_SMPL): set SMPL.JOINT_REGRESSOR_EXTRA to its file, or add the \
                     array `{EXTRA_REGRESSOR}` to the model",
                    file.path.display()
                ),
            },
        };
        let mut body = Self::new(rig, arrays);
        body.to_smpl_vertices = to_smpl_vertices;
        if file.contains_array("hands_meanl") && file.contains_array("hands_meanr") {
            let [left, right] = ["hands_meanl", "hands_meanr"]
                .map(|name| file.read_array(name, &[Some(3 * (HAND.joint_count() - 1))]));
            body.hand_mean_pose = Some([left?.values, right?.values].concat().leak());
        }
        Ok(body)
    }

    /// Whether the joints are not those of a known family.
    pub(crate) fn has_custom_joints(&self) -> bool {
        self.skeleton.joint_flip != self.rig.skeleton.joint_flip
            || self.keypoint_joints != self.rig.list_keypoint_joints()
    }

    /// Writes a self-contained npz file for [`Body::load`].
    pub fn save(&self, path: &Path) -> Result<()> {
        let vertex_count = self.template.len();
        let (joint_count, pose_feature_count) = (
            self.skeleton.joint_count(),
            self.skeleton.pose_feature_count(),
        );
        let parents = self
            .parents
            .iter()
            .map(|parent| parent.map_or(u32::MAX, |joint| joint as u32));
        let pose_dirs = self
            .pose_dirs
            .clone()
            .unwrap_or_else(|| vec![0.0; vertex_count * 3 * pose_feature_count]);

        let mut file = NpzWriter::create(path)?;
        file.write_array(
            "v_template",
            &[vertex_count, 3],
            self.template.as_flattened(),
        )?;
        file.write_array(
            "shapedirs",
            &[vertex_count, 3, self.skeleton.beta_count],
            &self.shape_dirs,
        )?;
        file.write_array(
            "posedirs",
            &[vertex_count, 3, pose_feature_count],
            pose_dirs,
        )?;
        file.write_array(
            "weights",
            &[vertex_count, joint_count],
            self.weights.iter().flatten(),
        )?;
        file.write_array(
            "J_regressor",
            &[joint_count, vertex_count],
            to_dense_matrix(&self.joint_regressor, vertex_count),
        )?;
        file.write_array(
            "kintree_table",
            &[2, joint_count],
            parents.chain(0..joint_count as u32),
        )?;
        file.write_array("f", &[self.faces.len(), 3], self.faces.as_flattened())?;
        file.write_array(
            "keypoint_vertices",
            &[self.keypoint_vertices.len()],
            self.keypoint_vertices.iter().map(|&vertex| vertex as i64),
        )?;
        file.write_array(
            EXTRA_REGRESSOR,
            &[self.extra_regressor.len(), vertex_count],
            to_dense_matrix(&self.extra_regressor, vertex_count),
        )?;
        if self.has_custom_joints() {
            for (name, joints) in [
                (JOINT_FLIP, self.skeleton.joint_flip),
                (KEYPOINT_JOINTS, &self.keypoint_joints),
            ] {
                file.write_array(
                    name,
                    &[joints.len()],
                    joints.iter().map(|&joint| joint as i64),
                )?;
            }
        }
        file.finish()
    }
}

fn find_model_file(directory: &Path, options: ModelOptions) -> Result<PathBuf> {
    let gender = options
        .gender
        .unwrap_or(Gender::Neutral)
        .as_str()
        .to_uppercase();
    let stems: Vec<_> = match options.is_hand {
        true => vec![format!("{}_RIGHT", MANO.name)],
        false => (BODY_RIGS.into_iter())
            .filter(|&(kind, _)| options.model_type.is_none_or(|expected| expected == kind))
            .map(|(_, rig)| format!("{}_{gender}", rig.name))
            .collect(),
    };
    let mut candidates = (stems.iter()).flat_map(|stem| {
        ["npz", "pkl"].map(|extension| directory.join(stem).with_extension(extension))
    });
    candidates.find(|path| path.exists()).with_context(|| {
        let names = stems.iter().map(|stem| format!("{stem}.pkl or {stem}.npz"));
        format!(
            "the directory {} contains no {}",
            directory.display(),
            Vec::from_iter(names).join(", and no ")
        )
    })
}

fn to_dense_matrix(rows: &[SparseRow], columns: usize) -> Vec<f32> {
    let mut matrix = vec![0.0; rows.len() * columns];
    for (row, terms) in matrix.chunks_exact_mut(columns).zip(rows) {
        for &(column, weight) in terms {
            row[column] += weight;
        }
    }
    matrix
}
