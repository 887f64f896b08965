//! The model's classes, and the datasets that are labeled with them.

mod classes;
mod image_folder;
mod image_list;
mod shapes;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Config, DatasetEntry, DatasetKind, Size, Split};
use baton_data::random::Rng;
use baton_data::{Image, Source, read_packed_classes};

use classes::DiscoveredClasses;
use image_folder::ImageFolder;
use image_list::ImageList;
use shapes::SyntheticShapes;

/// An image's classes, in ascending order.
pub type Label = Vec<u32>;

pub struct SourceFactory {
    pub classes: Arc<[String]>,
    /// The training lists that were read to count the classes, by entry, so that none is read twice.
    lists: Mutex<HashMap<String, ImageList>>,
}

impl SourceFactory {
    /// The classes are `MODEL.CLASSES`, else the packs', else those of the training data.
    pub fn new(config: &Config) -> Result<Self> {
        let mut lists = HashMap::new();
        let classes = if !config.model.classes.is_empty() {
            config.model.classes.clone()
        } else if let Some(classes) = read_packed_classes(config)? {
            classes
        } else {
            let mut discovered = DiscoveredClasses::default();
            for entry in config.datasets.list_used(Split::Train) {
                discover_classes(entry, &mut discovered, &mut lists)
                    .with_context(|| format!("DATASETS.TRAIN.{}", entry.name))?;
            }
            discovered.into_classes()
        };
        classes::check_classes(&classes, config.classify.multi_label)
            .with_context(|| config.source().to_owned())?;
        Ok(Self {
            classes: classes.into(),
            lists: lists.into(),
        })
    }

    pub fn open(
        &self,
        config: &Config,
        split: Split,
        entry: &DatasetEntry,
    ) -> Result<Box<dyn Source<Label>>> {
        ensure!(
            entry.class_map.is_none() || entry.kind == DatasetKind::ImageFolder,
            "CLASS_MAP maps directories to labels, and takes effect only with TYPE ImageFolder"
        );
        let source: Box<dyn Source<Label>> = match entry.kind {
            DatasetKind::ImageFolder => Box::new(ImageFolder::open(entry, split, &self.classes)?),
            DatasetKind::ImageList => {
                let cached_list = (split == Split::Train)
                    .then(|| self.lists.lock().ok()?.remove(&entry.name))
                    .flatten();
                let list = cached_list.map_or_else(|| ImageList::read(entry), Ok)?;
                list.check_labels(self.classes.len(), config.classify.multi_label)?;
                Box::new(list)
            }
            DatasetKind::Synthetic => {
                Box::new(SyntheticShapes::new(config, split, entry, &self.classes))
            }
            kind => return reject_dataset_kind(kind),
        };
        Ok(match entry.num_samples.filter(|&len| len < source.len()) {
            Some(len) => Box::new(StratifiedSubset { source, len }),
            None => source,
        })
    }
}

/// Adds the classes of a training entry to `discovered`.
fn discover_classes(
    entry: &DatasetEntry,
    discovered: &mut DiscoveredClasses,
    lists: &mut HashMap<String, ImageList>,
) -> Result<()> {
    match (entry.kind, &entry.class_map) {
        (DatasetKind::ImageFolder, Some(map)) => discovered.mapped.extend(map.0.clone()),
        (DatasetKind::ImageFolder, None) => discovered
            .unmapped
            .extend(image_folder::list_class_directories(get_image_directory(entry)?)?.into_keys()),
        (DatasetKind::ImageList, _) => {
            let list = ImageList::read(entry)?;
            discovered.list_class_count = discovered.list_class_count.max(list.class_count());
            lists.insert(entry.name.clone(), list);
        }
        (DatasetKind::Synthetic, _) => discovered
            .unmapped
            .extend(shapes::list_shape_names().map(Into::into)),
        (kind, _) => return reject_dataset_kind(kind),
    }
    Ok(())
}

fn reject_dataset_kind<T>(kind: DatasetKind) -> Result<T> {
    bail!(
        "TYPE {kind} has no image-level class labels; expected ImageFolder, ImageList or Synthetic"
    )
}

fn get_image_directory(entry: &DatasetEntry) -> Result<&Path> {
    let directory = entry.img_dir.as_deref().context("IMG_DIR is not set")?;
    ensure!(
        directory.is_dir(),
        "IMG_DIR {directory:?} is not a directory"
    );
    Ok(directory)
}

/// `len` samples distributed over a source, since an `ImageFolder` and most lists are sorted by class.
struct StratifiedSubset {
    source: Box<dyn Source<Label>>,
    len: usize,
}

impl StratifiedSubset {
    /// A random index from each of `len` equal strata. A fixed stride could alias with a periodic class
    /// order.
    fn get_source_index(&self, index: usize) -> usize {
        let [start, end] = [index, index + 1].map(|index| index * self.source.len() / self.len);
        start + Rng::new(0, "spread", index as u64, 0).below(end - start)
    }
}

impl Source<Label> for StratifiedSubset {
    fn len(&self) -> usize {
        self.len
    }

    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, Label)> {
        self.source.load(self.get_source_index(index), size)
    }

    fn describe(&self, index: usize) -> String {
        self.source.describe(self.get_source_index(index))
    }

    fn compute_digest(&self) -> Option<String> {
        self.source.compute_digest()
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        self.source.list_label_paths()
    }
}
