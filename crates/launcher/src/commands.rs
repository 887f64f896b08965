//! Dispatches the subcommands.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use baton_config::{Config, InputKind, Split};
use baton_trainer::bench::{Mode, run_benchmark};
use baton_trainer::stop::Signals;
use baton_trainer::{ExportOutputs, Failure, Outcome, tools, train};
use clap::CommandFactory;

use crate::bench_report::format_measurement;
use crate::cli::{BenchMode, Cli, Command, ConfigArgs};
use crate::config_loader::{ALL_SPLITS, check_custom_task_keys, load_checked_config};
use crate::tasks::TaskRegistry;
use crate::{convert_body, group, inference, slurm};

pub fn run_command(cli: Cli, tasks: TaskRegistry, start_time: Instant) -> Result<Outcome, Failure> {
    match cli.command {
        None => {
            let source = cli
                .train
                .context("--config is required; see --help")
                .map_err(Failure::Setup)?;
            source.reject_misplaced_command().map_err(Failure::Setup)?;
            launch_group(
                &source,
                ALL_SPLITS,
                tasks,
                start_time,
                true,
                &|config, process_context| {
                    train(config, process_context, tasks.get_factory(config))
                },
            )
        }
        Some(Command::Config { source, json }) => {
            let config = load_command_config(&source, ALL_SPLITS, tasks).map_err(Failure::Setup)?;
            print_output(&if json {
                config.to_json()
            } else {
                config.to_template_yaml()
            })
        }
        Some(Command::Bench {
            mode,
            source,
            seconds,
            profile,
            json,
        }) => {
            let mode = match mode {
                BenchMode::Loader => Mode::Loader,
                BenchMode::Step => Mode::Step,
                BenchMode::Train => Mode::Train,
                BenchMode::Infer => Mode::Infer,
            };
            launch_group(
                &source,
                &[Split::Train],
                tasks,
                start_time,
                false,
                &|config, process_context| {
                    let measurement = run_benchmark(
                        config,
                        process_context,
                        tasks.get_factory(config),
                        mode,
                        seconds,
                        profile,
                    )?;
                    if process_context.group.rank() > 0 {
                        return Ok(Outcome::Finished);
                    }
                    print_output(
                        &format_measurement(&measurement, json).map_err(Failure::Training)?,
                    )
                },
            )
        }
        Some(Command::Check { source }) => run_single_process(|| {
            let config = load_for_datasets(&source, ALL_SPLITS, tasks)?;
            tools::check(&config, tasks.get_factory(&config), &mut std::io::stdout())
        }),
        Some(Command::Preview {
            source,
            val,
            count,
            out,
        }) => run_single_process(|| {
            let split = if val { Split::Val } else { Split::Train };
            let config = load_for_datasets(&source, &[split], tasks)?;
            tools::preview(
                &config,
                tasks.get_factory(&config),
                split,
                count.into(),
                &out,
            )?;
            log::info!("Wrote {}", out.display());
            Ok(())
        }),
        Some(Command::Pack { source, out }) => run_single_process(|| {
            let config = load_for_datasets(&source, ALL_SPLITS, tasks)?;
            let output_directory = out
                .or(config.datasets.packs.clone())
                .unwrap_or("packs".into());
            tools::pack(
                &config,
                tasks.get_factory(&config),
                &output_directory,
                &mut std::io::stdout(),
            )
        }),
        Some(Command::Eval { model, options }) => {
            inference::run_eval(model, tasks, options, start_time)
        }
        Some(Command::Predict { model, options }) => inference::run_predict(model, tasks, &options),
        Some(Command::Export {
            model,
            out,
            detection_output,
            mesh,
        }) => {
            let outputs = match (detection_output, mesh) {
                (true, _) => ExportOutputs::CustomNode,
                (false, true) => ExportOutputs::NetworkAndMesh,
                (false, false) => ExportOutputs::Network,
            };
            run_single_process(|| inference::run_export(model, tasks, out, outputs))
        }
        Some(Command::ConvertBody(arguments)) => {
            run_single_process(|| convert_body::run_convert_body(&arguments))
        }
        Some(Command::Completions { shell }) => {
            // A program built on this library has a different executable name.
            let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
            print_output(&String::from_utf8_lossy(&script))
        }
        Some(Command::Slurm { source, options }) => {
            let script = slurm::generate_script(&options, &source.config, &source.overrides, tasks);
            print_output(&script.map_err(Failure::Setup)?)
        }
    }
}

/// Runs a single-process command. Any error counts as invalid config, data or files.
fn run_single_process(command: impl FnOnce() -> Result<()>) -> Result<Outcome, Failure> {
    baton_kernels::prepare_process();
    command()
        .map(|()| Outcome::Finished)
        .map_err(Failure::Setup)
}

pub fn print_output(output: &str) -> Result<Outcome, Failure> {
    match writeln!(std::io::stdout(), "{}", output.trim_end()) {
        // A reader such as `head` closed the pipe.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        result => result
            .context("cannot write to stdout")
            .map_err(Failure::Training)?,
    }
    Ok(Outcome::Finished)
}

pub fn load_command_config(
    source: &ConfigArgs,
    used_splits: &[Split],
    tasks: TaskRegistry,
) -> Result<Config> {
    load_checked_config(&source.config, &source.overrides, used_splits, tasks)
}

/// [`load_command_config`] for a command that runs on the samples of `used_splits`.
fn load_for_datasets(
    source: &ConfigArgs,
    used_splits: &[Split],
    tasks: TaskRegistry,
) -> Result<Config> {
    let config = load_command_config(source, used_splits, tasks)?;
    config.check_command_requests(InputKind::Datasets)?;
    Ok(config)
}

pub fn launch_group(
    source: &ConfigArgs,
    used_splits: &[Split],
    tasks: TaskRegistry,
    start_time: Instant,
    is_training: bool,
    rank_fn: group::RankFn,
) -> Result<Outcome, Failure> {
    let command_spec = group::CommandSpec {
        config_path: &source.config,
        overrides: &source.overrides,
        used_splits,
        start_time,
        signals: Signals::install().map_err(Failure::Setup)?,
        is_training,
        tasks,
    };
    group::run_on_all_ranks(command_spec, &|config, process_context| {
        // The rank's CPU affinity is final at this point. A supervisor never runs this closure.
        baton_kernels::prepare_process();
        check_custom_task_keys(config, tasks).map_err(Failure::Setup)?;
        rank_fn(config, process_context)
    })
}
