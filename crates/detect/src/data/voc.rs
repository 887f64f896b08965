//! Pascal VOC's directory layout: an XML file for each image, and lists of names.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::iter::successors;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::DatasetEntry;
use baton_data::walk::{list_directories, list_names, walk_files};
use baton_data::{escape_name, text};
use image::ImageFormat;
use rayon::prelude::*;

use super::{Annotations, voc_xml};
use crate::Object;

/// The paths of the files under a directory, by the path without its extension. Both are relative.
type FilesByStem = BTreeMap<String, Vec<PathBuf>>;

fn list_files(directory: &Path, has_extension: impl Fn(&OsStr) -> bool) -> Result<FilesByStem> {
    let mut files = FilesByStem::new();
    for path in walk_files(directory).with_context(|| format!("cannot list {directory:?}"))? {
        let path = path?;
        let path = path.strip_prefix(directory)?;
        if path.extension().is_some_and(&has_extension) {
            let stem = escape_name(path.with_extension(""));
            files.entry(stem).or_default().push(path.into());
        }
    }
    Ok(files)
}

fn is_xml(extension: &OsStr) -> bool {
    extension.eq_ignore_ascii_case("xml")
}

/// Whether `directory` itself contains XML files, as in the exports of Roboflow and labelImg.
fn has_xml_files(directory: &Path) -> bool {
    let is_xml_file = |name: &OsString| Path::new(name).extension().is_some_and(is_xml);
    list_names(directory).is_ok_and(|names| names.iter().any(is_xml_file))
}

/// The subdirectory `name`, matched case-insensitively.
fn find_subdirectory(directory: &Path, name: &str) -> Option<PathBuf> {
    let matched = list_names(directory)
        .ok()?
        .into_iter()
        .find(|entry| entry.eq_ignore_ascii_case(name))?;
    Some(directory.join(matched))
}

/// The names in an `ImageSets` list. A line may also contain a directory, an extension, or the flag of VOC's lists for one class.
fn read_image_set<'a>(
    list: &Path,
    labels: &'a FilesByStem,
    directory: &Path,
) -> Result<Vec<&'a String>> {
    let text = text::read(list)?;
    let lines = (1..)
        .zip(text.lines().map(str::trim))
        .filter(|line| !line.1.is_empty());
    ensure!(!text.trim().is_empty(), "{list:?} lists no image");
    let resolve_line = |(line_number, line): (usize, &str)| {
        let path = line.replace('\\', "/");
        let path_without_flag = match path.rsplit_once(char::is_whitespace) {
            Some((path, "1" | "0" | "-1")) => path.trim_end(),
            _ => &path,
        };
        // CVAT quotes a name that has a space.
        let path_without_flag = path_without_flag.trim_matches('"');
        let stem = path_without_flag
            .rsplit_once('.')
            .map_or(path_without_flag, |parts| parts.0);
        // Leading directories are removed one by one.
        let matched = [&path, path_without_flag, stem]
            .into_iter()
            .find_map(|path| {
                let mut suffixes = successors(Some(path), |path| Some(path.split_once('/')?.1));
                suffixes.find_map(|name| labels.get_key_value(name))
            });
        let (name, _) = matched.with_context(|| {
            format!(
                "{}:{line_number}: {directory:?} has no XML file for {line:?}",
                list.display()
            )
        })?;
        Ok(name)
    };
    lines.map(resolve_line).collect()
}

/// The annotation directory and its XML files. Without `ANNOTATION_DIR`, it is the first of
/// `root/Annotations`, `root` and `root/../Annotations` that contains any.
fn find_annotations(entry: &DatasetEntry, root: &Path) -> Result<(PathBuf, FilesByStem)> {
    if let Some(directory) = &entry.annotation_dir {
        let files = list_files(directory, is_xml)?;
        ensure!(
            !files.is_empty(),
            "ANNOTATION_DIR {directory:?} contains no XML file"
        );
        return Ok((directory.clone(), files));
    }
    let candidates = [
        find_subdirectory(root, "Annotations"),
        has_xml_files(root).then(|| root.into()),
        (std::path::absolute(root)?.parent())
            .and_then(|parent| find_subdirectory(parent, "Annotations")),
    ];
    for directory in candidates.into_iter().flatten() {
        let files = list_files(&directory, is_xml)?;
        if !files.is_empty() {
            return Ok((directory, files));
        }
    }
    bail!(
        "found no XML file in {root:?}, or in an `Annotations` directory in or beside it; set ANNOTATION_DIR"
    )
}

pub fn read_annotations(entry: &DatasetEntry, root: &Path) -> Result<Annotations> {
    // Label Studio writes `images`.
    let image_directory = (find_subdirectory(root, "JPEGImages"))
        .or_else(|| find_subdirectory(root, "Annotations").and(find_subdirectory(root, "images")))
        .unwrap_or(root.into());
    let images = list_files(&image_directory, |extension| {
        ImageFormat::from_extension(extension).is_some()
    })?;
    let (label_directory, labels) = find_annotations(entry, root)?;
    let names = match &entry.dataset_file {
        Some(list) => read_image_set(list, &labels, &label_directory)?,
        None => labels.keys().collect(),
    };

    let read_sample = |name: &&String| {
        let path = label_directory.join(&labels[*name][0]);
        let annotation = voc_xml::read_annotation(&path)?;
        // `filename` goes stale when files are renamed, so it only breaks a tie.
        let file = match images.get(*name).map_or(&[][..], Vec::as_slice) {
            [only] => only,
            [] => bail!("{image_directory:?} has no image named {name:?} for {path:?}"),
            candidates => (candidates.iter().find(|file| {
                file.ends_with(&annotation.file_name) && !annotation.file_name.is_empty()
            }))
            .with_context(|| {
                format!("the <filename> of {path:?} matches none of {candidates:?}")
            })?,
        };
        Ok((path, file, annotation))
    };
    let results: Vec<_> = names.par_iter().map(read_sample).collect();
    let label_source = entry.dataset_file.as_ref().unwrap_or(&label_directory);
    let mut annotations = Annotations::new(label_source.clone(), image_directory.clone());
    annotations
        .label_paths
        .extend(list_directories(&label_directory));
    for result in results {
        let (path, file, annotation) = result?;
        annotations.label_paths.push(path);
        let objects: Vec<_> = (annotation.objects.into_iter())
            .map(|(name, kind, corners)| Object {
                class: annotations.intern_class(&name),
                kind,
                corners,
            })
            .collect();
        annotations.push(file, annotation.size, objects);
    }
    Ok(annotations)
}
