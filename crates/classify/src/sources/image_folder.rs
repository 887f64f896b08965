//! `ImageFolder`: a directory of images for each class.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::{ClassMap, DatasetEntry, Size, Split};
use baton_data::walk::{
    IMAGE_EXTENSIONS, has_image_extension, list_directories, list_names, walk_files,
};
use baton_data::{Digester, Image, Names, Source, escape_name};
use log::warn;

use super::{Label, get_image_directory};

/// The subdirectories of `root` by class name. There is at least one.
pub fn list_class_directories(root: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let (directories, files): (Vec<_>, Vec<_>) =
        (list_names(root)?.into_iter()).partition(|name| root.join(name).is_dir());
    ensure!(
        !directories.is_empty(),
        "IMG_DIR {root:?} contains {} files and no directory; expected a directory of images for each class",
        files.len()
    );
    Ok(directories
        .iter()
        .map(|name| (escape_name(name), root.join(name)))
        .collect())
}

/// The label of each class directory of `root` that is used.
fn assign_directory_labels(
    root: &Path,
    names: Vec<String>,
    map: Option<&ClassMap>,
    split: Split,
    classes: &[String],
) -> Result<Vec<(String, usize)>> {
    let class_count = classes.len();
    let class_indices: HashMap<_, _> = classes.iter().zip(0..).collect();
    let Some(ClassMap(map)) = map else {
        let assign_label = |name: String| match class_indices.get(&name) {
            Some(&label) => Ok((name, label)),
            None => bail!(
                "the directory {name:?} of {root:?} is none of the model's {class_count} classes, the first of which are {:?}; \
                 a CLASS_MAP can assign it a label or exclude it",
                &classes[..class_count.min(5)]
            ),
        };
        return names.into_iter().map(assign_label).collect();
    };
    let mut labels = Vec::new();
    for (name, label) in map {
        ensure!(
            *label < class_count,
            "CLASS_MAP gives {name:?} the label {label}, but the model has {class_count} classes"
        );
        if let Some(other) = class_indices.get(name).filter(|&other| other != label) {
            bail!(
                "CLASS_MAP gives {name:?} the label {label}, but that is the name of the model's class {other}"
            );
        }
        match names.binary_search(name) {
            Ok(_) => labels.push((name.clone(), *label)),
            Err(_) => ensure!(
                split == Split::Val,
                "CLASS_MAP names {name:?}, which is not among the subdirectories of {root:?}, the first of which are {:?}",
                &names[..names.len().min(5)]
            ),
        }
    }
    labels.sort_unstable();
    Ok(labels)
}

/// Files that are skipped because they have no image extension.
#[derive(Default)]
struct SkippedFiles {
    count: usize,
    first_path: Option<PathBuf>,
}

impl std::fmt::Display for SkippedFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Some(first_path) = &self.first_path else {
            return f.write_str("no other file");
        };
        let (count, extensions) = (self.count, IMAGE_EXTENSIONS.join(", "));
        write!(
            f,
            "{count} file(s) with another extension, such as {first_path:?}; images end in {extensions}"
        )
    }
}

pub struct ImageFolder {
    root: PathBuf,
    /// Each file's path, relative to `root`.
    names: Names,
    labels: Vec<u32>,
}

impl ImageFolder {
    pub fn open(entry: &DatasetEntry, split: Split, classes: &[String]) -> Result<Self> {
        let root = get_image_directory(entry)?;
        let (mut names, mut labels) = (Names::default(), Vec::new());
        let directories = list_class_directories(root)?;
        let class_names = directories.keys().cloned().collect();
        let mut skipped = SkippedFiles::default();
        for (name, label) in
            assign_directory_labels(root, class_names, entry.class_map.as_ref(), split, classes)?
        {
            let (directory, mut class_skipped) = (&directories[&name], SkippedFiles::default());
            let start = labels.len();
            for path in
                walk_files(directory).with_context(|| format!("cannot list {directory:?}"))?
            {
                let path = path?;
                if !has_image_extension(&path) {
                    class_skipped.count += 1;
                    class_skipped.first_path.get_or_insert(path);
                    continue;
                }
                names.push_path(path.strip_prefix(root)?);
                labels.push(label as u32);
            }
            ensure!(
                labels.len() > start || split == Split::Val,
                "the class directory {directory:?} contains no image and {class_skipped}"
            );
            skipped.count += class_skipped.count;
            skipped.first_path = skipped.first_path.or(class_skipped.first_path);
        }
        ensure!(
            !labels.is_empty(),
            "the class directories of {root:?} contain no image and {skipped}"
        );
        if skipped.count > 0 {
            warn!("DATASETS.{split}.{} skips {skipped}", entry.name);
        }
        Ok(Self {
            root: root.into(),
            names,
            labels,
        })
    }

    fn get_image_path(&self, index: usize) -> PathBuf {
        self.root.join(self.names.get_path(index))
    }
}

impl Source<Label> for ImageFolder {
    fn len(&self) -> usize {
        self.labels.len()
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, Label)> {
        Ok((
            Image::open(&self.get_image_path(index))?,
            vec![self.labels[index]],
        ))
    }

    fn describe(&self, index: usize) -> String {
        format!("{:?}", self.get_image_path(index))
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("image folder");
        self.names.add_to_digest(&mut digester);
        Some(digester.add_slice(&self.labels).finish())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        list_directories(&self.root)
    }
}
