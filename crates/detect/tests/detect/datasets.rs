//! Pascal VOC and COCO files, including the exports of labeling tools.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use baton_config::Split;
use baton_data::random::Rng;
use image::codecs::jpeg::JpegEncoder;
use image::{ImageEncoder, RgbImage};
use serde_json::{Value, json};

use crate::model::TestModel;
use crate::support::{assert_error_contains, assert_near};

/// A temporary VOC root directory.
pub struct VocDirectory(tempfile::TempDir);

pub fn format_object(name: &str, corners: [impl std::fmt::Display; 4], extra_xml: &str) -> String {
    let [left, top, right, bottom] = corners;
    format!(
        "<object>{extra_xml}<name>{name}</name>\
         <bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
    )
}

impl VocDirectory {
    pub fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        for name in ["JPEGImages", "Annotations"] {
            fs::create_dir(directory.join(name)).unwrap();
        }
        directory
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Adds images of 100 x 50 pixels.
    fn with_images(self, names: &[&str]) -> Self {
        for name in names {
            RgbImage::new(100, 50)
                .save(self.join("JPEGImages").join(name))
                .unwrap();
        }
        self
    }

    pub fn write_xml(&self, name: &str, content: &str) {
        fs::write(
            self.join(&format!("Annotations/{name}.xml")),
            format!("<annotation>\n{content}</annotation>"),
        )
        .unwrap();
    }

    /// Builds a model that trains on this directory. `@` in `overrides` is replaced by its path.
    pub fn open_voc(&self, overrides: &str) -> Result<TestModel> {
        let overrides =
            format!("DATASETS.TRAIN.SYNTH.TYPE=Voc DATASETS.TRAIN.SYNTH.IMG_DIR=@ {overrides}");
        let model = TestModel::new(&overrides.replace('@', self.0.path().to_str().unwrap()))?;
        model.task.data(Split::Train)?;
        Ok(model)
    }

    fn open_coco(&self, file: &Value, overrides: &str) -> Result<TestModel> {
        fs::write(self.join("boxes.json"), format!("\u{feff}{file}")).unwrap();
        let entry = [
            "TYPE=CocoBoxes",
            "IMG_DIR=@/JPEGImages",
            "DATASET_FILE=@/boxes.json",
        ];
        self.open_voc(
            &(entry
                .map(|key| format!("DATASETS.TRAIN.SYNTH.{key} "))
                .concat()
                + overrides),
        )
    }
}

#[track_caller]
fn assert_objects(model: &TestModel, index: usize, expected: &[[f32; 6]]) {
    assert_near(
        model.load_sample(index, None).unwrap().1.as_flattened(),
        expected.as_flattened(),
        1e-6,
    );
}

#[test]
fn voc_boxes_count_pixels_from_one() {
    let directory = VocDirectory::new().with_images(&["a.JPG", "b c.png"]);
    let hand = format_object("hand", [2, 2, 9, 9], "").replace("object>", "part>");
    let objects = [
        format_object("person", [1, 1, 100, 50], &hand),
        format_object(
            " cat\n",
            [11.5, 6.0, 120.0, 20.0],
            "<difficult>1</difficult>",
        ),
        format_object("cat", [7, 7, 7, 7], ""),
    ];
    directory.write_xml(
        "a",
        &format!(
            "<filename>old.jpg</filename><size><width>100</width><height>50</height></size>{}",
            objects.concat()
        ),
    );
    directory.write_xml("b c", "<size><width>0</width><height>0</height></size>");
    fs::write(directory.join("Annotations/._a.xml"), [0; 9]).unwrap();
    let expected = [
        [1.0, 0.0, 0.0, 0.0, 1.0, 1.0],
        [0.0, 1.0, 0.105, 0.1, 1.0, 0.4],
    ];
    for overrides in ["", "DATASETS.TRAIN.SYNTH.IMG_DIR=@/JPEGImages/"] {
        let model = directory.open_voc(overrides).unwrap();
        assert_eq!(model.task.classes(), ["cat", "person"]);
        assert_objects(&model, 0, &expected);
        assert_objects(&model, 1, &[]);
    }
    assert_objects(
        &directory.open_voc("MODEL.CLASSES=[Person]").unwrap(),
        0,
        &[[0.0, 0.0, 0.0, 0.0, 1.0, 1.0]],
    );

    fs::rename(directory.join("Annotations"), directory.join("labels")).unwrap();
    assert_error_contains(directory.open_voc(""), &["set ANNOTATION_DIR"]);
    fs::write(
        directory.join("list.txt"),
        "\u{feff}b c -1\r\n\r\n JPEGImages\\a.JPG \r\n",
    )
    .unwrap();
    let overrides =
        "DATASETS.TRAIN.SYNTH.DATASET_FILE=@/list.txt DATASETS.TRAIN.SYNTH.ANNOTATION_DIR=@/labels";
    assert_objects(&directory.open_voc(overrides).unwrap(), 1, &expected);
    fs::write(directory.join("list.txt"), "a\nz\n").unwrap();
    assert_error_contains(
        directory.open_voc(overrides),
        &["list.txt:2", "no XML file for \"z\""],
    );
}

#[test]
fn invalid_voc_files_report_the_path_and_the_cause() {
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    let cat = format_object("cat", [1, 1, 9, 9], "");
    for (content, overrides, expected_substrings) in [
        (
            cat.clone() + &format_object("cat", ["1,5"; 4], ""),
            "",
            ["a.xml", "line 3: <xmin> is \"1,5\""],
        ),
        (cat.replace("bndbox", "box"), "", ["a.xml", "no <bndbox>"]),
        (cat.replace("cat", ""), "", ["a.xml", "no <name>"]),
        (
            "<!ENTITY a 'b'>".into(),
            "",
            ["a.xml", "declares an <!ENTITY>"],
        ),
        ("<object>".repeat(100_000), "", ["a.xml", "not valid XML"]),
        (
            cat.clone() + &cat.replace("cat", "Cat"),
            "",
            ["\"Cat\" and \"cat\"", "MODEL.CLASSES"],
        ),
        (
            cat.repeat(3),
            "DETECT.MAX_OBJECTS=2",
            ["a.jpg", "DETECT.MAX_OBJECTS is 2"],
        ),
        (
            cat.clone(),
            "MODEL.CLASSES=[dog]",
            ["no object of MODEL.CLASSES", "\"cat\""],
        ),
    ] {
        directory.write_xml("a", &content);
        assert_error_contains(directory.open_voc(overrides), &expected_substrings);
    }
    directory.write_xml(
        "a",
        &format!("<size><width>50</width><height>100</height></size>{cat}"),
    );
    assert_error_contains(
        directory
            .open_voc("")
            .and_then(|model| model.load_sample(0, None)),
        &["100 x 50", "50 x 100"],
    );
    directory.write_xml("b", &cat);
    assert_error_contains(directory.open_voc(""), &["no image named \"b\""]);
}

#[test]
fn a_supercategory_without_annotations_is_not_a_class() {
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    for root_name in ["tableware", "Cup", "cup"] {
        let file = json!({
            "categories": [
                {"id": 0, "name": root_name, "supercategory": "none"},
                {"id": 1, "name": "cup", "supercategory": root_name},
                {"id": 2, "name": "person", "supercategory": "person"},
            ],
            "images": [{"id": 0, "file_name": "a.jpg"}],
            "annotations": [{"image_id": 0, "category_id": 1, "bbox": [10, 5, 20, 10]}],
        });
        let model = directory.open_coco(&file, "").unwrap();
        assert_eq!(model.task.classes(), ["cup", "person"]);
    }
}

#[test]
fn coco_files_keep_crowds_empty_images_and_unused_categories() {
    let directory = VocDirectory::new().with_images(&["a.jpg", "b.jpg"]);
    let file = json!({
        "categories": [{"id": 90, "name": "ant"}, {"id": 1, "name": "cat"}, {"id": 7, "name": "bee"}],
        "images": [{"id": "x", "file_name": "b.jpg"}, {"id": 5, "file_name": "a.jpg", "width": 100, "height": 50}],
        "annotations": [
            {"image_id": 5, "category_id": 1, "bbox": [10, 5, 20.5, 10], "segmentation": [[1, 2]]},
            {"image_id": 5, "category_id": 1, "bbox": [10, 5, 0, 10]},
            {"image_id": 5.0, "category_id": 90, "bbox": [0, 0, 50, 50], "iscrowd": 1.0},
        ],
    });
    let model = directory.open_coco(&file, "").unwrap();
    assert_eq!(model.task.classes(), ["ant", "bee", "cat"]);
    assert_objects(&model, 0, &[]);
    assert_objects(
        &model,
        1,
        &[
            [2.0, 0.0, 0.1, 0.1, 0.305, 0.3],
            [0.0, 2.0, 0.0, 0.0, 0.5, 1.0],
        ],
    );

    for (pointer, value, expected_substrings) in [
        (
            "/annotations/1/bbox",
            json!([1, 2, 3]),
            ["annotations[1]", "`bbox` is"],
        ),
        (
            "/annotations/2/category_id",
            json!(3),
            ["annotations[2]", "no category has the id 3"],
        ),
        (
            "/annotations/0/image_id",
            json!(6),
            ["annotations[0]", "no image has the id 6"],
        ),
        (
            "/images/0/id",
            json!(5),
            ["boxes.json", "two images have the id 5"],
        ),
        (
            "/categories",
            json!(null),
            ["boxes.json", "not a COCO file"],
        ),
    ] {
        let mut file = file.clone();
        *file.pointer_mut(pointer).unwrap() = value;
        assert_error_contains(directory.open_coco(&file, ""), &expected_substrings);
    }
}

#[test]
fn configured_classes_need_no_data_and_validation_adds_no_class() {
    let overrides =
        "DATASETS.TRAIN.SYNTH.TYPE=Voc DATASETS.TRAIN.SYNTH.IMG_DIR=missing MODEL.CLASSES=[b,a]";
    assert_eq!(
        TestModel::new(overrides).unwrap().task.classes(),
        ["b", "a"]
    );
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    directory.write_xml("a", &format_object("cat", [1, 1, 9, 9], ""));
    let overrides = format!(
        "DATASETS.VAL.SYNTH.TYPE=Voc DATASETS.VAL.SYNTH.IMG_DIR={}",
        directory.join("").display()
    );
    assert_error_contains(
        TestModel::new(&overrides).unwrap().task.data(Split::Val),
        &["\"cat\" is not in the training data"],
    );
}

#[test]
fn inputs_have_the_models_color_format() {
    let models = ["rgb", "bgr"].map(|format| {
        // Equal means give the border of a zoomed-out view the same color in both formats.
        TestModel::new(&format!("MODEL.COLOR_FORMAT={format} MODEL.PIXEL_MEAN=100")).unwrap()
    });
    for seed in [None, Some(0), Some(1), Some(2)] {
        let [mut rgb, bgr] = models.each_ref().map(|model| {
            let mut rng = seed.map(|seed| Rng::new(seed, "test", 0, 0));
            model.load_sample(0, rng.as_mut()).unwrap().0
        });
        rgb.pixels_mut().for_each(|pixel| pixel.0.reverse());
        assert!(rgb == bgr, "{seed:?}");
    }
}

#[test]
fn voc_exports_of_labeling_tools_open_from_their_root() {
    for (image_path, xml_path, list_line) in [
        // Roboflow, Label Studio, and CVAT with a nested name.
        ("a_jpg.rf.01.jpg", "a_jpg.rf.01.xml", "a_jpg.rf.01"),
        ("images/a.jpg", "Annotations/a.xml", "a"),
        (
            "JPEGImages/day 1/a.jpg",
            "Annotations/day 1/a.xml",
            "\"day 1/a\"",
        ),
    ] {
        let directory = VocDirectory(tempfile::tempdir().unwrap());
        for path in [image_path, xml_path] {
            fs::create_dir_all(directory.join(path).parent().unwrap()).unwrap();
        }
        RgbImage::new(100, 50)
            .save(directory.join(image_path))
            .unwrap();
        let xml = format!(
            "<annotation>{}</annotation>",
            format_object("cat", [11, 6, 30, 15], "")
        );
        fs::write(directory.join(xml_path), xml).unwrap();
        fs::write(directory.join("list.txt"), list_line).unwrap();
        for overrides in ["", "DATASETS.TRAIN.SYNTH.DATASET_FILE=@/list.txt"] {
            assert_objects(
                &directory.open_voc(overrides).unwrap(),
                0,
                &[[0.0, 0.0, 0.1, 0.1, 0.3, 0.3]],
            );
        }
    }
}

fn create_coco_file(annotations: Value) -> Value {
    json!({
        "categories": [{"id": 1, "name": "cat"}],
        "images": [{"id": 0, "file_name": "a.jpg"}],
        "annotations": annotations,
    })
}

#[test]
fn a_rotated_box_of_cvat_is_enclosed() {
    // 20 x 10 around (20, 15) becomes 10 x 20.
    let expected = [[0.0, 0.0, 0.15, 0.1, 0.25, 0.5]];
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    let attributes =
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>";
    directory.write_xml("a", &format_object("cat", [11, 11, 30, 20], attributes));
    assert_objects(&directory.open_voc("").unwrap(), 0, &expected);
    let file = create_coco_file(
        json!([{"image_id": 0, "category_id": 1, "bbox": [10, 10, 20, 10], "attributes": {"rotation": 90.0}}]),
    );
    assert_objects(&directory.open_coco(&file, "").unwrap(), 0, &expected);
}

#[test]
fn the_keypoint_category_of_label_studio_is_not_a_class() {
    let create_annotation = |category_id: u8| json!({"image_id": 0, "category_id": category_id, "bbox": [10, 5, 20, 10]});
    let mut file = create_coco_file(json!([create_annotation(1), create_annotation(2)]));
    (file["categories"].as_array_mut().unwrap())
        .push(json!({"id": 2, "name": "default", "keypoints": ["nose"]}));
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    let model = directory.open_coco(&file, "").unwrap();
    assert_eq!(model.task.classes(), ["cat"]);
    assert_objects(&model, 0, &[[0.0, 0.0, 0.1, 0.1, 0.3, 0.3]]);
}

#[test]
fn missing_normalized_and_outside_boxes_are_errors() {
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    let unlabeled = create_coco_file(json!([]));
    assert_error_contains(
        directory.open_coco(&unlabeled, ""),
        &["boxes.json", "ALLOW_UNLABELED"],
    );
    let model = directory.open_coco(&unlabeled, "DATASETS.TRAIN.SYNTH.ALLOW_UNLABELED=true");
    assert_objects(&model.unwrap(), 0, &[]);
    for (bbox, expected_message) in [
        ([0.5, 0.5, 0.2, 0.2], "expected pixels"),
        ([150.0, 5.0, 9.0, 9.0], "outside the image"),
    ] {
        let file = create_coco_file(json!([{"image_id": 0, "category_id": 1, "bbox": bbox}]));
        assert_error_contains(
            directory.open_coco(&file, ""),
            &["boxes.json", expected_message],
        );
    }
}

#[test]
fn boxes_without_a_stated_size_are_checked_against_the_oriented_image() {
    // A TIFF header with one entry: Orientation (0x0112) is 6, a clockwise rotation by 90 degrees.
    const EXIF: &[u8] = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let directory = VocDirectory::new();
    let mut encoder =
        JpegEncoder::new(fs::File::create(directory.join("JPEGImages/a.jpg")).unwrap());
    encoder.set_exif_metadata(EXIF.into()).unwrap();
    RgbImage::new(100, 50).write_with_encoder(encoder).unwrap();
    let open_dataset = |bbox: [u8; 4], apply_exif: bool| {
        let file = create_coco_file(json!([{"image_id": 0, "category_id": 1, "bbox": bbox}]));
        directory.open_coco(&file, &format!("DATASETS.EXIF_ORIENTATION={apply_exif}"))
    };
    // The stored image is 100 wide and 50 high.
    let (lower_box, right_box) = ([10, 70, 20, 20], [70, 10, 20, 20]);
    assert_error_contains(open_dataset(lower_box, false), &["outside the image"]);
    assert_error_contains(open_dataset(right_box, true), &["outside the image"]);
    assert_objects(
        &open_dataset(lower_box, true).unwrap(),
        0,
        &[[0.0, 0.0, 0.2, 0.7, 0.6, 0.9]],
    );
    assert_objects(
        &open_dataset(right_box, false).unwrap(),
        0,
        &[[0.0, 0.0, 0.7, 0.2, 0.9, 0.6]],
    );
}

#[test]
fn xml_files_in_the_image_directory_override_other_annotation_directories() {
    let directory = VocDirectory::new().with_images(&["a.jpg"]);
    let xml = format!(
        "<annotation>{}</annotation>",
        format_object("cat", [11, 6, 30, 15], "")
    );
    fs::write(directory.join("JPEGImages/a.xml"), xml).unwrap();
    let assert_reads_image_directory = || {
        let model = directory
            .open_voc("DATASETS.TRAIN.SYNTH.IMG_DIR=@/JPEGImages")
            .unwrap();
        assert_eq!(model.task.classes(), ["cat"]);
        assert_objects(&model, 0, &[[0.0, 0.0, 0.1, 0.1, 0.3, 0.3]]);
    };
    fs::write(directory.join("Annotations/instances.json"), "{}").unwrap();
    assert_reads_image_directory();
    directory.write_xml("a", &format_object("dog", [1, 1, 9, 9], ""));
    assert_reads_image_directory();
    fs::create_dir(directory.join("JPEGImages/annotations")).unwrap();
    fs::write(
        directory.join("JPEGImages/annotations/instances.json"),
        "{}",
    )
    .unwrap();
    assert_reads_image_directory();
}
