use baton_config::{Size, get_scales, make_divisible};
use baton_data::Region;
use baton_data::augment::crops;
use baton_data::random::Rng;
use glam::DVec2;

use crate::create_size;

fn get_edges(region: Region) -> [f32; 4] {
    [region.left, region.top, region.right, region.bottom]
}

#[test]
fn mnn_window_is_truncated_centered_and_corner_aligned() {
    let image = create_size(375, 500);
    let window_size = crops::scale_size(image, [0.875; 2]);
    assert_eq!(window_size, create_size(328, 437));
    let map = crops::compute_corner_aligned_transform(
        crops::select_window(image, window_size, None),
        Size::square(224),
    );
    for at in [0.0, 100.0, 223.0] {
        let expected = DVec2::new(31.0 + at * 436.0 / 223.0, 23.0 + at * 327.0 / 223.0);
        assert!(map.transform_point2(DVec2::splat(at)).distance(expected) < 1e-9);
    }
    let corners: std::collections::BTreeSet<_> = (0..200)
        .map(|draw| {
            crops::select_window(
                create_size(5, 6),
                create_size(4, 4),
                Some(&mut Rng::new(0, "test", draw, 0)),
            )
        })
        .map(|window| (window.top as u8, window.left as u8))
        .collect();
    assert_eq!(
        Vec::from_iter(corners),
        [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]
    );
}

#[test]
fn center_crop_matches_torchvision() {
    // Resize(256) makes 500 x 375 into 341 x 256, where CenterCrop(224) starts at (58, 16).
    assert_eq!(
        crops::compute_covering_size(create_size(375, 500), Size::square(256)),
        create_size(256, 341)
    );
    let region = crops::compute_center_crop(create_size(375, 500), Size::square(224), 0.875);
    let expected = [
        58.0 * 500.0 / 341.0,
        16.0 * 375.0 / 256.0,
        282.0 * 500.0 / 341.0,
        240.0 * 375.0 / 256.0,
    ];
    assert_eq!(get_edges(region), expected);
    assert_eq!(
        crops::compute_center_crop(create_size(30, 60), create_size(10, 20), 1.0),
        Region::from_size(create_size(30, 60))
    );
}

#[test]
fn crops_lie_inside_any_image() {
    let rng = &mut fastrand::Rng::with_seed(4);
    for draw in 0..5000 {
        let mut draw_size = || {
            create_size(
                1 + (rng.usize(..4000) >> rng.u32(..12)),
                1 + (rng.usize(..4000) >> rng.u32(..12)),
            )
        };
        let (image, view, fraction) = (draw_size(), draw_size(), 0.01 + 0.99 * rng.f64());
        let stream = &mut Rng::new(0, "test", draw, 0);
        for region in [
            crops::sample_resized_crop(image, [fraction, 1.0], [0.75, 1.5], stream),
            crops::compute_center_crop(image, view, fraction),
            crops::select_window(image, crops::scale_size(image, [fraction; 2]), Some(stream)),
        ] {
            let [left, top, right, bottom] = get_edges(region);
            assert!(
                0.0 <= left && left < right && right <= image.width as f32,
                "{region:?} of {image}"
            );
            assert!(
                0.0 <= top && top < bottom && bottom <= image.height as f32,
                "{region:?} of {image}"
            );
        }
    }
}

#[test]
fn random_resized_crop_matches_torchvision_in_distribution() {
    const DRAW_COUNT: u64 = 40_000;
    let crop = |image, draw| {
        crops::sample_resized_crop(
            image,
            [0.08, 1.0],
            [0.75, 4.0 / 3.0],
            &mut Rng::new(0, "test", draw, 0),
        )
    };
    // The means of 100,000 draws of RandomResizedCrop.get_params on 640 x 480.
    for (edge, expected) in [139.7, 67.1, 500.6, 413.0].into_iter().enumerate() {
        let sum: f64 = (0..DRAW_COUNT)
            .map(|draw| f64::from(get_edges(crop(create_size(480, 640), draw))[edge]))
            .sum();
        assert!(
            (sum / DRAW_COUNT as f64 - expected).abs() < 2.0,
            "edge {edge}"
        );
    }
    // No crop of that much area fits a strip.
    assert_eq!(
        get_edges(crop(create_size(30, 1000), 0)),
        [480.0, 0.0, 520.0, 30.0]
    );
}

#[test]
fn sides_are_made_divisible_as_in_emo() {
    #[rustfmt::skip]
    let cases = [
        (200.0, 32, 192), (207.9, 32, 192), (208.0, 32, 224), (240.0, 32, 256), (280.0, 32, 288),
        (35.0, 32, 32), (36.0, 32, 64), (143.0, 32, 160), (175.0, 32, 160),
        (0.0, 8, 8), (3.0, 8, 8), (10.0, 8, 16), (12.0, 8, 16), (91.0, 8, 88),
    ];
    for (value, divisor, expected) in cases {
        assert_eq!(make_divisible(value, divisor, None), expected, "{value}");
    }
    assert_eq!(make_divisible(20.0, 8, Some(32)), 32);
    assert_eq!(make_divisible(2.0, 8, Some(3)), 3);
}

#[test]
fn scales_match_emo_but_are_sorted_and_include_the_base() {
    let squares = |count, base| {
        let [base, min_size, max_size] = [base, 160, 320].map(Size::square);
        let sizes = get_scales(count, base, min_size, max_size, 32);
        assert!(sizes.iter().all(|size| size.height == size.width));
        Vec::from_iter(sizes.iter().map(|size| size.height))
    };
    for count in [5, 6, 10] {
        assert_eq!(squares(count, 224), [160, 192, 224, 256, 288, 320]);
    }
    assert_eq!(squares(3, 224), [160, 224, 256, 320]);
    assert_eq!(squares(1, 224), [160, 224]);
    assert_eq!(squares(0, 224), [224]);
    assert_eq!(squares(5, 256), [160, 192, 256, 288, 320]);
    // EMO loses the base here.
    assert_eq!(
        get_scales(
            3,
            create_size(256, 224),
            create_size(192, 160),
            create_size(320, 320),
            32
        ),
        [
            create_size(192, 160),
            create_size(256, 224),
            create_size(256, 256),
            create_size(320, 320)
        ]
    );
    assert_eq!(
        get_scales(
            4,
            create_size(192, 320),
            create_size(128, 256),
            create_size(256, 512),
            32
        ),
        [
            create_size(128, 256),
            create_size(160, 352),
            create_size(192, 320),
            create_size(224, 416),
            create_size(256, 512)
        ]
    );
}
