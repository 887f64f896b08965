//! Resamples position embeddings as `torch.nn.functional.interpolate` does in its bicubic mode.

/// The two filters of that mode.
#[derive(Clone, Copy)]
pub enum BicubicFilter {
    /// With `antialias=True`: timm's, and that of `transformers` for DINOv2 with registers.
    Antialiased,
    /// That of `transformers` for its other models.
    Plain,
}

impl BicubicFilter {
    /// The weight of each of `source_count` inputs in the output at `target_index`.
    fn compute_weights(
        self,
        [source_count, target_count]: [usize; 2],
        target_index: usize,
    ) -> Vec<f32> {
        let step = source_count as f32 / target_count as f32;
        let center = (target_index as f32 + 0.5) * step;
        match self {
            Self::Antialiased => {
                let evaluate_kernel = |x: f32| match x.abs() {
                    x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
                    x @ ..2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
                    _ => 0.0,
                };
                let weights = (0..source_count)
                    .map(|index| evaluate_kernel((index as f32 + 0.5 - center) / step.max(1.0)));
                let weight_sum: f32 = weights.clone().sum();
                weights.map(|weight| weight / weight_sum).collect()
            }
            Self::Plain => {
                let evaluate_kernel = |x: f32| match x.abs() {
                    x @ ..1.0 => (1.25 * x - 2.25) * x * x + 1.0,
                    x => ((3.75 - 0.75 * x) * x - 6.0) * x + 3.0,
                };
                let (position, mut weights) = (center - 0.5, vec![0.0; source_count]);
                for offset in [-1.0, 0.0, 1.0, 2.0] {
                    let tap = position.floor() + offset;
                    // A tap outside the grid reads the border.
                    let index = (tap.max(0.0) as usize).min(source_count - 1);
                    weights[index] += evaluate_kernel(tap - position);
                }
                weights
            }
        }
    }

    /// Resamples `[source_count, width]` to `[target_count, width]`.
    fn resample_axis(self, values: &[f32], counts: [usize; 2], width: usize) -> Vec<f32> {
        let mut result = vec![0.0; counts[1] * width];
        for (target_index, sums) in result.chunks_mut(width).enumerate() {
            let weights = self.compute_weights(counts, target_index);
            for (values, weight) in values.chunks(width).zip(weights) {
                (sums.iter_mut().zip(values)).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        result
    }

    /// Resamples `[source_rows, source_columns, width]` to `[rows, columns, width]`.
    pub fn resample_grid(
        self,
        values: &[f32],
        [source_rows, source_columns]: [usize; 2],
        [rows, columns]: [usize; 2],
        width: usize,
    ) -> Vec<f32> {
        let row_len = source_columns * width;
        (self
            .resample_axis(values, [source_rows, rows], row_len)
            .chunks(row_len))
        .flat_map(|row| self.resample_axis(row, [source_columns, columns], width))
        .collect()
    }
}
