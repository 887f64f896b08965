//! Training on the built-in data improves the model.

use std::fs;

use crate::test_directory::TestDirectory;

#[test]
fn loss_decreases_and_best_checkpoint_survives_pruning() {
    let directory = TestDirectory::with_resnet();
    let arguments = "TRAIN.BATCH_SIZE=16 TRAIN.LR=1e-3 MODEL.HEAD.HIDDEN_FEATURES=64 MODEL.HEAD.DROPOUT=0 \
                 DATASETS.TRAIN.SYNTH.NUM_SAMPLES=1000 DATASETS.VAL.SYNTH.NUM_SAMPLES=64 GENERAL.CHECKPOINT_SAVE_TOP_K=1";
    let run = directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=40"));
    let (train_losses, val_losses) = (run.read_curve("train/loss"), run.read_curve("val/loss"));
    let [initial_sum, final_sum] =
        [&train_losses[..5], &train_losses[35..]].map(|losses| losses.iter().sum::<f64>());
    println!(
        "training loss {} to {}, validation loss {val_losses:?}",
        initial_sum / 5.0,
        final_sum / 5.0
    );
    assert!(
        final_sum < 0.9 * initial_sum && val_losses[1] < 0.9 * val_losses[0],
        "{train_losses:?} {val_losses:?}"
    );

    // This learning rate makes the model diverge.
    directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=43 GENERAL.VAL_STEPS=1 GENERAL.CHECKPOINT_STEPS=1 TRAIN.LR=0.3"));
    let mpjpe_values = run.read_curve("val/mpjpe");
    assert!(
        mpjpe_values[2..]
            .iter()
            .all(|later| later.is_nan() || *later > mpjpe_values[1]),
        "{mpjpe_values:?}"
    );
    assert_eq!(run.list_saved_steps(), [40, 43]);
    assert!(
        fs::read(run.checkpoint_directory.join("best/model.safetensors")).unwrap()
            == run.read_weights(40)
    );
}
