//! The order of numbered files, in which `frame2` precedes `frame10`.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::path::Path;

/// Compares by directory, then by file name, with each run of digits as a number.
pub fn compare_paths_naturally(a: &Path, b: &Path) -> Ordering {
    let compare_names = |(a, b): (&OsStr, &OsStr)| {
        alphanumeric_sort::compare_str(a.to_string_lossy(), b.to_string_lossy()).then(a.cmp(b))
    };
    let [a_directory, b_directory] = [a, b].map(|path| path.parent().unwrap_or(path));
    let [a_name, b_name] = [a, b].map(|path| path.file_name().unwrap_or_default());
    (a_directory.iter().zip(b_directory).map(compare_names))
        .find(|order| order.is_ne())
        .unwrap_or_else(|| a_directory.iter().count().cmp(&b_directory.iter().count()))
        .then_with(|| compare_names((a_name, b_name)))
}
