//! Times `DetectionOutput` with SSD300's parameters, for `scripts/benchmark_detection_output.py`.
//!
//! `detection_output DIRECTORY SECONDS` reads the raw fp32 files `loc`, `conf` and `priors`, writes
//! `rows`, and prints the seconds that one call takes.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use baton_detect::{CodeType, DetectionOutput, Parameters};

fn main() -> Result<()> {
    let [_, directory, seconds] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: detection_output DIRECTORY SECONDS");
    };
    let (directory, seconds) = (Path::new(directory), seconds.parse::<f64>()?);
    let read_tensor = |name| {
        let bytes = std::fs::read(directory.join(name)).context(name)?;
        anyhow::Ok(bytemuck::pod_collect_to_vec::<u8, f32>(&bytes))
    };
    let (loc, conf, priors) = (
        read_tensor("loc")?,
        read_tensor("conf")?,
        read_tensor("priors")?,
    );
    let layer = DetectionOutput::new(Parameters {
        nms_threshold: 0.45,
        top_k: 400,
        code_type: CodeType::CenterSize,
        keep_top_k: 200,
        confidence_threshold: 0.01,
        ..Parameters::new(21)
    })?;
    std::fs::write(
        directory.join("rows"),
        bytemuck::cast_slice(&layer.forward(&loc, &conf, &priors)?),
    )?;
    let (start, mut call_count) = (Instant::now(), 0.0);
    while call_count == 0.0 || start.elapsed().as_secs_f64() < seconds {
        std::hint::black_box(layer.forward(&loc, &conf, &priors)?);
        call_count += 1.0;
    }
    println!("{}", start.elapsed().as_secs_f64() / call_count);
    Ok(())
}
