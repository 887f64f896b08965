//! Which run a command works on, and whether its config and data are the ones that the run began with.

mod compatibility;
mod config_file;
mod log_owner;
mod saved_config;
mod stored_path;

pub(crate) use compatibility::{
    Conflict, Digests, check_conflicts, list_config_conflicts, list_digest_conflicts,
};
pub(crate) use config_file::{
    check_config_file, check_default_run_name, find_last_trained_run, identify_config_file,
};
pub(crate) use log_owner::{check_log_owner, take_over_logs};
pub(crate) use saved_config::{CONFIG_FILE, find_checkpoint, read_saved_config};
pub use saved_config::{SavedConfig, load_config, load_config_for_splits, resolve_training_source};
pub(crate) use stored_path::StoredPath;
