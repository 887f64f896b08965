use baton_config::Size;
use baton_data::Image;
use baton_data::random::Rng;
use baton_data::warp::{Border, WarpOptions, warp};
use glam::{DAffine2, DVec2};
use image::{Rgb, RgbImage};

use crate::support::{
    assert_close, assert_fails, create_noise_image, get_fixture_path, read_expected_array,
    read_rgb_image, warp_to_vec,
};

#[test]
fn downscaling_by_an_integer_factor_matches_opencv_area_resize() {
    let image = read_rgb_image(&get_fixture_path("photo.png")).unwrap();
    let to_source = DAffine2::from_scale_angle_translation(DVec2::splat(3.0), 0.0, DVec2::ONE);
    assert_close(
        &warp_to_vec(&image, to_source, [1.0; 3], 15),
        &read_expected_array("thirds"),
        0.0,
    );
}

#[test]
fn fine_stripes_downscale_to_gray() {
    let stripes = RgbImage::from_fn(900, 900, |x, _| Rgb([(x % 2 * 255) as u8; 3]));
    for scale in [1.6, 2.0, 4.0, 7.0, 16.0, 50.0] {
        let to_source =
            DAffine2::from_scale_angle_translation(DVec2::splat(scale), 0.2, DVec2::splat(300.0));
        assert_close(
            &warp_to_vec(&stripes, to_source, [1.0; 3], 8),
            &[127.5; 8 * 8 * 3],
            19.0,
        );
    }
}

#[test]
fn crops_outside_the_image_are_black_and_invalid_ones_are_rejected() {
    let white = RgbImage::from_pixel(20, 20, Rgb([255; 3]));
    let far = DAffine2::from_translation(DVec2::new(65_536.0, 0.0));
    for to_source in [far, far.inverse(), DAffine2::from_scale(DVec2::splat(1e8))] {
        assert_eq!(
            warp_to_vec(&white, to_source, [1.0; 3], 16),
            [0; 16 * 16 * 3]
        );
    }
    assert_fails(
        warp(
            &(&white).into(),
            DAffine2::NAN,
            WarpOptions::default(),
            Size::square(1),
            &mut [0; 3],
        ),
        &["out of range"],
    );
    assert_fails(
        warp(
            &white.into(),
            far,
            WarpOptions::default(),
            Size::square(2),
            &mut [0; 3],
        ),
        &["3 bytes"],
    );
}

#[test]
fn every_instruction_set_gives_the_same_bytes() {
    // Spans of 8 pixels take AVX2 where there is one, of 4 the portable vectors, and of 1 neither.
    let mut rng = Rng::new(0, "spans", 0, 0);
    let image = Image::from(create_noise_image(&mut rng, 37, 29));
    for _ in 0..2000 {
        let mut point = |max_value: f32| {
            (DVec2::from([(); 2].map(|()| rng.range(0.0, max_value).into())) * 512.0).round()
                / 512.0
        };
        let (start, step) = (point(30.0), point(3.0) - 1.5);
        let options = WarpOptions {
            gain: [(); 3].map(|()| rng.range(0.0, 4.0)),
            prefilter: false,
            ..WarpOptions::default()
        };
        let [one, four, eight] = [1, 4, 8].map(|width| {
            let mut row = [0; 8 * 3];
            for (n, span) in row.chunks_mut(width * 3).enumerate() {
                let to_source =
                    DAffine2::from_cols(step, DVec2::Y, start + step * (n * width) as f64);
                warp(&image, to_source, options, Size { height: 1, width }, span).unwrap();
            }
            row
        });
        assert_eq!([four, eight], [one; 2]);
    }
}

#[test]
fn a_border_equals_explicit_padding() {
    const PAD: u32 = 120;
    for seed in 0..60 {
        let mut rng = Rng::new(seed, "border", 0, 0);
        let (width, height) = (1 + rng.below(40), 1 + rng.below(40));
        let (image, color) = (create_noise_image(&mut rng, width, height), [10, 200, 77]);
        let replicate = seed % 2 == 0;
        let padded = RgbImage::from_fn(400, 400, |x, y| {
            let nearest = (
                x.saturating_sub(PAD).min(image.width() - 1),
                y.saturating_sub(PAD).min(image.height() - 1),
            );
            if replicate || (nearest.0 + PAD, nearest.1 + PAD) == (x, y) {
                image[nearest]
            } else {
                Rgb(color)
            }
        });
        let border = if replicate {
            Border::Replicate
        } else {
            Border::Constant(color)
        };
        let (options, size) = (
            WarpOptions {
                border,
                ..WarpOptions::default()
            },
            Size {
                height: 11,
                width: 19,
            },
        );
        // A replicated block at the edge stands for the pixels beyond it, so those are not prefiltered.
        let scale = DVec2::splat(rng.range(0.5, if replicate { 1.4 } else { 4.4 }).into());
        let to_source = DAffine2::from_scale_angle_translation(
            scale,
            rng.range(-1.0, 1.0).into(),
            DVec2::splat(-5.0),
        );
        let [mut actual, mut expected] = [(); 2].map(|()| vec![0; size.byte_count()]);
        warp(&image.into(), to_source, options, size, &mut actual).unwrap();
        let moved = DAffine2::from_translation(DVec2::splat(PAD.into())) * to_source;
        warp(
            &padded.into(),
            moved,
            WarpOptions::default(),
            size,
            &mut expected,
        )
        .unwrap();
        assert_eq!(actual, expected, "seed {seed}");
    }
}
