use baton_config::{ColorFormat, Fill};
use baton_data::augment::{Axes, Canvas, denormalize};
use image::{Rgb, RgbImage, imageops};

use crate::{create_noise_image, create_size};

#[test]
fn flips_and_translations_equal_those_of_the_image_crate() {
    let rng = &mut fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let (width, height) = (rng.u32(1..70), rng.u32(1..12));
        let image = create_noise_image(rng, width, height);
        let (mut flipped, mut moved) = (image.clone(), image.clone());
        Canvas::from(&mut flipped).flip();
        assert_eq!(flipped, imageops::flip_horizontal(&image));

        let (right, down) = (rng.isize(-40..40), rng.isize(-8..8));
        Canvas::from(&mut moved).translate(right, down, Fill([1, 2, 3]));
        let mut expected = RgbImage::from_pixel(width, height, Rgb([1, 2, 3]));
        imageops::replace(&mut expected, &image, right as i64, down as i64);
        assert_eq!(moved, expected);
    }
}

#[test]
fn colors_convert_as_in_mnn() {
    let convert_pixels = |format| {
        let mut bytes = [255, 0, 0, 0, 255, 0, 0, 0, 255, 255, 255, 255];
        Canvas::new(&mut bytes, create_size(2, 2))
            .unwrap()
            .convert(format);
        bytes
    };
    assert_eq!(
        convert_pixels(ColorFormat::Gray),
        [75, 151, 27, 255].map(|gray| [gray; 3]).as_flattened()
    );
    assert_eq!(
        convert_pixels(ColorFormat::Bgr)[..9],
        [0, 0, 255, 0, 255, 0, 255, 0, 0]
    );
}

#[test]
fn denormalizing_returns_every_level_of_an_image_or_a_batch() {
    let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let image = RgbImage::from_fn(32, 8, |x, y| {
        Rgb([0, 85, 170].map(|start| (start + 32 * y + x) as u8))
    });
    let standard =
        |pixel: &Rgb<u8>, c: usize| (f32::from(pixel[c]) / 255.0 - mean[c] as f32) / std[c] as f32;
    let last: Vec<_> = image
        .pixels()
        .flat_map(|pixel| [0, 1, 2].map(|c| standard(pixel, c)))
        .collect();
    let first: Vec<_> = (0..3)
        .flat_map(|c| image.pixels().map(move |pixel| standard(pixel, c)))
        .collect();
    let to_images =
        |values: &[f32], axes| denormalize(values, create_size(8, 32), axes, (mean, std));

    assert_eq!(
        to_images(&last, Axes::ChannelsLast).unwrap(),
        std::slice::from_ref(&image)
    );
    let batch = [vec![9.0; 768], first, vec![-9.0; 768]].concat();
    let [white, black] = [255, 0].map(|level| RgbImage::from_pixel(32, 8, Rgb([level; 3])));
    assert_eq!(
        to_images(&batch, Axes::ChannelsFirst).unwrap(),
        [white, image, black]
    );
    assert!(to_images(&last[1..], Axes::ChannelsLast).is_err());
}
