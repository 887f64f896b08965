//! Writes the results of photometric and occlusion augmentation, for a comparison with OpenCV and Pillow.
//!
//! `photometric IMAGE OUTPUT COUNT [OCCLUDERS]` applies `COUNT` random operations of each stage, or
//! `COUNT` sets of occluders, each to the original image, and writes the results' bytes one after
//! another. It prints, as JSON, each operation's parameters and the time that it took.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, bail};
use baton_data::Image;
use baton_data::augment::{Canvas, Occluders, PhotometricOperation};
use baton_data::random::Rng;
use serde_json::json;

fn main() -> Result<()> {
    let [_, image, output, count, occluders @ ..] = &std::env::args().collect::<Vec<_>>()[..]
    else {
        bail!("usage: photometric IMAGE OUTPUT COUNT [OCCLUDERS]");
    };
    let image = Image::open(image.as_ref())?;
    let (size, image) = (image.size(), image.to_rgb()?);
    let occluders = (occluders.first().map(|path| Occluders::open(path.as_ref()))).transpose()?;

    let (mut output, mut records) = (std::fs::File::create(output)?, Vec::new());
    let mut record_result = |parameters, apply: &dyn Fn(&mut Canvas) -> Result<()>| {
        let (mut result, start_time) = (image.clone(), Instant::now());
        apply(&mut (&mut result).into())?;
        let microseconds = start_time.elapsed().as_micros();
        records.push(json!({"parameters": parameters, "microseconds": microseconds}));
        anyhow::Ok(output.write_all(&result)?)
    };
    for index in 0..count.parse()? {
        let rng = &mut Rng::new(0, "example", index, 0);
        if let Some(occluders) = &occluders {
            let placements = occluders.sample_placements(size, rng);
            record_result(json!(placements), &|canvas| {
                (placements.iter()).try_for_each(|&placement| occluders.paste(canvas, placement))
            })?;
            continue;
        }
        for operation in [
            PhotometricOperation::sample_degradation(size, rng),
            PhotometricOperation::sample_color_change(rng),
        ] {
            record_result(json!(operation), &|canvas| operation.apply(canvas))?;
        }
    }
    println!("{}", json!({"records": records}));
    Ok(())
}
