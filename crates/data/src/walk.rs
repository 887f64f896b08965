//! Lists the files of a directory.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::{DirEntry, WalkDir};

/// torchvision's, and JPEG's other spellings.
pub const IMAGE_EXTENSIONS: [&str; 11] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "bmp", "ppm", "pgm", "tif", "tiff", "webp",
];

/// Whether `path` ends in one of [`IMAGE_EXTENSIONS`], in any letter case.
pub fn has_image_extension(path: &Path) -> bool {
    let is_known = |extension: &OsStr| {
        IMAGE_EXTENSIONS
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
    };
    path.extension().is_some_and(is_known)
}

/// Whether `name` is a hidden file or directory, or macOS's metadata directory.
fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

/// The sorted names of the entries of `directory`, except hidden ones.
pub fn list_names(directory: &Path) -> Result<Vec<OsString>> {
    let names = (directory.read_dir())
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<OsString> = names.with_context(|| format!("cannot list {directory:?}"))?;
    names.retain(|name| !is_hidden(name));
    names.sort_unstable();
    Ok(names)
}

/// The files at any depth under `directory`, except hidden ones. The files of a directory precede those of
/// its subdirectories.
pub fn walk_files(directory: &Path) -> Result<impl Iterator<Item = Result<PathBuf>>> {
    let canonical_root = directory.canonicalize()?;
    // A symlink to an ancestor would include sibling directories, such as other classes.
    let links_to_ancestor = move |entry: &DirEntry| {
        entry.path_is_symlink()
            && entry.file_type().is_dir()
            && (entry.path().canonicalize()).is_ok_and(|target| canonical_root.starts_with(target))
    };
    let is_directory = |entry: &DirEntry| entry.file_type().is_dir();
    let entries = WalkDir::new(directory)
        .min_depth(1)
        .follow_links(true)
        .sort_by(move |a, b| {
            (is_directory(a), a.path().as_os_str()).cmp(&(is_directory(b), b.path().as_os_str()))
        })
        .into_iter()
        .filter_entry(move |entry| !is_hidden(entry.file_name()) && !links_to_ancestor(entry));
    Ok(entries.filter_map(move |entry| match entry {
        Ok(entry) => (!is_directory(&entry)).then(|| Ok(entry.into_path())),
        Err(error) if error.loop_ancestor().is_some() => None,
        // A dangling symlink is listed, so that loading it reports the error.
        Err(error) => match error
            .path()
            .filter(|path| path.is_symlink() && !path.exists())
        {
            Some(link) => (!link.file_name().is_some_and(is_hidden)).then(|| Ok(link.into())),
            None => Some(Err(error.into())),
        },
    }))
}

/// `root` and the readable directories at any depth under it, except hidden ones.
pub fn list_directories(root: &Path) -> Vec<PathBuf> {
    let is_listed = |entry: &DirEntry| {
        entry.depth() == 0 || (entry.file_type().is_dir() && !is_hidden(entry.file_name()))
    };
    let entries = WalkDir::new(root).follow_links(true).into_iter();
    (entries.filter_entry(is_listed).flatten())
        .map(DirEntry::into_path)
        .collect()
}
