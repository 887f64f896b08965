//! Principal components of a few long vectors, through their Gram matrix.

use rayon::prelude::*;

use crate::body::dot;

const POWER_ITERATION_COUNT: usize = 500;

pub struct PrincipalComponents {
    pub mean: Vec<f32>,
    /// In order of variance, each scaled so that its coefficient has unit variance over the samples.
    pub directions: Vec<Vec<f32>>,
}

pub fn compute_principal_components(
    mut samples: Vec<Vec<f32>>,
    count: usize,
) -> PrincipalComponents {
    let sample_count = samples.len() as f32;
    let mean = combine(&samples, &vec![sample_count.recip(); samples.len()]);
    for sample in &mut samples {
        add_scaled(sample, &mean, -1.0);
    }
    let mut gram: Vec<Vec<f32>> = (samples.par_iter())
        .map(|row| samples.iter().map(|column| dot(row, column)).collect())
        .collect();
    let extract_direction = |_| {
        let mut eigenvector: Vec<_> = (0..samples.len())
            .map(|index| (index as f32).cos())
            .collect();
        let mut eigenvalue = 0.0;
        for _ in 0..POWER_ITERATION_COUNT {
            let product = combine(&gram, &eigenvector);
            eigenvalue = dot(&product, &product).sqrt().max(f32::MIN_POSITIVE);
            eigenvector = product.iter().map(|value| value / eigenvalue).collect();
        }
        for (row, &coefficient) in gram.iter_mut().zip(&eigenvector) {
            add_scaled(row, &eigenvector, -eigenvalue * coefficient);
        }
        let coefficients: Vec<_> = eigenvector
            .iter()
            .map(|value| value / sample_count.sqrt())
            .collect();
        combine(&samples, &coefficients)
    };
    let directions = (0..count).map(extract_direction).collect();
    PrincipalComponents { mean, directions }
}

fn combine(vectors: &[Vec<f32>], coefficients: &[f32]) -> Vec<f32> {
    let mut sum = vec![0.0; vectors[0].len()];
    for (vector, &coefficient) in vectors.iter().zip(coefficients) {
        add_scaled(&mut sum, vector, coefficient);
    }
    sum
}

fn add_scaled(sum: &mut [f32], vector: &[f32], scale: f32) {
    for (total, value) in sum.iter_mut().zip(vector) {
        *total += scale * value;
    }
}
