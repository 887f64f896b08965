//! The extension point for weight files whose conventions differ from those of the model.

use std::fmt::Debug;

use anyhow::Result;

use super::SourceFile;
use crate::ParameterInfo;

/// A file's tensor, converted to a parameter's shape.
pub struct ResizedTensor {
    /// The parameter's values, in row-major order.
    pub values: Vec<f32>,
    /// For the [`LoadReport`](super::LoadReport), unless the conversion is exact.
    pub description: Option<String>,
}

/// Architecture-specific rules for [`load_weights`](super::load_weights). A backbone or a task
/// registers one with [`Builder::register_weight_adapter`](crate::Builder::register_weight_adapter).
pub trait WeightAdapter: Debug + Send + Sync {
    /// The name to look up in `file` instead of the parameter's `name`.
    fn rename_parameter(&self, _name: &str, _file: &SourceFile) -> Option<String> {
        None
    }

    /// The values of `parameter`, if the tensor `stored_name` of `file` must be converted to fit it.
    fn resize_tensor(
        &self,
        _parameter: &ParameterInfo,
        _file: &SourceFile,
        _stored_name: &str,
    ) -> Result<Option<ResizedTensor>> {
        Ok(None)
    }

    /// Converts in place the `values` that were read from `file` for `parameter`.
    fn convert_values(&self, _parameter: &ParameterInfo, _file: &SourceFile, _values: &mut [f32]) {}

    /// Whether a file's tensor `name` is not a weight, and so is not reported as unused.
    fn is_ignored(&self, _name: &str) -> bool {
        false
    }
}
