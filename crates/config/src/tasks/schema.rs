//! What a built-in task declares, and the macro that registers it.

use crate::keys::Violation;
use crate::node::Node;
use crate::requests::Rule;
use crate::{DatasetKind, Settings};

/// The config-related declarations of one task.
///
/// Its functions are called for every config, whatever its `MODEL.TASK`.
pub(crate) struct TaskSchema {
    /// The dotted keys or sections that this task reads and that not all tasks do. `*` matches any
    /// one name. A key that several tasks read has the same pattern in each of their lists.
    pub key_patterns: &'static [&'static str],
    /// The patterns of its loss weights, each with the keys that select the loss terms.
    pub loss_weight_patterns: &'static [(&'static str, &'static [&'static str])],
    /// Patterns of other tasks' keys, each with this task's equivalent key.
    pub equivalent_keys: &'static [(&'static str, &'static str)],
    /// One schema for each of its dataset types.
    pub datasets: &'static [DatasetSchema],
    /// Adds the defaults that depend on other keys to the merged tree.
    pub apply_defaults: fn(&mut Node),
    /// Checks the constraints that span several keys.
    pub find_violation: fn(&Settings) -> Violation,
    /// Fills in the values that derive from the checked settings. The node is their source tree.
    pub derive_values: fn(&mut Settings, &Node),
    /// The conditions under which its keys are read.
    pub list_rules: fn(&Settings) -> Vec<Rule>,
    /// Warnings to print at the start of training.
    pub list_warnings: fn(&Settings) -> Vec<String>,
}

impl TaskSchema {
    /// The base for struct update syntax.
    pub const EMPTY: Self = Self {
        key_patterns: &[],
        loss_weight_patterns: &[],
        equivalent_keys: &[],
        datasets: &[],
        apply_defaults: |_| {},
        find_violation: |_| None,
        derive_values: |_, _| {},
        list_rules: |_| Vec::new(),
        list_warnings: |_| Vec::new(),
    };
}

/// Whether a dataset type reads a path key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PathUse {
    Required,
    Optional,
    Unused,
}

/// The keys of a dataset entry that one `TYPE` reads.
pub(crate) struct DatasetSchema {
    pub kind: DatasetKind,
    pub dataset_file: PathUse,
    pub img_dir: PathUse,
    /// Keys that are an error in an entry whose type does not list them.
    pub exclusive_keys: &'static [&'static str],
}

impl DatasetSchema {
    /// A type that requires `DATASET_FILE` and `IMG_DIR`, and has no exclusive keys.
    pub const fn new(kind: DatasetKind) -> Self {
        Self {
            kind,
            dataset_file: PathUse::Required,
            img_dir: PathUse::Required,
            exclusive_keys: &[],
        }
    }

    /// The schema of every dataset type.
    pub fn list_all() -> impl Iterator<Item = &'static Self> + Clone {
        const SHARED_TYPES: &[DatasetSchema] = &[
            DatasetSchema {
                dataset_file: PathUse::Unused,
                img_dir: PathUse::Unused,
                exclusive_keys: &["FIELD_OF_VIEW", "MOCAP_RATE", "BACKGROUNDS"],
                ..DatasetSchema::new(DatasetKind::Synthetic)
            },
            DatasetSchema {
                dataset_file: PathUse::Optional,
                img_dir: PathUse::Optional,
                ..DatasetSchema::new(DatasetKind::Custom)
            },
        ];
        let task_types = super::TASKS.iter().flat_map(|(_, schema)| schema.datasets);
        task_types.chain(SHARED_TYPES)
    }
}

/// Declares `Task`, `DatasetKind`, `Settings` and `TASKS` from one entry per task.
macro_rules! register_tasks {
    ($(
        $(#[doc = $task_doc:literal])+ $task:ident = $task_name:literal, $schema:path,
        sections { $($(#[doc = $section_doc:literal])+ $field:ident: $section:ty,)* }
        datasets { $($(#[doc = $kind_doc:literal])+ $kind:ident = $kind_name:literal,)* }
    )+) => {
        $crate::schema::choice! {
            /// The learning task.
            pub enum Task {
                $($(#[doc = $task_doc])+ $task = $task_name,)+
                /// The task of a program that uses Baton as a library.
                Custom = "custom",
            }
        }

        $crate::schema::choice! {
            /// The format of a dataset.
            pub enum DatasetKind {
                $($($(#[doc = $kind_doc])+ $kind = $kind_name,)*)+
                /// Images that the task generates on demand.
                Synthetic = "Synthetic",
                /// A format that the task of a library user implements.
                Custom = "Custom",
            }
        }

        $crate::schema::section! {
            /// The typed tree of all keys. A [`Config`](crate::Config) dereferences to it.
            pub struct Settings {
                /// The run: its name, length, intervals, directories and hardware.
                general: $crate::General = "{}", Any, Fixed;
                /// Batches and the optimizer.
                train: $crate::Train = "{}", Any, Fixed;
                /// The network and its input.
                model: $crate::Model = "{}", Any, Fixed;
                $($($(#[doc = $section_doc])+ $field: $section = "{}", Any, Fixed;)*)+
                /// The training and validation data.
                datasets: $crate::Datasets = "{}", Any, Fixed;
            }
        }

        /// Every built-in task with its schema.
        pub(crate) static TASKS: &[(Task, TaskSchema)] = &[$((Task::$task, $schema)),+];
    };
}

pub(super) use register_tasks;
