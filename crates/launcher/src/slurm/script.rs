//! `baton slurm`: generates the `#SBATCH` directives and the training command, followed by `job.sh`.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_trainer::tools::{NodeLayout, estimate_host_memory};

use super::options::JobOptions;
use super::runs::{JobRun, load_sweep_runs};
use super::sweep::expand_sweep;
use super::time;
use crate::tasks::TaskRegistry;

/// Slurm may send the warning signal this many seconds earlier than requested.
const SIGNAL_JITTER_SECONDS: u64 = 60;
/// The time limit if neither `--time` nor `GENERAL.TIME_TO_RUN` is set.
const DEFAULT_TIME_LIMIT_SECONDS: u64 = 3600;

/// Generates the sbatch script that trains `config_path` with `overrides` in the current directory.
pub fn generate_script(
    options: &JobOptions,
    config_path: &Path,
    overrides: &[String],
    tasks: TaskRegistry,
) -> Result<String> {
    let (runs, job_name) = if options.multirun {
        ensure!(
            !options.has_sbatch_option(&["array"]),
            "--multirun sets sbatch's --array itself: remove --sbatch array, and see --max-parallel"
        );
        load_sweep_runs(options, config_path, overrides, tasks)?
    } else {
        let run = JobRun::load(options, config_path, overrides, tasks).map_err(|error| {
            match expand_sweep(overrides).is_ok_and(|points| points.len() > 1) {
                true => error.context("to sweep over several values, add --multirun"),
                false => error,
            }
        })?;
        if options.print_run_directory {
            return Ok(run.get_directory().display().to_string());
        }
        let job_name = run.config.general.run_name.clone();
        (vec![run], job_name)
    };
    if !runs[0].is_on_cpu() && !cfg!(any(feature = "libtorch", feature = "wgpu-untuned")) {
        log::warn!(
            "the job requests GPUs, and will fail unless this binary is rebuilt with `--features \
             libtorch`. To use the CPU, set GENERAL.ALLOW_CUDA=false"
        );
    }
    let memory = get_memory_request(options, &runs, tasks)?;
    let script = format!(
        "#!/bin/bash\n{}\n{}\n{}",
        format_directives(options, &runs, job_name, memory)?,
        format_variables(options, &runs)?,
        include_str!("job.sh")
    );
    for run in &runs {
        baton_trainer::tools::download_weights(&run.config)?;
    }
    for (index, run) in runs.iter().enumerate().filter(|_| options.multirun) {
        log::info!("index {index}: {}", run.config.general.run_name);
    }
    Ok(script)
}

/// The value of sbatch's `--mem`: the user's value, or else the largest estimate among `runs`.
fn get_memory_request(
    options: &JobOptions,
    runs: &[JobRun],
    tasks: TaskRegistry,
) -> Result<Option<String>> {
    // sbatch accepts only one of these.
    let is_requested =
        options.mem.is_some() || options.has_sbatch_option(&["mem", "mem-per-cpu", "mem-per-gpu"]);
    // The estimate constructs each model, which a sweep needs in any case, as a check.
    if is_requested && !options.multirun {
        return Ok(options.mem.clone());
    }
    baton_kernels::prepare_process();
    let mut max_bytes = 0;
    for run in runs {
        let (config, general) = (&run.config, &run.config.general);
        let layout = NodeLayout {
            node_count: options.nodes as usize,
            ranks_per_node: general.num_gpus,
            is_on_cpu: run.is_on_cpu(),
        };
        let bytes = estimate_host_memory(config, tasks.get_factory(config), layout)
            .with_context(|| format!("the run {}", general.run_name))?;
        max_bytes = max_bytes.max(bytes);
    }
    let estimate = (!is_requested).then(|| format!("{}G", max_bytes.div_ceil(1 << 30)));
    Ok(options.mem.clone().or(estimate))
}

/// On a single node Baton's supervisor spawns the ranks, so it can restart them.
fn count_tasks_per_node(options: &JobOptions, runs: &[JobRun]) -> usize {
    match options.nodes {
        1 => 1,
        _ => runs[0].config.general.num_gpus,
    }
}

fn count_cpus_per_task(options: &JobOptions, runs: &[JobRun]) -> usize {
    let worker_counts = runs.iter().map(|run| run.config.general.num_workers);
    let cpus_per_rank = (options.cpus.map(|cpu_count| cpu_count as usize))
        .unwrap_or(worker_counts.fold(0, usize::max) + 2);
    cpus_per_rank * runs[0].config.general.num_gpus / count_tasks_per_node(options, runs)
}

/// The `#SBATCH` lines. They request the largest resources that any of `runs` needs.
fn format_directives(
    options: &JobOptions,
    runs: &[JobRun],
    job_name: String,
    memory: Option<String>,
) -> Result<String> {
    let signal_seconds = u64::from(options.warn);
    let get_time_limit = |run: &JobRun| match run.config.general.time_to_run.ceil() as u64 {
        0 => DEFAULT_TIME_LIMIT_SECONDS,
        time_to_run => time_to_run + signal_seconds + SIGNAL_JITTER_SECONDS,
    };
    let seconds = (options.time).unwrap_or(runs.iter().map(get_time_limit).fold(0, u64::max));
    // In a short job the signal's margin would use most of the time.
    // The run also reads the job's end time.
    let sends_signal =
        signal_seconds > 0 && seconds >= 4 * (signal_seconds + SIGNAL_JITTER_SECONDS);
    let gpu_type_prefix =
        (options.gpu_type.as_ref()).map_or(String::new(), |gpu_type| format!("{gpu_type}:"));
    let gres = format!("gpu:{gpu_type_prefix}{}", runs[0].config.general.num_gpus);
    let throttle = (options.max_parallel).map_or(String::new(), |count| format!("%{count}"));
    let array = format!("0-{}{throttle}", runs.len() - 1);
    let log_pattern = match options.multirun {
        true => "%x-%A_%a.log",
        false => "%x-%j.log",
    };
    let (task_count, cpu_count) = (
        count_tasks_per_node(options, runs),
        count_cpus_per_task(options, runs),
    );

    let mut directives = String::new();
    for (name, value) in [
        ("job-name", Some(job_name)),
        ("array", options.multirun.then_some(array)),
        ("nodes", Some(options.nodes.to_string())),
        ("ntasks-per-node", Some(task_count.to_string())),
        ("cpus-per-task", Some(cpu_count.to_string())),
        // A per-node request keeps the node's GPUs visible to each other, which NCCL needs.
        ("gres", (!runs[0].is_on_cpu()).then_some(gres)),
        ("mem", memory),
        ("time", Some(time::format_duration(seconds))),
        (
            "signal",
            sends_signal.then(|| format!("USR1@{signal_seconds}")),
        ),
        ("partition", options.partition.clone()),
        ("account", options.account.clone()),
        ("output", Some(log_pattern.into())),
        ("open-mode", Some("append".into())),
    ] {
        if let Some(value) = value {
            directives += &format_directive(name, Some(&value))?;
        }
    }
    for (name, value) in [("requeue", None)]
        .into_iter()
        .chain(options.list_sbatch_options())
    {
        directives += &format_directive(name, value)?;
    }
    Ok(directives)
}

/// The shell code that sets `run_directory` and `train_command` for `job.sh`.
fn format_variables(options: &JobOptions, runs: &[JobRun]) -> Result<String> {
    let working_directory = env::current_dir().context("cannot determine the current directory")?;
    let executable = env::current_exe().context("cannot determine the executable's path")?;
    let mut code = format!(
        "cd {} || exit 1\nbaton={}\n",
        quote_argument(working_directory)?,
        quote_argument(executable)?
    );
    if options.multirun {
        code += "case ${SLURM_ARRAY_TASK_ID:-} in\n";
        for (index, run) in runs.iter().enumerate() {
            code += &format!("{index})\n{}    ;;\n", format_run_variables(run, "    ")?);
        }
        code += &format!(
            "*)\n    echo \"baton: SLURM_ARRAY_TASK_ID is '${{SLURM_ARRAY_TASK_ID:-}}'; expected 0 to {}\"\n    \
             exit 2\n    ;;\nesac\n",
            runs.len() - 1
        );
    } else {
        code += &format_run_variables(&runs[0], "")?;
        code += "\
if [[ ${SLURM_ARRAY_TASK_ID:-} ]]; then
    # The run's name may refer to that variable.
    run_directory=$(\"$baton\" slurm --print-run-directory \"${arguments[@]}\") || exit
fi
";
    }
    // Some versions of srun do not inherit the job's --cpus-per-task.
    let cpu_count = count_cpus_per_task(options, runs);
    code += &format!("train_command=(srun --kill-on-bad-exit=1 --cpus-per-task={cpu_count}");
    if let Some(plugin) = &options.mpi {
        code += &format!(" --mpi={}", quote_argument(plugin)?);
    }
    Ok(code + " \"$baton\" \"${arguments[@]}\")\n")
}

fn format_run_variables(run: &JobRun, indent: &str) -> Result<String> {
    let mut arguments = vec!["--config".into(), quote_argument(&run.config_path)?];
    for argument in &run.overrides {
        arguments.push(quote_argument(argument)?);
    }
    Ok(format!(
        "{indent}run_directory={}\n{indent}arguments=({})\n",
        quote_argument(run.get_directory())?,
        arguments.join(" ")
    ))
}

/// Formats one `#SBATCH` line. sbatch reads these itself, with simpler quoting than a shell.
fn format_directive(name: &str, value: Option<&str>) -> Result<String> {
    let is_valid_name = name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    ensure!(
        is_valid_name,
        "{name:?} is not the long name of an sbatch option"
    );
    let Some(value) = value else {
        return Ok(format!("#SBATCH --{name}\n"));
    };
    ensure!(
        !value.is_empty() && !value.contains(|c: char| c.is_control() || "\"\\".contains(c)),
        "sbatch's --{name} cannot be {value:?}: expected text without double quotes, \
         backslashes or control characters"
    );
    let is_unquoted = (value.chars()).all(|c| c.is_ascii_alphanumeric() || "%+,-./:@_".contains(c));
    let quote = if is_unquoted { "" } else { "\"" };
    Ok(format!("#SBATCH --{name}={quote}{value}{quote}\n"))
}

/// Quotes `text` as a single shell argument on one line.
fn quote_argument(text: impl AsRef<Path>) -> Result<String> {
    let text = text.as_ref();
    let line = text
        .to_str()
        .filter(|line| !line.contains(char::is_control));
    let line = line.with_context(|| {
        format!("{text:?} cannot be written to the batch script: expected UTF-8 without control characters")
    })?;
    Ok(shlex::try_quote(line)?.into_owned())
}
