//! The fast decoder: a region of a baseline JPEG in grayscale or YCbCr.
//!
//! Parsing stops after the region's last block, restart intervals outside it are skipped, and only the
//! blocks in the crop's footprint go through the IDCT. At full resolution the pixels equal libjpeg's.

use std::ops::Range;

use baton_config::Size;
use glam::USizeVec2;
use libjpeg_turbo_rs::common::huffman_table::{HuffmanTable, std_huffman_tables};
use libjpeg_turbo_rs::decode::marker::JpegMetadata;

use super::entropy::Scan;
use super::huffman::HuffmanLookup;
use super::mcus::{Component, SIMD_ROUTINES, decode_mcus};
use super::upsample::Plane;
use crate::Region;
use crate::footprint::Footprint;
use crate::patch::Patch;

/// The minimum decoded pixels per output pixel along an axis, after DCT downscaling. With two, the caller's
/// resampling filter determines the result.
const OVERSAMPLING: f64 = 2.0;

/// `region` has integer edges inside the image, and `scale` is the number of image pixels per output pixel.
/// Pixels outside `footprint` are unspecified. Returns `None` for unsupported and corrupt JPEGs.
pub(super) fn decode(
    bytes: &[u8],
    header: &JpegMetadata,
    region: Region,
    footprint: Footprint,
    scale: f64,
) -> Option<Patch<'static>> {
    let luma_blocks = get_supported_sampling(header)?;
    let downscale_factor = [8, 4, 2]
        .into_iter()
        .find(|&factor| scale >= factor as f64 * OVERSAMPLING)
        .unwrap_or(1);
    let downscale = |point: USizeVec2| point.map(|value| value.div_ceil(downscale_factor));
    let image = USizeVec2::new(header.frame.width.into(), header.frame.height.into());
    let (low, high) = (
        region.min_corner().as_usizevec2() / downscale_factor,
        downscale(region.max_corner().as_usizevec2()),
    );

    // An MCU (minimum coded unit) is the blocks that cover one chroma block. Upsampling reads one sample
    // further.
    let mcu_size = luma_blocks * 8 / downscale_factor;
    let mcu_counts = (downscale(image) + mcu_size - 1) / mcu_size;
    let context = (luma_blocks - 1) * 2;
    let (first, end) = (
        low.saturating_sub(context) / mcu_size,
        ((high + context + mcu_size - 1) / mcu_size).min(mcu_counts),
    );

    let find_needed_columns = |row: usize| {
        let half_size = mcu_size.as_dvec2() / 2.0;
        let [half_size, radius] =
            [half_size, half_size + context.as_dvec2()].map(|size| size * downscale_factor as f64);
        let is_needed = |&column: &usize| {
            let center = (USizeVec2::new(column, row) * 2 + 1).as_dvec2() * half_size;
            footprint.may_overlap(center, radius)
        };
        let start = (first.x..end.x).find(is_needed).unwrap_or(end.x);
        start
            ..(start..end.x)
                .rfind(is_needed)
                .map_or(start, |last| last + 1)
    };
    let row_columns: Vec<_> = (first.y..end.y).map(find_needed_columns).collect();

    let codes = build_huffman_lookups(header);
    let mut components = Vec::new();
    for (index, component) in header.frame.components.iter().enumerate() {
        let blocks = if index == 0 {
            luma_blocks
        } else {
            USizeVec2::ONE
        };
        // Chroma is downscaled less where that avoids upsampling it.
        let side = (mcu_size / blocks).min_element().min(8);
        let subsampling = mcu_size / (blocks * side);
        let samples = (downscale(image) + subsampling - 1) / subsampling;
        let corners = [first, end].map(|corner| corner * blocks * side);
        let selector = &header.scan.components[index];
        let table = |class: usize, index: u8| codes.get(usize::from(index))?[class].as_ref();
        components.push(Component {
            blocks,
            side,
            codes: [
                table(0, selector.dc_table_index)?,
                table(1, selector.ac_table_index)?,
            ],
            quantizers: &header
                .quant_tables
                .get(usize::from(component.quant_table_index))?
                .as_ref()?
                .values,
            plane: Plane::new(corners, samples, subsampling),
        });
    }
    let scan = Scan::new(bytes.get(header.entropy_data_offset..)?)?;
    decode_mcus(
        &scan,
        header.restart_interval.into(),
        mcu_counts,
        (first.y..).zip(row_columns.iter().cloned()),
        &mut components,
    )?;

    let size = Size {
        height: high.y - low.y,
        width: high.x - low.x,
    };
    let get_decoded_columns = |y: usize| {
        let Range { start, end } = row_columns[y / mcu_size.y - first.y];
        (start * mcu_size.x).max(low.x)..(end * mcu_size.x).min(high.x)
    };
    Some(Patch {
        pixels: to_rgb(&mut components, low, size, get_decoded_columns).into(),
        size,
        region_in_image: Region::from_corners(
            (low * downscale_factor).as_dvec2(),
            (high * downscale_factor).as_dvec2(),
        ),
    })
}

/// The luma blocks per MCU in x and y, if the file is one interleaved 8-bit Huffman scan of grayscale, or
/// of YCbCr at 4:4:4, 4:2:2 or 4:2:0.
fn get_supported_sampling(header: &JpegMetadata) -> Option<USizeVec2> {
    let frame = &header.frame;
    let ids: Vec<u8> = frame
        .components
        .iter()
        .map(|component| component.id)
        .collect();
    let is_baseline = frame.precision == 8
        && !(frame.is_progressive || frame.is_lossless || header.is_arithmetic)
        && header
            .scan
            .components
            .iter()
            .map(|component| &component.component_id)
            .eq(&ids);
    let is_ycbcr = header.saw_jfif_marker_at_first_sos
        || header
            .adobe_transform_at_first_sos
            .map_or(ids != b"RGB", |transform| transform == 1);
    let sampling: Vec<_> = frame
        .components
        .iter()
        .map(|component| (component.horizontal_sampling, component.vertical_sampling))
        .collect();
    match sampling[..] {
        [_] if is_baseline => Some(USizeVec2::ONE),
        // libjpeg upsamples a narrower image in another way.
        [luma @ ((1, 1) | (2, 1) | (2, 2)), (1, 1), (1, 1)]
            if is_baseline && is_ycbcr && frame.width > 4 =>
        {
            Some(USizeVec2::new(luma.0.into(), luma.1.into()))
        }
        _ => None,
    }
}

/// The DC and AC codes of each table number. Motion JPEG omits the standard's tables.
fn build_huffman_lookups(header: &JpegMetadata) -> [[Option<HuffmanLookup<'_>>; 2]; 4] {
    std::array::from_fn(|number| {
        [0, 1].map(|class| {
            let file_table = &[&header.dc_huffman_tables, &header.ac_huffman_tables][class][number];
            let get_standard_table = || {
                (number < 2).then(|| -> &HuffmanTable { &std_huffman_tables()[class * 2 + number] })
            };
            file_table
                .as_deref()
                .or_else(get_standard_table)
                .map(HuffmanLookup::new)
        })
    })
}

/// The patch of `size` at `corner`. Only the columns `get_columns(y)` of row `y` are converted.
fn to_rgb(
    components: &mut [Component],
    corner: USizeVec2,
    size: Size,
    get_columns: impl Fn(usize) -> Range<usize>,
) -> Vec<u8> {
    let mut pixels = vec![0; size.byte_count()];
    for (y, row) in (corner.y..).zip(pixels.chunks_exact_mut(size.width * 3)) {
        let columns = get_columns(y);
        if columns.is_empty() {
            continue;
        }
        let row = &mut row[(columns.start - corner.x) * 3..];
        let mut lines = components
            .iter_mut()
            .map(|component| component.plane.upsample_row(columns.clone(), y));
        match [lines.next(), lines.next(), lines.next()] {
            [Some(luma), Some(blue), Some(red)] => {
                SIMD_ROUTINES.ycbcr_to_rgb_row(luma, blue, red, row, columns.len())
            }
            [gray, ..] => {
                for (pixel, &value) in row
                    .as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(gray.unwrap_or_default())
                {
                    *pixel = [value; 3];
                }
            }
        }
    }
    pixels
}
