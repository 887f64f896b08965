//! Errors of single samples.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

use crate::{Dataset, SampleId};

/// The error of a sample that failed to load.
#[derive(Clone, Debug, PartialEq)]
pub struct SampleError {
    /// The sample that failed.
    pub id: SampleId,
    /// Names the sample and the cause.
    pub message: String,
}

/// Runs `load` for sample `id`, and converts an error or a panic into a [`SampleError`].
pub fn try_load_sample<T>(
    dataset: &dyn Dataset,
    id: SampleId,
    load: impl FnOnce() -> Result<T>,
) -> Result<T, SampleError> {
    catch_panic(load).flatten().map_err(|error| {
        // The cause of a panic in `load`, such as an index out of range, may make `describe` panic too.
        let description =
            catch_panic(|| dataset.describe(id)).unwrap_or_else(|_| format!("{id:?}"));
        SampleError {
            id,
            message: format!("cannot load {description}: {error:#}"),
        }
    })
}

pub(crate) fn catch_panic<T>(operation: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(operation)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        anyhow!(
            "panicked: {}",
            text.or(panic.downcast_ref().copied())
                .unwrap_or("no message")
        )
    })
}
