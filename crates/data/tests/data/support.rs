//! Helpers that the tests of `baton-people` include too.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use baton_config::Size;
use baton_data::npz::Npz;
use baton_data::random::Rng;
use baton_data::warp::{WarpOptions, warp};
use glam::DAffine2;
use image::{Rgb, RgbImage};
use zip::write::{SimpleFileOptions, ZipWriter};

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../data/tests/data/fixtures")
        .join(name)
}

/// An array of `fixtures/expected.npz`.
pub fn read_expected_array(name: &str) -> Vec<f32> {
    let npz = Npz::open(get_fixture_path("expected.npz")).unwrap();
    npz.read_floats(name, &vec![None; npz.read_shape(name).unwrap().len()])
        .unwrap()
        .values
}

#[track_caller]
pub fn assert_close<T: Copy + Into<f32>>(actual: &[T], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let actual = actual.into();
        assert!(
            (actual - expected).abs() <= tolerance,
            "[{index}] is {actual}, expected {expected}"
        );
    }
}

#[track_caller]
pub fn assert_fails<T>(result: anyhow::Result<T>, expected_substrings: &[&str]) {
    let message = format!("{:#}", result.err().expect("an error"));
    for word in expected_substrings {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

/// The bytes of an `.npy` file. The header need not match `data`.
pub fn encode_npy(dtype: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|axis| format!("{axis},")).collect();
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape})}}\n");
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        data,
    ]
    .concat()
}

pub fn write_npz(path: &Path, arrays: impl IntoIterator<Item = (&'static str, Vec<u8>)>) {
    let mut zip = ZipWriter::new(File::create(path).unwrap());
    for (name, bytes) in arrays {
        zip.start_file(format!("{name}.npy"), SimpleFileOptions::default())
            .unwrap();
        zip.write_all(&bytes).unwrap();
    }
    zip.finish().unwrap();
}

/// Decodes an entire file, ignoring its EXIF orientation.
pub fn read_rgb_image(path: &std::path::Path) -> anyhow::Result<image::RgbImage> {
    baton_data::Image::open(path)?.to_rgb()
}

pub fn warp_to_vec(image: &RgbImage, to_source: DAffine2, gain: [f32; 3], size: usize) -> Vec<u8> {
    // Recycled buffers are not blank.
    let mut crop = vec![77; size * size * 3];
    let options = WarpOptions {
        gain,
        ..WarpOptions::default()
    };
    warp(
        &image.into(),
        to_source,
        options,
        Size::square(size),
        &mut crop,
    )
    .unwrap();
    crop
}

pub fn create_noise_image(rng: &mut Rng, width: usize, height: usize) -> RgbImage {
    RgbImage::from_fn(width as u32, height as u32, |_, _| {
        Rgb([(); 3].map(|()| rng.below(256) as u8))
    })
}
