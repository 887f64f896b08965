//! Detects improbable joint rotations, with HMR 2.0's histogram of the AMASS motion captures.

use std::f32::consts::{PI, TAU};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use glam::Vec3;
use rayon::prelude::*;

use baton_data::Digester;
use baton_data::npz::read_npy;

/// Bins along each axis of an axis-angle vector, from -pi to pi.
const BIN_COUNT: usize = 100;
const CELL_COUNT: usize = BIN_COUNT.pow(3);
/// The standard deviation and the radius of the smoothing Gaussian, in bins.
const SIGMA: f32 = 2.0;
const RADIUS: usize = 8;

/// The density that joints 1 to 21 must exceed.
#[rustfmt::skip]
const THRESHOLDS: [f32; 21] = [
    5e-5, 5e-5, 2e-3, // Hips, spine 1
    5e-6, 5e-6, 0.01, // Knees, spine 2
    5e-6, 5e-6, 0.025, // Ankles, spine 3
    0.0, 0.0, 2e-4, // Feet, neck
    4.5e-4, 4.5e-4, 5e-4, // Collars, head
    2e-4, 2e-4, 4e-5, 4e-5, 1e-3, 1e-3, // Shoulders, elbows, wrists
];

pub struct PoseHistogram {
    pub path: PathBuf,
    /// The digest of the histogram's counts.
    pub digest: String,
    /// For each joint, whether each cell is probable.
    cells: Vec<Vec<bool>>,
}

impl PoseHistogram {
    /// Reads counts, `[21, 100, 100, 100]`.
    pub fn open(path: &Path) -> Result<Self> {
        let counts = read_npy(
            path,
            &[THRESHOLDS.len(), BIN_COUNT, BIN_COUNT, BIN_COUNT].map(Some),
        )?
        .values;
        let total: f64 = counts.iter().map(|&count| f64::from(count)).sum();
        ensure!(
            total.is_finite() && total > 0.0,
            "{}: the counts sum to {total}",
            path.display()
        );
        let count_per_density = total as f32 * (TAU / BIN_COUNT as f32).powi(3);
        let gaussian = std::array::from_fn(|tap| {
            (-0.5 * ((tap as f32 - RADIUS as f32) / SIGMA).powi(2)).exp()
        });
        let weights = Taps::map(gaussian, |weight| weight / gaussian.iter().sum::<f32>());

        let threshold_joint = |(joint, threshold): (usize, &f32)| {
            // HMR 2.0 smooths across neighboring joints too, and its thresholds were chosen on that.
            let mut cells = vec![0.0; CELL_COUNT];
            smooth_slice(&counts, joint, &weights, &mut cells);
            // Each pass smooths along the first axis, and transposes it to be the last.
            let mut plane = vec![0.0; BIN_COUNT * BIN_COUNT];
            for _ in 0..3 {
                let mut transposed = vec![0.0; CELL_COUNT];
                for bin in 0..BIN_COUNT {
                    smooth_slice(&cells, bin, &weights, &mut plane);
                    for (line, &value) in transposed
                        .as_chunks_mut::<BIN_COUNT>()
                        .0
                        .iter_mut()
                        .zip(&plane)
                    {
                        line[bin] = value;
                    }
                }
                cells = transposed;
            }
            cells
                .iter()
                .map(|&count| count > threshold * count_per_density)
                .collect()
        };
        Ok(Self {
            path: path.into(),
            digest: Digester::new("pose histogram").add_slice(&counts).finish(),
            cells: THRESHOLDS
                .par_iter()
                .enumerate()
                .map(threshold_joint)
                .collect(),
        })
    }

    /// Whether every joint of `pose`, which starts with the root, is probable.
    pub fn is_probable(&self, pose: &[[f32; 3]]) -> bool {
        self.cells
            .iter()
            .zip(&pose[1..])
            .all(|(is_cell_probable, &rotation)| {
                let (axis, angle) = Vec3::from(rotation).normalize_and_length();
                let shortest = axis * (angle - TAU * (angle / TAU).round());
                let bins = ((shortest + PI) / TAU * BIN_COUNT as f32).to_array();
                is_cell_probable[bins.iter().fold(0, |cell, &bin| {
                    cell * BIN_COUNT + (bin as usize).min(BIN_COUNT - 1)
                })]
            })
    }
}

type Taps = [f32; 2 * RADIUS + 1];

/// Writes the weighted sum of slice `slice_index` and its neighbors to `out`, with zero padding. Each slice
/// has the length of `out`.
fn smooth_slice(slices: &[f32], slice_index: usize, weights: &Taps, out: &mut [f32]) {
    out.fill(0.0);
    let neighbors = slices
        .chunks_exact(out.len())
        .skip(slice_index.saturating_sub(RADIUS));
    for (slice, weight) in neighbors.zip(&weights[RADIUS.saturating_sub(slice_index)..]) {
        for (sum, value) in out.iter_mut().zip(slice) {
            *sum += weight * value;
        }
    }
}
