//! A command overwrites only its own earlier outputs.

use std::fs;

use super::*;

#[test]
fn out_never_overwrites_a_checkpoint_log_input_or_user_file() {
    for task in TASKS {
        let directory = train_project(task);
        fs::create_dir(directory.get_path("predictions")).unwrap();
        for name in ["tiny.onnx", "preview.png", "predictions/predictions.jsonl"] {
            fs::write(directory.get_path(name), "user data").unwrap();
        }
        std::os::unix::fs::symlink("a.png", directory.get_path("link.png")).unwrap();
        let weights = format!("{CHECKPOINT}/model.safetensors");
        for (arguments, protected_file) in [
            ("export", "tiny.onnx"),
            ("preview", "preview.png"),
            ("predict a.png", "predictions/predictions.jsonl"),
            ("export --out FILE", &weights),
            ("export --out FILE", "tensorboard/tiny/metrics.jsonl"),
            ("export --out FILE", "tiny.yaml"),
            ("preview --out FILE", "a.png"),
            ("preview --out FILE", "link.png"),
            ("predict a.png --out FILE", "a.png"),
        ] {
            let original = fs::read(directory.get_path(protected_file)).unwrap();
            directory.assert_command(
                &arguments.replace("FILE", protected_file),
                2,
                &[protected_file],
            );
            assert!(fs::read(directory.get_path(protected_file)).unwrap() == original);
        }
    }
}

#[test]
fn command_overwrites_only_its_unmodified_output() {
    let directory = train_project("classify");
    for (arguments, name) in [
        ("export", "tiny.onnx"),
        ("preview", "preview.png"),
        ("predict a.png", "predictions/predictions.jsonl"),
    ] {
        directory.assert_command(arguments, 0, &[]);
        directory.assert_command(arguments, 0, &[]);
        let mut bytes = fs::read(directory.get_path(name)).unwrap();
        bytes[0] ^= 1;
        fs::write(directory.get_path(name), &bytes).unwrap();
        directory.assert_command(arguments, 2, &[name, "was modified"]);
        assert!(fs::read(directory.get_path(name)).unwrap() == bytes);
        fs::remove_file(directory.get_path(name)).unwrap();
        directory.assert_command(arguments, 0, &[]);
    }
    directory.assert_command("export --out preview.png", 2, &["not a recorded output"]);
}

#[test]
fn per_image_files_replace_neither_an_input_nor_a_user_file() {
    for task in TASKS {
        let directory = train_project(task);
        for (seed, name) in (0..).zip(["images/a.png", "images/a-overlay.jpg"]) {
            write_image(&directory, name, seed);
        }
        let original = fs::read(directory.get_path("images/a-overlay.jpg")).unwrap();
        directory.assert_command(
            "predict images --out images",
            1,
            &["1 of 2", "cannot replace"],
        );
        assert!(fs::read(directory.get_path("images/a-overlay.jpg")).unwrap() == original);

        run_predict(&directory, "a.png");
        directory.assert_command(
            "predict a.png predictions/a-overlay.jpg",
            1,
            &["is an input"],
        );
    }
}

#[test]
fn detect_save_file_does_not_replace_a_user_file() {
    let directory = train_project("detect");
    fs::write(directory.get_path("frame-000000.png"), "user data").unwrap();
    let arguments = "predict a.png DETECT.VISUALIZE=true DETECT.SAVE_FILE=frame.png";
    directory.assert_command(arguments, 1, &["cannot replace", "frame-000000.png"]);
    assert_eq!(directory.read_text("frame-000000.png"), "user data");
}

#[test]
fn inputs_with_one_stem_have_distinct_outputs_across_invocations() {
    let directory = train_project("hmr");
    for (seed, name) in (0..).zip(["one/x.png", "one/X.jpg", "two/x.png"]) {
        write_image(&directory, name, seed);
    }
    let list_meshes = |input_path: &str| -> Vec<String> {
        run_predict(&directory, input_path);
        let get_mesh = |line: &Value| line["files"][0].as_str().unwrap().into();
        directory.read_predictions().iter().map(get_mesh).collect()
    };
    assert_eq!(list_meshes("one"), ["X-0.obj", "x~1-0.obj"]);
    assert_eq!(list_meshes("two"), ["x~2-0.obj"]);
    assert_eq!(list_meshes("one"), ["X-0.obj", "x~1-0.obj"]);
}

#[test]
fn failed_command_leaves_earlier_outputs_intact() {
    for task in TASKS {
        let directory = train_project(task);
        write_image(&directory, "b.png", 1);
        // Every command uses one weights path, since a command rejects the outputs of another.
        let weights_name = "weights.safetensors";
        let write_valid_weights = || {
            let weights = directory.get_run("tiny").read_weights(1);
            fs::write(directory.get_path(weights_name), weights).unwrap();
        };
        let assert_command = |command: &str, exit_code, expected: &[&str]| {
            directory.assert_command(
                &format!("{command} --weights {weights_name}"),
                exit_code,
                expected,
            );
        };
        write_valid_weights();
        assert_command("predict a.png b.png", 0, &[]);
        assert_command("export", 0, &[]);
        let read_outputs = || {
            [
                "predictions/predictions.jsonl",
                "predictions/a-overlay.jpg",
                "tiny.onnx",
            ]
            .map(|name| fs::read(directory.get_path(name)).unwrap())
        };
        let original = read_outputs();

        // Finite weights whose outputs overflow, and non-finite weights.
        for (command, exit_code) in [("predict a.png", 1), ("export", 2)] {
            write_filled_weights(&directory, weights_name, "backbone.", 1e30);
            assert_command(command, exit_code, &["NaN or infinite"]);
            write_filled_weights(&directory, weights_name, "backbone.", f32::NAN);
            assert_command(command, 2, &["NaN or infinity"]);
        }
        write_valid_weights();
        write_image(&directory, "a.png", 2);
        fs::write(directory.get_path("b.png"), "truncated").unwrap();
        assert_command("predict a.png b.png", 1, &["1 of 2", "nothing was written"]);
        assert!(read_outputs() == original, "{task}");
    }
}
