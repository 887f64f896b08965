//! The `predictions.jsonl` that `baton predict` writes for a detector.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use baton_trainer::tools::JsonPath;
use serde::Deserialize;

use super::{DEFAULT_CLASS, Detection, Detections};
use crate::per_image_file::{get_required_entries, normalize_path};

#[derive(Deserialize)]
struct Line {
    image: JsonPath,
    detections: Option<Vec<StoredDetection>>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct StoredDetection {
    class: String,
    score: f32,
    #[serde(rename = "box")]
    edges: [f32; 4],
}

pub(super) fn parse_predictions(text: &str, image_paths: &[PathBuf]) -> Result<Detections> {
    let (mut entries, mut classes) = (HashMap::new(), BTreeSet::new());
    for line in serde_json::Deserializer::from_str(text).into_iter() {
        let line: Line = line.context("expected the predictions.jsonl of a detector")?;
        if line.error.is_some() {
            continue;
        }
        let path = line.image.0;
        let stored_detections = line.detections.with_context(|| {
            format!("the line of {path:?} has no `detections`; expected the output of a detector")
        })?;
        classes.extend(stored_detections.iter().map(|stored| stored.class.clone()));
        let convert = |stored: StoredDetection| Detection {
            edges: stored.edges,
            score: Some(stored.score),
            class: Some(stored.class),
        };
        let detections: Vec<_> = stored_detections.into_iter().map(convert).collect();
        ensure!(
            entries.insert(normalize_path(&path), detections).is_none(),
            "{path:?} has two lines; remove one"
        );
    }
    let hint = "run the detector on it, and give both commands the same path";
    Ok(Detections {
        by_image: get_required_entries(&entries, image_paths, hint)?,
        classes,
        has_complete_classes: false,
        default_class: DEFAULT_CLASS,
    })
}
