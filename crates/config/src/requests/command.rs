//! Overrides that have an effect in some commands only.

use super::build_error;
use crate::{Config, Error, Task};

/// The kind of input that a command runs the model on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    /// The samples of `DATASETS`, as in training and `eval`.
    Datasets,
    /// Image files, as in `predict`.
    ImageFiles,
}

impl Config {
    /// Fails if an override asks for preprocessing that a command on `input_kind` does not apply.
    /// Other overrides of a training run may be repeated on any command.
    pub fn check_command_requests(&self, input_kind: InputKind) -> Result<(), Error> {
        match input_kind {
            InputKind::Datasets if self.model.task != Task::Custom => self.reject_override(
                "MODEL.BBOX_PADDING",
                "only `predict` and `export` pad boxes, and a dataset defines its crops",
            ),
            InputKind::ImageFiles if self.datasets.exif_orientation == Some(false) => self
                .reject_override(
                    "DATASETS.EXIF_ORIENTATION",
                    "`predict` always applies the EXIF orientation",
                ),
            _ => Ok(()),
        }
    }

    /// Fails if an override sets `key`. `cause` is the reason why it has no effect.
    pub fn reject_override(&self, key: &str, cause: &str) -> Result<(), Error> {
        (self.find_override(key)).map_or(Ok(()), |node| Err(build_error(node, key, cause)))
    }
}
