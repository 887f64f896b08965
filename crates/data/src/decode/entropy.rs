//! Decodes or skips the Huffman-coded blocks of a baseline JPEG.
//!
//! This dominates the cost of a crop, since every block before the last needed one must be parsed, and
//! each lookup must wait for the one before it. So a lookup decodes two symbols, or skips several, and
//! its only branch is for the end of the block.

use std::hint::select_unpredictable;
use std::ops::Range;

use libjpeg_turbo_rs::common::quant_table::ZIGZAG_ORDER;

use super::huffman::{
    HuffmanLookup, MAX_ENTRY_BITS, PAIR_BITS, RUN_BITS, SYMBOL_BITS, Symbol, SymbolPair, SymbolRun,
};
use crate::simd::run_vectorized;

/// The minimum number of bits that are buffered after a refill.
const REFILL_BITS: u8 = 56;
const LAST_POSITION: usize = 63;

/// A block's symbols in natural order. Elements past the first 64 absorb out-of-range writes.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Block {
    /// Each ends in the bits of a value, if its mask is not zero.
    bits: [u16; 256],
    masks: [u16; 256],
    dc: i16,
}

impl Block {
    pub const EMPTY: Self = Self {
        bits: [0; 256],
        masks: [0; 256],
        dc: 0,
    };

    /// Converts all values at once, which vectorizes.
    #[inline(always)]
    fn write_coefficients(&self, coefficients: &mut [i16; 64]) {
        for (index, coefficient) in coefficients.iter_mut().enumerate() {
            *coefficient = extend_sign(self.bits[index], self.masks[index]);
        }
        coefficients[0] = self.dc;
    }

    #[inline(always)]
    fn store(&mut self, position: usize, bits: u16, mask: u16) {
        let index = usize::from(NATURAL_INDICES[position]);
        (self.bits[index], self.masks[index]) = (bits, mask);
    }
}

/// The value of the `bits` in `mask`. Those whose top bit is clear are the negative ones.
#[inline(always)]
fn extend_sign(bits: u16, mask: u16) -> i16 {
    let (bits, mask) = ((bits & mask) as i16, mask as i16);
    bits - if bits > mask >> 1 { 0 } else { mask }
}

/// The index in a flattened [`Block`] of each zigzag position. Its length spares a bounds check.
static NATURAL_INDICES: [u8; 320] = {
    let (mut indices, mut position) = ([64; 320], 0);
    while position < 64 {
        indices[position] = ZIGZAG_ORDER[position] as u8;
        position += 1;
    }
    indices
};

/// The tables for one block of an MCU.
#[derive(Clone, Copy)]
pub(super) struct BlockCodes<'a> {
    pub component_index: usize,
    dc: &'a HuffmanLookup<'a>,
    ac: &'a HuffmanLookup<'a>,
    pairs: &'a [SymbolPair; 1 << PAIR_BITS],
    runs: &'a [SymbolRun; 1 << RUN_BITS],
}

impl<'a> BlockCodes<'a> {
    pub fn new(component_index: usize, [dc, ac]: [&'a HuffmanLookup<'a>; 2]) -> Self {
        Self {
            component_index,
            dc,
            ac,
            pairs: ac.get_pairs(),
            runs: ac.get_runs(),
        }
    }
}

/// A scan's data without its stuffed bytes and markers.
pub(super) struct Scan {
    bytes: Vec<u8>,
    /// The bytes of each restart interval.
    pub intervals: Vec<Range<usize>>,
}

impl Scan {
    /// `None` unless restart markers come in order and the end-of-image marker follows them.
    pub fn new(mut data: &[u8]) -> Option<Self> {
        let (mut bytes, mut intervals, mut start) =
            (Vec::with_capacity(data.len() + 16), Vec::new(), 0);
        loop {
            let (literal_bytes, rest) = data.split_at(memchr::memchr(0xff, data)?);
            bytes.extend_from_slice(literal_bytes);
            data = rest.get(2..)?;
            match rest[1] {
                0 => bytes.push(0xff),
                0xff => data = &rest[1..],
                0xd9 => break,
                marker if marker == 0xd0 + (intervals.len() % 8) as u8 => {
                    intervals.push(start..bytes.len());
                    start = bytes.len();
                }
                _ => return None,
            }
        }
        intervals.push(start..bytes.len());
        // A refill reads ahead of the last symbol.
        bytes.extend([0; 16]);
        Some(Self { bytes, intervals })
    }

    /// The number of bytes before the position of `reader`, including a partly consumed one.
    pub fn count_consumed_bytes(&self, reader: &BitReader) -> usize {
        self.bytes.len() - reader.unread_bytes.len() - reader.bit_count as usize / 8
    }

    pub fn create_reader(&self, start: usize) -> BitReader<'_> {
        BitReader {
            unread_bytes: &self.bytes[start..],
            buffer: 0,
            bit_count: 0,
        }
    }
}

/// A bit reader over a [`Scan`]. Its methods return `None` for an invalid code, or past the scan's end.
#[derive(Clone, Copy)]
pub(super) struct BitReader<'a> {
    unread_bytes: &'a [u8],
    /// The next bits, most significant first.
    buffer: u64,
    bit_count: u32,
}

impl BitReader<'_> {
    /// Decodes an MCU for each `mcu_codes.len()` elements of `coefficients`, and adds their DC differences
    /// to each component's `dc_predictors`. `blocks` is scratch space of at least the same length.
    pub fn decode_mcus(
        &mut self,
        mcu_codes: &[BlockCodes],
        dc_predictors: &mut [i16; 3],
        blocks: &mut [Block],
        coefficients: &mut [[i16; 64]],
    ) -> Option<()> {
        run_vectorized(
            #[inline(always)]
            || {
                // A copy stays in registers.
                let mut reader = *self;
                for mcu_blocks in blocks[..coefficients.len()].chunks_exact_mut(mcu_codes.len()) {
                    for (codes, block) in mcu_codes.iter().zip(mcu_blocks) {
                        reader.decode_block(
                            codes,
                            &mut dc_predictors[codes.component_index],
                            block,
                        )?;
                    }
                }
                *self = reader;
                for (block, coefficients) in blocks.iter().zip(coefficients) {
                    block.write_coefficients(coefficients);
                }
                Some(())
            },
        )
    }

    #[inline(always)]
    fn decode_block(
        &mut self,
        codes: &BlockCodes,
        dc_predictor: &mut i16,
        block: &mut Block,
    ) -> Option<()> {
        self.add_dc_difference(codes, dc_predictor)?;
        block.dc = *dc_predictor;
        block.masks[..64].fill(0);
        let (mut position, pairs) = (0, codes.pairs);
        loop {
            self.refill()?;
            for _ in 0..REFILL_BITS / MAX_ENTRY_BITS {
                let SymbolPair([first, second]) = &pairs[self.peek(PAIR_BITS)];
                let (first_bits, second_bits) = (first.bit_count, second.bit_count);
                let first_position = position + usize::from(first.advance);
                let second_position = position + usize::from(second.advance);
                block.store(first_position, self.peek_symbol(first_bits), first.mask);
                block.store(second_position, self.peek_symbol(second_bits), second.mask);
                if second_position < LAST_POSITION {
                    self.consume(second_bits);
                    position = second_position;
                    continue;
                }
                if first_bits > 0 {
                    // A block that fills its last position has no end symbol.
                    let is_first_last = first_position >= LAST_POSITION;
                    self.consume(select_unpredictable(is_first_last, first_bits, second_bits));
                    return Some(());
                }
                let (symbol, bits) = self.read_symbol(codes.ac)?;
                position += usize::from(symbol.advance);
                block.store(position, bits, symbol.mask);
                if position >= LAST_POSITION {
                    return Some(());
                }
                break;
            }
        }
    }

    /// Skips `mcu_count` MCUs, and adds their DC differences to each component's `dc_predictors`.
    pub fn skip_mcus(
        &mut self,
        mcu_count: usize,
        mcu_codes: &[BlockCodes],
        dc_predictors: &mut [i16; 3],
    ) -> Option<()> {
        run_vectorized(
            #[inline(always)]
            || {
                let mut reader = *self;
                for _ in 0..mcu_count {
                    for codes in mcu_codes {
                        reader.skip_block(codes, &mut dc_predictors[codes.component_index])?;
                    }
                }
                *self = reader;
                Some(())
            },
        )
    }

    #[inline(always)]
    fn skip_block(&mut self, codes: &BlockCodes, dc_predictor: &mut i16) -> Option<()> {
        self.add_dc_difference(codes, dc_predictor)?;
        let mut position = 0;
        loop {
            self.refill()?;
            for _ in 0..REFILL_BITS / MAX_ENTRY_BITS {
                let run = codes.runs[self.peek(RUN_BITS)];
                let end_position = position + run.advance();
                if end_position < LAST_POSITION {
                    self.consume_run(run);
                    position = end_position;
                    continue;
                }
                if end_position.wrapping_sub(SymbolRun::END_OF_BLOCK) < LAST_POSITION {
                    self.consume_run(run);
                    return Some(());
                }
                // The first symbol is too long, or the run may extend into the next block.
                position += usize::from(self.read_symbol(codes.ac)?.0.advance);
                if position >= LAST_POSITION {
                    return Some(());
                }
                break;
            }
        }
    }

    #[inline(always)]
    fn add_dc_difference(&mut self, codes: &BlockCodes, dc_predictor: &mut i16) -> Option<()> {
        let (symbol, bits) = self.read_symbol(codes.dc)?;
        *dc_predictor = dc_predictor.wrapping_add(extend_sign(bits, symbol.mask));
        Some(())
    }

    /// The next symbol, and bits that end in those of its value.
    #[inline(always)]
    fn read_symbol(&mut self, codes: &HuffmanLookup) -> Option<(Symbol, u16)> {
        self.refill()?;
        let mut symbol = codes.symbols[self.peek(SYMBOL_BITS)];
        if symbol.bit_count == 0 {
            symbol = codes.find_long_symbol(self.peek(16) as u16)?;
        }
        let bits = self.peek_symbol(symbol.bit_count);
        self.consume(symbol.bit_count);
        Some((symbol, bits))
    }

    #[inline(always)]
    fn peek(&self, bit_count: u32) -> usize {
        (self.buffer >> (64 - bit_count)) as usize
    }

    /// The next `bit_count` bits as the low ones of the result, whose other bits are unspecified.
    #[inline(always)]
    fn peek_symbol(&self, bit_count: u8) -> u16 {
        self.buffer.rotate_left(bit_count.into()) as u16
    }

    #[inline(always)]
    fn consume(&mut self, bit_count: u8) {
        self.buffer = self.buffer.wrapping_shl(bit_count.into());
        self.bit_count -= u32::from(bit_count);
    }

    #[inline(always)]
    fn consume_run(&mut self, run: SymbolRun) {
        self.buffer = self.buffer.wrapping_shl(run.shift());
        self.bit_count -= u32::from(run.bit_count());
    }

    #[inline(always)]
    fn refill(&mut self) -> Option<()> {
        self.buffer |= u64::from_be_bytes(*self.unread_bytes.first_chunk()?) >> self.bit_count;
        self.unread_bytes = &self.unread_bytes[(!self.bit_count as usize & 63) / 8..];
        self.bit_count |= u32::from(REFILL_BITS);
        Some(())
    }
}
