//! COCO's JSON files, with the variant encodings that labeling tools write.

use std::borrow::Cow;
use std::fmt;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::de::{DeserializeOwned, DeserializeSeed, Error, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::text;

/// A file, with the annotations and categories of a task.
#[derive(Deserialize)]
#[serde(expecting = "an object with `images`, `annotations` and `categories`")]
#[expect(missing_docs, reason = "the names are self-explanatory")]
pub struct CocoFile<A, C> {
    pub images: Vec<CocoImage>,
    pub annotations: Vec<A>,
    pub categories: Vec<C>,
    #[serde(default)]
    info: Value,
}

impl<A: DeserializeOwned, C: DeserializeOwned> CocoFile<A, C> {
    /// Parses the file at `path`. An error names the file and the JSON path of the invalid value.
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read(path)?;
        let text = replace_non_finite_with_null(&text);
        let mut json = serde_json::Deserializer::from_str(&text);
        let mut parse = || {
            let mut file: Self = serde_path_to_error::deserialize(&mut json)?;
            json.end()?;
            // Label Studio writes the size of the stored image, but its labels refer to the upright image.
            if file.info["contributor"] == "Label Studio" {
                file.images.iter_mut().for_each(|image| image.width = None);
            }
            anyhow::Ok(file)
        };
        parse().with_context(|| format!("{}: not a COCO file for this task", path.display()))
    }
}

/// Python writes `NaN`, `Infinity` and `-Infinity`, which JSON lacks. Each becomes `null`.
fn replace_non_finite_with_null(json: &str) -> Cow<'_, str> {
    let (mut output, mut copied_end, mut scanned_end) = (String::new(), 0, 0);
    let (mut is_in_string, mut is_escaped) = (false, false);
    for offset in memchr::memchr2_iter(b'N', b'I', json.as_bytes()) {
        let starts_at_offset =
            |literal: &&str| offset >= copied_end && json[offset..].starts_with(literal);
        let Some(literal) = ["NaN", "Infinity"].into_iter().find(starts_at_offset) else {
            continue;
        };
        for byte in json[scanned_end..offset].bytes() {
            is_in_string ^= byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
        }
        scanned_end = offset;
        if !is_in_string {
            output.extend([json[copied_end..offset].trim_end_matches('-'), "null"]);
            copied_end = offset + literal.len();
        }
    }
    match copied_end {
        0 => json.into(),
        _ => (output + &json[copied_end..]).into(),
    }
}

/// A list of numbers, in which `null` is NaN. Roboflow writes some numbers as strings, and MMPose nests
/// each keypoint of some datasets in a separate list.
pub struct Numbers(pub Box<[f32]>);

impl<'de> Deserialize<'de> for Numbers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut numbers = Vec::new();
        deserializer.deserialize_seq(NumberCollector(&mut numbers))?;
        Ok(Self(numbers.into()))
    }
}

/// Appends the numbers of a value, in order.
struct NumberCollector<'a>(&'a mut Vec<f32>);

impl<'de> DeserializeSeed<'de> for NumberCollector<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NumberCollector<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number, or a list of numbers")
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.0.push(number as f32);
        Ok(())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.visit_f64(number as f64)
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.visit_f64(f64::NAN)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match text.trim().parse() {
            Ok(number) => self.visit_f64(number),
            Err(_) => Err(E::invalid_type(Unexpected::Str(text), &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(NumberCollector(self.0))?.is_some() {}
        Ok(())
    }
}

impl Numbers {
    /// The x, y, width and height of a `bbox`.
    pub fn to_bbox(&self) -> Result<[f32; 4]> {
        match *self.0 {
            [x, y, width, height]
                if width >= 0.0 && height >= 0.0 && (x + width + y + height).is_finite() =>
            {
                Ok([x, y, width, height])
            }
            _ => bail!(
                "`bbox` is {:?}, expected a finite [x, y, width, height] with no negative size",
                self.0
            ),
        }
    }
}

/// Also accepts `7.0`, which pandas writes for an integer column that has had a missing value.
fn deserialize_integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let number = serde_json::Number::deserialize(deserializer)?;
    let integral_value = number
        .as_f64()
        .filter(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(53));
    (number.as_i64().or(integral_value.map(|x| x as i64)))
        .ok_or_else(|| Error::custom("not an integer"))
}

/// The id of an image or a category.
#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged, expecting = "an id must be an integer or a string")]
#[expect(missing_docs, reason = "the names are self-explanatory")]
pub enum Id {
    Number(#[serde(deserialize_with = "deserialize_integer")] i64),
    Text(Box<str>),
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => write!(formatter, "{number}"),
            Self::Text(text) => write!(formatter, "{text:?}"),
        }
    }
}

/// `iscrowd`
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "iscrowd must be 0, 1, false or true")]
#[expect(missing_docs, reason = "the names are self-explanatory")]
pub enum Flag {
    Number(#[serde(deserialize_with = "deserialize_integer")] i64),
    Bool(bool),
}

impl Flag {
    /// Whether it is true, or not 0.
    pub fn is_set(self) -> bool {
        matches!(self, Self::Number(1..) | Self::Bool(true))
    }
}

/// An item of `images`.
#[derive(Deserialize)]
pub struct CocoImage {
    /// The value of `image_id` in its annotations.
    pub id: Id,
    /// Its path, relative to the image directory.
    pub file_name: String,
    #[serde(default, deserialize_with = "deserialize_side")]
    width: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "deserialize_side")]
    height: Option<NonZeroU32>,
}

impl CocoImage {
    /// Its width and height, if the file states both.
    pub fn size(&self) -> Option<[NonZeroU32; 2]> {
        Some([self.width?, self.height?])
    }
}

/// Accepts `640`, `640.0` and `"640"`. Any other value means that the size is unknown.
fn deserialize_side<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<NonZeroU32>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let pixels = (value.as_f64()).or_else(|| value.as_str()?.trim().parse().ok());
    Ok(pixels.and_then(|pixels| NonZeroU32::new(pixels as u32)))
}

/// The path of the image `file_name` under `directory`.
pub fn locate_image(directory: &Path, file_name: &str) -> PathBuf {
    // Labeling tools on Windows write backslashes.
    let file_name = file_name.replace('\\', "/");
    let path = directory.join(&file_name);
    // Label Studio may write a path on its server. The names of uploaded files are unique.
    let mut components = file_name.rsplit('/');
    match [(); 3].map(|()| components.next()) {
        [Some(name), Some(project), Some("upload")]
            if project.parse::<u32>().is_ok() && !path.exists() =>
        {
            directory.join(name)
        }
        _ => path,
    }
}
