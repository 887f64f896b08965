//! Runs a timm ResNet classifier in fp32, for comparison with timm itself.
//!
//! `logits WEIGHTS DEPTH INPUT OUTPUT` reads the tensor `images`, `[batch, 3, height, width]`, from
//! one safetensors file and writes `logits` to another.

use std::sync::Arc;

use anyhow::{Result, bail};
use baton_collective::SingleProcessGroup;
use baton_kernels::{DeviceRequest, create_tensor, read_values};
use baton_models::files::{LoadScope, TensorFile, load_weights};
use baton_models::{ImageEncoder, Linear, ParameterLayout, Pass, ResNet};
use safetensors::tensor::{Dtype, TensorView};

const CLASS_COUNT: usize = 1000;

fn main() -> Result<()> {
    let [_, weights, depth, input, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: logits WEIGHTS DEPTH INPUT OUTPUT");
    };
    let mut layout = ParameterLayout::default();
    let backbone = ResNet::new(layout.builder(), depth.parse()?)?;
    let classifier = Linear::new(
        layout.builder().at("fc"),
        backbone.feature_count(),
        CLASS_COUNT,
    );
    let mut buffers = layout.create_zeroed_parameters();
    load_weights(weights, &layout, LoadScope::Strict, &mut buffers)?;

    let backend =
        baton_kernels::open_backend(DeviceRequest::default(), Arc::new(SingleProcessGroup))?;
    let device = backend.device();
    let (dims, pixels) = TensorFile::parse(&std::fs::read(input)?)?.read_f32("images")?;
    let [batch, 3, height, width] = dims[..] else {
        bail!("images has the shape {dims:?}, expected [batch, 3, height, width]");
    };
    let images = create_tensor(pixels, [batch, 3, height, width], &device).permute([0, 2, 3, 1]);
    let pass = Pass::new(
        backend,
        buffers.map(|values| baton_kernels::create_flat_tensor(values, &device)),
        None,
    );
    let logits = read_values(classifier.forward(&pass, backbone.forward_pooled(&pass, images)));

    let view = TensorView::new(
        Dtype::F32,
        vec![batch, CLASS_COUNT],
        bytemuck::cast_slice(&logits),
    )?;
    Ok(safetensors::serialize_to_file(
        [("logits", view)],
        None,
        output.as_ref(),
    )?)
}
