//! OpenCV's contrast-limited adaptive histogram equalization, on the lightness of CIE L*a*b*.

use std::array::from_fn;
use std::sync::LazyLock;

use baton_config::Size;
use glam::{Mat3, Vec3};

use super::blur::reflect_index;
use super::canvas::{Canvas, to_level};
use crate::simd::run_vectorized;

/// The number of tiles along each axis. CameraHMR has 10 for an image, of which a crop covers a part.
const GRID_SIDE: usize = 4;
/// The number of intervals in a table of a function from 0 to 1.
const TABLE_STEP_COUNT: usize = 8191;
/// The number of pixels that are converted together.
const BLOCK_LEN: usize = 32;
/// L* is `116 * f(Y) - 16`, and its 8-bit level is 2.55 L*.
const LEVELS_PER_UNIT: f32 = 116.0 * 2.55;
/// f(0), and the slope of f up to `LINEAR_LIMIT`. Above that, f is the cube root.
const F_OFFSET: f32 = 16.0 / 116.0;
const F_SLOPE: f32 = 7.787;
const LINEAR_LIMIT: f32 = 0.008856;

/// A function from 0 to 1.
type Table<T> = [T; TABLE_STEP_COUNT + 1];
/// One channel of a block of pixels.
type Plane = [f32; BLOCK_LEN];

/// Converts between sRGB and (f(X), f(Y), f(Z)). Adding one number to all three changes only L*.
struct LabConverter {
    linear_values: [f32; 256],
    f_values: Table<f32>,
    srgb_levels: Table<u8>,
    to_xyz: Mat3,
    to_rgb: Mat3,
}

static LAB_CONVERTER: LazyLock<LabConverter> = LazyLock::new(|| {
    // In f64, so that the last-bit differences between platforms' math libraries round away.
    let get_argument = |index: usize| index as f64 / TABLE_STEP_COUNT as f64;
    let compute_f = |x: f64| match x as f32 {
        x @ ..=LINEAR_LIMIT => F_SLOPE * x + F_OFFSET,
        _ => x.cbrt() as f32,
    };
    let encode_gamma = |x: f64| match x {
        ..=0.0031308 => 12.92 * x,
        _ => 1.055 * x.powf(1.0 / 2.4) - 0.055,
    };
    let decode_gamma = |x: f64| match x {
        ..=0.04045 => x / 12.92,
        _ => ((x + 0.055) / 1.055).powf(2.4),
    };
    // The rows of sRGB's matrix, each divided by the coordinate of the white point D65.
    let to_xyz = Mat3::from_cols(
        Vec3::new(0.412453, 0.35758, 0.180423) / 0.950456,
        Vec3::new(0.212671, 0.71516, 0.072169),
        Vec3::new(0.019334, 0.119193, 0.950227) / 1.088754,
    )
    .transpose();
    LabConverter {
        linear_values: from_fn(|level| decode_gamma(level as f64 / 255.0) as f32),
        f_values: from_fn(|index| compute_f(get_argument(index))),
        srgb_levels: from_fn(|index| (255.0 * encode_gamma(get_argument(index))).round() as u8),
        to_xyz,
        to_rgb: to_xyz.inverse(),
    }
});

/// Looks up the dot product of `weights` and each pixel of `planes`.
#[inline(always)]
fn look_up<T: Copy>(table: &Table<T>, weights: Vec3, planes: &[Plane; 3]) -> [T; BLOCK_LEN] {
    let (weights, mut indices) = (weights * TABLE_STEP_COUNT as f32, [0; BLOCK_LEN]);
    for (lane, index) in indices.iter_mut().enumerate() {
        let position = weights.dot(Vec3::new(planes[0][lane], planes[1][lane], planes[2][lane]));
        // The low bits of a float above 2^23 are its excess, rounded.
        *index = (position.clamp(0.0, TABLE_STEP_COUNT as f32) + (1 << 23) as f32).to_bits();
    }
    let mut values = [table[0]; BLOCK_LEN];
    for (value, index) in values.iter_mut().zip(indices) {
        *value = table[index as usize % table.len()];
    }
    values
}

impl LabConverter {
    #[inline(always)]
    fn linearize(&self, block: &[[u8; 3]]) -> [Plane; 3] {
        let mut planes = [[0.0; BLOCK_LEN]; 3];
        for (lane, pixel) in (0..BLOCK_LEN).zip(block) {
            for (plane, &level) in planes.iter_mut().zip(pixel) {
                plane[lane] = self.linear_values[usize::from(level)];
            }
        }
        planes
    }

    /// The 8-bit L* of each pixel.
    fn compute_lightness(&self, pixels: &[[u8; 3]]) -> Vec<u8> {
        let mut levels = vec![0; pixels.len()];
        run_vectorized(
            #[inline(always)]
            || {
                for (block, levels) in pixels.chunks(BLOCK_LEN).zip(levels.chunks_mut(BLOCK_LEN)) {
                    let f_y = look_up(&self.f_values, self.to_xyz.row(1), &self.linearize(block));
                    for (level, f_y) in levels.iter_mut().zip(f_y) {
                        *level = to_level((f_y - F_OFFSET) * LEVELS_PER_UNIT + 0.5);
                    }
                }
            },
        );
        levels
    }

    /// Sets the L* of up to `BLOCK_LEN` pixels to `levels`, which are from 0 to 255.
    #[inline(always)]
    fn replace_lightness(&self, block: &mut [[u8; 3]], levels: &Plane) {
        let (linear, mut xyz) = (self.linearize(block), [[0.0; BLOCK_LEN]; 3]);
        for (axis, plane) in xyz.iter_mut().enumerate() {
            *plane = look_up(&self.f_values, self.to_xyz.row(axis), &linear);
        }
        let old_f_y = xyz[1];
        for plane in &mut xyz {
            for ((value, level), old_f_y) in plane.iter_mut().zip(levels).zip(&old_f_y) {
                let f = *value - old_f_y + level * LEVELS_PER_UNIT.recip() + F_OFFSET;
                let (cube, linear_value) = (f * f * f, (f - F_OFFSET) * F_SLOPE.recip());
                *value = if cube > LINEAR_LIMIT {
                    cube
                } else {
                    linear_value
                };
            }
        }
        for channel in 0..3 {
            let levels = look_up(&self.srgb_levels, self.to_rgb.row(channel), &xyz);
            for (pixel, level) in block.iter_mut().zip(levels) {
                pixel[channel] = level;
            }
        }
    }
}

/// Limits each count to `max_count`, spreads the excess evenly, and returns each level's new level.
fn build_tile_table(mut counts: [usize; 256], max_count: usize) -> [f32; 256] {
    let total: usize = counts.iter().sum();
    let excess: usize = (counts.iter().map(|count| count.saturating_sub(max_count))).sum();
    counts = counts.map(|count| count.min(max_count) + excess / 256);
    let remainder = excess % 256;
    for count in (counts.iter_mut().step_by(256 / remainder.max(1))).take(remainder) {
        *count += 1;
    }
    let (mut sum, scale) = (0, 255.0 / total as f32);
    counts.map(|count| {
        sum += count;
        (sum as f32 * scale).round_ties_even()
    })
}

/// The two tiles whose centers are nearest to `index`, and the weight of the second.
fn find_neighbor_tiles(index: usize, tile_side: usize) -> ([usize; 2], f32) {
    let position = index as f32 / tile_side as f32 - 0.5;
    let first = position.floor();
    let tiles = [first, first + 1.0].map(|tile| (tile as usize).min(GRID_SIDE - 1));
    (tiles, position - first)
}

/// `clip_limit` is the largest count of a histogram, as a multiple of the mean count.
pub(super) fn apply_clahe(canvas: &mut Canvas, clip_limit: f32) {
    let (converter, Size { height, width }) = (&*LAB_CONVERTER, canvas.size);
    let levels = converter.compute_lightness(canvas.pixels);

    // OpenCV pads both axes unless the grid divides both.
    let is_padded = !(height.is_multiple_of(GRID_SIDE) && width.is_multiple_of(GRID_SIDE));
    let [tile_height, tile_width] =
        [height, width].map(|len| len / GRID_SIDE + usize::from(is_padded));
    let max_count = ((clip_limit * (tile_height * tile_width) as f32 / 256.0) as usize).max(1);
    let list_indices = |tile: usize, tile_side: usize, len: usize| {
        Vec::from_iter(
            (0..tile_side).map(|index| reflect_index((tile * tile_side + index) as isize, len)),
        )
    };
    let tables: [[_; GRID_SIDE]; GRID_SIDE] = from_fn(|tile_y| {
        from_fn(|tile_x| {
            let (mut counts, columns) = ([0; 256], list_indices(tile_x, tile_width, width));
            for y in list_indices(tile_y, tile_height, height) {
                for x in &columns {
                    counts[usize::from(levels[y * width + x])] += 1;
                }
            }
            build_tile_table(counts, max_count)
        })
    });

    let column_tiles = Vec::from_iter((0..width).map(|x| find_neighbor_tiles(x, tile_width)));
    let mut new_levels = vec![[0.0; BLOCK_LEN]; width.div_ceil(BLOCK_LEN)];
    run_vectorized(
        #[inline(always)]
        || {
            let mut row_tables = tables[0];
            for (y, row) in canvas.pixels.chunks_exact_mut(width).enumerate() {
                let (tiles, weight) = find_neighbor_tiles(y, tile_height);
                let [upper, lower] = tiles.map(|tile_y| tables[tile_y].as_flattened());
                for ((entry, upper), lower) in row_tables
                    .as_flattened_mut()
                    .iter_mut()
                    .zip(upper)
                    .zip(lower)
                {
                    *entry = upper + (lower - upper) * weight;
                }
                let inputs = levels[y * width..].iter().zip(&column_tiles);
                for (new_level, (&level, &(tiles, weight))) in
                    new_levels.as_flattened_mut().iter_mut().zip(inputs)
                {
                    let [left, right] = tiles.map(|tile_x| row_tables[tile_x][usize::from(level)]);
                    *new_level = left + (right - left) * weight;
                }
                for (block, levels) in row.chunks_mut(BLOCK_LEN).zip(&new_levels) {
                    converter.replace_lightness(block, levels);
                }
            }
        },
    );
}
