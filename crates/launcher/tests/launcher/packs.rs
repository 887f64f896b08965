//! Training from packs and from memory.

use std::fs;
use std::path::Path;

use nix::sys::signal::Signal;

use crate::npz_dataset::{self, TRAIN_ON_FILES};
use crate::process::{BatonProcess, UNBOUNDED_STEPS};
use crate::run_files::assert_close;
use crate::test_directory::{TestDirectory, assert_contains};

#[test]
fn resume_from_a_pack_is_exact_without_the_source_files() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    directory.assert_command(&format!("pack {TRAIN_ON_FILES}"), 0, &[]);
    // Images this small are stored losslessly.
    let from_files = directory.run_training("files", TRAIN_ON_FILES);
    let in_memory = format!("{TRAIN_ON_FILES} DATASETS.TRAIN.FILES.IN_MEMORY=true");
    assert!(
        directory.run_training("memory", &in_memory).read_weights(4) == from_files.read_weights(4)
    );
    fs::remove_dir_all(directory.get_path("images")).unwrap();
    fs::remove_file(directory.get_path("people.npz")).unwrap();

    let packed = format!("{TRAIN_ON_FILES} DATASETS.PACKS=packs");
    assert!(
        directory.run_training("packed", &packed).read_weights(4) == from_files.read_weights(4)
    );
    BatonProcess::spawn_and_wait_for_step(
        &directory,
        &format!("{packed} {UNBOUNDED_STEPS} GENERAL.NUM_WORKERS=3"),
    )
    .stop_with_signal(Signal::SIGTERM);
    let final_arguments = format!(
        "{packed} GENERAL.TOTAL_STEPS={}",
        directory.get_run("tiny").find_latest_step() + 6
    );
    directory
        .run_training("tiny", &final_arguments)
        .assert_identical(&directory.run_training("uninterrupted", &final_arguments));
}

#[test]
fn pack_with_too_small_a_region_for_the_augmentation_is_rejected() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |arrays| arrays[1].2.fill(12.0));
    directory.assert_command(
        &format!("pack {TRAIN_ON_FILES} DATASETS.TRAIN.FILES.SCALE_UNIT=pixels"),
        0,
        &[],
    );
    let stronger_augmentation =
        "DATASETS.TRAIN.FILES.SCALE_UNIT=pixels DATASETS.CONFIG.TRANS_FACTOR=0.9";
    directory.assert_command(
        &format!("{TRAIN_ON_FILES} DATASETS.PACKS=packs {stronger_augmentation}"),
        2,
        &["DATASETS.TRAIN.FILES", "region is too small", "baton pack"],
    );
}

#[test]
fn pack_stores_the_image_folder_classes() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    fs::create_dir_all(directory.get_path("animals/ants")).unwrap();
    fs::copy(
        directory.get_path("images/people-0000000.png"),
        directory.get_path("animals/ants/0.png"),
    )
    .unwrap();
    fs::rename(
        directory.get_path("images"),
        directory.get_path("animals/bees"),
    )
    .unwrap();
    let overrides = r#"MODEL.TASK=classify DATASETS.VAL={} DATASETS.TRAIN={"ANIMALS":{"TYPE":"ImageFolder","IMG_DIR":"animals"}}"#;
    directory.assert_command(&format!("pack {overrides}"), 0, &[]);
    fs::remove_dir_all(directory.get_path("animals")).unwrap();
    let report = directory
        .create_baton_command(&format!("check {overrides} DATASETS.PACKS=packs"))
        .output()
        .unwrap();
    assert_contains(
        &String::from_utf8_lossy(&[report.stdout, report.stderr].concat()),
        &["1  ants", "10  bees"],
    );
}

#[test]
fn loss_weight_can_change_after_packing() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    let entry = format!("{TRAIN_ON_FILES} GENERAL.TOTAL_STEPS=1 DATASETS.TRAIN.FILES");
    directory.assert_command(&format!("pack {entry}.LOSS_WEIGHT=2"), 0, &[]);
    let read_loss = |name, loss_weight| {
        let arguments = format!("{entry}.LOSS_WEIGHT={loss_weight} DATASETS.PACKS=packs");
        directory
            .run_training(name, &arguments)
            .read_curve("train/loss")[0]
    };
    assert_close(read_loss("triple", 3), 3.0 * read_loss("single", 1), 1e-4);
}

/// Reduces the JSON header at the end of a pack's index to the fields that 0.2.0 wrote.
fn remove_provenance(index_path: &Path) {
    let bytes = fs::read(index_path).unwrap();
    let (rest, trailer) = bytes.split_last_chunk::<8>().unwrap();
    let header_len = u32::from_le_bytes(*trailer.first_chunk().unwrap());
    let (entries, header) = rest.split_at(rest.len() - header_len as usize);
    let mut header: serde_json::Map<_, _> = serde_json::from_slice(header).unwrap();
    header.retain(|key, _| ["samples", "files", "settings"].contains(&key.as_str()));
    let header = serde_json::to_vec(&header).unwrap();
    let trailer = [header.len() as u32, crc32c::crc32c(&header)].map(u32::to_le_bytes);
    fs::write(
        index_path,
        [entries, &header, trailer.as_flattened()].concat(),
    )
    .unwrap();
}

#[test]
fn full_image_camera_rejects_an_npz_pack_that_predates_intrinsics() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    let dataset = format!("{TRAIN_ON_FILES} DATASETS.VAL={{}} GENERAL.TOTAL_STEPS=1");
    directory.assert_command(&format!("pack {dataset}"), 0, &[]);
    let crop_camera = format!("{dataset} DATASETS.PACKS=packs");
    let full_image_camera = format!("{crop_camera} MODEL.CAMERA=full_image");
    directory.run_training("current", &full_image_camera);

    remove_provenance(&directory.get_path("packs/TRAIN-FILES.index"));
    directory.run_training("released", &crop_camera);
    let expected = ["DATASETS.TRAIN.FILES", "lacks the intrinsics", "baton pack"];
    directory.assert_command(&full_image_camera, 2, &expected);
}

/// Never regenerate the fixtures: they represent users' existing packs.
#[test]
fn packs_of_version_1_still_open() {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launcher/fixtures");
    for task in ["hmr", "classify", "detect"] {
        let run_check = |packs: String| {
            let mut command = TestDirectory::new().create_command(crate::test_directory::BATON);
            command
                .current_dir(fixtures)
                .args(["check", "--config", "packed.yaml"]);
            let output = command
                .args([
                    format!("MODEL.TASK={task}"),
                    format!("DATASETS.PACKS={packs}"),
                ])
                .output()
                .unwrap();
            String::from_utf8(output.stdout).unwrap()
        };
        let packed = run_check(format!("packs-1/{task}"));
        assert_contains(&packed, &["All 2 samples can be read"]);
        assert_eq!(packed, run_check("null".into()));
    }
}
