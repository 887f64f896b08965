//! Which changes to a directory of images invalidate its pack, and which packs `write_pack` replaces.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use baton_config::{Config, DatasetEntry, Size, Split};
use baton_data::random::Rng;
use baton_data::{Dataset, Digester, Image, Mix, Names, Recipe, SampleId, Source, walk};
use image::{Rgb, RgbImage};
use tempfile::TempDir;

use crate::support::{assert_fails, get_fixture_path};

const IMAGE_COUNT: usize = 40;

/// The first `NUM_SAMPLES` files of `IMG_DIR`, without labels.
struct DirectorySource {
    directory: PathBuf,
    names: Names,
}

impl Source<()> for DirectorySource {
    fn len(&self) -> usize {
        self.names.len()
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, ())> {
        Ok((Image::open(&self.directory.join(&self.names[index]))?, ()))
    }

    fn describe(&self, index: usize) -> String {
        self.names[index].into()
    }

    fn compute_digest(&self) -> Option<String> {
        let mut digester = Digester::new("test");
        self.names.add_to_digest(&mut digester);
        Some(digester.finish())
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        vec![self.directory.clone()]
    }
}

fn open_source(entry: &DatasetEntry) -> Result<Box<dyn Source<()>>> {
    let (directory, mut names) = (entry.img_dir.clone().unwrap(), Names::default());
    for name in walk::list_names(&directory)?
        .iter()
        .take(entry.num_samples.unwrap_or(usize::MAX))
    {
        names.push_path(name.as_ref());
    }
    Ok(Box::new(DirectorySource { directory, names }))
}

struct NoOpTransform;

impl Recipe for NoOpTransform {
    type Label = ();

    fn label_len(&self) -> usize {
        1
    }

    fn make(
        &self,
        _: &Image,
        _: &(),
        _: Option<&mut Rng>,
        _: Size,
        _: &mut [u8],
        _: &mut [f32],
    ) -> Result<()> {
        Ok(())
    }
}

/// Has the images `raw/*.png`, and receives the pack.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        directory.write_images("raw", 0);
        directory
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_images(&self, directory_name: &str, level: u8) {
        let directory = self.get_path(directory_name);
        fs::create_dir(&directory).unwrap();
        let image = RgbImage::from_pixel(4, 4, Rgb([level; 3]));
        for index in 0..IMAGE_COUNT {
            image.save(directory.join(format!("{index}.png"))).unwrap();
        }
    }

    fn open_dataset(&self, directory_name: &str, overrides: &[&str]) -> Result<Arc<dyn Dataset>> {
        let entry =
            serde_json::json!({"TYPE": "ImageFolder", "IMG_DIR": self.get_path(directory_name)});
        let yaml = format!("{{MODEL: {{IMAGE_SIZE: 16}}, DATASETS: {{TRAIN: {{A: {entry}}}}}}}");
        let config = Config::from_yaml(
            &yaml,
            &Vec::from_iter(overrides.iter().map(ToString::to_string)),
        )?;
        Mix::open(&config, Split::Train, NoOpTransform, open_source).map(Option::unwrap)
    }

    fn open_pack(&self, directory_name: &str, overrides: &[&str]) -> Result<Arc<dyn Dataset>> {
        let packs_override = format!("DATASETS.PACKS={}", self.0.path().display());
        self.open_dataset(directory_name, &[overrides, &[&packs_override]].concat())
    }

    fn write_pack(&self, directory_name: &str, overrides: &[&str]) -> Result<u64> {
        self.open_dataset(directory_name, overrides)?
            .write_pack(0, self.0.path(), &|_, _| {})
    }
}

#[test]
fn a_pack_rejects_different_images_with_the_same_names() {
    let directory = TestDirectory::new();
    directory.write_images("copy", 0);
    directory.write_images("blurred", 9);
    directory.write_pack("raw", &[]).unwrap();

    assert_fails(
        directory.open_pack("blurred", &[]),
        &["raw", "images differ", "IMG_DIR"],
    );
    assert_fails(
        directory.write_pack("blurred", &[]),
        &["raw", "images differ", "--out"],
    );
    directory.open_pack("raw", &[]).unwrap();
    directory.open_pack("copy", &[]).unwrap();
    directory.write_pack("copy", &[]).unwrap();
}

#[test]
fn a_pack_with_orientation_errors_is_stale_once_exif_orientation_is_set() {
    const IGNORE_EXIF: &[&str] = &["DATASETS.EXIF_ORIENTATION=false"];
    let directory = TestDirectory::new();
    directory.write_pack("raw", &[]).unwrap();
    directory.open_pack("raw", IGNORE_EXIF).unwrap();

    fs::copy(
        get_fixture_path("turned.jpg"),
        directory.get_path("raw/rotated.jpg"),
    )
    .unwrap();
    directory.write_pack("raw", &[]).unwrap();
    directory.open_pack("raw", &[]).unwrap();
    assert_fails(
        directory.open_pack("raw", IGNORE_EXIF),
        &["is stale", "DATASETS.EXIF_ORIENTATION", "baton pack"],
    );

    directory.write_pack("raw", IGNORE_EXIF).unwrap();
    let rotated_sample = SampleId {
        part: 0,
        index: IMAGE_COUNT,
    };
    let dataset = directory.open_pack("raw", IGNORE_EXIF).unwrap();
    dataset
        .inspect_sample(rotated_sample, Size::square(16))
        .unwrap();
}

#[test]
fn a_pack_is_replaced_after_an_image_is_removed_unless_more_samples_are_unreadable() {
    let directory = TestDirectory::new();
    directory.write_pack("raw", &[]).unwrap();
    assert_fails(
        directory.write_pack("raw", &["DATASETS.TRAIN.A.NUM_SAMPLES=5"]),
        &["40 readable samples", "at most 5"],
    );

    fs::remove_file(directory.get_path("raw/1.png")).unwrap();
    directory.write_pack("raw", &[]).unwrap();
    assert_eq!(
        directory.open_pack("raw", &[]).unwrap().parts()[0].len,
        IMAGE_COUNT - 1
    );

    fs::remove_file(directory.get_path("raw/2.png")).unwrap();
    fs::write(directory.get_path("raw/3.png"), "").unwrap();
    assert_fails(
        directory.write_pack("raw", &[]),
        &["39 readable samples", "at most 37"],
    );
}
