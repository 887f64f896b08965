use std::collections::HashSet;
use std::fs;

use baton_config::{Size, Split};
use baton_data::random::Rng;
use image::{Rgb, RgbImage, imageops};

use crate::{FIRST_SAMPLE, TestDirectory, open_dataset};

const TRAIN: &str =
    "DATASETS: {TRAIN: {T: {TYPE: ImageList, DATASET_FILE: '@/list.txt', IMG_DIR: '@'}}}";
const MNN: &str = "CLASSIFY.CROP_MODE=mnn CLASSIFY.CROP_FRACTION=[0.875,0.875]";

/// The evaluation view of `image` at `side`, and then `augmented_count` training views.
fn render_views(
    image: &RgbImage,
    overrides: &str,
    side: u32,
    augmented_count: u64,
) -> Vec<RgbImage> {
    let directory = TestDirectory::with_images(&[]);
    image.save(directory.join("a.png")).unwrap();
    fs::write(directory.join("list.txt"), "a.png 1").unwrap();
    let task = directory
        .build_task(TRAIN, &format!("MODEL.IMAGE_SIZE={side} {overrides}"))
        .unwrap();
    let (data, size) = (
        open_dataset(&*task, Split::Train),
        Size::square(side as usize),
    );
    let render_view = |view_index| {
        let (mut view, mut rng) = (
            RgbImage::new(side, side),
            Rng::new(0, "test", view_index, 0),
        );
        data.load(
            FIRST_SAMPLE,
            (view_index > 0).then_some(&mut rng),
            size,
            &mut view,
            &mut [0.0; 2],
        )
        .unwrap();
        view
    };
    (0..=augmented_count).map(render_view).collect()
}

fn generate_noise_image(width: u32, height: u32) -> RgbImage {
    let mut rng = fastrand::Rng::with_seed(0);
    RgbImage::from_fn(width, height, |_, _| Rgb([(); 3].map(|()| rng.u8(..))))
}

#[test]
fn mnn_crop_is_one_corner_aligned_warp_without_antialiasing() {
    let image = generate_noise_image(500, 375);
    let [view, training] = &render_views(&image, MNN, 224, 1)[..] else {
        unreachable!()
    };
    assert!(view == training);
    for (x, y, pixel) in view.enumerate_pixels() {
        let source_position = (
            31.0 + x as f32 * 436.0 / 223.0,
            23.0 + y as f32 * 327.0 / 223.0,
        );
        let expected =
            imageops::interpolate_bilinear(&image, source_position.0, source_position.1).unwrap();
        // The warp's weights have 7 bits, and neighboring noise pixels differ by up to 255.
        assert!(
            (0..3).all(|c| pixel[c].abs_diff(expected[c]) <= 2),
            "at {x}, {y}"
        );
    }
    let [bgr, gray] = ["BGR", "GRAY"].map(|format| {
        render_views(
            &image,
            &format!("{MNN} MODEL.COLOR_FORMAT={format}"),
            224,
            0,
        )
    });
    let [r, g, b] = view[(5, 9)].0;
    let gray_level = (19 * u32::from(r) + 38 * u32::from(g) + 7 * u32::from(b)) >> 6;
    assert_eq!(
        (bgr[0][(5, 9)].0, gray[0][(5, 9)].0),
        ([b, g, r], [gray_level as u8; 3])
    );
}

#[test]
fn random_crops_are_the_same_with_in_memory() {
    let (image, overrides) = (
        generate_noise_image(32, 24),
        format!("{MNN} CLASSIFY.RANDOM_CROP=true"),
    );
    let from_file = render_views(&image, &overrides, 8, 200);
    // A window of 28 x 21 has 5 x 4 positions.
    assert_eq!(HashSet::<_>::from_iter(&from_file).len(), 20);
    assert!(
        from_file
            == render_views(
                &image,
                &format!("{overrides} DATASETS.TRAIN.T.IN_MEMORY=true"),
                8,
                200
            )
    );
}

#[test]
fn padded_views_are_all_the_crops_of_the_padded_image_and_their_mirrors() {
    let (image, mut padded) = (generate_noise_image(12, 12), RgbImage::new(14, 14));
    imageops::replace(&mut padded, &image, 1, 1);
    let crops = (0..9)
        .map(|position| imageops::crop_imm(&padded, position % 3, position / 3, 12, 12).to_image());
    let expected: HashSet<_> = crops
        .flat_map(|crop| [imageops::flip_horizontal(&crop), crop])
        .collect();
    let views = render_views(
        &image,
        "CLASSIFY.CROP_MODE=padded CLASSIFY.CROP_PADDING=1",
        12,
        200,
    );
    assert!(views[0] == image && HashSet::from_iter(views) == expected);
}

#[test]
fn evaluation_uses_the_center_crop_and_only_training_is_augmented() {
    // The shorter side is 28 / 0.875 already.
    let image = generate_noise_image(40, 32);
    let center = imageops::crop_imm(&image, 6, 2, 28, 28).to_image();
    let no_augmentation = "CLASSIFY.CROP_MODE=center CLASSIFY.FLIP_RATE=0";
    assert!(
        render_views(&image, no_augmentation, 28, 5)
            .iter()
            .all(|view| *view == center)
    );
    for overrides in ["", &format!("{no_augmentation} CLASSIFY.AUTO_AUGMENT=svhn")] {
        let views = render_views(&image, overrides, 28, 40);
        assert!(views[0] == center && HashSet::<_>::from_iter(&views).len() > 15);
    }
}
