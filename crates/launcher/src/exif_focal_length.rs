//! The focal length of an image in pixels, from its EXIF tags.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use baton_data::Image;
use exif::{Exif, In, Tag, Value};

/// The diagonal of the 36 x 24 mm frame.
const FULL_FRAME_DIAGONAL_MM: f64 = 43.267;
/// The relative change of the aspect ratio up to which an image counts as resized, and not cropped.
const ASPECT_RATIO_TOLERANCE: f64 = 0.02;

/// `None` if the file is unreadable, lacks the tags, or was cropped to another aspect ratio after
/// they were written. A resized image is accounted for.
pub fn read_focal_length(path: &Path) -> Option<f32> {
    let mut file = BufReader::new(File::open(path).ok()?);
    let tags = exif::Reader::new().read_from_container(&mut file).ok()?;
    let size = Image::open(path).ok()?.size();
    let [long_side, short_side] = sort_sides([size.width as f64, size.height as f64]);
    let original_sides = get_positive_number(&tags, Tag::PixelXDimension)
        .zip(get_positive_number(&tags, Tag::PixelYDimension))
        .map_or([long_side, short_side], |sides| sort_sides(sides.into()));
    let scale = long_side / original_sides[0];
    if (short_side / original_sides[1] / scale - 1.0).abs() > ASPECT_RATIO_TOLERANCE {
        return None;
    }
    let pixels = match get_positive_number(&tags, Tag::FocalLengthIn35mmFilm) {
        Some(millimeters) => millimeters / FULL_FRAME_DIAGONAL_MM * long_side.hypot(short_side),
        None => {
            get_positive_number(&tags, Tag::FocalLength)?
                * get_pixels_per_millimeter(&tags)?
                * scale
        }
    };
    Some(pixels as f32)
}

/// The longer side first, since an orientation tag may have been applied.
fn sort_sides([first, second]: [f64; 2]) -> [f64; 2] {
    [first.max(second), first.min(second)]
}

/// The sensor's resolution.
fn get_pixels_per_millimeter(tags: &Exif) -> Option<f64> {
    let millimeters_per_unit = match get_positive_number(tags, Tag::FocalPlaneResolutionUnit) {
        None | Some(2.0) => 25.4,
        Some(3.0) => 10.0,
        Some(4.0) => 1.0,
        Some(_) => return None,
    };
    Some(get_positive_number(tags, Tag::FocalPlaneXResolution)? / millimeters_per_unit)
}

/// Cameras write 0 for an unknown value.
fn get_positive_number(tags: &Exif, tag: Tag) -> Option<f64> {
    let number = match &tags.get_field(tag, In::PRIMARY)?.value {
        Value::Rational(values) => values.first()?.to_f64(),
        // Pillow writes this type for a Python float.
        Value::Double(values) => *values.first()?,
        value => value.get_uint(0)?.into(),
    };
    (number > 0.0 && number.is_finite()).then_some(number)
}
