//! Matches the tensor names of a weight file to the model's parameter names.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::{BACKBONE_PREFIX, LoadScope};
use crate::files::TensorFile;

/// The name components that `DistributedDataParallel` and `torch.compile` insert.
const WRAPPER_NAMES: [&str; 2] = ["module", "_orig_mod"];
/// The names of a classifier's last layer in timm, torchvision and `transformers`.
const CLASSIFIER_NAMES: [&str; 5] = ["fc", "head", "head.fc", "classifier", "classifier.1"];

/// A weight file that is being loaded. A *stored* name is a key of the file; a *normalized* name is
/// that key without wrapper modules.
pub struct SourceFile<'a> {
    /// The tensors, by stored name.
    pub tensors: &'a TensorFile<'a>,
    /// Which parameters are being loaded.
    pub scope: LoadScope,
    /// False if the backbone's tensors are at the top level, as in timm's files.
    pub has_backbone_prefix: bool,
    stored_names: BTreeMap<String, &'a str>,
    normalized_names: BTreeMap<&'a str, String>,
}

impl<'a> SourceFile<'a> {
    pub(super) fn new(tensors: &'a TensorFile<'a>, scope: LoadScope) -> Result<Self> {
        let (mut stored_names, mut normalized_names) = (BTreeMap::new(), BTreeMap::new());
        for stored_name in tensors.names() {
            let components: Vec<_> = (stored_name.split('.'))
                .filter(|component| !WRAPPER_NAMES.contains(component))
                // A Lightning module often keeps its network as `self.model`.
                .skip_while(|&component| component == "model")
                .collect();
            let name = components.join(".");
            if let Some(other_name) = stored_names.insert(name.clone(), stored_name) {
                bail!(
                    "tensors {other_name} and {stored_name} both map to {name}; save a single network"
                );
            }
            normalized_names.insert(stored_name, name);
        }
        Ok(Self {
            tensors,
            scope,
            has_backbone_prefix: (stored_names.keys())
                .any(|name| name.starts_with(BACKBONE_PREFIX)),
            stored_names,
            normalized_names,
        })
    }

    pub(super) fn get_normalized_name(&self, stored_name: &str) -> &str {
        &self.normalized_names[stored_name]
    }

    /// The stored name of the tensor for `parameter_name`. It matches with or without the backbone's
    /// prefix, and a classifier layer matches any of its conventional names.
    pub fn find_tensor(&self, parameter_name: &str) -> Option<&'a str> {
        let get_stored_name = |name: &str| self.stored_names.get(name).copied();
        let unprefixed_name =
            (parameter_name.strip_prefix(BACKBONE_PREFIX)).unwrap_or(parameter_name);
        let find_classifier = || {
            let (layer, suffix) = unprefixed_name.rsplit_once('.')?;
            (CLASSIFIER_NAMES.iter())
                .filter(|_| CLASSIFIER_NAMES.contains(&layer))
                .flat_map(|layer| {
                    ["", BACKBONE_PREFIX].map(|prefix| format!("{prefix}{layer}.{suffix}"))
                })
                .find_map(|name| get_stored_name(&name))
        };
        let name = match self.has_backbone_prefix {
            true => parameter_name,
            false => unprefixed_name,
        };
        get_stored_name(name).or_else(find_classifier)
    }
}
