//! Writes a body model and a synthetic dataset as files, for the PyTorch reference.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_body::{Body, Synthetic, export};
use baton_config::{Config, DatasetKind, Split};
use baton_data::random::Rng;
use baton_people::{Mocap, open_coco};
use clap::Parser;

/// Write body.npz, train.npz, val.npz and images/ for the built-in body and dataset.
#[derive(Parser)]
struct Arguments {
    /// The directory to write into
    output_directory: PathBuf,
    /// The number of training samples
    #[arg(long, value_name = "N")]
    train: usize,
    /// The number of validation samples
    #[arg(long, value_name = "N")]
    val: usize,
    /// The side of each person's box in pixels: MODEL.IMAGE_SIZE
    #[arg(long, value_name = "PX")]
    size: NonZeroU16,
    /// EXTRA.FOCAL_LENGTH
    #[arg(long, default_value_t = 5000.0)]
    focal_length: f32,
    /// The seed of the synthetic dataset
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The images' format
    #[arg(long, default_value = "jpg", value_parser = ["jpg", "png"])]
    format: String,
    /// A config whose body model, BVH files and CocoKeypoints BACKGROUNDS to use. Adds mocap.npz
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Writes poses and shapes as Baton samples them for the discriminator.
fn write_mocap_samples(mocap: &Mocap, body: &Body, path: &Path) -> Result<()> {
    const ROW_COUNT: usize = 50_000;
    let (joint_count, beta_count) = (body.skeleton.joint_count(), body.skeleton.beta_count);
    let (mut file, mut rng) = (
        export::NpzWriter::create(path)?,
        Rng::new(0, "export", 0, 0),
    );
    let poses = (0..ROW_COUNT).flat_map(|_| mocap.sample_pose(&mut rng).1);
    file.write_array("body_pose", &[ROW_COUNT, 3 * joint_count], poses.flatten())?;
    let betas = (0..ROW_COUNT * beta_count).map(|_| rng.normal());
    file.write_array("betas", &[ROW_COUNT, beta_count], betas)?;
    file.finish()
}

/// Adds the poses and backgrounds of `config`'s synthetic training set, and writes the poses.
fn configure_training_set(
    mut source: Synthetic,
    config: &Config,
    body: &Body,
    output_directory: &Path,
) -> Result<Synthetic> {
    let datasets = &config.datasets;
    let entry = (datasets.train.iter())
        .find(|entry| entry.kind == DatasetKind::Synthetic)
        .context("DATASETS.TRAIN has no Synthetic entry")?;
    if let Some(path) = &datasets.mocap {
        let mocap = Arc::new(Mocap::from_poses(body.read_bvh_poses(path)?, body.skeleton));
        write_mocap_samples(&mocap, body, &output_directory.join("mocap.npz"))?;
        source = source.with_mocap(mocap, datasets.get_mocap_rate(entry) as f32);
    }
    if let Some(name) = &entry.backgrounds {
        let background_entry = (datasets.train.iter())
            .find(|entry| entry.name.eq_ignore_ascii_case(name))
            .with_context(|| format!("DATASETS.TRAIN has no entry {name}"))?;
        source =
            source.with_backgrounds(open_coco(background_entry, body.skeleton)?, config.clone());
    }
    Ok(source)
}

fn main() -> Result<()> {
    let Arguments {
        output_directory,
        train,
        val,
        size,
        focal_length,
        seed,
        format,
        config,
    } = Arguments::parse();
    let config = config.map(|path| Config::load(&path, &[])).transpose()?;
    let body = Arc::new(
        config
            .as_ref()
            .map_or_else(|| Ok(Body::builtin()), Body::open)?,
    );
    std::fs::create_dir_all(&output_directory)?;
    let focal_ratio = focal_length / f32::from(size.get());
    for (name, split, len) in [("train", Split::Train, train), ("val", Split::Val, val)] {
        let mut source = Synthetic::new(body.clone(), split, seed, len, focal_ratio);
        if let (Some(config), Split::Train) = (&config, split) {
            source = configure_training_set(source, config, &body, &output_directory)?;
        }
        export::write_dataset(&source, size.get().into(), &output_directory, name, &format)?;
    }
    body.save(&output_directory.join("body.npz"))
}
