//! A custom model, dataset and config keys: counting the discs in an image.
//!
//! `cargo run --example own_task -- --config crates/launcher/examples/own_task.yaml`

use std::sync::Arc;

use baton::anyhow::{Context, Result};
use baton::burn::tensor::{Device, Tensor};
use baton::config::{Config, Size, Split};
use baton::data::{Dataset, Part, SampleId, random::Rng};
use baton::kernels::Window;
use baton::models::{Builder, ConvNorm, Linear, Pass};
use baton::trainer::{Named, Output, Task, Term};

/// Images of up to `max_disc_count` bright discs. The label is their number.
struct Discs {
    parts: Vec<Part>,
    split: Split,
    max_disc_count: usize,
}

impl Dataset for Discs {
    fn parts(&self) -> &[Part] {
        &self.parts
    }

    fn label_len(&self) -> usize {
        1
    }

    fn load(
        &self,
        id: SampleId,
        augment: Option<&mut Rng>,
        size: Size,
        image: &mut [u8],
        labels: &mut [f32],
    ) -> Result<()> {
        // All randomness comes from `id` and `augment`, which is what makes a resume exact.
        let mut rng = Rng::new(0, self.split.as_str(), id.part as u64, id.index as u64);
        let disc_count = rng.below(self.max_disc_count + 1);
        let sample_center = |_| (rng.below(size.width), rng.below(size.height));
        let centers: Vec<_> = (0..disc_count).map(sample_center).collect();
        let brightness = augment.map_or(200.0, |rng| rng.range(150.0, 250.0)) as u8;
        for (index, pixel) in image.chunks_mut(3).enumerate() {
            let (x, y) = (index % size.width, index / size.width);
            let covers_pixel = |&(u, v): &(_, _)| x.abs_diff(u).pow(2) + y.abs_diff(v).pow(2) < 6;
            pixel.fill(brightness * u8::from(centers.iter().any(covers_pixel)));
        }
        labels[0] = disc_count as f32;
        Ok(())
    }

    fn describe(&self, id: SampleId) -> String {
        format!("image {} of {}", id.index, self.split)
    }
}

struct Counter {
    config: Config,
    layers: Vec<ConvNorm>,
    readout: Linear,
}

fn build(config: &Config, mut builder: Builder, _: &Device) -> Result<Box<dyn Task>> {
    let channel_count = config.get("DISCS.CHANNELS")?.unwrap_or(16);
    let (names, window) = (["conv", "bn"], Window::centred(3, 2));
    let create_layer = |(index, input_channels)| {
        ConvNorm::new(
            &mut builder.at(index),
            names,
            [input_channels, channel_count],
            window,
            1.0,
        )
    };
    let layers = (0..)
        .zip([3, channel_count, channel_count])
        .map(create_layer)
        .collect();
    let readout = Linear::new(builder.at("readout"), channel_count, 1);
    Ok(Box::new(Counter {
        config: config.clone(),
        layers,
        readout,
    }))
}

impl Task for Counter {
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
        let entries = self.config.datasets.of(split).iter();
        let parts: Vec<_> = entries.map(|entry| Part::of(entry, 100_000)).collect();
        let max_disc_count = self.config.get("DISCS.MOST")?.context("set DISCS.MOST")?;
        Ok((!parts.is_empty()).then(|| {
            Arc::new(Discs {
                parts,
                split,
                max_disc_count,
            }) as _
        }))
    }

    fn terms(&self) -> Vec<Term> {
        vec![Term::new("squared_error", 1.0)]
    }

    fn infer(&self, pass: &Pass, images: Tensor<4>) -> Vec<Named> {
        let feature_map =
            (self.layers.iter()).fold(images, |x, layer| layer.forward(pass, x, None, true));
        let count = self.readout.forward(pass, pass.ops.mean_pool(feature_map));
        vec![Named::new("count", count)]
    }

    fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output {
        let count = self.infer(pass, images).remove(0).values;
        (count - labels).square().into()
    }
}

fn main() -> std::process::ExitCode {
    baton::main_with(&build)
}
