//! The order of a directory's frames, and `predictions.npz`.

use std::fs;

use baton_data::npz::Npz;

use super::*;

#[test]
fn a_failed_frame_keeps_its_index_and_an_earlier_table_is_kept() {
    let directory = train_project("hmr");
    let names = ["f2.png", "f03.png", "f10.png", "9/f1.png", "10/f1.png"];
    for name in names {
        write_image(&directory, format!("frames/{name}"), 0);
    }
    fs::write(directory.get_path("frames/f03.png"), "truncated").unwrap();
    directory.assert_command("predict frames --no-pictures", 1, &["1 of 5"]);
    for (line, name) in directory.read_predictions().iter().zip(names) {
        assert_eq!(line["image"], format!("frames/{name}"));
    }
    let table_path = directory.get_path("predictions/predictions.npz");
    let table = Npz::open(&table_path).unwrap();
    let read_values = |name| table.read_floats(name, &[None]).unwrap().values;
    assert_eq!(read_values("frame_index"), [0.0, 2.0, 3.0, 4.0]);
    assert_eq!(read_values("frame_failed"), [0.0, 1.0, 0.0, 0.0, 0.0]);

    let earlier_bytes = fs::read(&table_path).unwrap();
    run_predict(&directory, "a.png");
    let kept_path = directory.get_path("predictions/predictions.1.npz");
    assert!(fs::read(kept_path).unwrap() == earlier_bytes);

    let earlier_bytes = fs::read(&table_path).unwrap();
    fs::remove_file(directory.get_path("predictions/predictions.jsonl")).unwrap();
    run_predict(&directory, "frames/f2.png");
    let kept_path = directory.get_path("predictions/predictions.2.npz");
    assert!(fs::read(kept_path).unwrap() == earlier_bytes);

    fs::write(&table_path, "user data").unwrap();
    directory.assert_command("predict a.png", 1, &["predictions.npz", "was modified"]);
    assert_eq!(fs::read(&table_path).unwrap(), b"user data");
}

#[test]
fn only_hmr_has_a_table_and_an_exported_mesh() {
    let directory = train_project("classify");
    run_predict(&directory, "a.png");
    assert!(!directory.get_path("predictions/predictions.npz").exists());
    directory.assert_command("export --mesh", 2, &["--mesh is for the hmr task"]);
}
