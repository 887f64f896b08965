//! The keys of the model, its precision and its initial weights.

use std::fs;

use baton_body::export::NpzWriter;
use baton_config::Config;

use super::{BASE_OVERRIDES, BASELINE_METRICS, get_metric, read_head_weight, train_with_base};
use crate::run_files::{RunFiles, assert_close, list_file_names};
use crate::test_directory::{TestDirectory, assert_contains};

/// The TensorBoard event file of `run`, lossily decoded.
fn read_event_file(run: &RunFiles) -> String {
    let name = list_file_names(&run.log_directory)
        .into_iter()
        .find(|name| name.starts_with("events"))
        .unwrap();
    String::from_utf8_lossy(&fs::read(run.log_directory.join(name)).unwrap()).into_owned()
}

#[test]
fn mixed_precision_approximates_fp32() {
    let directory = TestDirectory::new();
    let stderr = directory.assert_command(
        &format!("{BASE_OVERRIDES} GENERAL.MIXED_PRECISION=true"),
        0,
        &[],
    );
    let metrics = directory.get_run("tiny").read_metrics();
    // A processor with no 16-bit instructions stays in fp32.
    assert_eq!(
        metrics != *BASELINE_METRICS,
        stderr.contains("on fp32 weights"),
        "{stderr}"
    );
    assert_close(
        get_metric(&metrics, "train/loss", 1),
        get_metric(&BASELINE_METRICS, "train/loss", 1),
        0.02,
    );
}

#[test]
fn model_keys_and_image_logging_take_effect() {
    let directory = TestDirectory::with_resnet();
    let read_backbone_tensors = |run: &RunFiles, step| {
        ["backbone.conv1", "backbone.bn1"]
            .map(|name| run.read_tensors(step, "model.safetensors", name))
    };
    let arguments =
        "MODEL.BACKBONE.NUM_LAYERS=34 MODEL.HEAD.HIDDEN_FEATURES=5 GENERAL.TOTAL_STEPS=1";
    let first = train_with_base(
        &directory,
        "first",
        &format!("{arguments} MODEL.BACKBONE.FREEZE=false EXTRA.NUM_LOG_IMAGES=2"),
    );
    assert_eq!(
        first
            .read_tensors(1, "model.safetensors", "backbone.layer3.5.bn2.bias")
            .len(),
        256
    );
    assert_eq!(
        first
            .read_tensors(1, "model.safetensors", "head.fc1.bias")
            .len(),
        5
    );
    assert!(
        first
            .read_tensors(1, "model.safetensors", "backbone.bn1.running_mean")
            .iter()
            .any(|&mean| mean != 0.0)
    );
    assert_contains(
        &read_event_file(&first),
        &["train/predictions", "val/predictions"],
    );

    let frozen = train_with_base(
        &directory,
        "frozen",
        &format!("{arguments} MODEL.WEIGHTS=checkpoints/first/best"),
    );
    assert_close(
        frozen.read_curve("val/loss")[0],
        first.read_curve("val/loss")[1],
        1e-6,
    );
    assert!(
        read_backbone_tensors(&frozen, 1) == read_backbone_tensors(&first, 1)
            && read_head_weight(&frozen, 1) != read_head_weight(&first, 1)
    );
    assert!(!read_event_file(&frozen).contains("/predictions"));
}

#[test]
fn pretrained_backbone_and_mean_parameters_are_loaded() {
    let directory = TestDirectory::with_resnet();
    let source = train_with_base(&directory, "source", "GENERAL.SEED=1");
    // timm's names have no prefix. Padding with spaces preserves the header length.
    let mut file = source.read_weights(2);
    let header = 8..8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let renamed = str::from_utf8(&file[header.clone()])
        .unwrap()
        .replace("\"backbone.", "         \"");
    file[header].copy_from_slice(renamed.as_bytes());
    fs::write(directory.get_path("timm.safetensors"), file).unwrap();
    let mut means = NpzWriter::create(&directory.get_path("means.npz")).unwrap();
    means
        .write_array("pose", &[144], [1f32, 0.0, 0.0, 1.0, 0.0, 0.0].repeat(24))
        .unwrap();
    means.write_array("shape", &[10], [0f32; 10]).unwrap();
    means
        .write_array("cam", &[3], [0.75f32, 0.25, 0.5])
        .unwrap();
    means.finish().unwrap();

    let run = train_with_base(
        &directory,
        "tiny",
        "MODEL.BACKBONE.PRETRAINED_WEIGHTS=timm.safetensors SMPL.MEAN_PARAMS=means.npz",
    );
    let read_final_tensors = |run: &RunFiles, name| run.read_tensors(2, "model.safetensors", name);
    assert!(read_final_tensors(&run, "backbone.") == read_final_tensors(&source, "backbone."));
    assert_eq!(read_final_tensors(&run, "head.init_cam"), [0.75, 0.25, 0.5]);
}

#[test]
fn multi_scale_keys_change_the_training_sizes() {
    let list_sizes = |entry: &str| {
        let text = format!("MODEL: {{TASK: classify}}\nTRAIN: {{MULTI_SCALE: {{{entry}}}}}");
        Config::from_yaml(&text, &[]).unwrap().train_sizes()
    };
    let default_sizes = list_sizes("N_SCALE: 5");
    for entry in [
        "N_SCALE: 3",
        "MIN_H: 64",
        "MAX_H: 512",
        "MIN_W: 64",
        "MAX_W: 512",
        "CHECK_SCALE_DIV_FACTOR: 8",
    ] {
        let sizes = list_sizes(entry);
        assert!(sizes.len() > 1 && sizes != default_sizes, "{entry}");
    }
}

#[test]
fn num_log_samples_per_image_adds_hypotheses_to_the_visualization() {
    let directory = TestDirectory::new();
    let [few_length, many_length] = [1, 4].map(|sample_count| {
        let arguments = format!(
            "MODEL.FLOW.NUM_LAYERS=1 MODEL.FLOW.LAYER_HIDDEN_FEATURES=8 MODEL.FC_HEAD.NUM_FEATURES=8 TRAIN.NUM_TEST_SAMPLES=5 \
             EXTRA.NUM_LOG_IMAGES=1 EXTRA.NUM_LOG_SAMPLES_PER_IMAGE={sample_count}"
        );
        read_event_file(&train_with_base(&directory, &format!("run{sample_count}"), &arguments)).len()
    });
    assert!(
        many_length > few_length + 1000,
        "{few_length} and {many_length} bytes"
    );
}

#[test]
fn body_model_keys_select_the_file_and_unsupported_values_are_rejected() {
    let directory = TestDirectory::new();
    fs::create_dir(directory.get_path("models")).unwrap();
    for (arguments, expected_substring) in [
        (
            "SMPL.DATA_DIR=models SMPL.MODEL_PATH=${SMPL.DATA_DIR} SMPL.GENDER=female",
            "SMPL_FEMALE",
        ),
        (
            "MODEL.MANO_HEAD.IEF_ITERS=1 MANO.DATA_DIR=models MANO.MODEL_PATH=${MANO.DATA_DIR}/hand.pkl",
            "models/hand.pkl",
        ),
        ("SMPL.NUM_BODY_JOINTS=21", "NUM_BODY_JOINTS"),
        ("MANO.NUM_HAND_JOINTS=14", "NUM_HAND_JOINTS"),
        ("DATASETS.USE_SKIMAGE_ANTIALIAS=false", "always antialiased"),
    ] {
        directory.assert_command(arguments, 2, &[expected_substring]);
    }
}
