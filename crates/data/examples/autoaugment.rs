//! Writes AutoAugment's results for a comparison with torchvision's.
//!
//! `autoaugment IMAGE OUTPUT INTERPOLATION FILL...` runs every operation at every bin, first as it is
//! and then negated, and writes the results' bytes one after another. It prints, as JSON, the
//! operations' order, the time that each took and the policies' tables.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, bail};
use baton_config::Policy;
use baton_data::Image;
use baton_data::augment::{AutoAugment, MAGNITUDE_BIN_COUNT, Operation, get_sub_policies};
use serde_json::{Map, json};

fn main() -> Result<()> {
    let [_, image, output, interpolation, fill @ ..] = &std::env::args().collect::<Vec<_>>()[..]
    else {
        bail!("usage: autoaugment IMAGE OUTPUT INTERPOLATION FILL...");
    };
    let fill: Result<Vec<i64>, _> = fill.iter().map(|level| level.parse()).collect();
    let augment = AutoAugment::parse("imagenet", interpolation, &fill?)?;
    let image = Image::open(image.as_ref())?.to_rgb()?;

    let (mut output, mut microseconds) = (std::fs::File::create(output)?, Map::new());
    for operation in Operation::ALL {
        let mut min_microseconds = u128::MAX;
        for (bin, negated) in (0..MAGNITUDE_BIN_COUNT).flat_map(|bin| [(bin, false), (bin, true)]) {
            let (mut result, start_time) = (image.clone(), Instant::now());
            augment.apply_operation(&mut (&mut result).into(), operation, bin, negated)?;
            min_microseconds = min_microseconds.min(start_time.elapsed().as_micros());
            output.write_all(&result)?;
        }
        microseconds.insert(format!("{operation:?}"), json!(min_microseconds));
    }

    let policies = [Policy::ImageNet, Policy::Cifar10, Policy::Svhn].map(|policy| {
        let steps = get_sub_policies(policy).as_flattened().iter();
        let steps =
            steps.map(|step| json!([format!("{:?}", step.operation), step.probability, step.bin]));
        (policy.to_string(), steps.collect())
    });
    let policies = Map::from_iter(policies);
    println!(
        "{}",
        json!({"microseconds": microseconds, "policies": policies})
    );
    Ok(())
}
