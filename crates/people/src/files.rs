//! The files of a source: its annotation file, and the image of each row.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::DatasetEntry;

use baton_data::coco::locate_image;
use baton_data::{Digester, Image, Names};

pub(crate) fn get_dataset_file(entry: &DatasetEntry) -> Result<&Path> {
    entry
        .dataset_file
        .as_deref()
        .context("DATASET_FILE is not set")
}

/// One file name per row.
pub(crate) struct ImageFiles {
    directory: PathBuf,
    names: Names,
}

impl ImageFiles {
    pub fn new(entry: &DatasetEntry) -> Result<Self> {
        let directory = entry.img_dir.clone().context("IMG_DIR is not set")?;
        ensure!(
            directory.is_dir(),
            "IMG_DIR {directory:?} is not a directory"
        );
        Ok(Self {
            directory,
            names: Names::default(),
        })
    }

    pub fn push(&mut self, name: &str) {
        self.names.push(name);
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn name(&self, row: usize) -> &str {
        &self.names[row]
    }

    pub fn add_to_digest(&self, digester: &mut Digester) {
        self.names.add_to_digest(digester);
    }

    pub fn read(&self, row: usize) -> Result<Image<'static>> {
        Image::open(&locate_image(&self.directory, self.name(row)))
    }
}
