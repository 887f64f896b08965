//! The heads of HMR 2.0 and ProHMR and the discriminator, on the built-in body.

use baton_body::export::NpzWriter;
use baton_data::random::Rng;

use crate::npz_dataset::{self, TRAIN_ON_FILES};
use crate::run_files::{RunFiles, assert_close};
use crate::test_directory::TestDirectory;

pub const DECODER: &str = r#"MODEL.SMPL_HEAD={"TRANSFORMER_DECODER":{"dim":32,"depth":2,"heads":2,"dim_head":8,"mlp_dim":32,"dropout":0.1}}"#;
const FLOW: &str = r#"MODEL.FLOW={"NUM_LAYERS":2,"LAYER_HIDDEN_FEATURES":32,"LAYER_DEPTH":1} MODEL.FC_HEAD.NUM_FEATURES=16 TRAIN.NUM_TEST_SAMPLES=5"#;
pub const DISCRIMINATOR: &str = "LOSS_WEIGHTS.ADVERSARIAL=0.01 DATASETS.MOCAP=mocap.npz";

pub fn add_mocap_file(directory: TestDirectory) -> TestDirectory {
    let mut rng = Rng::new(0, "mocap", 0, 0);
    let mut file = NpzWriter::create(&directory.get_path("mocap.npz")).unwrap();
    for (name, width, deviation) in [("body_pose", 72, 0.2), ("betas", 10, 1.0)] {
        let values = (0..50 * width).map(|_| deviation * rng.normal());
        file.write_array(name, &[50, width], values).unwrap();
    }
    file.finish().unwrap();
    directory
}

#[track_caller]
fn assert_decreases(run: &RunFiles, tag: &str, min_fraction: f64) {
    let curve = run.read_curve(tag);
    let windows = [&curve[..5], &curve[curve.len() - 5..]];
    let [initial_mean, final_mean] = windows.map(|values| values.iter().sum::<f64>() / 5.0);
    println!("{tag}: {initial_mean} to {final_mean}");
    assert!(
        final_mean < initial_mean - min_fraction * initial_mean.abs(),
        "{tag}: {curve:?}"
    );
}

#[test]
fn each_head_and_its_discriminator_learn() {
    let directory = add_mocap_file(TestDirectory::with_resnet());
    let arguments = "TRAIN.BATCH_SIZE=16 TRAIN.LR=1e-3 GENERAL.TOTAL_STEPS=40 DATASETS.TRAIN.SYNTH.NUM_SAMPLES=1000 \
                 DATASETS.VAL.SYNTH.NUM_SAMPLES=32 EXTRA.NUM_LOG_IMAGES=1 GENERAL.LOG_STEPS=2 LOSS_WEIGHTS.ADVERSARIAL=0.0005";
    for (name, head) in [("decoder", DECODER), ("flow", FLOW)] {
        let run = directory.run_training(name, &format!("{head} {DISCRIMINATOR} {arguments}"));
        assert_decreases(&run, "train/loss", 0.05);
        assert_decreases(&run, "train/discriminator", 0.2);
        let val_losses = run.read_curve("val/loss");
        assert!(val_losses[1] < val_losses[0], "{val_losses:?}");
    }
    let flow = directory.get_run("flow");
    assert_decreases(&flow, "train/nll", 0.02);
    assert!(flow.read_curve("val/min_mpjpe")[0] < flow.read_curve("val/mpjpe")[0]);
}

#[test]
fn each_head_resumes_exactly() {
    let directory = add_mocap_file(TestDirectory::new());
    for (name, head) in [("decoder", DECODER), ("flow", FLOW)] {
        let arguments = format!(
            "{head} {DISCRIMINATOR} TRAIN.EMA=0.9 TRAIN.ACCUMULATE=2 TRAIN.GRAD_CLIP_VAL=0.1 GENERAL.VAL_STEPS=2"
        );
        directory.run_training(name, &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
        let uninterrupted = directory.run_training(&format!("{name}-uninterrupted"), &arguments);
        directory
            .run_training(name, &arguments)
            .assert_identical(&uninterrupted);
    }
}

#[test]
fn each_head_trains_equally_on_one_and_two_ranks() {
    let directory = add_mocap_file(TestDirectory::new());
    // The npz samples have no pose label, so the NLL term's sample count differs between ranks.
    npz_dataset::write_files(&directory, |_| {});
    let datasets = format!(
        "{TRAIN_ON_FILES} DATASETS.TRAIN.SYNTH.TYPE=Synthetic DATASETS.TRAIN.SYNTH.NUM_SAMPLES=20"
    );
    for (name, head, head_metric) in [
        ("decoder", DECODER, "val/pa_mpjpe"),
        ("flow", FLOW, "val/min_pa_mpjpe"),
    ] {
        let [single_rank, two_ranks] = [1, 2].map(|world_size| {
            let arguments = format!(
                "{head} {DISCRIMINATOR} {datasets} GENERAL.MIXED_PRECISION=false TRAIN.GRAD_CLIP_VAL=0.1 \
                 GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={}",
                16 / world_size
            );
            directory.run_training(&format!("{name}-{world_size}"), &arguments)
        });
        for tag in [
            "train/loss",
            "train/grad_norm",
            "train/adversarial",
            "train/discriminator",
            "val/loss",
            head_metric,
        ] {
            assert_close(
                two_ranks.read_curve(tag)[0],
                single_rank.read_curve(tag)[0],
                2e-4,
            );
        }
        for tag in ["train/loss", "train/discriminator"] {
            two_ranks.assert_curve_close(&single_rank, tag, 0.01);
        }
    }
}

#[test]
fn flow_stays_finite_with_one_hypothesis_and_no_pose_labels() {
    let directory = add_mocap_file(TestDirectory::new());
    npz_dataset::write_files(&directory, |_| {});
    let arguments = format!(
        "{FLOW} {DISCRIMINATOR} {TRAIN_ON_FILES} TRAIN.NUM_TRAIN_SAMPLES=1 TRAIN.NUM_TEST_SAMPLES=1"
    );
    let run = directory.run_training("tiny", &arguments);
    let metrics = run.read_metrics();
    assert!(
        metrics.values().all(|value| value.is_finite()),
        "{metrics:?}"
    );
    assert_eq!(run.read_curve("train/nll"), [0.0; 4]);
}

#[test]
fn skipped_step_changes_neither_network() {
    let (directory, arguments) = (
        add_mocap_file(TestDirectory::new()),
        format!("{DECODER} {DISCRIMINATOR} GENERAL.CHECKPOINT_SAVE_TOP_K=-1"),
    );
    let run = directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=1"));
    let overflowing = format!("{arguments} GENERAL.TOTAL_STEPS=2 LOSS_WEIGHTS.ADVERSARIAL=1e30");
    directory.assert_command(&overflowing, 0, &["skipped step 2"]);
    for name in ["model.safetensors", "optimizer.safetensors"] {
        assert!(
            run.read_checkpoint_file(1, name) == run.read_checkpoint_file(2, name),
            "{name}"
        );
    }
}

#[test]
fn discriminator_requires_mocap_data() {
    TestDirectory::new().assert_command(
        "LOSS_WEIGHTS.ADVERSARIAL=0.1",
        2,
        &["DATASETS.MOCAP is unset"],
    );
}
