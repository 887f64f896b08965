//! Decodes selected MCUs (minimum coded units) of a scan into its components' planes.

use std::ops::Range;
use std::sync::LazyLock;

use glam::USizeVec2;
use libjpeg_turbo_rs::decode::idct_scaled::{idct_1x1, idct_2x2, idct_4x4};
use libjpeg_turbo_rs::simd::{SimdRoutines, detect};

use super::entropy::{Block, BlockCodes, Scan};
use super::huffman::HuffmanLookup;
use super::upsample::Plane;

pub(super) static SIMD_ROUTINES: LazyLock<SimdRoutines> = LazyLock::new(detect);

/// The number of MCUs that are parsed before their IDCT. Vector loads would stall on more recent stores.
const BATCH_MCU_COUNT: usize = 8;

/// Y, Cb or Cr.
pub(super) struct Component<'a> {
    /// Its blocks per MCU in x and y.
    pub blocks: USizeVec2,
    /// The side of a decoded block.
    pub side: usize,
    pub codes: [&'a HuffmanLookup<'a>; 2],
    pub quantizers: &'a [u16; 64],
    pub plane: Plane,
}

impl Component<'_> {
    /// Applies the IDCT to a block of each of several consecutive MCUs. The first is at `position`.
    fn store_blocks<'b>(
        &mut self,
        blocks: impl Iterator<Item = &'b [i16; 64]>,
        position: USizeVec2,
    ) {
        let (plane, quantizers, step) = (&mut self.plane, self.quantizers, self.blocks.x);
        let idct_8x8 = SIMD_ROUTINES.idct_islow;
        match self.side {
            8 => plane.store_blocks::<8, 64>(blocks, position, step, |block, out| {
                idct_8x8(block, quantizers, out)
            }),
            4 => plane.store_blocks::<4, 16>(blocks, position, step, |block, out| {
                idct_4x4(block, quantizers, out)
            }),
            2 => plane.store_blocks::<2, 4>(blocks, position, step, |block, out| {
                idct_2x2(block, quantizers, out)
            }),
            _ => plane.store_blocks::<1, 1>(blocks, position, step, |block, out| {
                *out = [idct_1x1(block, quantizers)]
            }),
        }
    }
}

/// Decodes the `columns` of each of `rows`, which ascend. The image has `mcu_counts` MCUs in x and y.
pub(super) fn decode_mcus(
    scan: &Scan,
    restart_interval: usize,
    mcu_counts: USizeVec2,
    rows: impl Iterator<Item = (usize, Range<usize>)>,
    components: &mut [Component],
) -> Option<()> {
    let total = mcu_counts.element_product();
    let interval_len = if restart_interval == 0 {
        total
    } else {
        restart_interval
    };
    (scan.intervals.len() == total.div_ceil(interval_len)).then_some(())?;
    let (mut mcu_codes, mut block_offsets) = (Vec::new(), Vec::new());
    for (index, component) in components.iter().enumerate() {
        for y in 0..component.blocks.y {
            for x in 0..component.blocks.x {
                mcu_codes.push(BlockCodes::new(index, component.codes));
                block_offsets.push(USizeVec2::new(x, y));
            }
        }
    }
    let mut blocks = vec![Block::EMPTY; BATCH_MCU_COUNT * mcu_codes.len()];
    let mut coefficients = vec![[0; 64]; blocks.len()];

    // `reader` is at the MCU `reader_mcu`, in the restart interval `interval_index`.
    let (mut reader, mut dc_predictors) = (scan.create_reader(0), [0; 3]);
    let (mut reader_mcu, mut interval_index) = (0, 0);
    for (row, mut columns) in rows {
        while !columns.is_empty() {
            let mcu = row * mcu_counts.x + columns.start;
            if mcu >= (interval_index + 1) * interval_len {
                interval_index = mcu / interval_len;
                reader = scan.create_reader(scan.intervals[interval_index].start);
                (reader_mcu, dc_predictors) = (interval_index * interval_len, [0; 3]);
            }
            reader.skip_mcus(mcu - reader_mcu, &mcu_codes, &mut dc_predictors)?;
            let remaining_count = (interval_index + 1) * interval_len - mcu;
            let mcu_count = BATCH_MCU_COUNT.min(columns.len()).min(remaining_count);
            let coefficients = &mut coefficients[..mcu_count * mcu_codes.len()];
            reader.decode_mcus(&mcu_codes, &mut dc_predictors, &mut blocks, coefficients)?;
            (scan.count_consumed_bytes(&reader) <= scan.intervals[interval_index].end)
                .then_some(())?;

            for (index, (codes, offset)) in mcu_codes.iter().zip(&block_offsets).enumerate() {
                let component = &mut components[codes.component_index];
                let position = USizeVec2::new(columns.start, row) * component.blocks + offset;
                component.store_blocks(
                    coefficients[index..].iter().step_by(mcu_codes.len()),
                    position,
                );
            }
            reader_mcu = mcu + mcu_count;
            columns.start += mcu_count;
        }
    }
    Some(())
}
