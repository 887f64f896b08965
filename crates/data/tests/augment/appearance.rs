//! `scripts/tests/test_photometric.py` compares each operation with OpenCV or Pillow.

use std::fs;
use std::path::Path;

use baton_config::Config;
use baton_data::augment::{AppearanceAugmentation, Occluders};
use baton_data::random::Rng;
use image::{GenericImageView, Rgb, RgbImage, Rgba, RgbaImage};

use crate::create_noise_image;

const BLUE: Rgb<u8> = Rgb([0, 0, 255]);

fn create_augmentation(keys: &str) -> anyhow::Result<AppearanceAugmentation> {
    let config = Config::from_yaml(&format!("DATASETS: {{CONFIG: {{{keys}}}}}"), &[])?;
    AppearanceAugmentation::new(&config.datasets.config)
}

fn augment_image(augmentation: &AppearanceAugmentation, image: &RgbImage, seed: u64) -> RgbImage {
    let (mut result, rng) = (image.clone(), Rng::new(seed, "test", 0, 0));
    augmentation.apply(&mut (&mut result).into(), &rng).unwrap();
    result
}

fn write_object(directory: &Path, name: &str) {
    let object = RgbaImage::from_pixel(300, 200, Rgba([255, 0, 0, 255]));
    object.save(directory.join(name)).unwrap();
}

#[test]
fn every_stage_is_deterministic_at_any_size() {
    let directory = tempfile::tempdir().unwrap();
    write_object(directory.path(), "red.png");
    let keys = format!(
        "USE_ALB: true, ALB_PROB: 1, ERASE_AUG_RATE: 0.5, OCCLUDERS: {:?}",
        directory.path()
    );
    let (augmentation, mut rng) = (
        create_augmentation(&keys).unwrap(),
        fastrand::Rng::with_seed(0),
    );
    for seed in 0..1000 {
        let [width, height] = [(); 2].map(|()| rng.u32(1..20));
        let image = create_noise_image(&mut rng, width, height);
        let result = augment_image(&augmentation, &image, seed);
        assert!(
            result == augment_image(&augmentation, &image, seed),
            "{seed}"
        );
    }
}

#[test]
fn each_key_sets_the_probability_of_its_stages() {
    let directory = tempfile::tempdir().unwrap();
    write_object(directory.path(), "red.png");
    let occluders = format!("OCCLUDERS: {:?}", directory.path());
    let image = create_noise_image(&mut fastrand::Rng::with_seed(0), 24, 24);
    for (keys, expected_rate) in [
        (String::new(), 0.0f64),
        ("USE_ALB: true".into(), 1.0 - 0.7 * 0.7),
        ("USE_ALB: true, ALB_PROB: 0.1".into(), 1.0 - 0.9 * 0.9),
        ("ERASE_AUG_RATE: 0.25".into(), 0.25),
        (occluders.clone(), 0.5),
        (format!("{occluders}, OCCLUSION_AUG_RATE: 1"), 1.0),
    ] {
        let augmentation = create_augmentation(&keys).unwrap();
        let is_changed = |&seed: &u64| augment_image(&augmentation, &image, seed) != image;
        let rate = (0..1000).filter(is_changed).count() as f64 / 1000.0;
        let deviation = (expected_rate * (1.0 - expected_rate) / 1000.0).sqrt();
        assert!(
            (rate - expected_rate).abs() <= 4.0 * deviation,
            "{keys}: {rate}"
        );
    }
}

#[test]
fn erasing_fills_one_rectangle_with_uniform_noise() {
    let augmentation = create_augmentation("ERASE_AUG_RATE: 1").unwrap();
    let (image, mut levels) = (RgbImage::from_pixel(100, 100, BLUE), Vec::new());
    for seed in 0..50 {
        let result = augment_image(&augmentation, &image, seed);
        let erased = Vec::from_iter(result.enumerate_pixels().filter(|item| *item.2 != BLUE));
        let (first, last) = (erased[0], erased[erased.len() - 1]);
        let (width, height) = (last.0 - first.0 + 1, last.1 - first.1 + 1);
        let rectangle = result.view(first.0, first.1, width, height);
        assert_eq!(
            rectangle.pixels().filter(|item| item.2 != BLUE).count(),
            erased.len()
        );
        assert_eq!((width * height) as usize, erased.len());
        assert!((180..3400).contains(&erased.len()), "{width} x {height}");
        assert!((0.27..3.6).contains(&(f64::from(width) / f64::from(height))));
        levels.extend(erased.iter().flat_map(|item| item.2.0));
    }
    levels.sort_unstable();
    for quartile in 1..4 {
        let level = usize::from(levels[levels.len() * quartile / 4]);
        assert!(level.abs_diff(64 * quartile) <= 2, "{level}");
    }
}

#[test]
fn unusable_occluders_are_an_error_that_names_the_key_and_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let assert_rejected = |path: &Path, expected: &str| {
        let error = create_augmentation(&format!("OCCLUDERS: {path:?}"))
            .err()
            .unwrap();
        let message = format!("{error:#}");
        assert!(
            message.contains("OCCLUDERS") && message.contains(expected),
            "{message}"
        );
    };
    assert_rejected(
        &directory.path().join("missing"),
        "missing\" is not a directory",
    );
    assert_rejected(directory.path(), "has no usable object");
    let path = directory.path().join("photo.png");
    RgbImage::new(4, 4).save(&path).unwrap();
    assert_rejected(directory.path(), "photo.png\": it has no alpha channel");
    fs::write(&path, "text").unwrap();
    assert_rejected(directory.path(), "photo.png");
}

#[test]
fn the_digest_of_occluders_is_independent_of_their_directory() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let compute_digests = || {
        (directories.each_ref())
            .map(|directory| Occluders::compute_digest(directory.path()).unwrap())
    };
    for directory in &directories {
        write_object(directory.path(), "a.png");
    }
    let [first, second] = compute_digests();
    assert_eq!(first, second);
    write_object(directories[1].path(), "b.png");
    assert_ne!(first, compute_digests()[1]);
}
