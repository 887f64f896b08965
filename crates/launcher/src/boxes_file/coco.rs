//! COCO's lists of detection results, and its annotation files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_data::coco::{CocoFile, Flag, Id, Numbers};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{DEFAULT_CLASS, Detection, Detections};
use crate::per_image_file::{find_entries, get_required_entries, normalize_path};

/// The id of `person` among COCO's own categories.
const PERSON_ID: &str = "1";
/// COCO's own file names end in the image's id, padded to this length.
const ID_DIGIT_COUNT: usize = 12;

/// A result or an annotation.
#[derive(Deserialize)]
#[serde(expecting = "an object with `image_id`, `category_id` and `bbox`")]
struct CocoBox {
    image_id: Id,
    /// Not in the standard, but some detectors write it.
    file_name: Option<String>,
    category_id: Id,
    bbox: Numbers,
    score: Option<f32>,
    iscrowd: Option<Flag>,
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
}

impl CocoBox {
    fn to_detection(&self, class: String) -> Result<Detection> {
        let [x, y, width, height] = self.bbox.to_bbox()?;
        Ok(Detection {
            edges: [x, y, x + width, y + height],
            score: self.score,
            class: Some(class),
        })
    }
}

/// Parses a list of results, whose ids refer to the file at `annotations_path` if there is one.
pub(super) fn parse_results(
    text: &str,
    annotations_path: Option<&Path>,
    image_paths: &[PathBuf],
) -> Result<Detections> {
    let results: Vec<CocoBox> = serde_json::from_str(text).context(
        r#"expected COCO results, [{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}, ...]"#,
    )?;
    match annotations_path {
        Some(path) => {
            let file =
                CocoFile::<IgnoredAny, Category>::read(path).context("--coco-annotations")?;
            match_by_annotations(&results, &file, image_paths)
        }
        None => match_by_names(&results, image_paths),
    }
}

/// Reads the labeled boxes of an annotation file.
pub(super) fn read_annotations(path: &Path, image_paths: &[PathBuf]) -> Result<Detections> {
    let file = CocoFile::<CocoBox, Category>::read(path)?;
    match_by_annotations(&file.annotations, &file, image_paths)
}

/// Takes the file name and the class name of each of `boxes` from `file`.
fn match_by_annotations<A>(
    boxes: &[CocoBox],
    file: &CocoFile<A, Category>,
    image_paths: &[PathBuf],
) -> Result<Detections> {
    let names: HashMap<_, _> = (file.images.iter())
        .map(|image| (&image.id, normalize_path(image.file_name.as_ref())))
        .collect();
    ensure!(
        names.len() == file.images.len(),
        "two items of `images` have the same id"
    );
    let class_names: HashMap<_, _> = (file.categories.iter())
        .map(|category| (&category.id, &category.name))
        .collect();
    let mut entries: HashMap<_, _> = (names.values().map(|name| (name.clone(), vec![]))).collect();
    for (index, item) in boxes.iter().enumerate() {
        let mut add_box = || {
            let name = (names.get(&item.image_id))
                .with_context(|| format!("image_id {} is not in `images`", item.image_id))?;
            let class = class_names.get(&item.category_id).with_context(|| {
                format!("category_id {} is not in `categories`", item.category_id)
            })?;
            let detection = item.to_detection(class.to_string())?;
            entries.entry(name.clone()).or_default().push(detection);
            anyhow::Ok(())
        };
        if !item.iscrowd.is_some_and(Flag::is_set) {
            add_box().with_context(|| format!("item {index}"))?;
        }
    }
    let hint = "`images` of the COCO annotations must list it";
    Ok(Detections {
        by_image: get_required_entries(&entries, image_paths, hint)?,
        classes: class_names.into_values().cloned().collect(),
        has_complete_classes: true,
        default_class: DEFAULT_CLASS,
    })
}

/// The ids that the file name of `path` implies. The number in `frame7.jpg` is not one, since an
/// annotation file may number its images differently.
fn list_implied_ids(path: &Path) -> Vec<Id> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let digits = stem.rsplit('_').next().unwrap_or_default();
    let number = (digits.parse().ok()).filter(|_| digits.len() == ID_DIGIT_COUNT);
    (number.map(Id::Number).into_iter())
        .chain([Id::Text(stem.into())])
        .collect()
}

/// Matches `results` to `image_paths` by their `file_name`, or an `image_id` that is a name.
fn match_by_names(results: &[CocoBox], image_paths: &[PathBuf]) -> Result<Detections> {
    const HINT: &str = "name the annotation file that defines the ids with --coco-annotations";
    let mut names_by_id = HashMap::new();
    for path in image_paths {
        let name = normalize_path(path.file_name().unwrap_or_default().as_ref());
        for id in list_implied_ids(path) {
            if let Some(other_name) = names_by_id.insert(id, name.clone()) {
                ensure!(
                    other_name == name,
                    "{other_name:?} and {name:?} imply the same image_id; {HINT}"
                );
            }
        }
    }
    let (mut entries, mut classes) = (HashMap::<_, Vec<_>>::new(), BTreeSet::new());
    for (index, item) in results.iter().enumerate() {
        let class = match &item.category_id {
            Id::Number(number) => number.to_string(),
            Id::Text(text) => text.to_string(),
        };
        classes.insert(class.clone());
        let detection = (item.to_detection(class)).with_context(|| format!("item {index}"))?;
        let implied_name = names_by_id.get(&item.image_id);
        let name = match (&item.file_name, implied_name, &item.image_id) {
            (Some(name), _, _) => normalize_path(name.as_ref()),
            (None, Some(name), _) => name.clone(),
            (None, None, Id::Text(name)) => normalize_path(Path::new(&**name)),
            (None, None, Id::Number(_)) => continue,
        };
        entries.entry(name).or_default().push(detection);
    }

    // An image without detections has no result, so a missing entry alone is no error.
    let matches = find_entries(&entries, image_paths)?;
    let has_numeric_ids = (results.iter())
        .any(|item| item.file_name.is_none() && matches!(item.image_id, Id::Number(_)));
    let has_number = |path: &Path| matches!(list_implied_ids(path)[0], Id::Number(_));
    let lacks_id = |(path, entry): &(&PathBuf, &Option<_>)| entry.is_none() && !has_number(path);
    if has_numeric_ids && let Some((path, _)) = image_paths.iter().zip(&matches).find(lacks_id) {
        bail!("cannot tell the image_id of {path:?}; {HINT}");
    }
    ensure!(
        results.is_empty() || matches.iter().any(Option::is_some),
        "no result belongs to an input image, such as {:?}; {HINT}",
        image_paths[0]
    );
    // A person has the id 1 in COCO and 0 in YOLO's numbering, so a file with both is ambiguous.
    let default_class = match (classes.contains("0"), classes.contains(PERSON_ID)) {
        (false, true) => PERSON_ID,
        (true, _) if classes.len() == 1 => "0",
        _ => DEFAULT_CLASS,
    };
    Ok(Detections {
        by_image: (matches.into_iter())
            .map(|entry| entry.cloned().unwrap_or_default())
            .collect(),
        has_complete_classes: false,
        default_class,
        classes,
    })
}
