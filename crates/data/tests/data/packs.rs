//! Packs and the in-memory cache, with a transform that crops a square around the label.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use baton_config::{Config, Size, Split};
use baton_data::random::Rng;
use baton_data::warp::{WarpOptions, warp};
use baton_data::{
    Dataset, Image, Mix, Recipe, Region, RequiredRegion, SampleId, Source, read_packed_classes,
};
use glam::{DAffine2, DVec2};
use image::{Rgb, RgbImage};

use crate::support::assert_fails;

const ROW_COUNT: usize = 6;
const UNREADABLE_ROW: usize = 3;
const SIZE: Size = Size::square(100);

/// Sine patterns. The first image is small. A label is the center and the side of a crop.
struct SineSource(Arc<AtomicUsize>);

impl Source<[f32; 3]> for SineSource {
    fn len(&self) -> usize {
        ROW_COUNT
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, [f32; 3])> {
        self.0.fetch_add(1, Ordering::Relaxed);
        ensure!(index != UNREADABLE_ROW, "injected read error");
        let side = 101 + 90 * index as u32;
        let wave =
            |offset: u32, period: f32| (128.0 + 100.0 * (offset as f32 / period).sin()) as u8;
        let image = RgbImage::from_fn(side + 60, side, |x, y| {
            Rgb([wave(x, 9.0), wave(y, 11.0), wave(x + y, 17.0)])
        });
        Ok((
            image.into(),
            [0.5, 0.4, 0.6].map(|fraction| fraction * side as f32),
        ))
    }

    fn describe(&self, index: usize) -> String {
        format!("sample {index}")
    }
}

/// Crops a square. Augmentation shifts it by up to this fraction of its side.
struct SquareCrop(f32);

impl Recipe for SquareCrop {
    type Label = [f32; 3];

    fn label_len(&self) -> usize {
        3
    }

    fn make(
        &self,
        image: &Image,
        label: &[f32; 3],
        augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        row: &mut [f32],
    ) -> Result<()> {
        let [x, y, side] = label.map(f64::from);
        let shift = augment.map_or(0.0, |rng| rng.range(-self.0, self.0));
        let corner = DVec2::new(x, y) + side * (f64::from(shift) - 0.5);
        row.copy_from_slice(label);
        let to_source = DAffine2::from_scale_angle_translation(
            DVec2::splat(side / size.width as f64),
            0.0,
            corner,
        );
        warp(image, to_source, WarpOptions::default(), size, pixels)
    }

    fn get_required_region(
        &self,
        _: Size,
        &[x, y, side]: &[f32; 3],
        _: bool,
        size: Size,
    ) -> RequiredRegion {
        let radius = side * (0.5 + self.0) + 1.0;
        let region = Region {
            left: x - radius,
            top: y - radius,
            right: x + radius,
            bottom: y + radius,
        };
        RequiredRegion {
            region,
            downscale_factor: side / size.width as f32,
        }
    }
}

struct PackFixture {
    directory: tempfile::TempDir,
    load_count: Arc<AtomicUsize>,
}

impl PackFixture {
    fn with_pack() -> Self {
        let fixture = Self {
            directory: tempfile::tempdir().unwrap(),
            load_count: Arc::default(),
        };
        fixture.write_pack();
        fixture
    }

    fn write_pack(&self) {
        let reported = Mutex::new(Vec::new());
        let on_sample = |id: SampleId, error: Option<_>| {
            reported.lock().unwrap().push((id.index, error.is_some()))
        };
        let bytes = self
            .open("", 0.2)
            .unwrap()
            .write_pack(0, self.directory.path(), &on_sample)
            .unwrap();
        let mut reported = reported.into_inner().unwrap();
        reported.sort();
        assert_eq!(
            reported,
            Vec::from_iter((0..ROW_COUNT).map(|row| (row, row == UNREADABLE_ROW)))
        );
        let files = fs::read_dir(&self.directory)
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len());
        assert_eq!(bytes, files.sum::<u64>());
    }

    /// The word `PACKS` in `overrides` sets `DATASETS.PACKS` to this directory.
    fn build_config(&self, overrides: &str) -> Config {
        let yaml = "{MODEL: {IMAGE_SIZE: 100, CLASSES: [cat, dog]}, DATASETS: {TRAIN: {set/1: {TYPE: ImageFolder, IMG_DIR: set}}}}";
        let packs = format!("DATASETS.PACKS={}", self.directory.path().display());
        let overrides: Vec<_> = overrides
            .split_whitespace()
            .map(|word| word.replace("PACKS", &packs))
            .collect();
        Config::from_yaml(yaml, &overrides).unwrap()
    }

    fn open(&self, overrides: &str, shift: f32) -> Result<Arc<dyn Dataset>> {
        let source = |_: &_| Ok(Box::new(SineSource(self.load_count.clone())) as _);
        Mix::open(
            &self.build_config(overrides),
            Split::Train,
            SquareCrop(shift),
            source,
        )
        .map(Option::unwrap)
    }

    fn find_file(&self, extension: &str) -> PathBuf {
        let mut paths = fs::read_dir(&self.directory)
            .unwrap()
            .map(|file| file.unwrap().path());
        paths
            .find(|path| path.extension().unwrap() == extension)
            .unwrap()
    }
}

fn load_sample(dataset: &dyn Dataset, index: usize, epoch: u64) -> Result<(Vec<u8>, [f32; 3])> {
    let (mut pixels, mut row) = (vec![0; SIZE.byte_count()], [0.0; 3]);
    let mut rng = Rng::new(0, "view", epoch, 0);
    dataset.load(
        SampleId { part: 0, index },
        Some(&mut rng),
        SIZE,
        &mut pixels,
        &mut row,
    )?;
    Ok((pixels, row))
}

fn edit_file(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

const IN_MEMORY: &str = "DATASETS.TRAIN.set/1.IN_MEMORY=true";

#[test]
fn packs_and_the_cache_match_the_original_files() {
    let fixture = PackFixture::with_pack();
    let files = fixture.open("", 0.2).unwrap();
    for overrides in ["PACKS", IN_MEMORY, &format!("PACKS {IN_MEMORY}")] {
        let dataset = fixture.open(overrides, 0.2).unwrap();
        assert_eq!(dataset.parts(), files.parts());
        assert_eq!(
            dataset.describe(SampleId {
                part: 0,
                index: UNREADABLE_ROW
            }),
            "set/1: sample 3"
        );
        assert_fails(
            load_sample(&*dataset, UNREADABLE_ROW, 0),
            &["injected read error"],
        );
        for (row, epoch) in (0..ROW_COUNT)
            .filter(|&row| row != UNREADABLE_ROW)
            .flat_map(|row| (0..3).map(move |epoch| (row, epoch)))
        {
            let [actual, expected] =
                [&dataset, &files].map(|dataset| load_sample(&**dataset, row, epoch).unwrap());
            assert_eq!(actual.1, expected.1);
            let errors = actual
                .0
                .iter()
                .zip(&expected.0)
                .map(|(a, b)| f64::from(a.abs_diff(*b)));
            let (mean, tolerance) = (
                errors.sum::<f64>() / SIZE.byte_count() as f64,
                if row == 0 { 0.0 } else { 1.5 },
            );
            assert!(mean <= tolerance, "{overrides}: row {row} is off by {mean}");
        }
    }
}

#[test]
fn the_source_is_read_once_with_the_cache_and_never_with_a_pack() {
    let fixture = PackFixture::with_pack();
    for (overrides, expected) in [(IN_MEMORY, 1), ("PACKS", 0)] {
        let dataset = fixture.open(overrides, 0.2).unwrap();
        fixture.load_count.store(0, Ordering::Relaxed);
        let load_samples = [0, 1, 0].map(|epoch| load_sample(&*dataset, 4, epoch).unwrap());
        assert!(load_samples[0] != load_samples[1] && load_samples[0] == load_samples[2]);
        assert_eq!(fixture.load_count.load(Ordering::Relaxed), expected);
    }
}

#[test]
fn a_pack_that_does_not_match_the_config_is_rejected() {
    let fixture = PackFixture::with_pack();
    for (overrides, expected_substring) in [
        ("MODEL.IMAGE_SIZE=128", "resolution is too low"),
        ("MODEL.TASK=classify", "MODEL.TASK=\"hmr\""),
        ("MODEL.CLASSES=[dog,cat]", "MODEL.CLASSES"),
        ("DATASETS.TRAIN.set/1.IMG_DIR=other", "IMG_DIR=\"set\""),
        ("DATASETS.TRAIN.set/1.NUM_SAMPLES=2", "NUM_SAMPLES"),
        ("DATASETS.EXIF_ORIENTATION=true", "EXIF_ORIENTATION"),
        ("DATASETS.TRAIN.other.TYPE=Synthetic", "TRAIN-other.index"),
    ] {
        assert_fails(
            fixture.open(&format!("PACKS {overrides}"), 0.2),
            &[expected_substring, "baton pack"],
        );
    }
    assert_fails(
        fixture.open("PACKS", 0.3),
        &["region is too small", "baton pack"],
    );
    fixture
        .open(
            "PACKS MODEL.IMAGE_SIZE=64 DATASETS.TRAIN.set/1.WEIGHT=2 DATASETS.LOADER=pil",
            0.1,
        )
        .unwrap();
    let classes = |overrides| read_packed_classes(&fixture.build_config(overrides)).unwrap();
    assert_eq!(classes("PACKS MODEL.CLASSES=[]").unwrap(), ["cat", "dog"]);
    assert_eq!(classes(""), None);
}

#[test]
fn a_synthetic_pack_depends_on_the_body_model() {
    let (fixture, synthetic) = (
        PackFixture::with_pack(),
        "DATASETS.TRAIN={\"DRAWN\":{\"TYPE\":\"Synthetic\"}}",
    );
    let dataset = fixture.open(synthetic, 0.2).unwrap();
    dataset
        .write_pack(0, fixture.directory.path(), &|_, _| {})
        .unwrap();
    fixture.open(&format!("PACKS {synthetic}"), 0.2).unwrap();
    for (key, value) in [
        ("SMPL.MODEL_PATH", "smpl.pkl"),
        ("SMPL.UPDATE_HIPS", "true"),
    ] {
        let other = fixture.open(&format!("PACKS {synthetic} {key}={value}"), 0.2);
        assert_fails(other, &[key, "baton pack"]);
    }
}

#[test]
fn any_corrupt_byte_is_an_error() {
    let fixture = PackFixture::with_pack();
    let load_samples = || -> Result<Vec<_>> {
        let dataset = fixture.open("PACKS", 0.2)?;
        Ok((0..ROW_COUNT)
            .map(|row| load_sample(&*dataset, row, 0).map_err(|error| format!("{error:#}")))
            .collect())
    };
    let (original, mut rng) = (load_samples().unwrap(), Rng::new(0, "damage", 0, 0));
    for extension in ["index", "samples"].repeat(40) {
        let path = fixture.find_file(extension);
        let offset = rng.below(path.metadata().unwrap().len() as usize);
        edit_file(&path, |bytes| bytes[offset] ^= 4);
        let messages: Vec<_> = match load_samples() {
            Ok(load_samples) => load_samples
                .into_iter()
                .zip(&original)
                .filter(|(actual, original)| actual != *original)
                .map(|(actual, _)| actual.unwrap_err())
                .collect(),
            Err(error) => vec![format!("{error:#}")],
        };
        assert!(
            matches!(&messages[..], [only] if only.contains("TRAIN-set%2F1.")),
            "{messages:?}"
        );
        edit_file(&path, |bytes| bytes[offset] ^= 4);
    }
    edit_file(&fixture.find_file("samples"), |bytes| bytes.truncate(1000));
    assert_fails(load_samples(), &["has 1000 bytes"]);
    edit_file(&fixture.find_file("index"), |bytes| bytes[8] = 9);
    assert_fails(load_samples(), &["version 9"]);
}

#[test]
fn an_open_pack_stays_readable_after_it_is_replaced() {
    let fixture = PackFixture::with_pack();
    let (reader, old) = (
        fixture.open("PACKS", 0.2).unwrap(),
        fixture.find_file("samples"),
    );
    fs::write(
        fixture
            .directory
            .path()
            .join("TRAIN-set%2F1.killed.partial"),
        b"BATONPAK\x01\0\0\0 incomplete",
    )
    .unwrap();
    fixture.write_pack();
    assert!(!old.exists());
    assert!(
        load_sample(&*reader, 5, 0).unwrap()
            == load_sample(&*fixture.open("PACKS", 0.2).unwrap(), 5, 0).unwrap()
    );
}
