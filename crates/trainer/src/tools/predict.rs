//! `baton predict`: writes a trained model's predictions for images to files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use baton_config::Config;
use baton_data::{Image, Region};
use image::RgbImage;
use libjpeg_turbo_rs::{PixelFormat, Subsampling, compress};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::predictor::{ImageResult, Predictor};
use super::{JsonPath, create_progress_bar};
use crate::outputs::{Destination, Transaction};
use crate::{PredictionInput, PredictionResult};

/// The file in the output directory that has one line per image.
const PREDICTIONS_FILE: &str = "predictions.jsonl";
/// The file in the output directory that has the task's [`PredictionTable`](crate::PredictionTable).
const TABLE_FILE: &str = "predictions.npz";
/// The suffix of an image's visualization, after its stem.
const OVERLAY_SUFFIX: &str = "-overlay.jpg";
const OVERLAY_QUALITY: u8 = 75;
/// A group takes no more images once their pixels reach this size per thread.
const MAX_BYTES_PER_THREAD: usize = 32 << 20;

/// The inputs and options of [`predict`].
pub struct PredictionRequest {
    /// The images, in output order.
    pub inputs: Vec<PredictionInput>,
    /// A detector for the images that have no boxes, and the class whose detections are used.
    pub detector: Option<(Predictor, String)>,
    /// Whether to draw each prediction on its image.
    pub draws_overlays: bool,
}

/// Fails unless [`predict`] may write into `output_directory`.
pub fn open_prediction_destination(output_directory: &Path) -> Result<Destination> {
    Destination::open("predict", &output_directory.join(PREDICTIONS_FILE))
}

/// Writes the predictions to `destination`. An image that fails has an `error` in its line, and
/// makes this an error once the others are done. Earlier outputs then stay as they were if all
/// images failed, or if one of the failed images had a prediction there.
pub fn predict(
    predictor: &Predictor,
    request: &PredictionRequest,
    mut destination: Destination,
) -> Result<()> {
    destination.set_run_identity(&predictor.run_identity)?;
    let image_paths = || request.inputs.iter().map(|input| &*input.path);
    let stems = destination.register_inputs(image_paths());
    let list_path = destination.primary_path();
    let predicted_paths = read_predicted_paths(&list_path)?;
    let transaction = destination.begin_transaction()?;
    let failed_paths = stage_predictions(predictor, request, &stems, &transaction)?;
    // The earlier list is kept if this one does not cover all of its images. Without a list, the
    // images of an earlier table are unknown.
    if !list_path.exists()
        || !predicted_paths.is_subset(&image_paths().flat_map(std::path::absolute).collect())
    {
        stage_earlier_predictions(&list_path, &transaction)?;
    }
    if failed_paths.is_empty() {
        return transaction.commit();
    }
    let (failed_count, image_count) = (failed_paths.len(), request.inputs.len());
    let summary = format!("{failed_count} of {image_count} images have no prediction");
    ensure!(
        !list_path.exists()
            || failed_count < image_count
                && predicted_paths
                    .is_disjoint(&failed_paths.iter().flat_map(std::path::absolute).collect()),
        "{summary}; nothing was written, so that the earlier predictions in {} are not lost. \
         Correct the cause, or choose another --out",
        list_path.display()
    );
    transaction.commit()?;
    bail!("{summary}; see {}", list_path.display())
}

/// Stages a copy of the list at `list_path`, and of the table that is about to be replaced, under the
/// first unused number.
fn stage_earlier_predictions(list_path: &Path, transaction: &Transaction) -> Result<()> {
    let is_replaced = |name: &&str| {
        [list_path, &transaction.staged_primary_path()]
            .iter()
            .all(|path| path.with_file_name(name).exists())
    };
    let names = Vec::from_iter(
        [PREDICTIONS_FILE, TABLE_FILE]
            .into_iter()
            .filter(is_replaced),
    );
    let add_number = |name: &str, number: usize| name.replace('.', &format!(".{number}."));
    let is_unused = |&number: &usize| {
        (names.iter()).all(|name| !list_path.with_file_name(add_number(name, number)).exists())
    };
    let number = (1..).find(is_unused).expect("the range is unbounded");
    for name in names {
        let path = list_path.with_file_name(name);
        std::fs::copy(&path, transaction.reserve_file(&add_number(name, number))?)
            .with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(())
}

/// The absolute paths of the images that have a prediction in the list of an earlier invocation.
fn read_predicted_paths(list_path: &Path) -> Result<HashSet<PathBuf>> {
    #[derive(Deserialize)]
    struct Line {
        image: JsonPath,
        error: Option<String>,
    }
    let mut paths = HashSet::new();
    if list_path.exists() {
        for line in BufReader::new(File::open(list_path)?).lines() {
            let Line { image, error } = serde_json::from_str(&line?)?;
            paths.extend(
                error
                    .is_none()
                    .then(|| std::path::absolute(image.0))
                    .transpose()?,
            );
        }
    }
    Ok(paths)
}

/// Returns the paths of the images that failed.
fn stage_predictions(
    predictor: &Predictor,
    request: &PredictionRequest,
    stems: &[String],
    transaction: &Transaction,
) -> Result<Vec<PathBuf>> {
    let (inputs, list_path) = (&request.inputs, transaction.staged_primary_path());
    let write_context = || format!("cannot write {}", list_path.display());
    let mut list = BufWriter::new(File::create(&list_path).with_context(write_context)?);
    let mut table = match predictor.model.task.create_prediction_table() {
        Some(table) => Some((table, transaction.reserve_file(TABLE_FILE)?)),
        None => None,
    };
    let (bar, mut failed_paths) = (create_progress_bar(inputs.len()), Vec::new());
    // Boxes and predictions refer to an image after its EXIF rotation.
    let oriented_config = predictor
        .model
        .config
        .with("DATASETS.EXIF_ORIENTATION", true.into())?;
    let mut completed_count = 0;
    while completed_count < inputs.len() {
        let group = open_group(&inputs[completed_count..], &oriented_config);
        let (inputs, stems) = (&inputs[completed_count..], &stems[completed_count..]);
        completed_count += group.len();
        let results = predict_group(predictor, request, group, stems, transaction)?;
        for (fields, input) in results.into_iter().zip(inputs) {
            if let Some((table, _)) = &mut table {
                table.add_image(&input.path, fields.as_ref().ok());
            }
            let fields = fields.map(Value::from).unwrap_or_else(|error| {
                log::warn!("no prediction for {:?}: {error:#}", input.path);
                failed_paths.push(input.path.clone());
                json!({"error": format!("{error:#}")})
            });
            // `Value` cannot hold the path, so it is spliced in after the opening brace.
            let (image, fields) = (JsonPath(input.path.clone()).to_json(), fields.to_string());
            writeln!(list, r#"{{"image":{image},{}"#, &fields[1..]).with_context(write_context)?;
        }
        bar.set_position(completed_count as u64);
    }
    list.flush().with_context(write_context)?;
    if let Some((mut table, path)) = table {
        table.write_file(&path)?;
    }
    Ok(failed_paths)
}

/// Opens a prefix of `inputs`: one batch, or fewer if the images are large, but at least one per thread.
fn open_group(inputs: &[PredictionInput], config: &Config) -> Vec<ImageResult<()>> {
    let open_image = |input: &PredictionInput| {
        let image = Image::open(&input.path)?.apply_config(config)?;
        check_boxes(input, &image)?;
        Ok((input.clone(), image, ()))
    };
    let (thread_count, mut group) = (rayon::current_num_threads(), Vec::<ImageResult<()>>::new());
    let max_count = config.train.batch_size.max(thread_count).min(inputs.len());
    for chunk in inputs[..max_count].chunks(thread_count) {
        group.par_extend(chunk.par_iter().map(open_image));
        let bytes = group
            .iter()
            .flatten()
            .map(|result| result.1.size().byte_count());
        if bytes.sum::<usize>() >= thread_count * MAX_BYTES_PER_THREAD {
            break;
        }
    }
    group
}

/// Stages each image's files, and returns the fields of its line or its error.
fn predict_group(
    predictor: &Predictor,
    request: &PredictionRequest,
    group: Vec<ImageResult<()>>,
    stems: &[String],
    transaction: &Transaction,
) -> Result<Vec<Result<Map<String, Value>>>> {
    // Decode once for the detector, all boxes and the overlay.
    let decode_image = |result: ImageResult<()>| {
        let (input, image, ()) = result?;
        Ok((input, image.to_rgb()?.into(), ()))
    };
    let mut group: Vec<_> = group
        .into_par_iter()
        .with_max_len(1)
        .map(decode_image)
        .collect();
    if let Some((detector, class)) = &request.detector {
        let add_boxes = |result: ImageResult<PredictionResult>| {
            result.map(|(input, image, prediction)| {
                (add_detected_boxes(input, prediction, class), image, ())
            })
        };
        group = detector
            .predict_images(group, false)?
            .map(add_boxes)
            .collect();
    }
    let stage_result = |(result, stem): (ImageResult<PredictionResult>, &String)| match result {
        Ok((_, _, prediction)) => stage_files(prediction, stem, transaction),
        Err(error) => Ok(Err(error)),
    };
    let predictions = predictor.predict_images(group, request.draws_overlays)?;
    predictions.zip(stems).map(stage_result).collect()
}

fn check_boxes(input: &PredictionInput, image: &Image) -> Result<()> {
    let bounds = Region::from_size(image.size());
    for (index, region) in input.boxes.iter().flatten().enumerate() {
        ensure!(
            region.right > 0.0
                && region.bottom > 0.0
                && region.left < bounds.right
                && region.top < bounds.bottom,
            "box {index} lies outside the image, which is {} pixels",
            image.size()
        );
    }
    Ok(())
}

fn add_detected_boxes(
    mut input: PredictionInput,
    detected: PredictionResult,
    class: &str,
) -> PredictionInput {
    let objects = detected
        .objects
        .into_iter()
        .filter(|(name, _)| name == class);
    input
        .boxes
        .get_or_insert_with(|| objects.map(|(_, region)| region).collect());
    input
}

/// Returns the fields of the image's line. The inner error concerns this image alone.
fn stage_files(
    mut prediction: PredictionResult,
    stem: &str,
    transaction: &Transaction,
) -> Result<Result<Map<String, Value>>> {
    if let Some(overlay) = &prediction.overlay {
        let bytes = encode_jpeg(overlay)
            .with_context(|| format!("cannot encode {stem}{OVERLAY_SUFFIX}"))?;
        prediction.files.push((OVERLAY_SUFFIX.into(), bytes));
    }
    let names: Vec<_> = (prediction.files.iter())
        .map(|(suffix, _)| format!("{stem}{suffix}"))
        .collect();
    let paths = names.iter().map(|name| transaction.reserve_file(name));
    let paths: Vec<_> = match paths.collect() {
        Ok(paths) => paths,
        Err(error) => return Ok(Err(error)),
    };
    for (path, (_, bytes)) in paths.iter().zip(&prediction.files) {
        (File::create_new(path).and_then(|mut file| file.write_all(bytes)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    prediction.fields.insert("files".into(), names.into());
    Ok(Ok(prediction.fields))
}

/// Uses no chroma subsampling, which would blur thin lines and text.
fn encode_jpeg(image: &RgbImage) -> Result<Vec<u8>> {
    let (width, height) = (image.width() as usize, image.height() as usize);
    Ok(compress(
        image,
        width,
        height,
        PixelFormat::Rgb,
        OVERLAY_QUALITY,
        Subsampling::S444,
    )?)
}
