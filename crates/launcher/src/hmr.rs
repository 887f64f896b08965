//! Adds a dataset or a loss term to the built-in HMR task. See `examples/extend_hmr.rs`.

use std::process::ExitCode;

use baton_config::Config;
use baton_models::Builder;
use burn::tensor::Device;

pub use baton_hmr::{Extensions, LossInputs, Person, Skeleton, find_keypoint_index};

use crate::tasks::TaskRegistry;

/// Runs the command line like [`main`](crate::main), with `extensions` added to `MODEL.TASK: hmr`.
pub fn main_with(extensions: Extensions) -> ExitCode {
    let build_task = move |config: &Config, builder: Builder, device: &Device| {
        baton_hmr::build_with_extensions(config, builder, device, &extensions)
    };
    crate::run_cli(TaskRegistry {
        extended_hmr: Some(Box::leak(Box::new(build_task))),
        ..TaskRegistry::default()
    })
}
