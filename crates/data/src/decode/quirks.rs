//! Workarounds for files that the `image` crate decodes differently from Pillow.

use std::io::Cursor;

use anyhow::Result;
use image::{DynamicImage, Rgb, RgbImage};
use tiff::tags::Tag;

/// Returns Pillow's pixels, using `decode_image`.
pub(super) fn decode(
    bytes: &[u8],
    decode_image: impl Fn(&[u8]) -> Result<DynamicImage>,
) -> Result<RgbImage> {
    if let Some((patched_bytes, first_color)) = with_black_first_color(bytes) {
        let mut image = decode_image(&patched_bytes)?.into_rgb8();
        for pixel in image.as_chunks_mut().0 {
            xor_color(pixel, first_color);
        }
        return Ok(image);
    }
    let image = decode_image(
        with_unblended_first_frame(bytes)
            .as_deref()
            .unwrap_or(bytes),
    )?;
    if !(image.color().has_alpha() && is_premultiplied_tiff(bytes)) {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [r, g, b, alpha] = image[(x, y)].0.map(u32::from);
        Rgb([r, g, b].map(|value| (value * 255).checked_div(alpha).unwrap_or(0).min(255) as u8))
    }))
}

fn read_u32_le(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

fn xor_color(color: &mut [u8; 3], mask: [u8; 3]) {
    *color = std::array::from_fn(|channel| color[channel] ^ mask[channel]);
}

/// Pixels that a run-length encoded BMP skips have the palette's first color, but `image` leaves them
/// black. This XORs the palette with that color, and returns the color so that the caller can undo it.
fn with_black_first_color(bytes: &[u8]) -> Option<(Vec<u8>, [u8; 3])> {
    let (pixels, header, compression) = (
        read_u32_le(bytes, 10)?,
        read_u32_le(bytes, 14)?,
        read_u32_le(bytes, 30)?,
    );
    let mut patched_bytes =
        (bytes.starts_with(b"BM") && header >= 40 && matches!(compression, 1 | 2))
            .then(|| bytes.to_vec())?;
    let palette = patched_bytes
        .get_mut(14 + header..pixels)?
        .as_chunks_mut::<4>()
        .0;
    let [b, g, r, _] = *palette.first()?;
    for entry in palette {
        xor_color(entry.first_chunk_mut()?, [b, g, r]);
    }
    Some((patched_bytes, [r, g, b]))
}

/// Blending the first frame of an animated WebP onto nothing would lose the colors under its alpha.
fn with_unblended_first_frame(bytes: &[u8]) -> Option<Vec<u8>> {
    (bytes.get(8..12)? == b"WEBP").then_some(())?;
    let mut chunk = 12;
    while bytes.get(chunk..chunk + 4)? != b"ANMF" {
        chunk += 8 + read_u32_le(bytes, chunk + 4)?.next_multiple_of(2);
    }
    let mut patched_bytes = bytes.to_vec();
    // The flags follow the frame's position, size and duration.
    *patched_bytes.get_mut(chunk + 8 + 15)? |= 0b10;
    Some(patched_bytes)
}

fn is_premultiplied_tiff(bytes: &[u8]) -> bool {
    let extra = tiff::decoder::Decoder::new(Cursor::new(bytes))
        .and_then(|mut file| file.get_tag_u16_vec(Tag::ExtraSamples));
    extra.is_ok_and(|kinds| kinds.first() == Some(&1))
}
