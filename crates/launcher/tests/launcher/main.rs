//! Integration tests that run the `baton` executable in temporary directories.
//!
//! `BATON_BACKEND` selects the backend, and `BATON_KILLS` and `BATON_KILL_RANKS` size the test in `kills`.
// The tests inspect processes through `/proc`.
#![cfg(target_os = "linux")]

mod mock_hub;
mod npz_dataset;
mod process;
mod run_files;
mod synthetic_inputs;
mod test_directory;

mod appearance;
#[cfg(any(feature = "libtorch", feature = "wgpu-untuned"))]
mod backends;
mod bad_input;
mod batch_split;
mod body_models;
mod camera;
mod classify;
mod cli;
mod commands;
mod detect;
mod fine_tuning;
mod gpu_requests;
mod group;
#[cfg(feature = "host-executor")]
mod host_executor;
mod hub_downloads;
mod ineffective_keys;
mod inference;
mod keys;
mod kills;
mod launch_environment;
mod learning;
mod library;
mod non_finite;
mod open_files;
mod pack_identity;
mod packs;
mod parallel_checkpoints;
mod ranks;
mod resume;
mod safety;
mod sharding;
mod slurm;
mod slurm_memory;
mod slurm_requeue;
mod slurm_sweep;
mod upstream;
