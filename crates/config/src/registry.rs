//! The dataset registry, which maps names to entries.

use std::path::{Path, PathBuf};

use crate::custom_keys::find_closest_name;
use crate::error::Result;
use crate::field::Field;
use crate::files::ConfigSource;
use crate::map::Map;
use crate::merge::merge_trees;
use crate::node::Node;

const KEY: &str = "DATASETS.REGISTRY";
const SPLITS: [&str; 2] = ["DATASETS.TRAIN", "DATASETS.VAL"];

/// The registry's file name in ProHMR, in a released checkpoint and in the Hydra projects.
const FILE_NAMES: [&str; 3] = ["datasets.yaml", "dataset_config.yaml", "datasets_tar.yaml"];
/// The search path, relative to a config's directory. Hydra projects have `configs` next to `configs_hydra`.
const SEARCH_DIRECTORIES: [&str; 3] = ["", "../configs", "../../configs"];

/// Fills in each dataset from its entry in `DATASETS.REGISTRY`. If that is unset and a dataset has
/// only a name, upstream's registry is searched for from `directory`.
pub(crate) fn apply_registry(
    root: &mut Node,
    directory: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let registry = match root.take(KEY).filter(|node| !node.is_unset()) {
        Some(entries) if entries.as_map().is_some() => entries,
        Some(path) => read_registry(&path)?,
        None => match directory
            .map(|directory| discover_registry(root, directory))
            .transpose()?
            .flatten()
        {
            Some((registry, name)) => {
                warnings.push(format!(
                    "Datasets are looked up in {name}; set {KEY} for another file."
                ));
                registry
            }
            None => return Ok(()),
        },
    };
    let find_entry = |name: &str| registry.as_map()?.get(name);
    if let Some(mocap) = root.find_mut("DATASETS.MOCAP")
        && let Some(entry) = mocap.as_text().and_then(find_entry)
    {
        let build_error = || {
            entry
                .origin
                .build_error("DATASETS.MOCAP", "its registry entry needs a DATASET_FILE")
        };
        *mocap = entry
            .find_set("DATASET_FILE")
            .ok_or_else(build_error)?
            .clone();
    }
    for split in SPLITS {
        let entries = root.find_mut(split).and_then(Node::as_map_mut);
        for (name, entry) in entries.into_iter().flat_map(Map::iter_mut) {
            let key = format!("{split}.{name}");
            match find_entry(name) {
                Some(registered) if entry.is_null() => *entry = registered.clone(),
                Some(registered) => {
                    let local = std::mem::replace(entry, registered.clone());
                    merge_trees(entry, local, &key);
                }
                None if entry.find("TYPE").is_some() => {}
                None => {
                    let hint = find_closest_name(name, registry.entries().map(|(name, _)| name))
                        .map_or("add it there, or give it a TYPE".into(), |name| {
                            format!("did you mean `{name}`?")
                        });
                    return Err(entry.origin.build_error(
                        &key,
                        format!("not in the registry at {}; {hint}", registry.origin),
                    ));
                }
            }
        }
    }
    Ok(())
}

fn read_registry(node: &Node) -> Result<Node> {
    let path = PathBuf::read(node, KEY)?
        .ok_or_else(|| node.build_mismatch_error(KEY, "a path or a mapping of entries"))?;
    let missing = format!(
        "no file `{}`; a relative path starts from the working directory",
        path.display()
    );
    ConfigSource::from_path(path)
        .ok_or_else(|| node.origin.build_error(KEY, missing))?
        .parse()
}

/// The registry near `directory` that contains the most of the required names, and its path.
fn discover_registry(root: &Node, directory: &Path) -> Result<Option<(Node, String)>> {
    let entries = SPLITS
        .iter()
        .filter_map(|split| root.find(split))
        .flat_map(Node::entries);
    let names_without_type = entries
        .filter(|(_, entry)| entry.find("TYPE").is_none())
        .map(|(name, _)| name);
    let mocap = root
        .find("DATASETS.MOCAP")
        .and_then(Node::as_text)
        .filter(|name| !name.contains(['.', '/']));
    let required_names: Vec<_> = names_without_type.chain(mocap).collect();
    let paths = SEARCH_DIRECTORIES
        .iter()
        .flat_map(|relative| FILE_NAMES.map(|name| directory.join(relative).join(name)));
    let (mut best, mut best_count) = (None, 0);
    for source in paths.filter_map(ConfigSource::from_path) {
        if best_count == required_names.len() {
            break;
        }
        let registry = source.parse()?;
        let match_count = required_names
            .iter()
            .filter(|name| registry.as_map().is_some_and(|map| map.get(name).is_some()))
            .count();
        if match_count > best_count {
            (best, best_count) = (Some((registry, source.name())), match_count);
        }
    }
    Ok(best)
}
