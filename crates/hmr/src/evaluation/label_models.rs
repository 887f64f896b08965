//! The gendered body models that pose the labels of validation sets.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use baton_body::{Body, KeypointSource, ModelOptions};
use baton_config::{BodyModelType, Config, Gender};
use baton_people::BODY;

/// The body model that a dataset's parameters are for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum LabelFamily {
    /// That of the trained model.
    Trained,
    /// SMPL with 10 betas, whichever model is trained.
    Smpl,
}

/// Loads each model once.
pub struct LabelModels<'a> {
    config: &'a Config,
    trained_body: &'a Arc<Body>,
    cache: HashMap<(LabelFamily, Gender), Arc<Body>>,
}

impl<'a> LabelModels<'a> {
    pub fn new(config: &'a Config, trained_body: &'a Arc<Body>) -> Self {
        Self {
            config,
            trained_body,
            cache: HashMap::new(),
        }
    }

    /// The model for labels of `gender`. Without one, that is the trained model if it is of `family`,
    /// and otherwise the neutral one.
    pub fn get_model(&mut self, family: LabelFamily, gender: Option<Gender>) -> Result<Arc<Body>> {
        let skeleton = self.trained_body.skeleton;
        let is_trained_family = family == LabelFamily::Trained
            || (skeleton.joint_flip == BODY.joint_flip && skeleton.beta_count >= BODY.beta_count);
        if is_trained_family && gender.is_none_or(|gender| gender == self.config.smpl.gender) {
            return Ok(self.trained_body.clone());
        }
        let gender = gender.unwrap_or(Gender::Neutral);
        if !self.cache.contains_key(&(family, gender)) {
            let body = self.load_model(family, gender).with_context(|| {
                format!(
                    "the 3D metrics need the {gender} body model; set SMPL.LABEL_MODEL_PATH to its directory, or \
                     evaluate without a PROTOCOL and with the entry's USE_POSE=false"
                )
            })?;
            self.cache.insert((family, gender), Arc::new(body));
        }
        Ok(self.cache[&(family, gender)].clone())
    }

    fn load_model(&self, family: LabelFamily, gender: Gender) -> Result<Body> {
        let smpl = &self.config.smpl;
        let model_path = smpl
            .model_path
            .as_ref()
            .context("SMPL.MODEL_PATH is unset, and the built-in body has no genders")?;
        let directory = smpl.label_model_path.as_ref().unwrap_or(model_path);
        if !directory.is_dir() {
            bail!("{} is not a directory", directory.display());
        }
        match family {
            LabelFamily::Trained => self.trained_body.load_other_gender(directory, gender),
            LabelFamily::Smpl => {
                let options = ModelOptions {
                    model_type: Some(BodyModelType::Smpl),
                    gender: Some(gender),
                    beta_count: Some(BODY.beta_count),
                    keypoints: KeypointSource::Unused,
                    ..Default::default()
                };
                Body::load(directory, options)
            }
        }
    }
}
