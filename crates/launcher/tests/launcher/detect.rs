//! The detect task, from the command line.

use std::fs;

use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::run_files::{assert_close, list_file_names};
use crate::test_directory::TestDirectory;

const DETECT: &str =
    "MODEL.TASK=detect DETECT.AUGMENT.MAX_ZOOM_OUT=1.3 DETECT.AUGMENT.MIN_CROP=0.7";

#[test]
fn detector_learns_and_predicts_people() {
    let directory = TestDirectory::with_resnet();
    let arguments = format!(
        "{DETECT} MODEL.IMAGE_SIZE=48 TRAIN.BATCH_SIZE=16 TRAIN.LR=1e-3 TRAIN.SCHEDULE=cosine GENERAL.TOTAL_STEPS=120 \
         DATASETS.TRAIN.SYNTH.NUM_SAMPLES=2000 DATASETS.VAL.SYNTH.NUM_SAMPLES=64 EXTRA.NUM_LOG_IMAGES=2"
    );
    let map = directory
        .run_training("tiny", &arguments)
        .read_curve("val/map_50");
    println!("{map:?}");
    assert!(map[0] < 0.05 && map[1] > 0.1, "{map:?}");

    directory.assert_command(&format!("preview --val --count 1 {arguments}"), 0, &[]);
    let visualization_overrides =
        "DETECT.VISUALIZE=true DETECT.SAVE_FILE=frames/frame.jpg DETECT.KEEP_TOP_K=3";
    directory.assert_command(
        &format!("predict preview.png {arguments} {visualization_overrides}"),
        0,
        &[],
    );
    let prediction: Value =
        serde_json::from_str(&directory.read_text("predictions/predictions.jsonl")).unwrap();
    let classes = prediction["detections"]
        .as_array()
        .unwrap()
        .iter()
        .map(|detection| &detection["class"]);
    assert_eq!(Vec::from_iter(classes), ["person"; 3]);
    assert_eq!(
        list_file_names(&directory.get_path("frames")),
        [".baton", "frame-000000.jpg"]
    );
}

#[test]
fn multi_scale_resume_is_exact() {
    let directory = TestDirectory::with_resnet();
    let format_arguments = |steps: u64| {
        format!(
            "MODEL.TASK=detect MODEL.IMAGE_SIZE=72 TRAIN.MULTI_SCALE=true GENERAL.VAL_STEPS=3 GENERAL.VAL_BATCHES=3 \
             EXTRA.NUM_LOG_IMAGES=1 GENERAL.TOTAL_STEPS={steps}"
        )
    };
    directory.run_training("resumed", &format_arguments(3));
    let resumed = directory.run_training(
        "resumed",
        &format!("{} GENERAL.NUM_WORKERS=2", format_arguments(6)),
    );
    resumed.assert_identical(&directory.run_training("uninterrupted", &format_arguments(6)));
}

#[test]
fn two_ranks_normalize_by_the_global_positive_count() {
    let directory = TestDirectory::with_resnet();
    let [single_rank, two_ranks] = [1, 2].map(|world_size| {
        let arguments = format!(
            "{DETECT} GENERAL.USE_SYNCBN=true GENERAL.MIXED_PRECISION=false GENERAL.TOTAL_STEPS=1 \
             DATASETS.VAL.SYNTH.NUM_SAMPLES=13 GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={}",
            8 / world_size
        );
        directory.run_training(&format!("on-{world_size}"), &arguments)
    });
    assert!(single_rank.read_curve("val/map_50")[0] > 0.0);
    for tag in [
        "train/conf",
        "train/loc",
        "train/grad_norm",
        "val/loss",
        "val/map",
        "val/map_50",
    ] {
        assert_close(
            two_ranks.read_curve(tag)[0],
            single_rank.read_curve(tag)[0],
            1e-4,
        );
    }
}

#[test]
fn vit_detector_trains_equally_from_pack_and_files() {
    let directory = TestDirectory::new();
    fs::create_dir(directory.get_path("voc")).unwrap();
    for (index, name) in (0..).zip(["dog", "cat", "dog"]) {
        let image = RgbImage::from_fn(32, 32, |x, y| Rgb([7 * x as u8, 5 * y as u8, 90 * index]));
        image
            .save(directory.get_path(&format!("voc/{index}.png")))
            .unwrap();
        let box_xml = format!(
            "<xmin>{}</xmin><ymin>9</ymin><xmax>20</xmax><ymax>22</ymax>",
            3 + index
        );
        let xml = format!(
            "<annotation><object><name>{name}</name><bndbox>{box_xml}</bndbox></object></annotation>"
        );
        fs::write(directory.get_path(&format!("voc/{index}.xml")), xml).unwrap();
    }
    let entries = ["TRAIN", "VAL"].map(|split| {
        ["TYPE=Voc", "IMG_DIR=voc", "ANNOTATION_DIR=voc"]
            .map(|key| format!("DATASETS.{split}.SYNTH.{key} "))
            .concat()
    });
    let arguments = format!("MODEL.TASK=detect {}", entries.concat());
    let from_files = directory.run_training("files", &arguments);
    directory.assert_command(&format!("pack {arguments}"), 0, &[]);
    fs::remove_dir_all(directory.get_path("voc")).unwrap();
    let packed = format!("{arguments} DATASETS.PACKS=packs");
    let from_pack = directory.run_training("pack", &packed);
    from_pack.assert_curve_close(&from_files, "train/loss", 0.02);
    from_pack.assert_curve_close(&from_files, "val/loss", 0.02);
    directory.assert_command(
        &format!("{packed} MODEL.CLASSES=[dog,cat]"),
        2,
        &["MODEL.CLASSES=[\"cat\",\"dog\"]"],
    );
}

#[test]
fn bgr_detector_equals_rgb_detector_on_swapped_channels() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", &format!("{DETECT} GENERAL.TOTAL_STEPS=1"));
    let [rgb, bgr] = ["rgb", "bgr"].map(|format| {
        let input_image = RgbImage::from_fn(32, 32, |x, y| {
            let mut pixel = [7 * x as u8, 5 * y as u8, 200];
            if format == "bgr" {
                pixel.reverse();
            }
            Rgb(pixel)
        });
        input_image.save(directory.get_path("input.png")).unwrap();
        directory.assert_command(
            &format!("predict input.png {DETECT} MODEL.COLOR_FORMAT={format}"),
            0,
            &[],
        );
        directory.read_text("predictions/predictions.jsonl")
    });
    assert!(rgb.contains("score") && rgb == bgr);
    let config = directory.read_text("tiny.yaml") + "DETECT: {CODE_TYPE: CORNER}";
    fs::write(directory.get_path("tiny.yaml"), config).unwrap();
    directory.assert_command(&format!("eval {DETECT}"), 2, &["DETECT.CODE_TYPE"]);
}
