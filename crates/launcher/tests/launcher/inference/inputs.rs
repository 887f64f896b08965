//! Which files `predict` reads, and that file and class names round-trip.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use super::*;

#[test]
fn every_training_extension_is_read_and_other_files_are_counted() {
    let directory = train_project("classify");
    let extensions = baton_data::walk::IMAGE_EXTENSIONS;
    for extension in extensions {
        write_image(
            &directory,
            format!("images/x.{}", extension.to_uppercase()),
            0,
        );
    }
    for name in ["images/labels.json", "images/README"] {
        fs::write(directory.get_path(name), "").unwrap();
    }
    directory.assert_command("predict images", 0, &["skipped 2 file(s)"]);
    assert_eq!(directory.read_predictions().len(), extensions.len());

    for name in ["images/phone.HEIC", "images/web.avif"] {
        fs::write(directory.get_path(name), "unsupported").unwrap();
    }
    directory.assert_command(
        "predict images",
        1,
        &["skipped 4 file(s)", "2 image(s)", "phone.HEIC"],
    );
}

#[test]
fn arbitrary_file_names_round_trip_through_boxes_and_predictions() {
    let directory = train_project("hmr");
    let long_name = format!("{}.png", "é".repeat(125));
    // Each name, and its spelling by Python's `json.dumps(os.fsdecode(name), ensure_ascii=False)`.
    let names: [(&[u8], &str); 6] = [
        (b"a \"b\",\n.png", r#"a \"b\",\n.png"#),
        (b"back\\slash.png", r"back\\slash.png"),
        (b"caf\xe8.png", r"caf\udce8.png"),
        (b"caf\xe9.png", r"caf\udce9.png"),
        (long_name.as_bytes(), &long_name),
        ("猫=1.png".as_bytes(), "猫=1.png"),
    ];
    let mut entries = Vec::new();
    for (index, (name, json_name)) in names.iter().enumerate() {
        write_image(
            &directory,
            OsStr::from_bytes(&[b"images/", *name].concat()),
            0,
        );
        entries.push(format!(r#""{json_name}": [[{index}, 2, 30, 40]]"#));
    }
    fs::write(
        directory.get_path("boxes.json"),
        format!("{{{}}}", entries.join(",")),
    )
    .unwrap();
    directory.assert_command("predict images --boxes boxes.json", 0, &[]);

    let text = directory.read_text("predictions/predictions.jsonl");
    assert_eq!(text.lines().count(), names.len());
    for (index, (line, (_, json_name))) in text.lines().zip(names).enumerate() {
        let prefix = format!(r#"{{"image":"images/{json_name}","#);
        let fields = format!("{{{}", line.strip_prefix(&prefix).expect(line));
        let fields: Value = serde_json::from_str(&fields).unwrap();
        assert_eq!(fields["people"][0]["box"][0], index as f64);
        let mesh_name = fields["files"][0].as_str().unwrap();
        assert!(directory.get_path("predictions").join(mesh_name).is_file());
    }
}

#[test]
fn ambiguous_boxes_entry_is_an_error() {
    let directory = train_project("hmr");
    write_image(&directory, "other/a.png", 1);
    fs::write(
        directory.get_path("boxes.json"),
        r#"{"a.png": [[2, 2, 20, 30]]}"#,
    )
    .unwrap();
    directory.assert_command(
        "predict a.png other --boxes boxes.json",
        2,
        &["matches both"],
    );
}

#[test]
fn arbitrary_class_names_round_trip_through_predict_and_export() {
    let directory = create_project("classify", "");
    let classes = ["${x}", "1e3", "None", "a \"b\": [c], #d\\", "猫"];
    for class in classes {
        write_image(&directory, format!("classes/{class}/a.png"), 0);
    }
    let dataset = r#"{"FILES":{"TYPE":"ImageFolder","IMG_DIR":"classes"}}"#;
    directory.assert_command(
        &format!("DATASETS.TRAIN={dataset} DATASETS.VAL={dataset}"),
        0,
        &[],
    );
    directory.assert_command_line(&format!("predict -c {CHECKPOINT} a.png"), 0, &[]);
    let prediction = directory.read_predictions().remove(0);
    let entries = prediction["top"].as_array().unwrap();
    assert_eq!(entries.len(), classes.len());
    for entry in entries {
        assert_eq!(
            entry["label"],
            classes[entry["class"].as_u64().unwrap() as usize]
        );
    }
    directory.assert_command_line(&format!("export -c {CHECKPOINT}"), 0, &[]);
    let model = fs::read(directory.get_path("tiny.onnx")).unwrap();
    assert!(String::from_utf8_lossy(&model).contains(&json!(classes).to_string()));
}
