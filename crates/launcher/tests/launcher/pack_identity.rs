//! A pack records its source data. A stale pack is an error, and a pack is not overwritten by one
//! with fewer samples or a lower resolution.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use image::RgbImage;
use serde_json::{Value, json};

use crate::npz_dataset;
use crate::test_directory::{TestDirectory, assert_contains};

const CHECK_PACK: &str = "check DATASETS.PACKS=packs";

/// A label format, whose files are under one directory.
struct Format {
    task: &'static str,
    create_entry: fn(root: &str) -> Value,
    /// Writes the labels. Each `version` has other labels, of the same length in bytes.
    write_labels: fn(root: &Path, version: usize),
}

const FORMATS: [Format; 5] = [
    Format {
        task: "classify",
        create_entry: |root| json!({"TYPE": "ImageFolder", "IMG_DIR": format!("{root}/classes")}),
        write_labels: |root, version| {
            let _ = fs::remove_dir_all(root.join("classes/a/nested"));
            let _ = fs::remove_dir_all(root.join("classes/b/nested"));
            for name in [
                "a/0.png",
                "b/0.png",
                ["a/nested/1.png", "b/nested/1.png"][version],
            ] {
                write_image(&root.join("classes").join(name), 32);
            }
        },
    },
    Format {
        task: "classify",
        create_entry: |root| create_file_entry("ImageList", root),
        write_labels: |root, version| {
            fs::write(root.join("labels"), format!("0.png 1\n0.png {version}\n")).unwrap();
        },
    },
    Format {
        task: "detect",
        create_entry: |root| create_file_entry("CocoBoxes", root),
        write_labels: write_coco_file,
    },
    Format {
        task: "hmr",
        create_entry: |root| create_file_entry("CocoKeypoints", root),
        write_labels: write_coco_file,
    },
    Format {
        task: "detect",
        create_entry: |root| json!({"TYPE": "Voc", "IMG_DIR": format!("{root}/images")}),
        write_labels: |root, version| {
            let box_xml =
                format!("<xmin>{version}</xmin><ymin>1</ymin><xmax>20</xmax><ymax>20</ymax>");
            let xml = format!(
                "<annotation><object><name>a</name><bndbox>{box_xml}</bndbox></object></annotation>"
            );
            fs::write(root.join("images/0.xml"), xml).unwrap();
        },
    },
];

fn create_file_entry(kind: &str, root: &str) -> Value {
    json!({"TYPE": kind, "DATASET_FILE": format!("{root}/labels"), "IMG_DIR": format!("{root}/images")})
}

fn write_coco_file(root: &Path, version: usize) {
    let file = json!({
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "person", "keypoints": ["nose"]}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [version, 1, 20, 20], "keypoints": [9, 9, 2]}],
    });
    fs::write(root.join("labels"), file.to_string()).unwrap();
}

fn write_image(path: &Path, side: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    RgbImage::new(side, side).save(path).unwrap();
}

fn format_overrides(task: &str, entry: &Value) -> String {
    format!(
        "MODEL.TASK={task} DATASETS.VAL={{}} DATASETS.TRAIN={}",
        json!({"PRIMARY": entry})
    )
}

#[test]
fn pack_is_keyed_by_label_content_in_every_format() {
    for Format {
        task,
        create_entry,
        write_labels,
    } in FORMATS
    {
        let directory = TestDirectory::new();
        for (root, version) in [("original", 0), ("copy", 0), ("other", 1)] {
            write_image(&directory.get_path(root).join("images/0.png"), 32);
            write_labels(&directory.get_path(root), version);
        }
        let assert_command = |command: &str, root: &str, exit_code, expected: &[&str]| {
            let overrides = format_overrides(task, &create_entry(root));
            directory.assert_command(&format!("{command} {overrides}"), exit_code, expected);
        };
        assert_command("pack", "original", 0, &[]);
        assert_command(CHECK_PACK, "original", 0, &[]);
        assert_command(CHECK_PACK, "copy", 0, &[]);
        assert_command(CHECK_PACK, "other", 2, &["is stale"]);
        assert_command(CHECK_PACK, "missing", 2, &["the pack was made with"]);
        assert_command("pack", "other", 2, &["another dataset", "--out"]);

        write_labels(&directory.get_path("original"), 1);
        assert_command(
            CHECK_PACK,
            "original",
            2,
            &["DATASETS.TRAIN.PRIMARY", "is stale", "baton pack"],
        );
        assert_command("pack", "original", 0, &[]);
        fs::remove_dir_all(directory.get_path("original")).unwrap();
        assert_command(CHECK_PACK, "original", 0, &[]);
    }
}

#[test]
fn changed_labels_are_detected_without_their_images() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    directory.assert_command(&format!("pack {}", npz_dataset::TRAIN_ON_FILES), 0, &[]);
    for (center, exit_code, expected) in [(20.0, 0, &[][..]), (21.0, 2, &["is stale"])] {
        npz_dataset::write_files(&directory, |arrays| arrays[0].2[0] = center);
        fs::remove_dir_all(directory.get_path("images")).unwrap();
        directory.assert_command(
            &format!("{CHECK_PACK} {}", npz_dataset::TRAIN_ON_FILES),
            exit_code,
            expected,
        );
    }
}

/// Writes two classes of 10 images, and returns the overrides that select them.
fn write_classes(directory: &TestDirectory, image_side: u32) -> String {
    for index in 0..20 {
        write_image(
            &directory.get_path(&format!("classes/{}/{index}.png", index % 2)),
            image_side,
        );
    }
    format_overrides(
        "classify",
        &json!({"TYPE": "ImageFolder", "IMG_DIR": "classes"}),
    )
}

#[test]
fn pack_is_not_overwritten_with_fewer_samples_or_lower_resolution() {
    let directory = TestDirectory::new();
    let overrides = write_classes(&directory, 200);
    let assert_pack = |extra_overrides: &str, exit_code, expected: &[&str]| {
        directory.assert_command(
            &format!("pack {overrides} {extra_overrides}"),
            exit_code,
            expected,
        );
    };
    assert_pack("", 0, &[]);
    let index_path = directory.get_path("packs/TRAIN-PRIMARY.index");
    let index = fs::read(&index_path).unwrap();

    assert_pack("MODEL.IMAGE_SIZE=16", 2, &["higher resolution"]);
    assert_pack(
        "DATASETS.TRAIN.PRIMARY.NUM_SAMPLES=5",
        2,
        &["20 readable samples", "at most 5"],
    );
    fs::write(directory.get_path("classes/0/0.png"), "").unwrap();
    assert_pack("", 2, &["20 readable samples", "at most 19"]);
    assert_pack("--out one-bad", 0, &["0.png"]);
    fs::write(directory.get_path("classes/0/2.png"), "").unwrap();
    assert_pack("--out two-bad", 2, &["2 of 20", "GENERAL.MAX_BAD_FRACTION"]);
    assert_eq!(
        fs::read_dir(directory.get_path("two-bad")).unwrap().count(),
        0
    );

    assert_eq!(fs::read(&index_path).unwrap(), index);
    directory.assert_command(&format!("{CHECK_PACK} {overrides}"), 0, &[]);
    write_classes(&directory, 200);
    assert_pack("MODEL.IMAGE_SIZE=64", 0, &[]);
}

#[test]
fn packing_keeps_files_that_are_not_packs() {
    let directory = TestDirectory::new();
    let command = format!("pack {}", write_classes(&directory, 32));
    fs::create_dir(directory.get_path("packs")).unwrap();
    let names = [
        "packs/TRAIN-PRIMARY.index",
        "packs/TRAIN-PRIMARY.notes.samples",
    ];
    for name in names {
        fs::write(directory.get_path(name), "notes").unwrap();
    }
    directory.assert_command(&command, 2, &["not a pack", "TRAIN-PRIMARY.index"]);
    assert_eq!(directory.read_text(names[0]), "notes");
    fs::remove_file(directory.get_path(names[0])).unwrap();
    directory.assert_command(&command, 0, &[]);
    assert_eq!(directory.read_text(names[1]), "notes");
}

#[test]
fn arbitrary_class_file_and_dataset_names_round_trip() {
    let directory = TestDirectory::new();
    let class_names: [&[u8]; 7] = [
        b"${HOME}",
        b"null",
        b"1_0",
        b" a: \"b\" #",
        b"x\ny",
        b"\xc3\xa8\xff",
        b"\xc3\xa8\xfe",
    ];
    for name in class_names.map(OsStr::from_bytes) {
        write_image(
            &directory
                .get_path("classes")
                .join(name)
                .join(name)
                .with_extension("png"),
            32,
        );
    }
    let overrides = format_overrides(
        "classify",
        &json!({"TYPE": "ImageFolder", "IMG_DIR": "classes"}),
    )
    .replace("PRIMARY", &"猫".repeat(40));
    let read_report = |command: &str| {
        let output = directory
            .create_baton_command(&format!("{command} {overrides}"))
            .output()
            .unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let expected = read_report("check");
    assert_contains(&expected, &["All 7 samples", "1  ${HOME}", "xfe", "xff"]);
    directory.assert_command(&format!("pack {overrides}"), 0, &[]);
    fs::remove_dir_all(directory.get_path("classes")).unwrap();
    assert_eq!(read_report(CHECK_PACK), expected);
}

#[test]
fn zero_weight_dataset_is_not_opened_and_preserves_the_sample_order() {
    for (task, kind) in [
        ("hmr", "ImageDataset"),
        ("classify", "ImageList"),
        ("detect", "CocoBoxes"),
    ] {
        let directory = TestDirectory::new();
        let format_entries = |mut unused_entry: Value| {
            unused_entry["WEIGHT"] = json!(0);
            let entries = json!({"UNUSED": unused_entry, "PRIMARY": {"TYPE": "Synthetic", "NUM_SAMPLES": 8, "WEIGHT": 1}});
            format!(
                "{} DATASETS.TRAIN={entries}",
                format_overrides(task, &json!({}))
            )
        };
        let missing = format_entries(create_file_entry(kind, "missing"));
        for command in ["check", "pack", CHECK_PACK, "preview --out unused.png"] {
            directory.assert_command(&format!("{command} {missing}"), 0, &[]);
        }
        // The reference has a dataset that is opened but, with its tiny weight, never sampled.
        let opened =
            format_entries(json!({"TYPE": "Synthetic"})).replace("\"WEIGHT\":0", "\"WEIGHT\":1e-9");
        directory.assert_command(&format!("preview --out opened.png {opened}"), 0, &[]);
        let [actual, expected] =
            ["unused.png", "opened.png"].map(|name| fs::read(directory.get_path(name)).unwrap());
        assert!(actual == expected, "{task}");
    }
}
