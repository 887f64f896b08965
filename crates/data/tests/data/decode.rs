use baton_config::{Config, Size};
use baton_data::Image;

use crate::support::{
    assert_close, assert_fails, get_fixture_path, read_expected_array, read_rgb_image,
};

#[test]
fn jpegs_decode_as_in_pillow_with_exif_ignored() {
    for name in ["turned.jpg", "grey.jpg", "cmyk.jpg"] {
        let image = read_rgb_image(&get_fixture_path(name)).unwrap();
        assert_eq!(image.dimensions(), (61, 45));
        assert_close(image.as_raw(), &read_expected_array(name), 1.0);
    }
}

#[test]
fn subsampled_cmyk_matches_pillow_except_for_the_upsampling_filter() {
    let (image, expected) = (
        read_rgb_image(&get_fixture_path("cmyk420.jpg")).unwrap(),
        read_expected_array("cmyk420.jpg"),
    );
    let errors = image
        .iter()
        .zip(&expected)
        .map(|(&actual, expected)| (f32::from(actual) - expected).abs());
    assert_eq!(image.len(), expected.len());
    assert_close(&[errors.sum::<f32>() / expected.len() as f32], &[0.0], 1.0);
}

#[test]
fn the_format_is_detected_from_the_content() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("png.JPEG");
    std::fs::copy(get_fixture_path("photo.png"), &path).unwrap();
    assert_eq!(
        read_rgb_image(&path).unwrap(),
        image::open(get_fixture_path("photo.png"))
            .unwrap()
            .into_rgb8()
    );
    std::fs::write(&path, "<html>").unwrap();
    assert_fails(read_rgb_image(&path), &["png.JPEG", "not a JPEG, PNG"]);
}

#[test]
fn truncated_files_are_errors() {
    for name in ["turned.jpg", "grey.jpg", "photo.png"] {
        let bytes = std::fs::read(get_fixture_path(name)).unwrap();
        for len in (0..bytes.len() - 32).step_by(13) {
            assert!(
                Image::from_bytes(&bytes[..len])
                    .and_then(|image| image.to_rgb())
                    .is_err(),
                "{name} truncated to {len} of {} bytes",
                bytes.len()
            );
        }
    }
}

#[test]
fn too_many_pixels_are_rejected_from_the_header() {
    let mut bytes = std::fs::read(get_fixture_path("turned.jpg")).unwrap();
    let frame = bytes
        .windows(2)
        .position(|marker| marker == [0xff, 0xc0])
        .unwrap();
    bytes[frame + 5..frame + 9].copy_from_slice([20_000u16.to_be_bytes(); 2].as_flattened());
    assert_fails(Image::from_bytes(bytes), &["20000 x 20000", "limits"]);
}

#[test]
fn labels_for_another_size_are_rejected_and_point_to_exif() {
    let open = |applies_orientation: bool, width, height| {
        let config = Config::from_yaml(
            "{}",
            &[format!("DATASETS.EXIF_ORIENTATION={applies_orientation}")],
        )?;
        Image::open(&get_fixture_path("turned.jpg"))?
            .with_expected_size(Size { height, width })
            .apply_config(&config)
    };
    open(false, 61, 45).unwrap();
    open(true, 45, 61).unwrap();
    assert_fails(
        open(false, 45, 61),
        &["is 61 x 45", "of 45 x 61", "EXIF_ORIENTATION=true"],
    );
    assert_fails(open(true, 61, 45), &["EXIF_ORIENTATION=false"]);
    assert_fails(open(false, 122, 90), &["of 122 x 90", "resized"]);
}

#[test]
fn a_rotated_image_needs_the_key_unless_its_stated_size_decides() {
    let rotated_90 = std::fs::read(get_fixture_path("turned.jpg")).unwrap();
    // The orientation's tag, type and count precede its value, in big-endian order.
    let field = [0x01, 0x12, 0, 3, 0, 0, 0, 1, 0];
    let value_index = rotated_90
        .windows(field.len())
        .position(|bytes| bytes == field)
        .unwrap()
        + field.len();
    let stored_size = Size {
        height: 45,
        width: 61,
    };
    for (orientation, stated_size, is_decided) in [
        (1, None, true),
        (3, Some(stored_size), false),
        (2, Some(stored_size), false),
        (6, Some(stored_size), true),
        (6, None, false),
    ] {
        let mut bytes = rotated_90.clone();
        bytes[value_index] = orientation;
        let configure = |value: &str| {
            let config = Config::from_yaml("{}", &[format!("DATASETS.EXIF_ORIENTATION={value}")])?;
            let image = stated_size
                .into_iter()
                .fold(Image::from_bytes(&bytes[..])?, Image::with_expected_size);
            anyhow::Ok(image.apply_config(&config)?.size())
        };
        assert_eq!(configure("false").unwrap(), stored_size);
        match is_decided {
            true => assert_eq!(configure("null").unwrap(), stored_size),
            false => assert_fails(configure("null"), &["DATASETS.EXIF_ORIENTATION=true"]),
        }
    }
}
