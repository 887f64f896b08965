//! Keys that Baton does not declare: rejects typos, and preserves the user's custom keys.

use serde_json::Value as Json;

use crate::error::Result;
use crate::keys::ROOT_KEYS;
use crate::node::{Node, join_key};
use crate::scalar;
use crate::schema::{KeyShape, KeySpec, find_key, format_alternatives};
use crate::upstream::is_ignored_key;

/// Other frameworks' names for Baton's keys, in the form that [`normalize_name`] returns.
const SYNONYMS: &[(&str, &str)] = &[
    ("LEARNINGRATE", "LR"),
    ("BASELR", "LR"),
    ("EPOCHS", "NUM_EPOCHS"),
    ("MAXEPOCHS", "NUM_EPOCHS"),
    ("MAXSTEPS", "TOTAL_STEPS"),
    ("NUMSTEPS", "TOTAL_STEPS"),
    ("WORKERS", "NUM_WORKERS"),
    ("GPUS", "NUM_GPUS"),
    ("IMGSIZE", "IMAGE_SIZE"),
    ("IMGRES", "IMAGE_SIZE"),
    ("IMAGEDIR", "IMG_DIR"),
    ("PRETRAINED", "PRETRAINED_WEIGHTS"),
    ("GRADCLIP", "GRAD_CLIP_VAL"),
    ("VALIDATION", "VAL"),
];

/// A key that Baton does not declare, in a section that it does.
pub(crate) struct CustomKey<'a> {
    /// The names of the sections above it, spelled as in the resolved config.
    parents: Vec<&'a str>,
    name: &'a str,
    node: &'a Node,
    siblings: &'a [KeySpec],
}

/// Every undeclared key of a merged tree, in file order.
pub(crate) fn list_custom_keys(root: &Node) -> Vec<CustomKey<'_>> {
    fn collect_keys<'a>(
        section: &'a Node,
        siblings: &'a [KeySpec],
        parents: &[&'a str],
        custom_keys: &mut Vec<CustomKey<'a>>,
    ) {
        for (name, node) in section.entries() {
            let Some(key) = find_key(siblings, name) else {
                custom_keys.push(CustomKey {
                    parents: parents.to_vec(),
                    name,
                    node,
                    siblings,
                });
                continue;
            };
            match &key.shape {
                KeyShape::Leaf => {}
                KeyShape::Section(keys) => {
                    collect_keys(node, keys, &[parents, &[&key.name]].concat(), custom_keys)
                }
                KeyShape::Named(keys) => {
                    for (name, entry) in node.entries() {
                        collect_keys(
                            entry,
                            keys,
                            &[parents, &[&key.name, name]].concat(),
                            custom_keys,
                        );
                    }
                }
            }
        }
    }
    let mut custom_keys = Vec::new();
    collect_keys(root, &ROOT_KEYS, &[], &mut custom_keys);
    custom_keys
}

impl CustomKey<'_> {
    fn path(&self) -> String {
        join_key(&self.parents.join("."), self.name)
    }

    /// The values at or below this key, with their dotted paths.
    pub fn list_values(&self) -> impl Iterator<Item = (String, &Node)> {
        let leaves = self.node.list_leaves().into_iter();
        leaves.map(|(names, node)| {
            (
                names
                    .into_iter()
                    .fold(self.path(), |path, name| join_key(&path, name)),
                node,
            )
        })
    }

    /// Adds this key to the resolved tree.
    pub fn copy_into(&self, resolved: &mut Json) {
        let section = self
            .parents
            .iter()
            .try_fold(resolved, |json, name| json.get_mut(name));
        if let Some(Json::Object(section)) = section {
            section.insert(self.name.into(), self.node.to_json());
        }
    }

    /// Fails if this looks like a declared key that is misspelled or misplaced.
    pub fn reject_typo(&self) -> Result<()> {
        if !self.node.origin.is_user_input() {
            return Ok(());
        }
        if let Some(message) = self.describe_split_value() {
            return Err(self.node.origin.build_error(&self.path(), message));
        }
        // Adam's betas are not a misplaced loss weight, and are reported as an unread optimizer key.
        let suggestions = if self.is_upstream() || self.path().eq_ignore_ascii_case("TRAIN.BETAS") {
            Vec::new()
        } else {
            self.list_suggestions()
        };
        if suggestions.is_empty() {
            return Ok(());
        }
        let advice = if self.name.contains('.') {
            "In a file, each part of a dotted key is nested in the one before"
        } else {
            "A custom key needs a less similar name, or a separate section"
        };
        let message = format!(
            "unknown key; did you mean {}? {advice}",
            format_alternatives(&suggestions)
        );
        Err(self.node.origin.build_error(&self.path(), message))
    }

    /// Inside braces, YAML parses `LR:1` and the `001` of `LR: 0,001` as keys without a value.
    fn describe_split_value(&self) -> Option<&'static str> {
        let unspaced_pair = self.name.split_once([':', '=']);
        if !self.node.is_null() {
            None
        } else if scalar::parse_float(self.name).is_some() {
            Some("a comma ends a value; write numbers as 0.5 and 12_000")
        } else {
            let message = "expected a colon and a space between a key and its value";
            unspaced_pair
                .and_then(|(name, _)| find_key(self.siblings, name.trim()))
                .map(|_| message)
        }
    }

    /// Whether this is one of the upstream projects' keys that resemble a declared key.
    fn is_upstream(&self) -> bool {
        let path = self.path();
        let is_extras = path == "extras" && self.node.as_map().is_some();
        is_ignored_key(&path, self.node)
            || is_extras && !self.siblings.iter().any(|key| self.contains_keys_of(key))
    }

    fn contains_keys_of(&self, section: &KeySpec) -> bool {
        self.node
            .entries()
            .any(|(name, _)| find_key(section.children(), name).is_some())
    }

    /// The paths of the declared keys that this one may be a typo of.
    fn list_suggestions(&self) -> Vec<String> {
        let input = normalize_name(self.name.rsplit('.').next().unwrap_or(self.name));
        let synonym = SYNONYMS.iter().find(|(other, _)| *other == input);
        let input = synonym.map_or(input, |(_, name)| normalize_name(name));

        // `TRAINING` and `LOSS` are too far from any name, but their keys identify them.
        let prefix_match = self.siblings.iter().find(|key| {
            let name = normalize_name(&key.name);
            input.len() >= 3
                && (name.starts_with(&input) || input.starts_with(&name))
                && self.contains_keys_of(key)
        });
        let misspelled =
            find_closest_name(&input, self.siblings.iter().map(|key| key.name.as_str()));
        if let Some(name) = misspelled.or(prefix_match.map(|key| key.name.as_str())) {
            return vec![join_key(&self.parents.join("."), name)];
        }

        // Short names are too ambiguous to allow for both a misspelling and a wrong section.
        let max_distance = usize::from(input.len() >= 8);
        let mut other_paths = Vec::new();
        visit_keys(&ROOT_KEYS, "", &mut |path, key| {
            if compute_distance(max_distance, &input, &normalize_name(&key.name)).is_some() {
                other_paths.push(path.into());
            }
        });
        other_paths
    }
}

fn visit_keys(keys: &[KeySpec], parent: &str, visitor: &mut impl FnMut(&str, &KeySpec)) {
    for key in keys {
        let path = join_key(parent, &key.name);
        visitor(&path, key);
        match &key.shape {
            KeyShape::Leaf => {}
            // Their keys have common names, such as `DIM`, which custom keys are likely to have too.
            KeyShape::Section(_) if key.is_optional() => {}
            KeyShape::Section(keys) => visit_keys(keys, &path, visitor),
            KeyShape::Named(keys) => visit_keys(keys, &join_key(&path, "<name>"), visitor),
        }
    }
}

/// `name` in upper case, without separators or the invisible characters of pasted text.
fn normalize_name(name: &str) -> String {
    name.to_uppercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

/// The edit distance between two names, if it is at most `max_distance`.
fn compute_distance(max_distance: usize, a: &str, b: &str) -> Option<usize> {
    (a.len().abs_diff(b.len()) <= max_distance)
        .then(|| strsim::osa_distance(a, b))
        .filter(|&distance| distance <= max_distance)
}

/// The name that `input` is most likely a misspelling of. Longer names allow a larger edit distance.
pub(crate) fn find_closest_name<'a>(
    input: &str,
    names: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let input = normalize_name(input);
    let candidates = names.filter_map(|name| {
        let candidate = normalize_name(name);
        let max_distance = match input.len().max(candidate.len()) {
            3..8 => 1,
            8..200 => 2,
            _ => 0,
        };
        Some((compute_distance(max_distance, &input, &candidate)?, name))
    });
    candidates
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, name)| name)
}
