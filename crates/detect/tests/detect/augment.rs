//! SSD's augmentation.

use baton_config::Config;
use baton_data::random::Rng;
use baton_detect::{ColorJitter, View, compute_iou};
use image::{Rgb, RgbImage};

use crate::datasets::{VocDirectory, format_object};
use crate::support::{assert_near, create_object, load_fixture};

#[test]
fn color_jitter_matches_opencv() {
    type Cases = Vec<([f32; 5], Vec<f32>)>;
    let (pixels, cases): (Vec<u8>, Cases) = load_fixture("colors.json");
    for (
        [
            brightness,
            initial_contrast,
            saturation,
            hue,
            final_contrast,
        ],
        expected,
    ) in cases
    {
        let mut actual = pixels.clone();
        ColorJitter {
            brightness,
            initial_contrast,
            saturation,
            hue,
            final_contrast,
        }
        .apply(&mut actual);
        assert_near(
            &Vec::from_iter(actual.into_iter().map(f32::from)),
            &expected,
            0.501,
        );
    }
}

#[test]
fn views_satisfy_the_sampler_constraints() {
    let config = Config::load(
        "hmr.yaml".as_ref(),
        &["DETECT.AUGMENT.MAX_ZOOM_OUT=1".into()],
    )
    .unwrap();
    let objects = [create_object(0, [0.4, 0.4, 0.45, 0.45])];
    let views = Vec::from_iter((0..2000).map(|seed| {
        View::sample(
            &config.detect.augment,
            0.25,
            &objects,
            &mut Rng::new(seed, "", 0, 0),
        )
    }));
    let compute_fraction = |predicate: fn(&View) -> bool| {
        views.iter().filter(|view| predicate(view)).count() as f32 / 2000.0
    };
    // No crop has an IoU of 0.1 with so small a box, which leaves the first and the last sampler.
    assert_near(
        &[
            compute_fraction(|view| view.window == View::FULL_IMAGE.window),
            compute_fraction(|view| view.is_flipped),
        ],
        &[0.5, 0.25],
        0.04,
    );
    for View { window, .. } in views {
        let (width, height) = (window[2] - window[0], window[3] - window[1]);
        assert!(
            (0.499..2.001).contains(&(width / height)) && width * height > 0.0899,
            "{window:?}"
        );
        assert_near(
            &[compute_iou(window, View::FULL_IMAGE.window)],
            &[width * height],
            1e-5,
        );
    }
}

#[test]
fn augmented_boxes_stay_aligned_with_their_objects() {
    let directory = VocDirectory::new();
    let is_white = |x, y| (30..70).contains(&x) && (20..50).contains(&y);
    let image = RgbImage::from_fn(160, 90, |x, y| {
        Rgb([if is_white(x, y) { 255 } else { 0 }; 3])
    });
    image.save(directory.join("JPEGImages/a.png")).unwrap();
    directory.write_xml("a", &format_object("cat", [31, 21, 70, 50], ""));
    let model = directory
        .open_voc(
            "MODEL.RESIZE_HEIGHT=120 DETECT.AUGMENT.MAX_ZOOM_OUT=4 DETECT.AUGMENT.MIN_CROP=0.3",
        )
        .unwrap();
    let (mut visible_count, mut zoom_out_count) = (0, 0);
    for seed in 0..200 {
        let (image, objects) = model
            .load_sample(0, Some(&mut Rng::new(seed, "", 0, 0)))
            .unwrap();
        let (fill, mut bounds) = (Rgb([124, 116, 104]), [f32::MAX, f32::MAX, 0.0, 0.0]);
        zoom_out_count += usize::from(image.pixels().any(|&pixel| pixel == fill));
        let Some(object) = objects.first() else {
            continue;
        };
        let brightest = image
            .pixels()
            .filter(|&&pixel| pixel != fill)
            .map(|pixel| pixel[0])
            .max()
            .unwrap();
        for (x, y, _) in image
            .enumerate_pixels()
            .filter(|(.., pixel)| **pixel != fill && pixel[0] > brightest / 2)
        {
            let (x, y) = (x as f32, y as f32);
            bounds = [
                bounds[0].min(x),
                bounds[1].min(y),
                bounds[2].max(x + 1.0),
                bounds[3].max(y + 1.0),
            ];
        }
        assert_near(
            &bounds,
            &[0, 1, 2, 3].map(|edge| object[2 + edge] * [96.0, 120.0][edge % 2]),
            1.5,
        );
        visible_count += 1;
    }
    assert!(
        visible_count > 120 && (70..120).contains(&zoom_out_count),
        "{visible_count} {zoom_out_count}"
    );
}
