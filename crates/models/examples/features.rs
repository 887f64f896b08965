//! Runs a backbone with its pretrained weights, for comparison with timm.
//!
//! `features INPUT OUTPUT KEY=VALUE...` reads the tensor `images`, `[batch, 3, height, width]`, from
//! one safetensors file and writes `pooled` and `tokens` to another. The weights' `config.json`
//! supplies the unset keys, and `normalization` has the resulting mean and standard deviation.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use baton_collective::SingleProcessGroup;
use baton_config::Config;
use baton_kernels::{DeviceRequest, create_flat_tensor, create_tensor, read_values};
use baton_models::files::{LoadScope, ModelConfig, TensorFile, load_weights};
use baton_models::{Backbone, ParameterLayout, Pass};
use safetensors::tensor::{Dtype, TensorView};

fn main() -> Result<()> {
    let [_, input, output, overrides @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: features INPUT OUTPUT KEY=VALUE...");
    };
    let mut config = Config::from_yaml("{}", overrides)?;
    let weights = (config.model.backbone.pretrained_weights.clone())
        .context("MODEL.BACKBONE.PRETRAINED_WEIGHTS is unset")?;
    if let Some(model) = ModelConfig::read(&weights)? {
        config = model.apply_normalization(&model.apply_architecture(&config)?)?;
    }
    config.check_backbone()?;
    let mut layout = ParameterLayout::default();
    let backbone = Backbone::new(&mut layout.builder(), &config)?;
    let mut buffers = layout.create_zeroed_parameters();
    load_weights(&weights, &layout, LoadScope::Backbone, &mut buffers)?;

    let request = DeviceRequest {
        mixed_precision: config.general.mixed_precision,
        ..DeviceRequest::default()
    };
    let backend = baton_kernels::open_backend(request, Arc::new(SingleProcessGroup))?;
    let device = backend.device();
    let (dims, pixels) = TensorFile::parse(&std::fs::read(input)?)?.read_f32("images")?;
    let [batch, 3, height, width] = dims[..] else {
        bail!("images has the shape {dims:?}, expected [batch, 3, height, width]");
    };
    let images = create_tensor(pixels, [batch, 3, height, width], &device)
        .permute([0, 2, 3, 1])
        .cast(backend.dtype());
    let pass = Pass::new(
        backend,
        buffers.map(|values| create_flat_tensor(values, &device)),
        None,
    );
    let (pooled, tokens) = (
        backbone.forward_pooled(&pass, images.clone()),
        backbone.forward_tokens(&pass, images).flatten::<3>(1, 2),
    );

    let normalization = [config.model.image_mean, config.model.image_std];
    let normalization = normalization
        .as_flattened()
        .iter()
        .map(|&value| value as f32);
    let results = [
        ("normalization", vec![2, 3], normalization.collect()),
        ("pooled", pooled.dims().to_vec(), read_values(pooled)),
        ("tokens", tokens.dims().to_vec(), read_values(tokens)),
    ];
    let mut views = Vec::new();
    for (name, dims, values) in &results {
        let bytes = bytemuck::cast_slice(values);
        views.push((name, TensorView::new(Dtype::F32, dims.clone(), bytes)?));
    }
    Ok(safetensors::serialize_to_file(
        views,
        None,
        output.as_ref(),
    )?)
}
