use baton_config::{Config, Fill, Interpolation, Policy};
use baton_data::augment::{AutoAugment, Canvas, MAGNITUDE_BIN_COUNT, Operation, get_sub_policies};
use baton_data::random::Rng;
use image::{Rgb, RgbImage};

use crate::{create_noise_image, create_size};

const INTERPOLATIONS: [&str; 4] = ["nearest", "bilinear", "bicubic", "area"];

fn apply_to_copy(
    augment: AutoAugment,
    image: &RgbImage,
    operation: Operation,
    bin: u8,
    negated: bool,
) -> RgbImage {
    let mut image = image.clone();
    augment
        .apply_operation(&mut (&mut image).into(), operation, bin, negated)
        .unwrap();
    image
}

#[test]
fn each_invalid_argument_has_its_own_error_in_a_call_and_in_a_config() {
    let cases: [(_, _, &[i64], _, _); 5] = [
        (
            "invalid",
            "invalid",
            &[300],
            "AUTO_AUGMENT",
            "`imagenet`, `cifar10` or `svhn`; found `invalid`",
        ),
        (
            "svhn",
            "invalid",
            &[300],
            "AUGMENT_INTERPOLATION",
            "`bicubic` or `area`; found `invalid`",
        ),
        (
            "svhn",
            "area",
            &[10, 10],
            "AUGMENT_FILL",
            "or 3 for red, green and blue; found `[10,10]`",
        ),
        (
            "svhn",
            "area",
            &[300],
            "AUGMENT_FILL",
            "the interval from 0 to 255; found `[300]`",
        ),
        (
            "svhn",
            "area",
            &[0, -1, 0],
            "AUGMENT_FILL",
            "the interval from 0 to 255",
        ),
    ];
    for (policy, interpolation, fill, key, expected_substring) in cases {
        let error = AutoAugment::parse(policy, interpolation, fill).unwrap_err();
        assert!(error.to_string().contains(expected_substring), "{error}");
        let text = format!(
            "CLASSIFY: {{AUTO_AUGMENT: {policy}, AUGMENT_INTERPOLATION: {interpolation}, AUGMENT_FILL: {fill:?}}}"
        );
        let error = Config::from_yaml(&text, &[]).unwrap_err();
        assert_eq!(error.key().unwrap(), format!("CLASSIFY.{key}"));
        assert!(error.to_string().contains(expected_substring), "{error}");
    }
    let error = Config::from_yaml("CLASSIFY: {AUTO_AUGMENT: svhn, AUGMENT_FILL: 0.5}", &[]);
    assert!(error.unwrap_err().to_string().contains("integer levels"));

    let parsed = AutoAugment::parse("CIFAR10", "Bicubic", &[20]).unwrap();
    assert_eq!(
        (parsed.policy, parsed.interpolation, parsed.fill),
        (Policy::Cifar10, Interpolation::Bicubic, Fill([20; 3]))
    );
    assert!(Canvas::new(&mut [0; 16], create_size(2, 2)).is_err());
    let mut image = RgbImage::new(2, 2);
    assert!(
        parsed
            .apply_operation(
                &mut (&mut image).into(),
                Operation::Rotate,
                MAGNITUDE_BIN_COUNT,
                false
            )
            .is_err()
    );
}

#[test]
fn magnitudes_match_torchvision() {
    let augment = AutoAugment {
        fill: Fill([1, 2, 3]),
        ..AutoAugment::default()
    };
    let white = RgbImage::from_pixel(224, 32, Rgb([255; 3]));
    let count_filled_pixels = |operation, bin| {
        let translated = apply_to_copy(augment, &white, operation, bin, bin % 2 == 0);
        translated
            .pixels()
            .filter(|pixel| pixel.0 == [1, 2, 3])
            .count()
    };
    let right = [0, 11, 22, 33, 45, 56, 67, 78, 90, 101];
    let down = [0, 1, 3, 4, 6, 8, 9, 11, 12, 14];
    let expected_level = [255, 255, 254, 254, 252, 252, 248, 248, 240, 240];
    for (bin, ((right, down), expected_level)) in
        (0..).zip(right.into_iter().zip(down).zip(expected_level))
    {
        assert_eq!(count_filled_pixels(Operation::TranslateX, bin), right * 32);
        assert_eq!(count_filled_pixels(Operation::TranslateY, bin), down * 224);
        assert_eq!(
            apply_to_copy(augment, &white, Operation::Posterize, bin, false)[(0, 0)].0,
            [expected_level; 3]
        );
    }
}

#[test]
fn the_first_bin_changes_nothing_and_a_flat_image_stays_flat_at_any_size() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let (width, height, level) = (rng.u32(..9), rng.u32(..9), rng.u8(..));
        let augment =
            AutoAugment::parse("svhn", INTERPOLATIONS[round % 4], &[level.into()]).unwrap();
        let (image, flat) = (
            create_noise_image(rng, width, height),
            RgbImage::from_pixel(width, height, Rgb([level; 3])),
        );
        for operation in Operation::ALL {
            use Operation::*;
            if !matches!(operation, Solarize | AutoContrast | Equalize | Invert) {
                assert_eq!(
                    apply_to_copy(augment, &image, operation, 0, rng.bool()),
                    image,
                    "{operation:?}"
                );
            }
            let result = apply_to_copy(
                augment,
                &flat,
                operation,
                rng.u8(..MAGNITUDE_BIN_COUNT),
                rng.bool(),
            );
            assert!(
                result == flat || matches!(operation, Brightness | Posterize | Solarize | Invert),
                "{operation:?}"
            );
        }
    }
}

#[test]
fn a_policy_applies_its_steps_with_their_probabilities() {
    let image = create_noise_image(&mut fastrand::Rng::with_seed(2), 24, 24);
    for policy in [Policy::ImageNet, Policy::Cifar10, Policy::Svhn] {
        // Every result that the table allows, with its probability.
        let augment = AutoAugment {
            policy,
            ..AutoAugment::default()
        };
        let mut expected = std::collections::HashMap::<_, f32>::new();
        for pair in get_sub_policies(policy) {
            let mut results = vec![(image.clone(), 1.0 / 25.0)];
            for step in pair {
                let branch = |(before, p): (RgbImage, f32)| {
                    let [a, b] = [false, true].map(|negated| {
                        (
                            apply_to_copy(augment, &before, step.operation, step.bin, negated),
                            p * step.probability / 2.0,
                        )
                    });
                    [a, b, (before, p * (1.0 - step.probability))]
                };
                results = results.into_iter().flat_map(branch).collect();
            }
            for (result, p) in results {
                *expected.entry(result).or_default() += p;
            }
        }
        const DRAW_COUNT: u64 = 20_000;
        for draw in 0..DRAW_COUNT {
            let mut result = image.clone();
            augment.apply(&mut (&mut result).into(), &mut Rng::new(0, "test", draw, 0));
            *expected.get_mut(&result).expect("a result of the table") -= 1.0 / DRAW_COUNT as f32;
        }
        assert!(
            expected.values().all(|error| error.abs() < 0.01),
            "{policy}"
        );
    }
}
