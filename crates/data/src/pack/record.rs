//! The encoding of one sample of a pack.
//!
//! Labels are stored with postcard, so a label type may change only by new variants at the end of an enum.

use anyhow::{Result, anyhow, ensure};
use baton_config::Size;
use libjpeg_turbo_rs::{Encoder, PixelFormat, Subsampling};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cached_region::{CachedRegion, MAX_LOSSLESS_PIXELS};
use crate::decode::Encoded;
use crate::lazy_image::Content;
use crate::{Image, Region};

const JPEG_QUALITY: u8 = 95;
/// Blocks between restart markers, which let the decoder skip the blocks outside a crop.
const RESTART_BLOCKS: u16 = 8;

/// The header that precedes the pixels. postcard stores the fields in order, without names.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record<L> {
    description: String,
    /// The sample, or its load error.
    sample: Result<Sample<L>, String>,
}

#[derive(Serialize, Deserialize)]
struct Sample<L> {
    label: L,
    /// The width and height of the full image.
    image_size: [usize; 2],
    stored_region: Region,
    /// The width and height of uncompressed pixels, or `None` if the pixels are a JPEG.
    raw_size: Option<[usize; 2]>,
}

impl<L: Serialize + DeserializeOwned> Record<L> {
    pub fn write(
        description: String,
        sample: Result<(CachedRegion, L), String>,
    ) -> Result<Vec<u8>> {
        let mut pixels = Vec::new();
        let sample = match sample {
            Ok((CachedRegion { image_size, patch }, label)) => {
                let Size { height, width } = patch.size;
                let raw_size = (width * height <= MAX_LOSSLESS_PIXELS).then_some([width, height]);
                pixels = match raw_size {
                    Some(_) => patch.pixels.into_owned(),
                    None => Encoder::new(&patch.pixels, width, height, PixelFormat::Rgb)
                        .quality(JPEG_QUALITY)
                        .subsampling(Subsampling::S444)
                        .restart_blocks(RESTART_BLOCKS)
                        .encode()?,
                };
                Ok(Sample {
                    label,
                    image_size: [image_size.width, image_size.height],
                    stored_region: patch.region_in_image,
                    raw_size,
                })
            }
            Err(message) => Err(message),
        };
        Ok([
            postcard::to_vec(&Self {
                description,
                sample,
            })?,
            pixels,
        ]
        .concat())
    }

    pub(super) fn read_description(bytes: &[u8]) -> Result<String> {
        Ok(postcard::from_bytes(bytes)?)
    }

    pub(super) fn read(bytes: &[u8]) -> Result<(Image<'_>, L)> {
        let (record, pixels): (Self, _) = postcard::take_from_bytes(bytes)?;
        let sample = record
            .sample
            .map_err(|message| anyhow!("it was unreadable when it was packed: {message}"))?;
        let to_size = |[width, height]: [usize; 2]| Size { height, width };
        let content = match sample.raw_size.map(to_size) {
            Some(size) => {
                ensure!(
                    size.byte_count() == pixels.len(),
                    "{} bytes are not {size} pixels",
                    pixels.len()
                );
                Content::Pixels(pixels.into(), size)
            }
            None => Content::File(Encoded::new(pixels.into())?),
        };
        Ok((
            Image::from_region(to_size(sample.image_size), sample.stored_region, content),
            sample.label,
        ))
    }
}
