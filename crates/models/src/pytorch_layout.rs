//! Converts a parameter's values between its layout in a flat buffer and PyTorch's layout, which files have.
//!
//! The two differ only within each output channel of a convolution weight, so any range of entire
//! output channels can be converted independently.

use std::borrow::Cow;
use std::ops::Range;

use crate::ParameterInfo;

/// The shape that `parameter` has in PyTorch.
pub(crate) fn get_pytorch_dims(parameter: &ParameterInfo) -> Vec<usize> {
    match parameter.dims[..] {
        [out_channels, height, width, in_channels] => {
            vec![out_channels, in_channels, height, width]
        }
        _ => parameter.dims.clone(),
    }
}

/// The kernel's area and the number of input channels, if the two layouts of `parameter` differ.
fn get_transposed_dims(parameter: &ParameterInfo) -> Option<[usize; 2]> {
    match parameter.dims[..] {
        [_, height, width, in_channels] if height * width > 1 && in_channels > 1 => {
            Some([height * width, in_channels])
        }
        _ => None,
    }
}

/// Whether the two layouts of `parameter` are the same.
pub fn has_pytorch_layout(parameter: &ParameterInfo) -> bool {
    get_transposed_dims(parameter).is_none()
}

/// The smallest range of `parameter`'s elements that contains `range`, and that has the same elements
/// in both layouts.
pub fn expand_to_convertible_range(
    parameter: &ParameterInfo,
    range: &Range<usize>,
) -> Range<usize> {
    let unit_len =
        get_transposed_dims(parameter).map_or(1, |[area, in_channels]| area * in_channels);
    range.start / unit_len * unit_len..range.end.next_multiple_of(unit_len)
}

/// `values` is `parameter`, or a [convertible range](expand_to_convertible_range) of it.
pub fn convert_to_pytorch_layout<'a>(
    parameter: &ParameterInfo,
    values: &'a [f32],
) -> Cow<'a, [f32]> {
    match get_transposed_dims(parameter) {
        Some([area, in_channels]) => transpose_matrices(values, area, in_channels).into(),
        None => values.into(),
    }
}

/// The inverse of [`convert_to_pytorch_layout`].
pub fn convert_from_pytorch_layout<'a>(
    parameter: &ParameterInfo,
    values: &'a [f32],
) -> Cow<'a, [f32]> {
    match get_transposed_dims(parameter) {
        Some([area, in_channels]) => transpose_matrices(values, in_channels, area).into(),
        None => values.into(),
    }
}

/// Transposes each `[rows, columns]` matrix of `source`.
fn transpose_matrices(source: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    let mut result = vec![0.0; source.len()];
    for (source, destination) in source
        .chunks(rows * columns)
        .zip(result.chunks_mut(rows * columns))
    {
        for (row, values) in source.chunks(columns).enumerate() {
            destination[row..]
                .iter_mut()
                .step_by(rows)
                .zip(values)
                .for_each(|(destination, source)| *destination = *source);
        }
    }
    result
}
