//! A region of one JPEG component, and its upsampling to the image's resolution.

use std::ops::Range;

use glam::USizeVec2;

/// Coordinates refer to the full component.
pub(super) struct Plane {
    samples: Vec<u8>,
    stride: usize,
    corner: USizeVec2,
    /// The last stored sample that is not block padding.
    last: USizeVec2,
    /// Pixels per sample: (1, 1), (2, 1) or (2, 2).
    subsampling: USizeVec2,
    sums: Vec<u16>,
    pairs: Vec<u16>,
}

impl Plane {
    /// Allocates the rectangle from `corner` to `end` of a component that has `size` samples.
    pub fn new([corner, end]: [USizeVec2; 2], size: USizeVec2, subsampling: USizeVec2) -> Self {
        Self {
            samples: vec![0; (end - corner).element_product()],
            stride: end.x - corner.x,
            corner,
            last: end.min(size) - 1,
            subsampling,
            sums: Vec::new(),
            pairs: Vec::new(),
        }
    }

    /// Stores the output of `transform` for each of `blocks`, at every `step`th block from `position` on.
    #[inline(always)]
    pub fn store_blocks<'b, const SIDE: usize, const AREA: usize>(
        &mut self,
        blocks: impl Iterator<Item = &'b [i16; 64]>,
        position: USizeVec2,
        step: usize,
        transform: impl Fn(&[i16; 64], &mut [u8; AREA]),
    ) {
        let corner = position - self.corner / SIDE;
        // An element of `rest` or of a row is `SIDE` samples.
        let row_len = self.stride / SIDE;
        let mut rest = &mut self.samples.as_chunks_mut::<SIDE>().0[corner.y * self.stride..];
        let mut rows: [_; SIDE] = std::array::from_fn(|_| {
            let row = rest.split_off_mut(..row_len);
            row.expect("the plane contains the blocks")
        });
        let mut samples = [0; AREA];
        for (index, block) in blocks.enumerate() {
            transform(block, &mut samples);
            for (row, samples) in rows.iter_mut().zip(samples.as_chunks().0) {
                row[corner.x + index * step] = *samples;
            }
        }
    }

    /// The values at `columns` of row `y`, upsampled with libjpeg's triangle filter and rounding.
    pub fn upsample_row(&mut self, columns: Range<usize>, y: usize) -> &[u8] {
        let row = |y: usize| {
            let y = y.clamp(self.corner.y, self.last.y) - self.corner.y;
            &self.samples[y * self.stride..][..=self.last.x - self.corner.x]
        };
        let start = columns.start - self.corner.x * self.subsampling.x;
        let (near, far, rounding) = match self.subsampling.to_array() {
            [1, _] => return &row(y)[start..][..columns.len()],
            [_, 1] => (row(y), row(y), [4, 8]),
            _ => (
                row(y / 2),
                row((y / 2 + y % 2 * 2).saturating_sub(1)),
                [8, 7],
            ),
        };
        let len = near.len();
        self.sums.resize(len + 2, 0);
        for ((sum, &near), &far) in self.sums[1..].iter_mut().zip(near).zip(far) {
            *sum = 3 * u16::from(near) + u16::from(far);
        }
        (self.sums[0], self.sums[len + 1]) = (self.sums[1], self.sums[len]);

        // Two pixels per `u16`, so that the loop vectorizes without a shuffle.
        self.pairs.resize(len, 0);
        let neighbors = self.sums.iter().zip(&self.sums[2..]);
        for ((pair, center), (left, right)) in
            self.pairs.iter_mut().zip(&self.sums[1..]).zip(neighbors)
        {
            let blend = |other: u16, rounding: u16| (3 * center + other + rounding) >> 4;
            *pair = (blend(*left, rounding[0]) | blend(*right, rounding[1]) << 8).to_le();
        }
        &bytemuck::cast_slice(&self.pairs)[start..][..columns.len()]
    }
}
