//! The file of `baton predict --boxes`: boxes by image name, COCO's results or annotations, or the
//! `predictions.jsonl` of a detector.

mod coco;
mod predictions;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_data::Region;
use baton_trainer::tools::JsonPath;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::cli::PredictArgs;
use crate::per_image_file::PerImageFormat;
use crate::predict_inputs::create_region;

/// The default of `DETECT.VISUALIZE_THRESHOLD`, so that a detector's output gives the same subjects as
/// `--detector`.
const DEFAULT_THRESHOLD: f32 = 0.6;
const DEFAULT_CLASS: &str = "person";

const BOXES_FORMAT: PerImageFormat<Vec<Vec<f32>>, Vec<Detection>> = PerImageFormat {
    example: r#"{"image.jpg": [[left, top, right, bottom], ...], ...}"#,
    missing_hint: "use an empty list for an image without boxes",
    duplicate_hint: "put all boxes of an image in one entry",
    convert: |boxes| boxes.iter().map(|values| parse_box(values)).collect(),
};

/// A box as the file states it.
#[derive(Clone)]
struct Detection {
    /// Left, top, right and bottom.
    edges: [f32; 4],
    score: Option<f32>,
    class: Option<String>,
}

/// The content of a file in any of the formats.
struct Detections {
    /// One list for each input image.
    by_image: Vec<Vec<Detection>>,
    /// All classes of the file, also those of other images.
    classes: BTreeSet<String>,
    /// Whether `classes` lists all that the detector knows, and not only those that it found.
    has_complete_classes: bool,
    /// The class to use if the user names none, unless a complete list has only one.
    default_class: &'static str,
}

/// The selected boxes of one image, and the score of each that has one.
pub type ScoredBoxes = (Vec<Region>, Vec<Option<f32>>);

/// The boxes of each of `image_paths` in `file` that have the class and score that `options` select.
pub fn read_boxes(
    file: &Path,
    image_paths: &[PathBuf],
    options: &PredictArgs,
) -> Result<Vec<ScoredBoxes>> {
    read_detections(file, image_paths, options.coco_annotations.as_deref())
        .and_then(|detections| select_boxes(&detections, image_paths, options))
        .with_context(|| file.display().to_string())
}

fn read_detections(
    file: &Path,
    image_paths: &[PathBuf],
    annotations_path: Option<&Path>,
) -> Result<Detections> {
    let text = baton_data::text::read(file)?;
    if text.trim_start().starts_with('[') {
        return coco::parse_results(&text, annotations_path, image_paths);
    }
    ensure!(
        annotations_path.is_none(),
        "--coco-annotations applies only to a list of COCO results"
    );
    let mut keys = Vec::new();
    // The keys before a syntax error still identify the format, whose parser then reports the error.
    let _ = serde_json::Deserializer::from_str(&text).deserialize_map(KeyCollector(&mut keys));
    let has_key = |key: &str| keys.contains(&JsonPath(key.into()));
    if has_key("image") {
        return predictions::parse_predictions(&text, image_paths);
    }
    if has_key("annotations") {
        drop(text);
        return coco::read_annotations(file, image_paths);
    }
    Ok(Detections {
        by_image: BOXES_FORMAT.parse_values(&text, image_paths)?,
        classes: BTreeSet::new(),
        has_complete_classes: false,
        default_class: DEFAULT_CLASS,
    })
}

/// Appends the keys of a JSON object, and skips its values.
struct KeyCollector<'a>(&'a mut Vec<JsonPath>);

impl<'de> Visitor<'de> for KeyCollector<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key()? {
            self.0.push(key);
            map.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

fn parse_box(values: &[f32]) -> Result<Detection> {
    let Some((&edges, rest @ ([] | [_]))) = values.split_first_chunk() else {
        bail!(
            "invalid box {values:?}: expected left, top, right, bottom in pixels, and optionally a score"
        );
    };
    Ok(Detection {
        edges,
        score: rest.first().copied(),
        class: None,
    })
}

/// The item of `classes` that equals `name`, preferably in letter case too.
pub fn find_class<'a>(
    classes: impl IntoIterator<Item = &'a String>,
    name: &str,
) -> Option<&'a String> {
    (classes.into_iter())
        .filter(|class| class.eq_ignore_ascii_case(name))
        .min_by_key(|class| *class != name)
}

/// Returns `None` if the file has no classes.
fn select_class<'a>(
    detections: &'a Detections,
    requested_class: Option<&str>,
) -> Result<Option<&'a String>> {
    let classes = &detections.classes;
    if classes.is_empty() {
        ensure!(
            requested_class.is_none() || detections.by_image.iter().all(Vec::is_empty),
            "--detector-class is set, but the boxes have no class"
        );
        return Ok(None);
    }
    if requested_class.is_none() && detections.has_complete_classes && classes.len() == 1 {
        return Ok(classes.first());
    }
    let name = requested_class.unwrap_or(detections.default_class);
    find_class(classes, name).map(Some).with_context(|| {
        format!("the file has no class {name:?}; choose one of {classes:?} with --detector-class")
    })
}

fn select_boxes(
    detections: &Detections,
    image_paths: &[PathBuf],
    options: &PredictArgs,
) -> Result<Vec<ScoredBoxes>> {
    let class = select_class(detections, options.detector_class.as_deref())?;
    let threshold = options.box_threshold.unwrap_or(DEFAULT_THRESHOLD);
    let select_box = |detection: &Detection| {
        if let (Some(score), None) = (detection.score, options.box_threshold) {
            ensure!(
                (0.0..=1.0).contains(&score),
                "the score is {score}, expected 0 to 1; for another scale, set --box-threshold"
            );
        }
        let is_selected = detection.class.as_ref() == class
            && detection.score.is_none_or(|score| score >= threshold);
        (is_selected.then(|| Ok((create_region(&detection.edges)?, detection.score)))).transpose()
    };
    let select_image_boxes = |(detections, path): (&Vec<Detection>, &PathBuf)| {
        let boxes = detections.iter().enumerate().map(|(index, detection)| {
            select_box(detection).with_context(|| format!("box {index} of {path:?}"))
        });
        boxes.filter_map(Result::transpose).collect()
    };
    let boxes: Vec<ScoredBoxes> = (detections.by_image.iter().zip(image_paths))
        .map(select_image_boxes)
        .collect::<Result<_>>()?;

    let all_detections = || detections.by_image.iter().flatten();
    let has_scores = all_detections().any(|detection| detection.score.is_some());
    let total_count = all_detections().count();
    ensure!(
        has_scores || total_count == 0 || options.box_threshold.is_none(),
        "--box-threshold is set, but the boxes have no scores"
    );
    if has_scores || class.is_some() {
        let selected_count: usize = boxes.iter().map(|(regions, _)| regions.len()).sum();
        let class_text = class.map(|class| format!(", of class {class:?}"));
        let score_text = has_scores.then(|| format!(", with a score of at least {threshold}"));
        log::info!(
            "boxes       {selected_count} of {total_count}{}{}",
            class_text.unwrap_or_default(),
            score_text.unwrap_or_default()
        );
    }
    Ok(boxes)
}
