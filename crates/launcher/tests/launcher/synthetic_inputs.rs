//! Synthetic people with poses from BVH files, on a dataset's images.

use std::fs;

use crate::npz_dataset::{TRAIN_ON_FILES, write_files};
use crate::test_directory::TestDirectory;

const SYNTHETIC: &str = "DATASETS.TRAIN.SYNTH";

/// Writes a clip in which every joint is rotated by `degrees` about each axis.
fn write_clip(directory: &TestDirectory, degrees: i32) {
    let format_chain = |names: &[&str], side: &str, [x, y]: [i32; 2]| {
        let format_joint = |name| {
            format!(
                "JOINT {side}{name}\n{{ OFFSET {x} {y} 0 CHANNELS 3 Zrotation Yrotation Xrotation\n"
            )
        };
        names.iter().map(format_joint).collect::<String>() + &"}".repeat(names.len())
    };
    let mut text = "HIERARCHY\nROOT Hips\n{ OFFSET 0 0 0 CHANNELS 0\n".to_string();
    text += &format_chain(&["Head"], "", [0, 7]);
    for (side, sign) in [("Left", 1), ("Right", -1)] {
        text += &format_chain(&["UpLeg", "Leg", "Foot"], side, [sign, -4]);
        text += &format_chain(&["Arm", "ForeArm", "Hand"], side, [3 * sign, 1]);
    }
    text += "}\nMOTION\nFrames: 1\nFrame Time: 0.1\n";
    fs::create_dir_all(directory.get_path("clips")).unwrap();
    fs::write(
        directory.get_path("clips/0.bvh"),
        text + &format!("{degrees} ").repeat(39),
    )
    .unwrap();
}

#[test]
fn bvh_files_pose_synthetic_people_and_feed_the_discriminator() {
    let directory = TestDirectory::new();
    let read_first_loss = |name, arguments: &str, tag| {
        let run = directory.run_training(name, &format!("{arguments} GENERAL.TOTAL_STEPS=1"));
        run.read_curve(tag)[0]
    };
    let adversarial =
        format!("DATASETS.MOCAP=./clips LOSS_WEIGHTS.ADVERSARIAL=1 {SYNTHETIC}.MOCAP_RATE=0");
    let every_pose = format!("DATASETS.MOCAP=./clips {SYNTHETIC}.MOCAP_RATE=1");
    write_clip(&directory, 5);
    let losses = [
        read_first_loss("poses-5", &every_pose, "train/loss"),
        read_first_loss("prior-5", &adversarial, "train/discriminator"),
    ];
    write_clip(&directory, 40);
    assert!(read_first_loss("poses-40", &every_pose, "train/loss") > losses[0]);
    assert_ne!(
        read_first_loss("prior-40", &adversarial, "train/discriminator"),
        losses[1]
    );
    directory.assert_command(
        &format!("{every_pose} GENERAL.RUN_NAME=poses-5"),
        2,
        &["DATASETS.MOCAP: the content has changed"],
    );
    directory.assert_command(
        &format!("{SYNTHETIC}.MOCAP_RATE=1"),
        2,
        &["DATASETS.MOCAP is unset"],
    );
}

#[test]
fn backgrounds_come_from_the_named_dataset_and_a_run_resumes_exactly() {
    let directory = TestDirectory::new();
    write_files(&directory, |_| {});
    write_clip(&directory, 20);
    let color = image::Rgb([200, 0, 100]);
    for entry in fs::read_dir(directory.get_path("images")).unwrap() {
        image::RgbImage::from_pixel(42, 42, color)
            .save(entry.unwrap().path())
            .unwrap();
    }
    let arguments = format!(
        "{TRAIN_ON_FILES} DATASETS.TRAIN.FILES.WEIGHT=0 DATASETS.MOCAP=./clips DATASETS.CONFIG.COLOR_SCALE=0 \
         {SYNTHETIC}.TYPE=Synthetic {SYNTHETIC}.WEIGHT=1 {SYNTHETIC}.BACKGROUNDS"
    );
    directory.assert_command(&format!("preview --count 4 {arguments}=files"), 0, &[]);
    let preview = image::open(directory.get_path("preview.png"))
        .unwrap()
        .into_rgb8();
    let background_fraction = preview.pixels().filter(|&&pixel| pixel == color).count() as f32
        / preview.pixels().len() as f32;
    assert!(
        (0.3..0.95).contains(&background_fraction),
        "{background_fraction}"
    );

    directory.run_training(
        "resumed",
        &format!("{arguments}=FILES GENERAL.TOTAL_STEPS=2"),
    );
    let [resumed, uninterrupted] = ["resumed", "uninterrupted"]
        .map(|name| directory.run_training(name, &format!("{arguments}=FILES")));
    assert_eq!(resumed.read_weights(4), uninterrupted.read_weights(4));
    directory.assert_command(
        &format!("{arguments}=PHOTOS"),
        2,
        &["BACKGROUNDS is \"PHOTOS\"", "FILES"],
    );
}
