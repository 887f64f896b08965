//! Lookup tables that resolve one, two or several Huffman symbols of a JPEG from its next bits.

use std::cell::OnceCell;

use libjpeg_turbo_rs::common::huffman_table::HuffmanTable;

/// The number of bits that index the table of symbols, that of pairs, and that of runs.
pub(super) const SYMBOL_BITS: u32 = 9;
pub(super) const PAIR_BITS: u32 = 10;
pub(super) const RUN_BITS: u32 = 12;
/// The maximum bit count of a table's entry, so that three fit in one refill of the reader.
pub(super) const MAX_ENTRY_BITS: u8 = 18;
/// How far the end-of-block symbol advances: past every coefficient.
const END_OF_BLOCK: u8 = 64;

/// A code and the value that follows it.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub(super) struct Symbol {
    /// The bits of the code and of the value. In a table, 0 stands for a symbol that is too long.
    pub bit_count: u8,
    /// The number of zigzag positions that it advances.
    pub advance: u8,
    /// The mask of the value's bits.
    pub mask: u16,
}

impl Symbol {
    fn new((symbol, code_bits): (u8, u8)) -> Self {
        let (zero_count, value_bits) = (symbol >> 4, symbol & 15);
        let is_end = value_bits == 0 && zero_count < 15;
        Self {
            bit_count: code_bits + value_bits,
            advance: if is_end { END_OF_BLOCK } else { zero_count + 1 },
            mask: (1 << value_bits) - 1,
        }
    }

    fn code_bits(self) -> u32 {
        u32::from(self.bit_count) - self.mask.trailing_ones()
    }
}

/// Two consecutive symbols. The second's `bit_count` and `advance` include those of the first.
#[derive(Clone, Copy)]
pub(super) struct SymbolPair(pub [Symbol; 2]);

impl SymbolPair {
    /// Stands for a first symbol that is too long. It has no bits, and passes the end of the block.
    const TOO_LONG: Self = Self(
        [Symbol {
            bit_count: 0,
            advance: END_OF_BLOCK,
            mask: 0,
        }; 2],
    );

    fn new(first: Symbol, second: Symbol) -> Self {
        let total = Symbol {
            bit_count: first.bit_count + second.bit_count,
            advance: first.advance + second.advance,
            ..second
        };
        Self([first, total])
    }
}

/// The sum of the symbols whose codes lie in [`RUN_BITS`] bits, up to the end of a block.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SymbolRun(u16);

impl SymbolRun {
    /// The advance of the end-of-block symbol. That of the others in a run is less in total.
    pub const END_OF_BLOCK: usize = 256;
    /// Stands for a first symbol that is too long.
    const TOO_LONG: Self = Self::new(0, 2 * Self::END_OF_BLOCK);

    const fn new(bit_count: u8, advance: usize) -> Self {
        Self((advance as u16) << 6 | bit_count as u16)
    }

    pub fn bit_count(self) -> u8 {
        self.0 as u8 & 63
    }

    /// A shift amount that is congruent to `bit_count` modulo 64, which saves masking it.
    pub fn shift(self) -> u32 {
        self.0.into()
    }

    pub fn advance(self) -> usize {
        usize::from(self.0 >> 6)
    }
}

/// A Huffman table and its lookup tables. Only those of AC codes need pairs and runs.
pub(super) struct HuffmanLookup<'a> {
    table: &'a HuffmanTable,
    /// The symbols whose codes have at most [`RUN_BITS`] bits, in the order of their codes.
    short_symbols: Vec<Symbol>,
    pub symbols: Box<[Symbol; 1 << SYMBOL_BITS]>,
    pairs: OnceCell<Box<[SymbolPair; 1 << PAIR_BITS]>>,
    runs: OnceCell<Vec<SymbolRun>>,
}

impl<'a> HuffmanLookup<'a> {
    pub fn new(table: &'a HuffmanTable) -> Self {
        let (mut short_symbols, mut prefix) = (Vec::new(), 0);
        while let Ok(next_bits) = u16::try_from(prefix)
            && let Ok(entry @ (_, code_bits)) = table.lookup(next_bits)
            && u32::from(code_bits) <= RUN_BITS
        {
            short_symbols.push(Symbol::new(entry));
            prefix += 1u32 << (16 - code_bits);
        }
        let mut symbols = Box::new([Symbol::default(); 1 << SYMBOL_BITS]);
        for (symbol, entries) in split_by_code(&short_symbols, &mut symbols[..]) {
            if symbol.bit_count <= MAX_ENTRY_BITS {
                entries.fill(symbol);
            }
        }
        Self {
            table,
            short_symbols,
            symbols,
            pairs: OnceCell::new(),
            runs: OnceCell::new(),
        }
    }

    /// The symbol that `next_bits` starts with, whatever its length.
    #[cold]
    #[inline(never)]
    pub fn find_long_symbol(&self, next_bits: u16) -> Option<Symbol> {
        self.table.lookup(next_bits).ok().map(Symbol::new)
    }

    pub fn get_pairs(&self) -> &[SymbolPair; 1 << PAIR_BITS] {
        self.pairs.get_or_init(|| self.build_pairs())
    }

    pub fn get_runs(&self) -> &[SymbolRun; 1 << RUN_BITS] {
        let runs = self.runs.get_or_init(|| self.build_runs());
        runs.last_chunk().expect("the last table is the full one")
    }

    fn build_pairs(&self) -> Box<[SymbolPair; 1 << PAIR_BITS]> {
        let mut pairs = Box::new([SymbolPair::TOO_LONG; 1 << PAIR_BITS]);
        for (first, entries) in split_by_code(&self.short_symbols, &mut pairs[..]) {
            if first.bit_count > MAX_ENTRY_BITS {
                continue;
            }
            // Where no second symbol fits, the pair has the first twice.
            entries.fill(SymbolPair([first; 2]));
            if first.advance == END_OF_BLOCK || u32::from(first.bit_count) >= PAIR_BITS {
                continue;
            }
            // The entries repeat for each value of the first symbol.
            let (template, others) = entries.split_at_mut((1 << PAIR_BITS) >> first.bit_count);
            for (second, entries) in split_by_code(&self.short_symbols, template) {
                if first.bit_count + second.bit_count <= MAX_ENTRY_BITS {
                    entries.fill(SymbolPair::new(first, second));
                }
            }
            for entries in others.chunks_exact_mut(template.len()) {
                entries.copy_from_slice(template);
            }
        }
        pairs
    }

    /// The table for `n` bits starts at index `1 << n`. Each is built from those for fewer bits.
    fn build_runs(&self) -> Vec<SymbolRun> {
        let mut runs = vec![SymbolRun::default(); 2 << RUN_BITS];
        runs[1 << RUN_BITS..].fill(SymbolRun::TOO_LONG);
        for index_bits in 1..=RUN_BITS {
            let (shorter_tables, table) = runs[..2 << index_bits].split_at_mut(1 << index_bits);
            for (symbol, entries) in split_by_code(&self.short_symbols, table) {
                let bit_count = u32::from(symbol.bit_count);
                // In the full table, the other index bits belong to earlier symbols.
                if RUN_BITS - index_bits + bit_count > MAX_ENTRY_BITS.into() {
                    continue;
                }
                if symbol.advance == END_OF_BLOCK {
                    entries.fill(SymbolRun::new(symbol.bit_count, SymbolRun::END_OF_BLOCK));
                    continue;
                }
                let first = SymbolRun::new(symbol.bit_count, symbol.advance.into());
                if bit_count >= index_bits {
                    entries.fill(first);
                    continue;
                }
                let rest_len = 1 << (index_bits - bit_count);
                for entries in entries.chunks_exact_mut(rest_len) {
                    for (entry, rest) in entries.iter_mut().zip(&shorter_tables[rest_len..]) {
                        *entry = SymbolRun(first.0 + rest.0);
                    }
                }
            }
        }
        runs
    }
}

/// Each of `symbols` whose code fits in an index of `table`, with the entries whose index starts with it.
fn split_by_code<'t, T>(
    symbols: &[Symbol],
    mut table: &'t mut [T],
) -> impl Iterator<Item = (Symbol, &'t mut [T])> {
    let len = table.len();
    symbols.iter().map_while(move |&symbol| {
        let entries = table.split_off_mut(..len >> symbol.code_bits())?;
        (!entries.is_empty()).then_some((symbol, entries))
    })
}
