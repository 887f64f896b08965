//! Finds and reads config files, and follows their `BASE` keys.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{Origin, Result};
use crate::field::Field;
use crate::merge::merge_trees;
use crate::node::Node;
use crate::parse::{self, Format};
use crate::scalar;
use crate::schema::format_alternatives;
use crate::upstream::Composer;

/// The name and text of each file of `configs/`, as `build.rs` lists them.
const PRESETS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/presets.rs"));

/// The maximum length of a chain of `BASE` files.
const MAX_BASES: usize = 16;

/// A file that exists, on disk or in the binary.
#[derive(Clone)]
pub(crate) enum ConfigSource {
    Disk(PathBuf),
    Preset(&'static str, &'static str),
}

impl ConfigSource {
    pub fn from_path(path: PathBuf) -> Option<Self> {
        // Not `is_file`, which would reject the pipe behind `--config <(...)`.
        (path.exists() && !path.is_dir()).then_some(Self::Disk(path))
    }

    pub fn from_preset(file: &Path) -> Option<Self> {
        let file = file.strip_prefix("configs").unwrap_or(file);
        PRESETS
            .iter()
            .find(|(name, _)| Path::new(name) == file)
            .map(|&(name, text)| Self::Preset(name, text))
    }

    /// Every source that `file` may denote, in order of precedence.
    fn list_candidates(file: &Path) -> impl Iterator<Item = Self> {
        let paths = [file.into(), Path::new("configs").join(file)];
        paths
            .into_iter()
            .filter_map(Self::from_path)
            .chain(Self::from_preset(file))
    }

    /// Searches for `file` at its path, then in `configs/`, then among the presets.
    pub fn find(file: &Path) -> Result<Self> {
        let build_error = || {
            Origin::new(file.to_string_lossy())
                .build_error("", format_not_found("no such config file"))
        };
        Self::list_candidates(file).next().ok_or_else(build_error)
    }

    fn find_sibling(&self, file: &Path) -> Option<Self> {
        match self {
            Self::Disk(path) => Self::from_path(path.parent()?.join(file)),
            Self::Preset(..) => Self::from_preset(file),
        }
    }

    fn is_same_file(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Disk(a), Self::Disk(b)) => {
                matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
            }
            (Self::Preset(a, _), Self::Preset(b, _)) => a == b,
            _ => false,
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Disk(path) => path.display().to_string(),
            Self::Preset(name, _) => format!("built-in {name}"),
        }
    }

    /// The directory of a file on disk.
    pub fn directory(&self) -> Option<PathBuf> {
        match self {
            Self::Disk(path) => path.parent().map(Into::into),
            Self::Preset(..) => None,
        }
    }

    pub fn read(&self) -> Result<String> {
        let path = match self {
            Self::Preset(name, text) => return parse::decode(text.as_bytes(), name),
            Self::Disk(path) => path,
        };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| {
                file.take(parse::MAX_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)
            })
            .map_err(|error| {
                Origin::new(self.name()).build_error("", format!("cannot read: {error}"))
            })?;
        parse::decode(&bytes, &self.name())
    }

    pub fn parse(&self) -> Result<Node> {
        self.parse_text(&self.read()?)
    }

    /// Parses the result of [`read`](Self::read).
    pub fn parse_text(&self, text: &str) -> Result<Node> {
        let name = self.name();
        let is_toml = name.to_lowercase().ends_with(".toml");
        parse::parse_document(
            text,
            if is_toml { Format::Toml } else { Format::Yaml },
            Origin::from_file(&name),
        )
    }
}

fn format_not_found(prefix: &str) -> String {
    let presets: Vec<_> = PRESETS.iter().map(|(name, _)| name).collect();
    format!(
        "{prefix}; expected a file's path, a file in configs/ or the built-in {}",
        format_alternatives(&presets)
    )
}

/// Merges `root` over its bases. `chain` contains the inheriting files, and ends with the source of `root`.
pub(crate) fn merge_bases(
    root: Node,
    mut chain: Vec<ConfigSource>,
    composer: &mut Composer,
) -> Result<Node> {
    let mut root = composer.compose(root, chain.last())?;
    let Some(base_node) = root.take("BASE").filter(|base_node| !base_node.is_unset()) else {
        return Ok(root);
    };
    let file = PathBuf::read(&base_node, "BASE")?
        .ok_or_else(|| base_node.build_mismatch_error("BASE", "one path"))?;
    let origin = base_node.origin;
    let current = chain.last();
    let sibling = current.and_then(|current| current.find_sibling(&file));
    // The file itself comes last, so that a local `hmr.yaml` can build on the preset of its name.
    let base = (sibling
        .into_iter()
        .chain(ConfigSource::list_candidates(&file)))
    .min_by_key(|candidate| current.is_some_and(|current| current.is_same_file(candidate)))
    .ok_or_else(|| {
        origin.build_error(
            "BASE",
            format_not_found(&format!("no file `{}`", file.display())),
        )
    })?;
    let is_cycle = chain.iter().any(|earlier| earlier.is_same_file(&base));
    chain.push(base.clone());
    if is_cycle {
        let names: Vec<_> = chain.iter().map(ConfigSource::name).collect();
        return Err(origin.build_error(
            "BASE",
            format!("files inherit in a cycle: {}", names.join(" -> ")),
        ));
    }
    if chain.len() > MAX_BASES + 1 {
        return Err(origin.build_error("BASE", format!("a chain of more than {MAX_BASES} bases")));
    }
    let mut merged = merge_bases(base.parse()?, chain, composer)?;
    remove_replaced_length(&mut merged, &root);
    merge_trees(&mut merged, root, "");
    Ok(merged)
}

/// A run length in epochs in `file` replaces a length in steps in its `base`, and vice versa.
fn remove_replaced_length(base: &mut Node, file: &Node) {
    const EPOCH_KEYS: [&str; 2] = ["TRAIN.NUM_EPOCHS", "trainer.max_epochs"];
    const STEP_KEYS: [&str; 2] = ["GENERAL.TOTAL_STEPS", "trainer.max_steps"];
    // Lightning's -1 sets no length.
    let sets_length = |key| file.find_set(key).is_some_and(|node| !node.has_text("-1"));
    let replaced_keys = if EPOCH_KEYS.into_iter().any(sets_length) {
        STEP_KEYS
    } else if STEP_KEYS.into_iter().any(sets_length) {
        EPOCH_KEYS
    } else {
        return;
    };
    for key in replaced_keys {
        base.take(key);
    }
    // The Baton key takes precedence over the Lightning key, so the base's value must not remain.
    let is_integer = |node: &Node| {
        node.as_text()
            .and_then(scalar::parse_integer::<u64>)
            .is_some()
    };
    if file.find("trainer.max_epochs").is_some_and(is_integer) {
        base.take("TRAIN.NUM_EPOCHS");
    }
}
