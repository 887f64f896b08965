//! Training that can be interrupted anywhere and resumed.
//!
//! A [`Task`] supplies a model, its data, losses and metrics; [`train()`] does the rest. The loop and
//! `train_step` are in `trainer/mod.rs`, and each of the trainer's components has a module: `sampler`,
//! `lr_schedule`, `optimizer`, `checkpoint_manager`, `metrics_logger`, `validation` and `stop_conditions`.
#![warn(missing_docs)]

mod batch_split;
pub mod bench;
pub mod checkpoint;
mod checkpoint_manager;
mod config_report;
mod dataset_loss_weights;
mod datasets;
mod deadline;
mod device_state;
mod diagnostics;
mod disk;
pub mod exit_status;
mod export;
mod failed_samples;
mod gather;
mod host_memory;
mod image_grid;
mod inherited_keys;
mod initial_weights;
pub mod logging;
mod lr_schedule;
mod metrics_logger;
mod model;
mod optimizer;
pub mod outputs;
mod process_context;
mod rank_agreement;
mod resume;
mod run;
mod running_stats;
mod sampler;
mod save_timer;
mod shard_layout;
mod startup_watchdog;
mod step_io;
mod step_timer;
pub mod stop;
mod stop_conditions;
mod task;
mod tensor_files;
mod tensor_state;
mod time_advice;
pub mod tools;
mod train;
mod trained_model;
mod trainer;
mod trainer_state;
mod validation;

pub use baton_onnx::{Attribute, Conditioning, CustomNode, Named};
pub use export::{ExportOutputs, export};
pub use model::TaskFactory;
pub use process_context::{ProcessContext, create_device_request};
pub use run::{SavedConfig, load_config, load_config_for_splits, resolve_training_source};
pub use task::{
    Metrics, Output, PredictionInput, PredictionResult, PredictionTable, Sample, Task, Term,
    with_classes,
};
pub use train::{Failure, Outcome, train};
pub use trained_model::TrainedModel;
