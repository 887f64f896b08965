//! Compares crops of a JPEG, which decode a region of it, with the same crops of the decoded image.

use baton_config::{Config, Size};
use baton_data::random::Rng;
use baton_data::resize::{Filter, resize};
use baton_data::warp::{Border, WarpOptions, warp};
use baton_data::{Image, Region};
use glam::{DAffine2, DVec2};
use image::RgbImage;
use libjpeg_turbo_rs::{Encoder, PixelFormat, Subsampling, decompress_to};

/// A noise image in any layout that the fast decoder supports, or in a few that it does not.
fn create_random_jpeg(rng: &mut Rng) -> (Vec<u8>, Size) {
    let (width, height) = (1 + rng.below(150), 1 + rng.below(150));
    let (format, channels) = if rng.random_bool(0.2) {
        (PixelFormat::Grayscale, 1)
    } else {
        (PixelFormat::Rgb, 3)
    };
    let contrast = 1 + rng.below(256);
    let pixels: Vec<u8> = (0..width * height * channels)
        .map(|_| rng.below(contrast) as u8)
        .collect();
    let layouts = [
        Subsampling::S444,
        Subsampling::S422,
        Subsampling::S420,
        Subsampling::S440,
    ];
    let encoder = Encoder::new(&pixels, width, height, format)
        .quality(50 + rng.below(51) as u8)
        .subsampling(layouts[rng.below(4)])
        .optimize_huffman(rng.random_bool(0.5))
        .restart_blocks([0, 0, 1, 5, 30][rng.below(5)]);
    (encoder.encode().unwrap(), Size { height, width })
}

fn render_random_crop(image: &Image, rng: &mut Rng) -> anyhow::Result<Vec<u8>> {
    let size = Size {
        height: 1 + rng.below(20),
        width: 1 + rng.below(20),
    };
    let sides = [image.size().width, image.size().height].map(|side| side as f32);
    let [x, y] = sides.map(|side| rng.range(0.0, side - 0.5));
    let (scale, mut out) = (rng.range(0.3, 3.9), vec![0; size.byte_count()]);
    if rng.random_bool(0.3) {
        // At multiples of 1/8, sample positions do not depend on the patch's origin.
        let [x, y, scale] = [x, y, scale].map(|value| (value * 8.0).floor() / 8.0);
        let (right, bottom) = (
            x + scale * size.width as f32,
            y + scale * size.height as f32,
        );
        let filter = [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos][rng.below(3)];
        resize(
            image,
            Region {
                left: x,
                top: y,
                right,
                bottom,
            },
            filter,
            size,
            &mut out,
        )?;
    } else {
        let (angle, corner) = (
            rng.range(0.0, 7.0).into(),
            DVec2::new(x.into(), y.into()) * 1.4 - 20.0,
        );
        let to_source =
            DAffine2::from_scale_angle_translation(DVec2::splat(scale.into()), angle, corner);
        let border = [Border::Replicate, Border::Constant([9, 99, 199])][rng.below(2)];
        warp(
            image,
            to_source,
            WarpOptions {
                border,
                prefilter: rng.random_bool(0.7),
                ..WarpOptions::default()
            },
            size,
            &mut out,
        )?;
    }
    Ok(out)
}

#[test]
fn a_crop_of_a_file_equals_the_crop_of_its_decoded_pixels() {
    for seed in 0..400 {
        let mut rng = Rng::new(seed, "regions", 0, 0);
        let (bytes, size) = create_random_jpeg(&mut rng);
        let pixels = decompress_to(&bytes, PixelFormat::Rgb).unwrap().into_vec();
        let (file, decoded) = (
            Image::from_bytes(bytes).unwrap(),
            Image::borrowed(&pixels, size),
        );
        assert!(*file.to_rgb().unwrap() == pixels, "seed {seed}");
        for crop_index in 0..10 {
            let [actual, expected] = [&file, &decoded].map(|image| {
                render_random_crop(image, &mut Rng::new(seed, "view", crop_index, 0)).unwrap()
            });
            assert_eq!(actual, expected, "seed {seed}, view {crop_index}");
        }
    }
}

/// A replicated border decodes the crop's entire bounding box, and a constant one only the blocks under the crop.
#[test]
fn a_rotated_crop_inside_the_image_does_not_depend_on_the_border() {
    let config = Config::from_yaml("DATASETS: {EXIF_ORIENTATION: true}", &[]).unwrap();
    let (width, height) = (500, 431);
    for orientation in 1..=8u8 {
        let mut rng = Rng::new(orientation.into(), "footprint", 0, 0);
        let pixels = crate::support::create_noise_image(&mut rng, width, height);
        let tag = [0x01, 0x12, 0, 3, 0, 0, 0, 1, 0, orientation, 0, 0];
        let exif = [&b"MM\0*\0\0\0\x08\0\x01"[..], &tag, &[0; 4]].concat();
        let layouts = [Subsampling::S444, Subsampling::S422, Subsampling::S420];
        let encoder = Encoder::new(&pixels, width, height, PixelFormat::Rgb)
            .subsampling(layouts[usize::from(orientation) % 3])
            .restart_blocks([0, 7][rng.below(2)])
            .exif_data(&exif);
        let image = Image::from_bytes(encoder.encode().unwrap()).unwrap();
        let image = image.apply_config(&config).unwrap();
        assert_eq!(image.size().width == height, orientation > 4);
        for crop_index in 0..40 {
            let scale = DVec2::new(1.0, rng.range(0.8, 1.0).into())
                * f64::from(rng.range(-1.0, 4.5).exp2());
            // With the filter's support, the crop has a radius of less than 200 pixels.
            let max_side = (280.0 / scale.x - 5.0).min(120.0) as usize;
            let [crop_width, crop_height] = [(); 2].map(|()| 1 + rng.below(max_side));
            let size = Size {
                height: crop_height,
                width: crop_width,
            };
            let center = DVec2::from([(); 2].map(|()| rng.range(205.0, 225.0).into()));
            let to_source =
                DAffine2::from_scale_angle_translation(scale, rng.range(0.0, 7.0).into(), center)
                    * DAffine2::from_translation(
                        DVec2::new(crop_width as f64, crop_height as f64) / -2.0,
                    );
            let [actual, expected] = [Border::Constant([0; 3]), Border::Replicate].map(|border| {
                let options = WarpOptions {
                    border,
                    ..WarpOptions::default()
                };
                let mut out = vec![0; size.byte_count()];
                warp(&image, to_source, options, size, &mut out).unwrap();
                out
            });
            assert!(
                actual == expected,
                "orientation {orientation}, crop {crop_index}"
            );
        }
    }
}

#[test]
fn dct_downscaling_preserves_pixel_positions() {
    for seed in 0..200 {
        let mut rng = Rng::new(seed, "shrinking", 0, 0);
        let [width, height] = [(); 2].map(|()| 100 + rng.below(150));
        let ramps = RgbImage::from_fn(width as u32, height as u32, |x, y| {
            [x, y, (x + y) / 2].map(|value| value as u8).into()
        });
        let bytes = Encoder::new(&ramps, width, height, PixelFormat::Rgb)
            .quality(98)
            .subsampling([Subsampling::S444, Subsampling::S422, Subsampling::S420][rng.below(3)])
            .restart_blocks([0, 3][rng.below(2)]);
        let file = Image::from_bytes(bytes.encode().unwrap()).unwrap();
        let (scale, size) = (rng.range(4.0, 20.0), Size::square(4));
        let [left, top] = [width, height].map(|side| rng.range(0.0, side as f32 - 4.0 * scale));
        let region = Region {
            left,
            top,
            right: left + 4.0 * scale,
            bottom: top + 4.0 * scale,
        };
        let [actual, expected] = [&file, &Image::from(&ramps)].map(|image| {
            let mut out = vec![0; size.byte_count()];
            resize(image, region, Filter::Bilinear, size, &mut out).unwrap();
            out
        });
        let errors = actual.iter().zip(&expected).map(|(a, b)| a.abs_diff(*b));
        let mean = errors.map(f64::from).sum::<f64>() / size.byte_count() as f64;
        assert!(mean < 1.0, "seed {seed}: off by {mean}");
    }
}

#[test]
fn missing_tables_fill_bytes_and_a_trailer_change_no_pixel() {
    let pixels: Vec<u8> = (0..40 * 40 * 3).map(|n| (n * n % 251) as u8).collect();
    let encoder = Encoder::new(&pixels, 40, 40, PixelFormat::Rgb).optimize_huffman(false);
    let bytes = encoder.restart_blocks(2).encode().unwrap();
    let find = |marker| memchr::memmem::find(&bytes, &[0xff, marker]).unwrap();
    let (tables, interval, restart) = (find(0xc4), find(0xdd), find(0xd0));
    let expected = decompress_to(&bytes, PixelFormat::Rgb).unwrap().into_vec();
    for parts in [
        // As Motion JPEG does.
        [&bytes[..tables], &[], &bytes[interval..]],
        [&bytes[..restart], &[0xff; 3], &bytes[restart..]],
        [&bytes, &[0; 7], &bytes],
    ] {
        let image = Image::from_bytes(parts.concat()).unwrap();
        assert!(*image.to_rgb().unwrap() == expected);
    }
}

#[test]
fn a_truncated_file_fails_even_for_a_crop_before_the_truncation() {
    let pixels: Vec<u8> = (0..64 * 64 * 3).map(|n| (n * n % 251) as u8).collect();
    let bytes = Encoder::new(&pixels, 64, 64, PixelFormat::Rgb)
        .encode()
        .unwrap();
    let truncated = &bytes[..bytes.len() * 3 / 4];
    let corner = warp(
        &Image::from_bytes(truncated).unwrap(),
        DAffine2::IDENTITY,
        WarpOptions::default(),
        Size::square(1),
        &mut [0; 3],
    );
    crate::support::assert_fails(corner, &["truncated"]);
    let terminated = Image::from_bytes([truncated, &[0xff, 0xd9]].concat()).unwrap();
    crate::support::assert_fails(terminated.to_rgb(), &["truncated"]);
    // Only the end marker is missing.
    let decode_image =
        |bytes: &[u8]| -> RgbImage { Image::from_bytes(bytes).unwrap().to_rgb().unwrap() };
    assert_eq!(
        decode_image(&bytes[..bytes.len() - 2]),
        decode_image(&bytes)
    );
}

#[test]
fn corrupt_files_never_crash_the_decoder() {
    for seed in 0..1000 {
        let mut rng = Rng::new(seed, "damage", 0, 0);
        let (mut bytes, _) = create_random_jpeg(&mut rng);
        let offset = rng.below(bytes.len());
        bytes[offset] = rng.below(256) as u8;
        if let Err(error) =
            Image::from_bytes(bytes).and_then(|image| render_random_crop(&image, &mut rng))
        {
            assert!(!format!("{error:#}").contains("crashed"), "seed {seed}");
        }
    }
}
