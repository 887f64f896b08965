//! A dataset may have more tar shards than the process may have open files.

use std::path::Path;

use crate::test_directory::{BATON, TestDirectory, assert_exit_code};

#[test]
fn shards_stay_within_the_hard_limit_of_open_files() {
    let directory = TestDirectory::new();
    let shard =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../people/tests/people/fixtures/people-01.tar");
    for index in 0..200 {
        std::os::unix::fs::symlink(&shard, directory.get_path(&format!("{index}.tar"))).unwrap();
    }
    let config = "MODEL: {IMAGE_SIZE: 16, BACKBONE: {NUM_LAYERS: 18}}
DATASETS:
  SUPPRESS_KP_CONF_THRESH: 2 # The fixture's 2D keypoints are implausible.
  FILTER_NUM_KP: 0
  TRAIN: {SHARDS: {TYPE: ImageDataset, URLS: '{0..199}.tar', USE_BETAS: false}}";
    std::fs::write(directory.get_path("shards.yaml"), config).unwrap();
    let mut command = directory.create_command("sh");
    command
        .args([
            "-c",
            "ulimit -n 64 && exec \"$0\" check --config shards.yaml",
            BATON,
        ])
        .env("XDG_CACHE_HOME", directory.get_path("cache"))
        .env("RAYON_NUM_THREADS", "4");
    assert_exit_code(0, command.output());
}
