//! Content digests of a body model.

use baton_config::Config;
use baton_data::Digester;
use baton_people::ShapeSpace;

use crate::Body;
use crate::body::SparseRow;
use crate::rig::SMPL_X;

/// The built-in body is computed with the platform's `sin` and `cos`, so its arrays are not hashed.
const BUILTIN_DIGEST: &str = "built-in";

impl Body {
    /// The config key and digest of each file of this body, which was [opened](Self::open) from
    /// `config`. A pickle and an npz file with the same arrays have the same digest.
    pub fn compute_digests(&self, config: &Config) -> Vec<(String, String)> {
        let digests = if config.is_hand() {
            vec![("MANO.MODEL_PATH", self.compute_model_digest())]
        } else if config.smpl.model_path.is_none() {
            vec![("SMPL.MODEL_PATH", BUILTIN_DIGEST.into())]
        } else {
            let mut digester = Digester::new("joint regressor");
            add_sparse_rows(&mut digester, &self.extra_regressor);
            vec![
                ("SMPL.MODEL_PATH", self.compute_model_digest()),
                ("SMPL.JOINT_REGRESSOR_EXTRA", digester.finish()),
            ]
        };
        Vec::from_iter(
            digests
                .into_iter()
                .map(|(key, digest)| (key.into(), digest)),
        )
    }

    /// The shape space of this body, which was [opened](Self::open) from `config`. `None` for a hand
    /// and for a custom mesh.
    pub fn get_shape_space(&self, config: &Config) -> Option<ShapeSpace> {
        let is_standard = self.template.len() == self.rig.vertex_count && !self.has_custom_joints();
        match &config.smpl.model_path {
            _ if config.is_hand() => None,
            None => Some(ShapeSpace::Builtin),
            Some(_) if *self.rig == SMPL_X => is_standard.then_some(ShapeSpace::SmplX),
            Some(_) => is_standard.then_some(ShapeSpace::Smpl),
        }
    }

    /// A digest of the arrays of the model's file, without the extra regressor.
    pub fn compute_model_digest(&self) -> String {
        let mut digester = Digester::new("body model");
        digester
            .add_slice(&self.template)
            .add_slice(&self.shape_dirs)
            .add_slice(self.pose_dirs.as_deref().unwrap_or_default())
            .add_slice(&self.weights.concat())
            .add_slice(&self.faces);
        add_sparse_rows(&mut digester, &self.joint_regressor);
        for &index in self.parents.iter().flatten().chain(&self.keypoint_vertices) {
            digester.add_integer(index as u64);
        }
        if self.has_custom_joints() {
            digester
                .add_slice(self.skeleton.joint_flip)
                .add_slice(&self.keypoint_joints);
        }
        digester.finish()
    }
}

pub(crate) fn add_sparse_rows(digester: &mut Digester, rows: &[SparseRow]) {
    for row in rows {
        digester.add_integer(row.len() as u64);
        for &(vertex, weight) in row {
            digester.add_integer(vertex as u64).add_slice(&[weight]);
        }
    }
}
