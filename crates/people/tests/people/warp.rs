use baton_data::random::Rng;
use baton_people::Crop;
use glam::DVec2;
use image::RgbImage;

use crate::support::{
    assert_close, create_noise_image, get_fixture_path, read_expected_array, read_rgb_image,
    warp_to_vec,
};

/// The crops that `make.py` gave to OpenCV.
pub fn read_fixture_crops() -> Vec<Crop> {
    let crop = |&[x, y, side, rotation_degrees, flip, r, g, b]: &[f32; 8]| Crop {
        center: [x, y],
        side,
        rotation_degrees,
        flip: flip > 0.0,
        gain: [r, g, b],
    };
    read_expected_array("crops")
        .as_chunks()
        .0
        .iter()
        .map(crop)
        .collect()
}

#[test]
fn crops_agree_with_opencv() {
    let image = read_rgb_image(&get_fixture_path("photo.png")).unwrap();
    for (crop, expected) in read_fixture_crops()
        .iter()
        .zip(read_expected_array("images").chunks(24 * 24 * 3))
    {
        assert_close(
            &warp_to_vec(&image, crop.to_source(24), crop.gain, 24),
            expected,
            2.0,
        );
    }
}

#[test]
fn an_identity_crop_is_exact() {
    for size in [1, 2, 7, 9, 64, 223] {
        let image = create_noise_image(&mut Rng::new(0, "identity", 0, 0), size, size);
        let side = size as f32;
        let crop = Crop {
            center: [side / 2.0; 2],
            side,
            rotation_degrees: 0.0,
            flip: false,
            gain: [1.0; 3],
        };
        assert_eq!(
            warp_to_vec(&image, crop.to_source(size), crop.gain, size),
            *image.as_raw()
        );
    }
}

#[test]
fn random_warps_match_a_floating_point_reference() {
    for seed in 0..400 {
        let mut rng = Rng::new(seed, "warp", 0, 0);
        let (width, height, size) = (1 + rng.below(120), 1 + rng.below(120), 1 + rng.below(30));
        let image = create_noise_image(&mut rng, width, height);
        let scale = rng.range(-1.5, 2.0).exp();
        let crop = Crop {
            center: [width, height].map(|len| rng.range(-0.3, 1.3) * len as f32),
            side: scale * size as f32,
            rotation_degrees: if rng.random_bool(0.5) {
                rng.range(-180.0, 180.0)
            } else {
                90.0 * rng.below(4) as f32
            },
            flip: rng.random_bool(0.5),
            gain: [(); 3].map(|()| rng.range(0.7, 1.3)),
        };
        let to_source = crop.to_source(size);
        for (n, &actual) in warp_to_vec(&image, to_source, crop.gain, size)
            .iter()
            .enumerate()
        {
            let point = to_source
                .transform_point2(DVec2::new((n / 3 % size) as f64, (n / 3 / size) as f64));
            let value = sample_reference(&image, point, (scale.round() as i64).max(1), n % 3);
            let value = (value * f64::from(crop.gain[n % 3])).min(255.0);
            assert!(
                (f64::from(actual) - value).abs() < 3.0,
                "seed {seed}, byte {n}: {actual} for {value}"
            );
        }
    }
}
/// Block means and bilinear sampling in floating point, with no regions, spans or vectors.
fn sample_reference(image: &RgbImage, point: DVec2, factor: i64, channel: usize) -> f64 {
    let block = |x: i64, y: i64| {
        let pixels = (0..factor * factor).filter_map(|n| {
            image.get_pixel_checked(
                (x * factor + n % factor) as u32,
                (y * factor + n / factor) as u32,
            )
        });
        pixels.map(|pixel| f64::from(pixel[channel])).sum::<f64>() / (factor * factor) as f64
    };
    let point = (point + 0.5) / factor as f64 - 0.5;
    let (corner, weight) = (point.floor().as_i64vec2(), point - point.floor());
    let across = |y| block(corner.x, y) * (1.0 - weight.x) + block(corner.x + 1, y) * weight.x;
    across(corner.y) * (1.0 - weight.y) + across(corner.y + 1) * weight.y
}
