//! Whether a config and its data describe the model that a checkpoint holds.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use baton_config::{Config, Difference, DifferenceKind, Split};

/// The digest of each input whose content is known, by config key.
pub type Digests = BTreeMap<String, String>;

/// A difference from a checkpoint that would change a result.
pub struct Conflict {
    /// Its name in `GENERAL.ACCEPT_CHANGES`, if it can be accepted.
    name: Option<String>,
    message: String,
}

impl Conflict {
    pub fn acceptable(name: impl Into<String>, message: String) -> Self {
        Self {
            name: Some(name.into()),
            message,
        }
    }

    pub fn fatal(message: String) -> Self {
        Self {
            name: None,
            message,
        }
    }

    /// Whether it concerns `section`, or a key in it.
    pub fn is_in(&self, section: &str) -> bool {
        self.name
            .as_ref()
            .is_some_and(|name| is_in_section(name, section))
    }
}

fn is_in_section(key: &str, section: &str) -> bool {
    format!("{key}.")
        .to_uppercase()
        .starts_with(&format!("{section}.").to_uppercase())
}

/// Whether the path of `difference` may change, because it refers to the same file or `digests` decide.
fn is_path_verified(difference: &Difference, config: &Config, digests: [&Digests; 2]) -> bool {
    let is_known = |key: &str| digests.iter().all(|digests| digests.contains_key(key));
    let key = &difference.key;
    let mut affected_datasets = (config.datasets.train.iter())
        .filter(|entry| entry.is_used(Split::Train))
        .map(|entry| format!("DATASETS.TRAIN.{}", entry.name))
        .filter(|dataset| !key.starts_with("DATASETS.TRAIN.") || is_in_section(key, dataset));
    let has_separate_digest =
        ["DATASETS.MOCAP", "DATASETS.CONFIG.OCCLUDERS"].contains(&key.as_str());
    let has_digests = match key.starts_with("DATASETS.") && !has_separate_digest {
        true => affected_datasets.all(|dataset| is_known(&dataset)),
        false => is_known(key),
    };
    let [saved, current] =
        [&difference.saved, &difference.current].map(|path| Path::new(path).canonicalize().ok());
    has_digests || (saved.is_some() && saved == current)
}

/// The keys of `config` that conflict with `saved`, except for `free_keys` and the keys in those
/// sections. `digests` are those of the two configs. See [`Task::is_extended`](crate::Task::is_extended).
pub fn list_config_conflicts(
    config: &Config,
    saved: &Config,
    digests: [&Digests; 2],
    free_keys: &[String],
    is_task_extended: bool,
) -> Vec<Conflict> {
    let is_conflict = |difference: &Difference| match difference.kind {
        _ if free_keys
            .iter()
            .any(|free| is_in_section(&difference.key, free)) =>
        {
            false
        }
        DifferenceKind::Path => !is_path_verified(difference, config, digests),
        // A checkpoint without class names contradicts none.
        _ => difference.key != "MODEL.CLASSES" || !saved.model.classes.is_empty(),
    };
    config
        .list_resume_conflicts(saved, is_task_extended)
        .into_iter()
        .filter(is_conflict)
        .map(|difference| {
            let is_structural = difference.kind == DifferenceKind::Fixed
                && !difference.key.starts_with("DATASETS.");
            Conflict {
                message: difference.to_string(),
                name: (!is_structural).then_some(difference.key),
            }
        })
        .collect()
}

/// The inputs whose content is not what it was.
pub fn list_digest_conflicts(digests: &Digests, saved_digests: &Digests) -> Vec<Conflict> {
    (digests.iter())
        .filter(|&(key, digest)| saved_digests.get(key).is_some_and(|saved| saved != digest))
        .map(|(key, _)| Conflict::acceptable(key, format!("{key}: the content has changed")))
        .collect()
}

/// Fails unless `accepted_names` cover all `conflicts` with `checkpoint`. The error ends with `advice`.
pub fn check_conflicts(
    conflicts: &[Conflict],
    accepted_names: &[String],
    checkpoint: &Path,
    advice: &str,
) -> Result<()> {
    let remaining: Vec<_> = (conflicts.iter())
        .filter(|conflict| !accepted_names.iter().any(|name| conflict.is_in(name)))
        .collect();
    let messages: String = remaining
        .iter()
        .map(|conflict| format!("\n  {}", conflict.message))
        .collect();
    let names: Option<Vec<_>> = conflicts
        .iter()
        .map(|conflict| conflict.name.as_deref())
        .collect();
    let acceptance = names.map_or(String::new(), |mut names| {
        names.sort_unstable();
        names.dedup();
        format!(
            ". If the change is intended, add 'GENERAL.ACCEPT_CHANGES=[{}]'",
            names.join(",")
        )
    });
    ensure!(
        remaining.is_empty(),
        "{} was trained with another config, another model or other data:{messages}\n{advice}{acceptance}",
        checkpoint.display()
    );
    Ok(())
}
