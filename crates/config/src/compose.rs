//! Merges a file, the files that it names and the overrides into one tree with Baton's key names.

use std::collections::HashSet;
use std::path::PathBuf;

use crate::error::{Error, Origin, Result};
use crate::files::{ConfigSource, merge_bases};
use crate::keys::{Split, reconcile_devices};
use crate::merge::{apply_override, parse_overrides};
use crate::node::{Node, Value};
use crate::registry::apply_registry;
use crate::tasks::{TASKS, record_summed_batch_size};
use crate::upstream::{
    Composer, apply_exp_name, apply_num_nodes, camerahmr, interpolate, reject_unsupported_model,
    reject_unsupported_name, resolve_aliases, translate_optimizer_aliases, translate_trainer_keys,
};

/// A file merged with its bases, its `defaults` lists and the overrides. References are unresolved.
#[derive(Clone)]
pub(crate) struct MergedTree {
    root: Node,
    /// The name of the file.
    pub source: String,
    /// Where a dataset registry is searched from.
    directory: Option<PathBuf>,
    default_run_name: String,
}

/// The warnings and deferred errors from loading.
#[derive(Default)]
pub(crate) struct Diagnostics {
    pub warnings: Vec<String>,
    /// An error for each request that has no effect.
    pub ignored_requests: Vec<Error>,
}

/// The result of [`MergedTree::compose`].
pub(crate) struct ComposedTree {
    /// The input of `Settings::resolve`.
    pub root: Node,
    /// `root` before Baton removed the keys of unused heads and added defaults and registry entries.
    pub requested: Node,
    /// The upper-case paths of the keys that other keys refer to.
    pub referenced_paths: HashSet<String>,
    /// The name that the run would have without Hydra's `exp_name`, if that key sets it.
    pub replaced_run_name: Option<String>,
    pub diagnostics: Diagnostics,
}

impl MergedTree {
    /// Merges `root`, which was read from `source`, with the files that it names and with `overrides`.
    pub fn new(
        root: Node,
        source: Option<ConfigSource>,
        overrides: &[String],
        default_run_name: &str,
    ) -> Result<Self> {
        let source_name = root.origin.source().to_owned();
        let directory = source.as_ref().and_then(ConfigSource::directory);
        let overrides = parse_overrides(overrides)?;
        let mut composer = Composer::new(&overrides);
        let mut root = merge_bases(root, Vec::from_iter(source), &mut composer)?;
        // An override of `exp_name` renames the run, and leaves the model as it is.
        reject_unsupported_name(&root)?;
        let is_camerahmr = camerahmr::convert_files(&mut root)?;
        record_summed_batch_size(&mut root);
        for argument in overrides
            .iter()
            .filter(|argument| !composer.has_used(argument))
        {
            apply_override(&mut root, argument)?;
        }
        if is_camerahmr {
            camerahmr::translate_keys(&mut root)?;
        }
        // An unsupported model causes every other error, so it is reported first.
        reject_unsupported_model(&root)?;
        composer.missing_file_error.map_or(Ok(()), Err)?;
        Ok(Self {
            root,
            source: source_name,
            directory,
            default_run_name: default_run_name.into(),
        })
    }

    /// Removes the keys that only splits other than `used_splits` need.
    pub fn retain_splits(&mut self, used_splits: &[Split]) {
        let mut unused_keys = Vec::new();
        if !used_splits.contains(&Split::Train) {
            unused_keys.extend(["TRAIN", "MOCAP", "POSE_HISTOGRAM"]);
        }
        if !used_splits.contains(&Split::Val) {
            unused_keys.push("VAL");
        }
        if used_splits.is_empty() {
            unused_keys.extend(["REGISTRY", "PACKS"]);
        }
        for key in unused_keys {
            self.root.take(&format!("DATASETS.{key}"));
        }
    }

    /// Resolves references, translates upstream's keys and merges the dataset registry in.
    pub fn compose(self) -> Result<ComposedTree> {
        let (mut root, mut diagnostics) = (self.root, Diagnostics::default());
        let has_run_name = (root.find("GENERAL.RUN_NAME")).is_some_and(|name| !name.is_null());
        let default_origin = Origin::from_file(&self.source).into_generated();
        if !has_run_name && let Ok(slot) = root.find_or_insert("GENERAL.RUN_NAME", &default_origin)
        {
            *slot = Value::Literal(self.default_run_name.clone()).into_node(&default_origin);
        }
        let mut referenced_paths = interpolate(&mut root)?;
        resolve_aliases(&mut root);
        let is_renamed = apply_exp_name(&mut root, has_run_name, &mut diagnostics);
        referenced_paths.insert("EXP_NAME".into());
        translate_trainer_keys(&mut root, &mut diagnostics);
        translate_optimizer_aliases(&mut root, &mut diagnostics);
        reconcile_devices(&mut root)?;
        apply_num_nodes(&mut root, &mut diagnostics);
        if (root.find("trainer").and_then(Node::as_map))
            .is_some_and(|map| map.iter().next().is_none())
        {
            root.take("trainer");
        }
        apply_epoch_override(&mut root);
        let requested = root.clone();
        for (_, schema) in TASKS {
            (schema.apply_defaults)(&mut root);
        }
        let directory = self.directory.as_deref();
        apply_registry(&mut root, directory, &mut diagnostics.warnings)?;
        Ok(ComposedTree {
            root,
            requested,
            referenced_paths,
            replaced_run_name: (is_renamed && !has_run_name).then_some(self.default_run_name),
            diagnostics,
        })
    }
}

/// An override of `TRAIN.NUM_EPOCHS` replaces a file's `GENERAL.TOTAL_STEPS`.
fn apply_epoch_override(root: &mut Node) {
    let is_override = |key| {
        root.find_set(key)
            .is_some_and(|node| node.origin.is_override())
    };
    if is_override("TRAIN.NUM_EPOCHS") && !is_override("GENERAL.TOTAL_STEPS") {
        root.take("GENERAL.TOTAL_STEPS");
    }
}
