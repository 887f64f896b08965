//! Photometric and occlusion augmentation in a training run.

use std::fs;

use image::{Rgba, RgbaImage};

use crate::test_directory::TestDirectory;

#[test]
fn augmentation_changes_training_only_and_resumes_exactly() {
    let directory = TestDirectory::new();
    let write_object = |name: &str| {
        let path = directory.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let object = RgbaImage::from_pixel(99, 99, Rgba([255, 0, 0, 200]));
        object.save(path).unwrap();
    };
    write_object("objects/a.png");
    let keys = "DATASETS.CONFIG.USE_ALB=true DATASETS.CONFIG.ALB_PROB=1 \
        DATASETS.CONFIG.ERASE_AUG_RATE=0.5 DATASETS.CONFIG.OCCLUDERS=objects";
    let expected = directory.run_training("uninterrupted", keys);
    let [plain, augmented] =
        [&directory.run_training("plain", ""), &expected].map(|run| run.read_metrics());
    let is_equal = |tag: &str, step| plain[&(tag.into(), step)] == augmented[&(tag.into(), step)];
    assert!(is_equal("val/loss", 0) && !is_equal("train/loss", 1));

    directory.run_training("tiny", &format!("{keys} GENERAL.TOTAL_STEPS=2"));
    write_object("moved/b.png");
    let moved = format!("{} GENERAL.NUM_WORKERS=3", keys.replace("objects", "moved"));
    directory.assert_command(&moved, 2, &["DATASETS.CONFIG.OCCLUDERS"]);
    fs::rename(
        directory.get_path("objects"),
        directory.get_path("moved-too"),
    )
    .unwrap();
    let resumed = directory.run_training("tiny", &moved.replace("moved", "moved-too"));
    assert!(resumed.read_weights(4) == expected.read_weights(4));
}
