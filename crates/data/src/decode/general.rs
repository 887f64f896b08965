//! The general decoder: an entire image, in any format.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};
use libjpeg_turbo_rs::decode::marker::JpegMetadata;
use libjpeg_turbo_rs::{JpegError, PixelFormat, decompress_to};

const TRUNCATED_MESSAGE: &str = "the JPEG is truncated";

pub(super) fn create_decoder(bytes: &[u8]) -> Result<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    ensure!(
        reader
            .format()
            .is_some_and(|format| format.reading_enabled()),
        "its {} bytes are not a JPEG, PNG, BMP, GIF, PNM, TIFF or WebP image",
        bytes.len()
    );
    Ok(reader.into_decoder()?)
}

/// The `image` crate's JPEG decoder pads a truncated file with gray, so it is only the fallback for JPEGs.
pub(super) fn decode(bytes: &[u8], jpeg: Option<&JpegMetadata>) -> Result<RgbImage> {
    if let Some(header) = jpeg {
        // Otherwise a file truncated between two scans would decode, blurred or without color.
        let last_scan = header.scans.last().map_or(0, |scan| scan.data_offset);
        let has_end_marker = memchr::memmem::rfind(&bytes[last_scan..], &[0xff, 0xd9]).is_some();
        let needs_fallback = has_subsampled_black(header);
        ensure!(
            has_end_marker
                || !(needs_fallback
                    || header.frame.is_progressive
                    || header.scan.components.len() < header.frame.components.len()),
            TRUNCATED_MESSAGE
        );
        if !needs_fallback {
            return decode_jpeg(bytes);
        }
    }
    super::quirks::decode(bytes, |bytes| {
        Ok(DynamicImage::from_decoder(create_decoder(bytes)?)?)
    })
}

/// `libjpeg_turbo_rs` reads past the end of such a plane.
fn has_subsampled_black(header: &JpegMetadata) -> bool {
    matches!(&header.frame.components[..], [first, _, _, black]
        if (black.horizontal_sampling, black.vertical_sampling) != (first.horizontal_sampling, first.vertical_sampling))
}

fn decode_jpeg(bytes: &[u8]) -> Result<RgbImage> {
    let image = match decompress_to(bytes, PixelFormat::Rgb) {
        Err(JpegError::UnexpectedEof) => bail!(TRUNCATED_MESSAGE),
        decoded => decoded?,
    };
    RgbImage::from_raw(image.width as u32, image.height as u32, image.into_vec())
        .context("the JPEG has fewer pixels than its header declares")
}
