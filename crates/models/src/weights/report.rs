//! The summary of a weight load.

use std::collections::BTreeMap;
use std::fmt;

/// The maximum number of items that one line lists.
const MAX_LISTED_ITEMS: usize = 6;

/// The result of loading weights. It displays as one line per non-empty category.
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    location: String,
    /// The parameters that were loaded.
    pub loaded: Vec<String>,
    /// The parameters in scope that were not loaded.
    pub not_loaded: Vec<String>,
    /// The file's tensors that match no parameter and are not ignored.
    pub unused: Vec<String>,
    /// A description of each layer that was skipped because its shape differs.
    pub(super) shape_mismatches: Vec<String>,
    /// A description of each tensor that was resampled.
    pub(super) resampled: Vec<String>,
}

impl LoadReport {
    pub(super) fn new(location: &str) -> Self {
        Self {
            location: location.into(),
            ..Self::default()
        }
    }
}

fn format_list(items: &[String]) -> String {
    match items.split_at_checked(MAX_LISTED_ITEMS) {
        Some((listed, rest @ [_, ..])) => format!("{} and {} more", listed.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// Counts tensors by their outermost module: `backbone (100), head (13)`.
fn format_module_counts(names: &[String]) -> String {
    let mut counts = BTreeMap::new();
    for name in names {
        *counts
            .entry(name.split('.').next().unwrap_or(name))
            .or_insert(0) += 1;
    }
    let counts: Vec<_> = counts
        .iter()
        .map(|(module, count)| format!("{} ({count})", module.escape_debug()))
        .collect();
    format_list(&counts)
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "tensors of {} from {}",
            format_module_counts(&self.loaded),
            self.location
        )?;
        for (label, items) in [
            (
                "initialized, not loaded",
                format_module_counts(&self.not_loaded),
            ),
            ("resampled", format_list(&self.resampled)),
            ("shape mismatch", format_list(&self.shape_mismatches)),
            ("unused in the file", format_module_counts(&self.unused)),
        ] {
            if !items.is_empty() {
                write!(f, "\n{label}: {items}")?;
            }
        }
        Ok(())
    }
}
