//! `TRAIN.ACCUMULATE: auto`.

use crate::test_directory::TestDirectory;

const BASE: &str = "GENERAL.MIXED_PRECISION=false TRAIN.OPTIMIZER=sgd TRAIN.BATCH_SIZE=6 GENERAL.VAL_BATCHES=1 \
    MODEL.BACKBONE.DEPTH=2 MODEL.BACKBONE.DROP_PATH_RATE=0.4";
/// Less than any process uses, so that only the smallest micro-batch is left.
const NO_MEMORY: &str = "TRAIN.ACCUMULATE=auto TRAIN.MAX_MEMORY_GB=0.001";

#[test]
fn a_split_changes_only_rounding_and_resumes_exactly() {
    let directory = TestDirectory::new();
    let run_training = |name: &str, arguments: &str, expected_row: &str| {
        let arguments = format!("{BASE} {arguments} GENERAL.RUN_NAME={name}");
        directory.assert_command(&arguments, 0, &[expected_row]);
        directory.get_run(name)
    };
    let expected = directory.run_training("explicit", BASE);
    run_training(
        "unsplit",
        "TRAIN.ACCUMULATE=auto",
        "6 (ranks: 1, accumulated: 1)",
    )
    .assert_identical(&expected);

    let split = run_training("split", NO_MEMORY, "6 (ranks: 1, accumulated: 6)");
    let arguments = format!("{NO_MEMORY} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=3");
    let distributed = run_training("distributed", &arguments, "6 (ranks: 2, accumulated: 3)");
    for run in [&split, &distributed] {
        for tag in ["train/loss", "train/grad_norm", "val/loss"] {
            run.assert_curve_close(&expected, tag, 1e-4);
        }
        assert!(run.measure_gradient_error(&expected, "backbone") < 1e-4);
    }

    // The second launch has enough memory for the entire batch.
    run_training(
        "resumed",
        &format!("{NO_MEMORY} GENERAL.TOTAL_STEPS=2"),
        "accumulated: 6",
    );
    let resumed = run_training("resumed", "TRAIN.ACCUMULATE=auto", "accumulated: 6");
    assert!(resumed.read_weights(4) == split.read_weights(4));
    assert!(resumed.read_weights(4) != expected.read_weights(4));
}

#[test]
fn the_loader_threads_count_against_the_memory_limit() {
    let directory = TestDirectory::new();
    // 32 workers and a writer reserve 64 MiB each, which exceeds the limit.
    for (worker_count, expected_row) in [(1, "accumulated: 1"), (32, "accumulated: 2")] {
        let arguments = format!(
            "TRAIN.ACCUMULATE=auto TRAIN.MAX_MEMORY_GB=2 GENERAL.TOTAL_STEPS=1 DATASETS.VAL={{}} \
             GENERAL.NUM_WORKERS={worker_count} GENERAL.RUN_NAME=workers-{worker_count}"
        );
        directory.assert_command(&arguments, 0, &[expected_row]);
    }
}

#[test]
fn a_batch_with_batch_norm_is_not_split() {
    let directory = TestDirectory::with_resnet();
    let expected = ["batch norm", "set TRAIN.BATCH_SIZE=1 TRAIN.ACCUMULATE=2"];
    directory.assert_command(NO_MEMORY, 2, &expected);
    let arguments = format!("{NO_MEMORY} MODEL.BACKBONE.FREEZE=true GENERAL.TOTAL_STEPS=1");
    directory.assert_command(&arguments, 0, &["accumulated: 2"]);
}
