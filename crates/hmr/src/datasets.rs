//! Opens the datasets that a config lists.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use baton_body::{Body, Synthetic};
use baton_config::{Config, DatasetEntry, DatasetKind, Split, is_bvh_source};
use baton_data::{Dataset, Mix, Source};
use baton_people::{
    LabelLayout, LabelRules, Mocap, Person, PersonTransform, ShardReader, open_coco, open_npz,
};

use crate::Extensions;
use crate::camera::compute_focal_ratio;
use crate::conventions::Conventions;
use crate::input_digests::InputDigests;

/// The mixture of `DATASETS.TRAIN` or `DATASETS.VAL`, unless it is empty.
pub fn open_split(
    config: &Config,
    split: Split,
    body: &Arc<Body>,
    extensions: &Extensions,
    input_digests: &InputDigests,
) -> Result<Option<Arc<dyn Dataset>>> {
    let transform = PersonTransform::new(config, body.skeleton, split)?;
    let weights = &config.loss_weights;
    let uses_betas = weights.betas.max(weights.betas_exp).max(weights.vertices) > 0.0
        || config.extra.posed_keypoints_3d == Some(true);
    let rules = LabelRules {
        shape_space: (body.get_shape_space(config)).filter(|_| uses_betas),
        has_posed_keypoints: split == Split::Val || config.extra.posed_keypoints_3d == Some(true),
        hand_mean_pose: body.hand_mean_pose,
        ..LabelRules::new(body.skeleton, config.extra.pelvis_ind)
    };
    if config.datasets.packs.is_some() {
        // A pack replaces the reader of an entry's custom keys and verifies their values, so they count as read.
        for entry in config
            .datasets
            .of(split)
            .iter()
            .filter(|entry| entry.kind == DatasetKind::Custom)
        {
            config.get::<serde_json::Value>(&format!("DATASETS.{split}.{}", entry.name))?;
        }
    }
    let transform = transform.with_label_rules(rules);
    let mocap = (config.datasets.mocap.as_deref())
        .filter(|_| split == Split::Train && is_mocap_used(config, body))
        .map(|path| open_mocap(path, body).context("DATASETS.MOCAP"))
        .transpose()?
        .map(Arc::new);
    let mut opener = SourceOpener {
        config,
        body,
        extensions,
        input_digests,
        rules,
        mocap: mocap.clone(),
        shard_readers: [None, None],
        background_sources: HashMap::new(),
    };
    let dataset = Mix::open(config, split, transform.with_mocap(mocap), |entry| {
        opener.open_source(split, entry)
    })?;
    if let Some(dataset) = dataset.as_ref().filter(|_| config.has_full_image_camera()) {
        for (part, entry) in config.datasets.of(split).iter().enumerate() {
            let is_npz = entry.kind == DatasetKind::ImageDataset && entry.urls.is_none();
            ensure!(
                !is_npz || !entry.is_used(split) || dataset.summarize_labels(part).is_some(),
                "DATASETS.{split}.{}: its pack is from Baton 0.2.0 and lacks the intrinsics that MODEL.CAMERA: full_image needs; run `baton pack` again",
                entry.name
            );
        }
    }
    Ok(dataset)
}

pub fn is_mocap_used(config: &Config, body: &Body) -> bool {
    LabelLayout::from_config(config, body.skeleton).mocap_sample_count > 0
        || config.datasets.has_mocap_poses()
}

fn open_mocap(path: &Path, body: &Body) -> Result<Mocap> {
    match is_bvh_source(path) {
        true => Ok(Mocap::from_poses(body.read_bvh_poses(path)?, body.skeleton)),
        false => Mocap::open(path, body.skeleton),
    }
}

struct SourceOpener<'a> {
    config: &'a Config,
    body: &'a Arc<Body>,
    extensions: &'a Extensions,
    input_digests: &'a InputDigests,
    rules: LabelRules,
    mocap: Option<Arc<Mocap>>,
    /// The second is for the entries whose `PROTOCOL` has SMPL's labels.
    shard_readers: [Option<ShardReader>; 2],
    /// The open datasets that a `BACKGROUNDS` names, by name and `IMG_DIR`, which a pack's check may replace.
    background_sources: HashMap<(String, Option<PathBuf>), Arc<dyn Source<Person>>>,
}

impl SourceOpener<'_> {
    /// Opens a dataset once, even if it also provides the backgrounds of others.
    fn open_source(
        &mut self,
        split: Split,
        entry: &DatasetEntry,
    ) -> Result<Box<dyn Source<Person>>> {
        let is_background = (self.config.datasets.of(split).iter())
            .filter_map(|other| other.backgrounds.as_ref())
            .any(|name| name.eq_ignore_ascii_case(&entry.name));
        if !is_background {
            return self.create_source(split, entry);
        }
        let key = (entry.name.clone(), entry.img_dir.clone());
        if !self.background_sources.contains_key(&key) {
            let source = self.create_source(split, entry)?;
            self.background_sources.insert(key.clone(), source.into());
        }
        Ok(Box::new(self.background_sources[&key].clone()))
    }

    fn create_source(
        &mut self,
        split: Split,
        entry: &DatasetEntry,
    ) -> Result<Box<dyn Source<Person>>> {
        let (config, body) = (self.config, self.body);
        match entry.kind {
            _ if !body.skeleton.is_one_sided
                && (entry.hand_side.is_some() || entry.padded_boxes.is_some()) =>
            {
                bail!(
                    "HAND_SIDE and PADDED_BOXES apply to hands, but the config has no MODEL.MANO_HEAD"
                )
            }
            DatasetKind::ImageDataset => {
                let rules = self.rules.for_entry(entry);
                match (
                    &entry.urls,
                    &mut self.shard_readers[usize::from(entry.has_smpl_labels())],
                ) {
                    (None, _) => open_npz(entry, rules),
                    (Some(_), Some(reader)) => ShardReader::open(reader, entry, rules),
                    (Some(_), empty_reader) => empty_reader
                        .insert(ShardReader::new(config, rules.skeleton)?)
                        .open(entry, rules),
                }
            }
            DatasetKind::CocoKeypoints => open_coco(entry, body.skeleton),
            DatasetKind::Custom => match &self.extensions.open_dataset {
                Some(open_dataset) => open_dataset(config, split, entry),
                None => bail!(
                    "TYPE Custom needs a program that adds a dataset with `baton::hmr::Extensions::with_dataset`"
                ),
            },
            kind if !Conventions::from_config(config).has_synthetic_dataset => {
                bail!("TYPE {kind} has no hands; use ImageDataset or CocoKeypoints")
            }
            DatasetKind::Synthetic if !Synthetic::supports(body) => {
                bail!(
                    "TYPE Synthetic needs a model (SMPL.MODEL_PATH) that starts with SMPL's 22 body joints"
                )
            }
            DatasetKind::Synthetic => Ok(Box::new(self.create_synthetic(split, entry)?)),
            kind => bail!("TYPE {kind} has no people with keypoints; is MODEL.TASK right?"),
        }
    }

    fn create_synthetic(&mut self, split: Split, entry: &DatasetEntry) -> Result<Synthetic> {
        let (config, body) = (self.config, self.body);
        let len = entry.num_samples.unwrap_or(match split {
            Split::Train => 100_000,
            Split::Val => 1_000,
        });
        let (seed, focal_ratio) = (config.general.seed, compute_focal_ratio(config));
        let mut source = Synthetic::new(body.clone(), split, seed, len, focal_ratio)
            .with_field_of_view(entry.field_of_view);
        let mut digests = self.input_digests.get_body_digests(config, body);
        let mocap_rate = config.datasets.get_mocap_rate(entry);
        if split == Split::Train && mocap_rate > 0.0 {
            let mocap = self
                .mocap
                .clone()
                .context("MOCAP_RATE is above 0, but DATASETS.MOCAP is unset")?;
            source = source.with_mocap(mocap, mocap_rate as f32);
            digests.extend(self.input_digests.get_mocap_digest(config));
        }
        if let Some(name) = &entry.backgrounds {
            let candidates = || {
                config
                    .datasets
                    .train
                    .iter()
                    .filter(|entry| entry.kind != DatasetKind::Synthetic)
            };
            let background_entry = (candidates().find(|entry| entry.name.eq_ignore_ascii_case(name))).with_context(|| {
                let names: Vec<_> = candidates().map(|entry| &entry.name).collect();
                format!("BACKGROUNDS is {name:?}, expected a dataset of images in DATASETS.TRAIN: {names:?}")
            })?;
            let backgrounds = self
                .open_source(Split::Train, background_entry)
                .context("BACKGROUNDS")?;
            source = source.with_backgrounds(backgrounds, config.clone());
        }
        Ok(source.with_input_digests(digests))
    }
}
