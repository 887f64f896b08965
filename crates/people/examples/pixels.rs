//! Writes the pixels that Baton computes from images, for `scripts/tests/test_images.py` to compare with
//! Pillow's and OpenCV's.
//!
//! `pixels JOBS.json OUTPUT_DIRECTORY` writes job `n`'s pixels to `OUTPUT_DIRECTORY/n.ppm`, and prints a JSON list of
//! each job's labels or error.

use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_config::{Config, Size, Split};
use baton_data::random::Rng;
use baton_data::resize::{Filter, resize};
use baton_data::{Image, Mix, Region, SampleId};
use baton_people::{BODY, LabelRules, PersonTransform, Skeleton, open_npz};
use image::RgbImage;
use serde::Deserialize;

#[derive(Deserialize)]
struct PixelRequest {
    overrides: Vec<String>,
    #[serde(flatten)]
    operation: Operation,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Operation {
    /// `filter` counts as in [`FILTERS`].
    Resized {
        path: PathBuf,
        region: Region,
        filter: usize,
        width: usize,
        height: usize,
    },
    FullImage {
        path: PathBuf,
    },
    /// A training crop from the first dataset, which is an npz file.
    Crop {
        index: usize,
    },
}

const FILTERS: [Filter; 5] = [
    Filter::Nearest,
    Filter::Bilinear,
    Filter::Bicubic,
    Filter::Area,
    Filter::Lanczos,
];

fn render_request(request: PixelRequest) -> Result<(RgbImage, Vec<f32>)> {
    let config = Config::from_yaml("{}", &request.overrides)?;
    let create_blank_image = |size: Size| RgbImage::new(size.width as u32, size.height as u32);
    match request.operation {
        Operation::FullImage { path } => Ok((
            Image::open(&path)?.apply_config(&config)?.to_rgb()?,
            Vec::new(),
        )),
        Operation::Resized {
            path,
            region,
            filter,
            width,
            height,
        } => {
            let (image, size) = (
                Image::open(&path)?.apply_config(&config)?,
                Size { height, width },
            );
            let mut pixels = create_blank_image(size);
            resize(&image, region, FILTERS[filter], size, &mut pixels)?;
            Ok((pixels, Vec::new()))
        }
        Operation::Crop { index } => {
            let transform =
                PersonTransform::new(&config, Skeleton::from_config(&config), Split::Train)?;
            let data = Mix::open(&config, Split::Train, transform, |entry| {
                open_npz(entry, LabelRules::new(&BODY, config.extra.pelvis_ind))
            })?;
            let (data, size) = (data.context("there is no dataset")?, config.model.size());
            let (mut pixels, mut row) = (create_blank_image(size), vec![0.0; data.label_len()]);
            let mut rng = Rng::new(index as u64, "crop", 0, 0);
            data.load(
                SampleId { part: 0, index },
                Some(&mut rng),
                size,
                &mut pixels,
                &mut row,
            )?;
            Ok((pixels, row))
        }
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
    let (requests, directory) = arguments
        .next()
        .zip(arguments.next())
        .context("usage: pixels JOBS.json OUTPUT_DIRECTORY")?;
    let requests: Vec<PixelRequest> = serde_json::from_slice(&std::fs::read(requests)?)?;
    let mut results = Vec::new();
    for (number, request) in requests.into_iter().enumerate() {
        results.push(match render_request(request) {
            Ok((pixels, labels)) => {
                let header = format!("P6 {} {} 255\n", pixels.width(), pixels.height());
                std::fs::write(
                    directory.join(format!("{number}.ppm")),
                    [header.as_bytes(), &pixels].concat(),
                )?;
                serde_json::json!(labels)
            }
            Err(error) => format!("{error:#}").into(),
        });
    }
    println!("{}", serde_json::to_string(&results)?);
    Ok(())
}
