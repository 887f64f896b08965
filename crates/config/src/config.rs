//! The resolved config, and how it is loaded.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::DeserializeOwned;

use crate::architecture::{ARCHITECTURE_KEYS, NORMALIZATION_KEYS, TYPE_KEY};
use crate::compose::{ComposedTree, MergedTree};
use crate::custom_keys::{CustomKey, list_custom_keys};
use crate::difference::{Difference, DifferenceKind, list_differences};
use crate::error::{Error, Origin};
use crate::field::Field;
use crate::files::ConfigSource;
use crate::keys::{BackboneKind, Split};
use crate::node::Node;
use crate::parse::{self, Format, MAX_BYTES};
use crate::requests::{
    describe_undeclared_request, find_inactive_requests, find_inactive_requests_by_family,
};
use crate::save::serialize_yaml;
use crate::tasks::{Settings, TASKS, Task};
use crate::upstream::{is_silently_ignored, resolve_aliases};

/// The source of a config that was loaded from a string.
const STRING_SOURCE: &str = "<yaml>";

/// A validated, immutable config. It dereferences to [`Settings`], and is cheap to clone.
///
/// Two configs are equal when all their values are, wherever they were loaded from.
#[derive(Clone)]
pub struct Config(Arc<Resolved>);

struct Resolved {
    settings: Settings,
    /// `settings` and the custom keys, as one untyped tree.
    tree: Node,
    /// The merged files and overrides, with the origin of each value.
    merged_tree: Node,
    /// `merged_tree` without the defaults that [`Config::with`] fills in.
    explicit: Node,
    yaml: String,
    /// Shared with the copies that [`Config::with`] returns.
    provenance: Arc<Provenance>,
}

/// The source of a config, and the diagnostics from loading it.
struct Provenance {
    source: String,
    custom_values: Vec<CustomValue>,
    warnings: Vec<String>,
    /// An error for each request that has no effect under any task.
    ignored_requests: Vec<Error>,
    /// An error for each request that has no effect if pretrained weights select that family.
    backbone_requests: Vec<(BackboneKind, Error)>,
    replaced_run_name: Option<String>,
}

/// A value of a key that Baton does not declare.
struct CustomValue {
    path: String,
    /// Whether [`Config::get`] or a reference has read it.
    is_read: AtomicBool,
    /// If it is a request, the error to report unless it is read.
    request_error: Option<Error>,
}

impl Config {
    /// Loads a YAML or TOML file, which is searched for at its path, then in `configs/`, then among the presets.
    ///
    /// `overrides` are command-line arguments: `KEY=VALUE`, or `KEY` followed by `VALUE`.
    pub fn load(file: &Path, overrides: &[String]) -> Result<Self, Error> {
        Self::load_for_splits(file, overrides, &[Split::Train, Split::Val])
    }

    /// [`load`](Self::load) for a command that opens only `used_splits`. If the file's other
    /// datasets cannot be resolved, as without their registry, they are omitted.
    pub fn load_for_splits(
        file: &Path,
        overrides: &[String],
        used_splits: &[Split],
    ) -> Result<Self, Error> {
        let source = ConfigSource::find(file)?;
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let mut merged = MergedTree::new(source.parse()?, Some(source), overrides, &stem)?;
        match Self::from_merged(merged.clone()) {
            Err(error) if !error.is_in_override() => {
                merged.retain_splits(used_splits);
                Self::from_merged(merged)
            }
            result => result,
        }
    }

    /// Loads YAML text. `RUN_NAME` defaults to `run`.
    pub fn from_yaml(text: &str, overrides: &[String]) -> Result<Self, Error> {
        let text = parse::decode(text.as_bytes(), STRING_SOURCE)?;
        let root = parse::parse_document(&text, Format::Yaml, Origin::from_file(STRING_SOURCE))?;
        Self::from_merged(MergedTree::new(root, None, overrides, "run")?)
    }

    /// Loads the output of [`to_yaml`](Self::to_yaml) in this or an earlier version, which was stored
    /// in the file `name`. Only the overrides are checked for typos.
    pub fn from_saved(text: &str, name: &str, overrides: &[String]) -> Result<Self, Error> {
        let root =
            parse::parse_document(text, Format::Yaml, Origin::from_file(name).into_generated())?;
        Self::from_merged(MergedTree::new(root, None, overrides, "run")?)
    }

    fn from_merged(merged: MergedTree) -> Result<Self, Error> {
        let source = merged.source.clone();
        let ComposedTree {
            root,
            requested,
            referenced_paths,
            replaced_run_name,
            mut diagnostics,
        } = merged.compose()?;
        let settings = resolve_settings(&root)?;
        let is_family_unknown =
            settings.model.initial_weights().is_some() && root.find_set(TYPE_KEY).is_none();
        let (inactive_requests, backbone_requests) = match is_family_unknown {
            true => find_inactive_requests_by_family(&settings, &requested, &referenced_paths),
            false => (
                find_inactive_requests(&settings, &requested, &referenced_paths),
                Vec::new(),
            ),
        };
        diagnostics.ignored_requests.extend(inactive_requests);
        let is_referenced = |path: &str| {
            let path = format!("{}.", path.to_uppercase());
            (path.match_indices('.')).any(|(end, _)| referenced_paths.contains(&path[..end]))
        };
        let custom_values = (list_custom_keys(&root)
            .iter()
            .flat_map(CustomKey::list_values))
        .filter_map(|(path, node)| {
            let request_error = describe_undeclared_request(&path, node);
            (request_error.is_some() || !is_silently_ignored(&path, node)).then(|| CustomValue {
                is_read: is_referenced(&path).into(),
                path,
                request_error,
            })
        })
        .collect();
        let provenance = Provenance {
            source,
            custom_values,
            warnings: diagnostics.warnings,
            ignored_requests: diagnostics.ignored_requests,
            backbone_requests,
            replaced_run_name,
        };
        Self::from_settings(settings, root.clone(), root, Arc::new(provenance))
    }

    /// `settings` were read from `merged_tree`, which also contains the custom keys.
    fn from_settings(
        mut settings: Settings,
        merged_tree: Node,
        explicit: Node,
        provenance: Arc<Provenance>,
    ) -> Result<Self, Error> {
        for (_, schema) in TASKS {
            (schema.derive_values)(&mut settings, &merged_tree);
        }
        let origin = Origin::new(provenance.source.as_str()).into_generated();
        let mut json = settings.to_json();
        (list_custom_keys(&merged_tree).iter()).for_each(|key| key.copy_into(&mut json));
        let yaml = serialize_yaml(&json)
            .map_err(|error| origin.build_error("", format!("cannot be saved: {error}")))?;
        if yaml.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            let message =
                format!("would be saved as more than {limit} MiB, too large to resume from");
            return Err(origin.build_error("", message));
        }
        let tree = Node::from_json(&json, "", &origin);
        Ok(Self(Arc::new(Resolved {
            settings,
            tree,
            merged_tree,
            explicit,
            yaml,
            provenance,
        })))
    }

    /// This config with `value` at the dotted `key`. Text in `value` is taken literally.
    pub fn with(&self, key: &str, value: serde_json::Value) -> Result<Self, Error> {
        self.with_values(vec![(key, value)])
    }

    /// [`with`](Self::with) for several keys, which need only be valid together.
    pub fn with_values(&self, values: Vec<(&str, serde_json::Value)>) -> Result<Self, Error> {
        if values.is_empty() {
            return Ok(self.clone());
        }
        let (mut merged_tree, mut explicit) = (self.0.tree.clone(), self.0.explicit.clone());
        for (key, value) in values {
            // A key that is new here may be misspelled. The value of any other may come from a checkpoint.
            let origin = (merged_tree.find(key)).map_or_else(
                || Origin::new(self.source()),
                |existing| existing.origin.clone(),
            );
            *merged_tree.find_or_insert(key, &origin)? = Node::from_json(&value, key, &origin);
            explicit.take(key);
            explicit.set_default(key, Node::from_json(&value, key, &origin));
        }
        resolve_aliases(&mut merged_tree);
        Self::from_settings(
            resolve_settings(&merged_tree)?,
            merged_tree,
            explicit,
            self.0.provenance.clone(),
        )
    }

    /// Whether a file, an override or [`with`](Self::with) set `key`. A saved config sets
    /// every key that has a default.
    pub fn is_set(&self, key: &str) -> bool {
        self.0.explicit.find_set(key).is_some()
    }

    /// The resolved value of the declared `key`.
    pub(crate) fn get_json(&self, key: &str) -> serde_json::Value {
        (self.0.tree.find(key)).map_or(serde_json::Value::Null, Node::to_json)
    }

    /// An error at the file position or the override that set `key`.
    pub(crate) fn build_error(&self, key: &str, message: &str) -> Error {
        self.0.explicit.find_origin(key).build_error(key, message)
    }

    /// The value that an override gave `key`, unless that unsets it.
    pub(crate) fn find_override(&self, key: &str) -> Option<&Node> {
        (self.0.explicit.find_set(key))
            .filter(|node| node.origin.is_override() && node.origin.is_user_input())
    }

    /// Where the config came from: a path, `built-in NAME` or `<yaml>`.
    pub fn source(&self) -> &str {
        &self.0.provenance.source
    }

    /// Every key with its value, custom keys included. It needs no base and no registry, and
    /// loads back to an equal config.
    pub fn to_yaml(&self) -> String {
        self.0.yaml.clone()
    }

    /// [`to_yaml`](Self::to_yaml) for use as a config file. An unset key that pretrained weights
    /// may supply becomes a comment, so that it stays unset.
    pub fn to_template_yaml(&self) -> String {
        let (mut tree, mut comments) = (self.0.tree.clone(), String::new());
        let architecture_keys = (ARCHITECTURE_KEYS.into_iter())
            .filter(|key| self.model.initial_weights().is_some() && !self.get_json(key).is_null());
        let inherited_keys = NORMALIZATION_KEYS.into_iter().chain(architecture_keys);
        for key in inherited_keys.filter(|key| !self.is_set(key)) {
            let default = tree.take(key).expect("the key is declared").to_json();
            comments += &format!(
                "# {key} is unset: it is that of the pretrained weights, or else {default}.\n"
            );
        }
        serialize_yaml(&tree.to_json()).expect("the complete tree was serialized") + &comments
    }

    /// The same tree as [`to_yaml`](Self::to_yaml), as indented JSON.
    pub fn to_json(&self) -> String {
        format!("{:#}", self.0.tree.to_json())
    }

    /// Reads the value or section at a dotted key, and removes it from [`list_unread_keys`](Self::list_unread_keys).
    ///
    /// Returns `None` for a key that is absent or null. Keys, struct fields and enum variants match in
    /// any letter case, and numbers and booleans may be spelled as for declared keys.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let section = format!("{}.", key.to_uppercase());
        for value in &self.0.provenance.custom_values {
            if format!("{}.", value.path.to_uppercase()).starts_with(&section) {
                value.is_read.store(true, Ordering::Relaxed);
            }
        }
        let Some(node) = self.0.tree.find(key).filter(|node| !node.is_null()) else {
            return Ok(None);
        };
        T::deserialize(node).map(Some).map_err(|error| {
            self.0
                .merged_tree
                .find_origin(key)
                .build_error(key, error.to_string())
        })
    }

    /// The keys that Baton does not declare and that [`get`](Self::get) has not read, on any clone.
    pub fn list_unread_keys(&self) -> Vec<String> {
        (self.list_unread_values().map(|value| value.path.clone())).collect()
    }

    fn list_unread_values(&self) -> impl Iterator<Item = &CustomValue> {
        let values = self.0.provenance.custom_values.iter();
        values.filter(|value| !value.is_read.load(Ordering::Relaxed))
    }

    /// Fails if a declared key is an override, a nonzero loss weight or an optimizer key without effect.
    pub fn check_declared_requests(&self) -> Result<(), Error> {
        let first_error = self.0.provenance.ignored_requests.first();
        first_error.cloned().map_or(Ok(()), Err)
    }

    /// The checks that loading omits for a config with initial weights, since those may supply the
    /// backbone's family and patch size. Call it once they have.
    pub fn check_backbone(&self) -> Result<(), Error> {
        let mut requests = self.0.provenance.backbone_requests.iter();
        if let Some((_, error)) = requests.find(|(kind, _)| *kind == self.model.backbone.kind) {
            return Err(error.clone());
        }
        let Some((vit, (key, _))) = self.vit().zip(self.find_patch_grid_violation()) else {
            return Ok(());
        };
        let message = format!(
            "expected a multiple of {0}, at least {1}, since the ViT has patches of {0} pixels",
            vit.architecture.patch_size,
            2 * vit.architecture.patch_size
        );
        Err(self.build_error(key, &message))
    }

    /// Fails if such a request is among the [`list_unread_keys`](Self::list_unread_keys). Call it once the
    /// task has read its keys.
    pub fn check_custom_requests(&self) -> Result<(), Error> {
        let first_error = (self.list_unread_values()).find_map(|value| value.request_error.clone());
        first_error.map_or(Ok(()), Err)
    }

    /// The name that the run would have without Hydra's `exp_name`, if that key sets it.
    pub fn get_replaced_run_name(&self) -> Option<&str> {
        self.0.provenance.replaced_run_name.as_deref()
    }

    /// The warnings for the start of training: a registry that was discovered, and where a config of
    /// ProHMR, HMR 2.0 or HaMeR behaves differently than upstream.
    pub fn list_warnings(&self) -> Vec<String> {
        [
            self.0.provenance.warnings.clone(),
            Vec::from_iter(
                TASKS
                    .iter()
                    .flat_map(|(_, schema)| (schema.list_warnings)(self)),
            ),
            self.datasets.list_overlap_warnings(),
        ]
        .concat()
    }

    /// Every key whose value differs from the one in `saved`.
    pub fn list_differences(&self, saved: &Config) -> Vec<Difference> {
        list_differences(&saved.0.tree, &self.0.tree)
    }

    /// The differences from `saved` that may change the model or the data. Whether a path or a custom
    /// key does is for the caller to decide. The global batch size is not among them, since a run records it.
    /// `is_task_extended` is whether a program extends a built-in task, and so may read custom keys.
    pub fn list_resume_conflicts(&self, saved: &Config, is_task_extended: bool) -> Vec<Difference> {
        // A resume may drop the discriminator and its data.
        let is_disabled_discriminator_key = |key: &str| {
            self.loss_weights.adversarial == 0.0
                && ["LOSS_WEIGHTS.ADVERSARIAL", "DATASETS.MOCAP"].contains(&key)
        };
        let mut conflicts = self.list_differences(saved);
        conflicts.retain(|difference| match difference.kind {
            DifferenceKind::Free => false,
            DifferenceKind::Custom => is_task_extended || self.model.task == Task::Custom,
            DifferenceKind::Fixed | DifferenceKind::Path => {
                !is_disabled_discriminator_key(&difference.key)
            }
        });
        conflicts
    }
}

fn resolve_settings(root: &Node) -> Result<Settings, Error> {
    // Typos are reported first, since a misspelled key explains why a required one is missing.
    (list_custom_keys(root).iter()).try_for_each(CustomKey::reject_typo)?;
    Settings::resolve(root)
}

impl Deref for Config {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.0.settings
    }
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        self.list_differences(other).is_empty()
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Config({})", self.0.tree.to_json())
    }
}
