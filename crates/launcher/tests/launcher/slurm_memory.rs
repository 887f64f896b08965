//! The memory that the batch script requests.

use crate::slurm::generate_script;
use crate::test_directory::TestDirectory;

/// ViT-H/16, as in HMR 2.0.
const VIT_HUGE: &str = "MODEL.BACKBONE.DEPTH=32 MODEL.BACKBONE.EMBED_DIM=1280";
const ON_GPU: &str = "GENERAL.ALLOW_CUDA=true GENERAL.BACKEND=auto";

/// The value of each `--mem` directive.
fn list_requests(arguments: &str) -> Vec<String> {
    let directory = TestDirectory::new();
    let script = generate_script(directory.create_baton_command(&format!("slurm {arguments}")));
    let lines = script.lines();
    Vec::from_iter(lines.filter_map(|line| line.strip_prefix("#SBATCH --mem=").map(Into::into)))
}

fn get_gibibytes(arguments: &str) -> u32 {
    let request = list_requests(arguments).concat();
    request.strip_suffix('G').unwrap().parse().unwrap()
}

#[test]
fn request_covers_the_state_the_batches_and_the_cache() {
    let base = get_gibibytes("");
    assert!((1..=2).contains(&base), "{base}");
    for (arguments, min_gibibytes) in [
        // 630 million weights, with their gradient and two moments.
        (VIT_HUGE, 10),
        // Four queued batches of 4096 images of 256 × 256 × 3 bytes.
        (
            &format!(
                "{ON_GPU} TRAIN.BATCH_SIZE=4096 MODEL.IMAGE_SIZE=256 GENERAL.PREFETCH_FACTOR=4"
            ),
            3 + get_gibibytes(ON_GPU),
        ),
        // Two million images of at least 32 × 32 × 3 bytes.
        (
            "DATASETS.TRAIN.SYNTH.NUM_SAMPLES=2000000 DATASETS.TRAIN.SYNTH.IN_MEMORY=true",
            6,
        ),
        ("--gpus 8", 8),
        (
            "-m MODEL.BACKBONE.DEPTH=1,32,2 MODEL.BACKBONE.EMBED_DIM=1280",
            10,
        ),
    ] {
        let request = get_gibibytes(arguments);
        assert!(request >= min_gibibytes, "{arguments}: {request}");
    }
}

#[test]
fn explicit_request_replaces_the_estimate() {
    assert_eq!(list_requests("--mem 0"), ["0"]);
    assert_eq!(list_requests("--sbatch mem=3G"), ["3G"]);
    assert_eq!(list_requests("--sbatch mem-per-cpu=1G"), [""; 0]);
}

#[test]
fn file_that_only_the_compute_nodes_have_does_not_prevent_the_estimate() {
    for arguments in [
        "SMPL.MODEL_PATH=missing.pkl",
        "MODEL.TASK=classify DATASETS.TRAIN.SYNTH.TYPE=ImageFolder DATASETS.TRAIN.SYNTH.IMG_DIR=missing",
    ] {
        assert!(get_gibibytes(&format!("{VIT_HUGE} {arguments}")) >= 10);
    }
}
