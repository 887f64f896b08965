//! The input images of `baton predict`, with their bounding boxes and focal lengths.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_data::Region;
use baton_data::walk::{has_image_extension, walk_files};
use baton_trainer::PredictionInput;
use baton_trainer::outputs::Destination;
use baton_trainer::tools::compare_paths_naturally;
use image::ImageFormat;
use rayon::prelude::*;

use crate::boxes_file::read_boxes;
use crate::cli::{FocalLength, PredictArgs};
use crate::exif_focal_length::read_focal_length;
use crate::per_image_file::PerImageFormat;

/// Image formats that the `image` crate does not recognize.
const UNSUPPORTED_EXTENSIONS: [&str; 9] = [
    "heic", "heif", "jxl", "jp2", "dng", "cr2", "cr3", "nef", "arw",
];

const FOCAL_LENGTHS_FORMAT: PerImageFormat<Option<f32>, Option<f32>> = PerImageFormat {
    example: r#"{"image.jpg": pixels, ...}"#,
    missing_hint: "use null for an unknown focal length",
    duplicate_hint: "an image has one focal length",
    convert: |pixels| pixels.map(check_focal_length).transpose(),
};

/// Removes the file and directory paths from `arguments`, and leaves one element per override.
pub fn extract_paths(arguments: &mut Vec<String>) -> Result<Vec<PathBuf>> {
    let (mut paths, mut remaining) = (Vec::new(), std::mem::take(arguments).into_iter());
    while let Some(argument) = remaining.next() {
        if Path::new(&argument).exists() {
            paths.push(argument.into());
        } else if argument.contains('=') || argument.starts_with('~') && !argument.contains('/') {
            arguments.push(argument);
        } else {
            // `KEY VALUE`, unless it is a mistyped path, which would consume the next argument.
            let is_key = argument.contains('.')
                && !argument.contains(|c: char| c == '/' || c.is_lowercase())
                && !is_image(argument.as_ref());
            let value = remaining
                .next()
                .filter(|value| is_key && !is_image(value.as_ref()));
            let value =
                value.with_context(|| format!("no such file or directory: {argument:?}"))?;
            arguments.push(format!("{argument}={value}"));
        }
    }
    ensure!(
        !paths.is_empty(),
        "expected at least one image file or directory"
    );
    Ok(paths)
}

fn is_image(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    is_supported_image(path)
        || ImageFormat::from_extension(extension).is_some()
        || (UNSUPPORTED_EXTENSIONS.iter())
            .any(|unsupported| extension.eq_ignore_ascii_case(unsupported))
}

fn is_supported_image(path: &Path) -> bool {
    has_image_extension(path)
        || ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
}

/// The files that the path arguments of `predict` expand to.
#[derive(Default)]
pub struct InputFiles {
    pub image_paths: Vec<PathBuf>,
    skipped_paths: Vec<PathBuf>,
}

impl InputFiles {
    /// The files of `paths`, and the images at any depth in its directories in natural order, except
    /// the earlier outputs in `destination`. A warning counts the other files.
    pub fn list(paths: &[PathBuf], destination: &Destination) -> Result<Self> {
        let mut inputs = Self::default();
        for path in paths {
            if !path.is_dir() {
                inputs.image_paths.push(path.clone());
                continue;
            }
            let files = walk_files(path).and_then(Iterator::collect::<Result<Vec<_>>>);
            let (mut image_paths, skipped_paths): (Vec<_>, Vec<_>) = files
                .with_context(|| format!("cannot list {path:?}"))?
                .into_iter()
                .filter(|file| !destination.is_earlier_output(file))
                .partition(|file| is_supported_image(file));
            if let Some(first) = skipped_paths.first() {
                log::warn!(
                    "skipped {} file(s) in {path:?} without a supported image extension, such as {first:?}",
                    skipped_paths.len()
                );
            }
            ensure!(!image_paths.is_empty(), "there are no images in {path:?}");
            image_paths.sort_by(|a, b| compare_paths_naturally(a, b));
            inputs.image_paths.extend(image_paths);
            inputs.skipped_paths.extend(skipped_paths);
        }
        Ok(inputs)
    }

    /// Fails if a skipped file is an image, since it has no prediction.
    pub fn check_skipped_images(&self) -> Result<()> {
        let mut images = self.skipped_paths.iter().filter(|path| is_image(path));
        match images.next() {
            Some(first) => bail!(
                "{} image(s) in an unsupported format have no prediction, such as {first:?}; \
                 convert them to JPEG or PNG",
                images.count() + 1
            ),
            None => Ok(()),
        }
    }
}

/// Pairs each image path with its boxes and the camera settings in `options`.
pub fn create_inputs(
    image_paths: &[PathBuf],
    options: &PredictArgs,
) -> Result<Vec<PredictionInput>> {
    let boxes = match &options.boxes {
        Some(file) => (read_boxes(file, image_paths, options)?.into_iter())
            .map(|(regions, scores)| (Some(regions), scores))
            .collect(),
        None => {
            let regions = (!options.regions.is_empty()).then(|| options.regions.clone());
            vec![(regions, Vec::new()); image_paths.len()]
        }
    };
    let focal_lengths = match (&options.focal_lengths, options.focal_length) {
        (Some(file), _) => FOCAL_LENGTHS_FORMAT.read_values(file, image_paths)?,
        (None, Some(FocalLength::Pixels(pixels))) => vec![Some(pixels); image_paths.len()],
        (None, _) => vec![None; image_paths.len()],
    };
    let create_input = |((path, (boxes, box_scores)), focal_length)| PredictionInput {
        path,
        boxes,
        box_scores,
        focal_length,
        is_mirrored: options.left,
    };
    let paths = image_paths.iter().cloned();
    Ok(paths
        .zip(boxes)
        .zip(focal_lengths)
        .map(create_input)
        .collect())
}

/// Takes the missing focal lengths from EXIF. An image without one there is an error if
/// `is_required`, and otherwise keeps the task's default.
pub fn read_exif_focal_lengths(inputs: &mut [PredictionInput], is_required: bool) -> Result<()> {
    inputs.par_iter_mut().for_each(|input| {
        input.focal_length = input
            .focal_length
            .or_else(|| read_focal_length(&input.path));
    });
    let mut missing = inputs.iter().filter(|input| input.focal_length.is_none());
    if let Some(PredictionInput { path, .. }) = missing.next() {
        let problem = format!(
            "{} image(s) have no usable focal length in EXIF, such as {path:?}",
            missing.count() + 1
        );
        let hint = "pass --focal-length PIXELS or --focal-lengths FILE";
        ensure!(!is_required, "{problem}; {hint}");
        log::warn!("{problem}. Theirs is taken to be the image's diagonal; {hint}");
    }
    Ok(())
}

/// Validates `edges` as left, top, right and bottom.
pub fn create_region(edges: &[f32]) -> Result<Region> {
    match *edges {
        [left, top, right, bottom]
            if left < right && top < bottom && edges.iter().all(|edge| edge.is_finite()) =>
        {
            Ok(Region {
                left,
                top,
                right,
                bottom,
            })
        }
        _ => bail!(
            "invalid box {edges:?}: expected left, top, right, bottom in pixels, with left < right and top < bottom"
        ),
    }
}

/// Returns `pixels` if it is a valid focal length.
pub fn check_focal_length(pixels: f32) -> Result<f32> {
    ensure!(
        pixels > 0.0 && pixels.is_finite(),
        "expected a finite number above 0"
    );
    Ok(pixels)
}
