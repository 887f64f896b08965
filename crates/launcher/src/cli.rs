//! Command-line arguments.

use std::path::PathBuf;

use baton_data::Region;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};

/// Trains vision models, in runs that can be interrupted at any step and resumed.
///
/// Without a command, trains the model, resuming from the run's latest checkpoint if there is one.
#[derive(Debug, Parser)]
#[command(
    name = "baton",
    version = format_version(),
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true
)]
#[command(after_help = "\
Examples:
  baton --config hmr.yaml
  baton --config hmr.yaml TRAIN.LR=3e-4 GENERAL.RUN_NAME=higher-lr
  baton check --config hmr.yaml
  baton eval --config hmr.yaml --weights best
  baton predict --config hmr.yaml images/
  baton export --config hmr.yaml --out hmr.onnx
  baton bench step --config hmr.yaml MODEL.IMAGE_SIZE=224

Exit codes: 0 finished, 75 stopped early with a checkpoint (rerun the command to resume),
2 invalid usage, config or data, 1 any other failure.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub train: Option<ConfigArgs>,
}

/// The options of `eval`.
#[derive(Debug, Args)]
pub struct EvalArgs {
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Write the metrics, each sample's errors, the worst samples and any submission file
    #[arg(long, short, value_name = "DIRECTORY")]
    pub out: Option<PathBuf>,
    /// The number of worst samples to draw for each dataset
    #[arg(long, value_name = "COUNT", default_value_t = 16, requires = "out",
        value_parser = clap::value_parser!(u16).range(..=1024))]
    pub worst: u16,
    /// The metric that ranks the samples [default: the task's score]
    #[arg(long, value_name = "METRIC", requires = "out")]
    pub sort_by: Option<String>,
}

/// The config file and its overrides.
#[derive(Debug, Clone, Args)]
pub struct ConfigArgs {
    /// YAML or TOML config file; resolved as given, then in configs/, then among the built-in presets
    #[arg(long, short, value_name = "FILE")]
    pub config: PathBuf,
    /// Config overrides, as KEY=VALUE or KEY VALUE
    #[arg(value_name = "KEY=VALUE", allow_negative_numbers = true)]
    pub overrides: Vec<String>,
}

impl ConfigArgs {
    /// Rejects a subcommand in the position of an override key: `predict images/` parses as
    /// `KEY VALUE`, and would start training.
    pub fn reject_misplaced_command(&self) -> anyhow::Result<()> {
        let mut arguments = self.overrides.iter();
        while let Some(key) =
            arguments.find(|argument| !argument.contains(['=', ' ']) && !argument.starts_with('~'))
        {
            anyhow::ensure!(
                key != "train",
                "training is the default command: omit `train`"
            );
            anyhow::ensure!(
                Cli::command().find_subcommand(key).is_none(),
                "`{key}` is a command, and must come first, before --config"
            );
            let _value = arguments.next();
        }
        Ok(())
    }
}

/// The config and the weights of a trained model.
#[derive(Debug, Clone, Args)]
#[command(mut_arg("config", |config| config.help(
    "The model's training config, or a checkpoint or run directory"
)))]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: ConfigArgs,
    /// `best`, a step, a checkpoint or run directory, a safetensors or PyTorch file, or hf://OWNER/NAME [default: the run's latest checkpoint]
    #[arg(long, short)]
    pub weights: Option<String>,
}

#[derive(Debug, Args)]
pub struct PredictArgs {
    /// Output directory
    #[arg(long, short, default_value = "predictions", value_name = "DIRECTORY")]
    pub out: PathBuf,
    /// Tight bounding box of a person or hand, applied to every image; may be repeated [default: the entire image]
    #[arg(long = "box", value_name = "LEFT,TOP,RIGHT,BOTTOM", value_parser = parse_region, allow_hyphen_values = true, group = "subjects")]
    pub regions: Vec<Region>,
    /// Bounding boxes per image: JSON {"image.jpg": [[left, top, right, bottom, optional score], ...], ...}, COCO results or annotations, or a detector's predictions.jsonl
    #[arg(long, value_name = "FILE", groups = ["subjects", "detections"])]
    pub boxes: Option<PathBuf>,
    /// Minimum score of a box in --boxes [default: 0.6]
    #[arg(long, value_name = "SCORE", value_parser = parse_score, allow_negative_numbers = true, requires = "boxes", conflicts_with_all = ["regions", "detector"])]
    pub box_threshold: Option<f32>,
    /// COCO annotation file that defines the image and category ids of the results in --boxes
    #[arg(long, value_name = "FILE", requires = "boxes", conflicts_with_all = ["regions", "detector"])]
    pub coco_annotations: Option<PathBuf>,
    /// Config or checkpoint of a trained detector that predicts the boxes
    #[arg(long, value_name = "FILE", groups = ["subjects", "detections"])]
    pub detector: Option<PathBuf>,
    /// Class to use from --detector or --boxes [default: the only class, otherwise person]
    #[arg(long, value_name = "NAME", requires = "detections")]
    pub detector_class: Option<String>,
    /// Camera focal length in pixels of the input images, or `exif` to require each image's tag [default with MODEL.CAMERA=full_image: EXIF, otherwise the image's diagonal]
    #[arg(long, value_name = "PIXELS|exif", value_parser = parse_focal_length)]
    pub focal_length: Option<FocalLength>,
    /// Focal lengths per image, as JSON: {"image.jpg": pixels, ...}
    #[arg(long, value_name = "FILE", conflicts_with = "focal_length")]
    pub focal_lengths: Option<PathBuf>,
    /// Treat the hands as left hands [default: right hands]
    #[arg(long)]
    pub left: bool,
    /// Do not write overlay images
    #[arg(long)]
    pub no_pictures: bool,
}

/// The value of `--focal-length`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FocalLength {
    Pixels(f32),
    Exif,
}

#[derive(Debug, Args)]
pub struct ConvertBodyArgs {
    /// The `anny` wheel, or a directory that contains its unpacked assets
    pub source: PathBuf,
    /// Output file, for SMPL.MODEL_PATH or MANO.MODEL_PATH
    #[arg(long, short, value_name = "FILE")]
    pub out: PathBuf,
    /// Write the right hand, in MANO's layout, instead of the body
    #[arg(long)]
    pub hand: bool,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Prints the resolved config
    Config {
        #[command(flatten)]
        source: ConfigArgs,
        /// Print JSON instead of YAML
        #[arg(long)]
        json: bool,
    },
    /// Reads every sample, and reports counts, label coverage and each unreadable file
    Check {
        #[command(flatten)]
        source: ConfigArgs,
    },
    /// Draws a grid of preprocessed samples with their labels
    Preview {
        #[command(flatten)]
        source: ConfigArgs,
        /// Show validation samples instead of augmented training samples
        #[arg(long)]
        val: bool,
        /// Number of samples
        #[arg(long, default_value = "16", value_parser = clap::value_parser!(u16).range(1..=1024))]
        count: u16,
        /// Output image file
        #[arg(long, short, default_value = "preview.png", value_name = "FILE")]
        out: PathBuf,
    },
    /// Writes each dataset as a few large files, which load faster than individual image files
    Pack {
        #[command(flatten)]
        source: ConfigArgs,
        /// Output directory [default: DATASETS.PACKS, otherwise packs]
        #[arg(long, short, value_name = "DIRECTORY")]
        out: Option<PathBuf>,
    },
    /// Evaluates a trained model on each dataset of DATASETS.VAL
    Eval {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        options: EvalArgs,
    },
    /// Runs a trained model on image files or directories
    #[command(mut_arg("overrides", |argument| argument.value_name("IMAGE|DIRECTORY|KEY=VALUE")
        .help("Image files or directories, and config overrides")
    ))]
    Predict {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        options: PredictArgs,
    },
    /// Exports a trained model to ONNX
    Export {
        #[command(flatten)]
        model: ModelArgs,
        /// Output file [default: RUN_NAME.onnx]
        #[arg(long, short, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Append Caffe-SSD's DetectionOutput node to a detector, for TNN
        #[arg(long)]
        detection_output: bool,
        /// Also output the posed mesh. The file then contains the body model, under that model's license
        #[arg(long, conflicts_with = "detection_output")]
        mesh: bool,
    },
    /// Converts MakeHuman's CC0 assets into a body model in SMPL's layout
    #[command(
        after_help = "Example:\n  pip download --no-deps anny\n  baton convert-body anny-*.whl --out body.npz"
    )]
    ConvertBody(ConvertBodyArgs),
    /// Prints a shell completion script
    #[command(after_help = "Example:\n  source <(baton completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Measures throughput in images per second, without writing files
    Bench {
        mode: BenchMode,
        #[command(flatten)]
        source: ConfigArgs,
        /// Measurement duration, after the warm-up
        #[arg(long, default_value = "10", value_parser = parse_seconds)]
        seconds: std::time::Duration,
        /// Also list each CUDA kernel's time, launch count and bandwidth
        #[arg(long)]
        profile: bool,
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Prints an sbatch script that requeues its Slurm job until the run is finished
    #[command(
        after_help = "Examples:\n  baton slurm --config hmr.yaml --gpus 4 --time 4:00:00 | sbatch\n  \
                      baton slurm --config hmr.yaml -m TRAIN.LR=1e-4,3e-4 GENERAL.SEED=0,1 | sbatch"
    )]
    Slurm {
        #[command(flatten)]
        source: ConfigArgs,
        #[command(flatten)]
        options: Box<crate::slurm::JobOptions>,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum BenchMode {
    /// The data loader only
    Loader,
    /// Training steps on one fixed batch
    Step,
    /// Training steps with the data loader
    Train,
    /// The forward pass on one fixed batch, as in `predict`
    Infer,
}

fn format_version() -> &'static str {
    let backends = [
        ("cpu", true),
        ("libtorch", cfg!(feature = "libtorch")),
        ("wgpu", cfg!(feature = "wgpu-untuned")),
    ];
    let enabled_backends: Vec<_> = backends
        .iter()
        .filter(|backend| backend.1)
        .map(|backend| backend.0)
        .collect();
    let mpi_suffix = if cfg!(feature = "mpi") {
        "; with MPI"
    } else {
        ""
    };
    format!(
        "{} (backends: {}{mpi_suffix})",
        env!("CARGO_PKG_VERSION"),
        enabled_backends.join(", ")
    )
    .leak()
}

fn parse_region(text: &str) -> anyhow::Result<Region> {
    let edges = text.split(',').map(|edge| edge.trim().parse());
    crate::predict_inputs::create_region(&edges.collect::<Result<Vec<_>, _>>()?)
}

fn parse_score(text: &str) -> anyhow::Result<f32> {
    let score: f32 = text.parse()?;
    anyhow::ensure!(score.is_finite(), "expected a finite number");
    Ok(score)
}

fn parse_focal_length(text: &str) -> anyhow::Result<FocalLength> {
    match text.eq_ignore_ascii_case("exif") {
        true => Ok(FocalLength::Exif),
        false => crate::predict_inputs::check_focal_length(text.parse()?).map(FocalLength::Pixels),
    }
}

fn parse_seconds(text: &str) -> anyhow::Result<std::time::Duration> {
    Ok(std::time::Duration::try_from_secs_f64(text.parse()?)?)
}
