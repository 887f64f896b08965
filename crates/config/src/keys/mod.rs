//! The sections that all tasks share, and the root of the key tree.

mod backbone;
mod datasets;
mod devices;
mod entry;
mod general;
mod loss_weight;
mod model;
mod multi_scale;
mod train;

use std::path::PathBuf;
use std::sync::LazyLock;

pub use backbone::*;
pub use datasets::*;
pub use devices::Devices;
pub(crate) use devices::reconcile_devices;
pub use entry::*;
pub use general::{Backend, BestMode, General, HalfType};
pub use loss_weight::DatasetLossWeight;
pub use model::*;
pub use multi_scale::*;
pub use train::{Accumulate, Optimizer, Schedule, Train};

use crate::error::Result;
use crate::field::Field;
use crate::node::Node;
use crate::schema::{Constraint, KeyShape, KeySpec, ResumePolicy};
use crate::tasks::{LOSS_WEIGHT_ALIASES, TASKS};
use crate::{Settings, Size};

impl Settings {
    /// Samples in one optimizer step, over all ranks and accumulated batches.
    pub fn global_batch_size(&self) -> usize {
        self.train
            .batch_size
            .saturating_mul(self.train.accumulate.batch_count())
            .saturating_mul(self.general.rank_count())
    }

    /// The sizes of training images, sorted. There is one unless `TRAIN.MULTI_SCALE` is on.
    pub fn train_sizes(&self) -> Vec<Size> {
        self.train.multi_scale.list_sizes(self.model.size())
    }

    /// Reads the merged tree, and checks the constraints that span several keys.
    pub(crate) fn resolve(root: &Node) -> Result<Self> {
        let settings = Self::read(root, "")?
            .ok_or_else(|| root.build_mismatch_error("", &Self::describe_type()))?;
        let violation = (settings.general.find_violation())
            .or(settings.train.find_violation())
            .or(settings.datasets.find_violation())
            .or(settings.find_backbone_violation())
            .or(settings.model.backbone.find_freezing_violation())
            .or((settings.train.multi_scale).find_violation(settings.model.size()))
            .or_else(|| (TASKS.iter()).find_map(|(_, schema)| (schema.find_violation)(&settings)));
        match violation {
            Some((key, message)) => Err(root.find_origin(key).build_error(key, message)),
            None => Ok(settings),
        }
    }
}

/// The offending key and the error message, if a constraint that spans several keys is violated.
pub(crate) type Violation = Option<(&'static str, &'static str)>;

/// The root's keys: those of [`Settings`], the two that reference other files to merge in, and
/// aliases. Those are consumed while loading and have no field, so that a resolved config needs no other file.
pub(crate) static ROOT_KEYS: LazyLock<Vec<KeySpec>> = LazyLock::new(|| {
    let declare_file_key = |name, doc| {
        KeySpec::new::<Option<PathBuf>>(
            name,
            doc,
            Some("null"),
            Constraint::Any,
            ResumePolicy::Free,
        )
    };
    let mut root = vec![declare_file_key(
        "BASE",
        "A config to inherit from, searched for next to this file and then like `--config`.",
    )];
    if let KeyShape::Section(sections) = Settings::shape() {
        root.extend(sections);
    }
    for section in &mut root {
        if let ("DATASETS", KeyShape::Section(keys)) = (section.name.as_str(), &mut section.shape) {
            let doc = "A file that maps names to dataset entries, or that mapping itself. A dataset entry is merged over the registry's entry of the same name.";
            keys.insert(0, declare_file_key("REGISTRY", doc));
        }
        if let ("LOSS_WEIGHTS", KeyShape::Section(keys)) =
            (section.name.as_str(), &mut section.shape)
        {
            keys.extend(LOSS_WEIGHT_ALIASES.map(|(name, _, doc)| {
                KeySpec::new::<f64>(
                    name,
                    doc,
                    Some("null"),
                    Constraint::AtLeast(0),
                    ResumePolicy::Free,
                )
            }));
        }
    }
    root
});
