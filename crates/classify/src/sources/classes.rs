//! Merges the classes of the training entries into one list.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail, ensure};

/// The class names are stored in a checkpoint's config, which must stay under 16 MiB.
pub const MAX_CLASS_COUNT: usize = 50_000;
/// The maximum total size of the class names, each with the indent and the quotes of its YAML line.
const MAX_NAME_BYTES: usize = 8_000_000;
const LINE_OVERHEAD_BYTES: usize = 10;

#[derive(Default)]
pub struct DiscoveredClasses {
    /// Class directories with a label from a `CLASS_MAP`.
    pub mapped: BTreeSet<(String, usize)>,
    /// The other class directories.
    pub unmapped: BTreeSet<String>,
    /// The maximum label of the image lists, plus one.
    pub list_class_count: usize,
}

impl DiscoveredClasses {
    /// Mapped directories keep their labels, and the others follow in sorted order. The names of
    /// directories that share a label are joined by `+`. A class without a directory is named by its
    /// index.
    pub fn into_classes(mut self) -> Vec<String> {
        let mapped_count = self.mapped.iter().map(|(_, label)| label + 1).max();
        let mut directories = vec![Vec::new(); mapped_count.unwrap_or(0)];
        for (name, label) in self.mapped {
            self.unmapped.remove(&name);
            directories[label].push(name);
        }
        directories.extend(self.unmapped.into_iter().map(|name| vec![name]));
        if directories.is_empty() {
            directories.resize(self.list_class_count, Vec::new());
        }
        let format_name = |(label, names): (usize, Vec<String>)| match names.is_empty() {
            true => label.to_string(),
            false => names.join("+"),
        };
        directories
            .into_iter()
            .enumerate()
            .map(format_name)
            .collect()
    }
}

pub fn check_classes(classes: &[String], multi_label: bool) -> Result<()> {
    match classes {
        [] => bail!(
            "there are no classes: DATASETS.TRAIN is empty, and MODEL.CLASSES is unset; \
             `SYNTH: {{TYPE: Synthetic}}` needs no files"
        ),
        [only] if !multi_label => bail!(
            "the only class is {only:?}, but classification needs at least 2; \
             an ImageFolder's IMG_DIR must contain one subdirectory for each class"
        ),
        _ => {}
    }
    let bytes: usize = classes
        .iter()
        .map(|name| name.len() + LINE_OVERHEAD_BYTES)
        .sum();
    ensure!(
        classes.len() <= MAX_CLASS_COUNT && bytes <= MAX_NAME_BYTES,
        "there are {} classes, whose list takes {bytes} bytes; the limits are {MAX_CLASS_COUNT} and {MAX_NAME_BYTES}",
        classes.len()
    );
    let mut seen = HashSet::new();
    match classes.iter().find(|name| !seen.insert(*name)) {
        Some(name) => {
            bail!("two classes have the name {name:?}; see MODEL.CLASSES and each CLASS_MAP")
        }
        None => Ok(()),
    }
}
