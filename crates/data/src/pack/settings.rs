//! The config keys that determine a pack's content.
//!
//! A dataset entry may differ from its pack's in `WEIGHT`, `IN_MEMORY`, `KEYPOINT_LIST`, `PROTOCOL` and
//! `ALLOW_UNLABELED`.

use std::path::Path;

use anyhow::{Result, ensure};
use baton_config::{Config, DatasetEntry, DatasetKind, Split};
use serde_json::{Map, Value};

use super::REPACK_HINT;
use super::index::Index;
use crate::Digester;

/// Values by dotted key.
pub(super) type Settings = Map<String, Value>;

const TASK_KEY: &str = "MODEL.TASK";
const CLASSES_KEY: &str = "MODEL.CLASSES";
/// The keys of an entry that affect how its samples are used, and not their content.
const USAGE_ENTRY_KEYS: [&str; 6] = [
    "WEIGHT",
    "LOSS_WEIGHT",
    "IN_MEMORY",
    "KEYPOINT_LIST",
    "PROTOCOL",
    "ALLOW_UNLABELED",
];
/// The suffixes of the keys that locate a dataset's files.
const DATA_PATH_KEYS: [&str; 4] = [".DATASET_FILE", ".IMG_DIR", ".URLS", ".ANNOTATION_DIR"];
const BODY_PATH_KEY: &str = "SMPL.MODEL_PATH";
const OTHER_PATH_KEYS: [&str; 3] = [
    BODY_PATH_KEY,
    "SMPL.JOINT_REGRESSOR_EXTRA",
    "DATASETS.POSE_HISTOGRAM",
];
/// A file name has at most 255 bytes, of which 15 follow the stem.
const MAX_STEM_BYTES: usize = 240;
/// The prefixes of the `DATASETS` keys that filter the labels of tar shards.
const SHARD_FILTER_PREFIXES: [&str; 4] = ["SUPPRESS_", "FILTER_", "POSE", "BETAS_"];
/// The keys that `Synthetic` images and labels depend on.
const SYNTHETIC_KEYS: [&str; 9] = [
    "GENERAL.SEED",
    "MODEL.IMAGE_SIZE",
    "MODEL.RESIZE_HEIGHT",
    "MODEL.RESIZE_WIDTH",
    "EXTRA.FOCAL_LENGTH",
    BODY_PATH_KEY,
    "SMPL.GENDER",
    "SMPL.JOINT_REGRESSOR_EXTRA",
    "SMPL.UPDATE_HIPS",
];

/// Identifies the pack of a dataset: its file names, and the settings that it must match.
pub(crate) struct PackKey {
    /// The prefix of the pack's file names. It has no dot.
    pub(super) stem: String,
    pub(super) settings: Settings,
}

impl PackKey {
    pub fn new(config: &Config, split: Split, entry: &DatasetEntry) -> Result<Self> {
        let tree: Value = serde_json::from_str(&config.to_json())?;
        let mut keys = vec![TASK_KEY, CLASSES_KEY, "CLASSIFY.MULTI_LABEL"];
        if entry.kind == DatasetKind::Synthetic {
            keys.extend(SYNTHETIC_KEYS);
        }
        let get_value = |key: &str| key.split('.').fold(&tree, |node, name| &node[name]).clone();
        let mut settings: Settings = keys
            .into_iter()
            .map(|key| (key.into(), get_value(key)))
            .collect();
        let is_upright = config.datasets.exif_orientation == Some(true);
        settings.insert("DATASETS.EXIF_ORIENTATION".into(), is_upright.into());

        let mut add_section = |prefix: &str, section: &Value, filter: &dyn Fn(&str) -> bool| {
            let entries = section
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| filter(key));
            settings.extend(entries.map(|(key, value)| (format!("{prefix}.{key}"), value.clone())));
        };
        let (datasets, name) = (&tree["DATASETS"], &entry.name);
        add_section(
            &format!("DATASETS.{split}.{name}"),
            &datasets[split.as_str()][name],
            &|key| !USAGE_ENTRY_KEYS.contains(&key),
        );
        if entry.urls.is_some() {
            add_section("DATASETS", datasets, &|key| {
                SHARD_FILTER_PREFIXES
                    .iter()
                    .any(|start| key.starts_with(start))
            });
        }

        // `true` only permits labels that would otherwise be an error, so it changes no sample.
        for key in ["USE_POSE", "USE_BETAS"] {
            let value = &mut settings[&format!("DATASETS.{split}.{name}.{key}")];
            if *value == true {
                *value = Value::Null;
            }
        }
        // The shape labels of such a pack were not checked against the built-in body.
        if entry.kind == DatasetKind::ImageDataset
            && entry.use_betas.is_none()
            && config.smpl.model_path.is_some()
        {
            settings.insert(BODY_PATH_KEY.into(), "set".into());
        }

        let escape_byte = |byte: u8| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let mut stem: String = format!("{split}-{name}").bytes().map(escape_byte).collect();
        if stem.len() > MAX_STEM_BYTES {
            let digest = Digester::new("stem").add_bytes(&stem).finish();
            stem.truncate(MAX_STEM_BYTES - digest.len());
            stem += &digest;
        }
        Ok(Self { stem, settings })
    }

    /// Rejects a pack that was made with other settings, apart from paths. A key of `DATASETS` that is
    /// newer than the pack counts as unset in it.
    pub(super) fn check(&self, packed_settings: &Settings) -> Result<()> {
        let dataset_keys = self
            .settings
            .keys()
            .filter(|key| key.starts_with("DATASETS."));
        (packed_settings.keys().chain(dataset_keys))
            .filter(|key| !is_path_key(key))
            .try_for_each(|key| self.check_key(packed_settings, key))
    }

    pub(super) fn check_paths(&self, packed_settings: &Settings) -> Result<()> {
        (packed_settings.keys().filter(|key| is_path_key(key)))
            .try_for_each(|key| self.check_key(packed_settings, key))
    }

    pub(super) fn has_same_task(&self, packed_settings: &Settings) -> bool {
        self.check_key(packed_settings, TASK_KEY).is_ok()
    }

    pub(super) fn has_same_data_paths(&self, packed_settings: &Settings) -> bool {
        (packed_settings.keys().filter(|key| is_data_path_key(key)))
            .all(|key| self.check_key(packed_settings, key).is_ok())
    }

    pub(super) fn has_same_sample_limit(&self, packed_settings: &Settings) -> bool {
        (packed_settings
            .keys()
            .filter(|key| key.ends_with(".NUM_SAMPLES")))
        .all(|key| self.check_key(packed_settings, key).is_ok())
    }

    /// The hint in errors about a file in `directory` that `baton pack` does not replace.
    pub fn format_replace_hint(&self, directory: &Path) -> String {
        let index_path = Index::build_path(directory, &self.stem);
        format!("choose another --out, or delete {index_path:?}")
    }

    pub(super) fn read_classes(&self, packed_settings: &Settings) -> Result<Vec<String>> {
        self.check_key(packed_settings, TASK_KEY)?;
        Ok(serde_json::from_value(
            packed_settings
                .get(CLASSES_KEY)
                .cloned()
                .unwrap_or_default(),
        )?)
    }

    fn check_key(&self, packed_settings: &Settings, key: &str) -> Result<()> {
        let [packed_value, config_value] = [packed_settings, &self.settings]
            .map(|settings| settings.get(key).unwrap_or(&Value::Null));
        ensure!(
            packed_value == config_value,
            "the pack was made with {key}={:.300}, and the config has {:.300}; {REPACK_HINT}",
            packed_value.to_string(),
            config_value.to_string()
        );
        Ok(())
    }
}

fn is_data_path_key(key: &str) -> bool {
    DATA_PATH_KEYS.iter().any(|suffix| key.ends_with(suffix))
}

fn is_path_key(key: &str) -> bool {
    is_data_path_key(key) || OTHER_PATH_KEYS.contains(&key)
}
