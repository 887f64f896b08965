//! Baton as a library: the `baton` command line, and the API for custom tasks.
//!
//! Implement [`trainer::Task`], and pass its constructor to [`main_with`]. The resulting program has
//! all of `baton`'s commands, with distributed training, mixed precision, exact resume and
//! TensorBoard logging. `examples/own_task.rs` is a complete example. To add a dataset or a loss term
//! to the built-in HMR task instead, see [`hmr`].
//!
//! This crate sets the global allocator, which reuses a step's memory in the next step. Device
//! errors propagate by unwinding, so do not build with `panic = "abort"`.
#![warn(missing_docs)]

mod api;
mod bench_report;
mod boxes_file;
mod cli;
mod commands;
mod config_loader;
mod convert_body;
mod exif_focal_length;
mod group;
pub mod hmr;
mod inference;
mod per_image_file;
mod predict_inputs;
mod slurm;
mod tasks;

use std::process::ExitCode;
use std::time::Instant;

use baton_trainer::exit_status;
use baton_trainer::{Failure, Outcome, TaskFactory};
use clap::Parser;

pub use api::{config, data, kernels, models, trainer};
pub use {anyhow, burn, glam, image, serde_json};

use tasks::TaskRegistry;
pub use tasks::build_builtin_task;

#[global_allocator]
static ALLOCATOR: baton_kernels::Allocator = baton_kernels::Allocator;

/// Parses the command line and runs the command.
pub fn main() -> ExitCode {
    run_cli(TaskRegistry::default())
}

/// Like [`main`], with `build` as the task constructor for `MODEL.TASK: custom`.
pub fn main_with(build: TaskFactory<'static>) -> ExitCode {
    run_cli(TaskRegistry {
        custom: Some(build),
        ..TaskRegistry::default()
    })
}

fn run_cli(tasks: TaskRegistry) -> ExitCode {
    let start_time = Instant::now();
    let result = baton_trainer::logging::install_logger().map_err(Failure::Setup);
    let (exit_code, error) =
        match result.and_then(|()| commands::run_command(cli::Cli::parse(), tasks, start_time)) {
            Ok(Outcome::Finished) => return exit_status::FINISHED.into(),
            Ok(Outcome::Stopped) => return exit_status::STOPPED.into(),
            Err(Failure::Setup(error)) => (exit_status::BAD_SETUP, error),
            Err(Failure::Training(error)) => (exit_status::FAILED, error),
        };
    log::error!("{error:#}");
    ExitCode::from(exit_code)
}
