use std::fs;

use baton_config::Split;

use crate::{TestDirectory, load_samples, to_single_label_samples};

const TRAIN: &str = "DATASETS: {TRAIN: {T: {TYPE: ImageFolder, IMG_DIR: '@/t'}}}";
const VAL: &str = "DATASETS.VAL.V.TYPE=ImageFolder DATASETS.VAL.V.IMG_DIR=@/v";

#[test]
fn classes_and_files_follow_torchvision_order_and_skip_hidden_entries() {
    #[rustfmt::skip]
    let directory = TestDirectory::with_images(&[
        "t/10/a.JPG", "t/2/a b.WebP", "t/Zebra/z.png", "t/Zebra/a/deep/1.jpeg", "t/ant/B.png", "t/ant/a.png",
        "t/.ipynb_checkpoints/a.png", "t/__MACOSX/ant/a.png", "t/ant/._a.png", "t/ant/.cache/a.png",
        "t/ant/notes.txt", "t/loose.png",
    ]);
    let task = directory.build_task(TRAIN, "").unwrap();
    assert_eq!(task.classes(), ["10", "2", "Zebra", "ant"]);
    assert_eq!(
        load_samples(&*task, Split::Train),
        to_single_label_samples(&[(0, 0), (1, 1), (2, 2), (3, 2), (4, 3), (5, 3)])
    );
}

#[cfg(target_os = "linux")]
#[test]
fn symlinks_are_followed_without_cycles_and_names_need_not_be_utf8() {
    use std::os::unix::{ffi::OsStrExt, fs::symlink};
    let directory = TestDirectory::with_images(&["t/a/in/0.png", "far/1.png", "2.png"]);
    let links = [
        ("far", "t/b"),
        ("t/a", "t/a/in/parent"),
        ("t/a/in", "t/a/in/same"),
        ("t", "t/a/root"),
        ("", "t/a/above"),
        ("missing", "t/a/dangling"),
    ];
    for (target, link) in links {
        symlink(directory.join(target), directory.join(link)).unwrap();
    }
    let non_utf8_path = directory
        .join("far")
        .join(std::ffi::OsStr::from_bytes(b"caf\xe9.png"));
    fs::rename(directory.join("2.png"), non_utf8_path).unwrap();
    let task = directory.build_task(TRAIN, "").unwrap();
    assert_eq!(
        load_samples(&*task, Split::Train),
        to_single_label_samples(&[(0, 0), (1, 1), (2, 1)])
    );
}

#[test]
fn validation_has_the_classes_of_training() {
    let directory =
        TestDirectory::with_images(&["t/a/0.png", "t/b/0.png", "t/c/0.png", "v/c/0.png"]);
    assert_eq!(
        load_samples(&*directory.build_task(TRAIN, VAL).unwrap(), Split::Val),
        to_single_label_samples(&[(3, 2)])
    );
    let configured_task = directory
        .build_task(TRAIN, &format!("{VAL} MODEL.CLASSES=[c,x,b,a]"))
        .unwrap();
    assert_eq!(
        load_samples(&*configured_task, Split::Train),
        to_single_label_samples(&[(0, 3), (1, 2), (2, 0)])
    );
    assert_eq!(
        load_samples(&*configured_task, Split::Val),
        to_single_label_samples(&[(3, 0)])
    );

    fs::rename(directory.join("v/c"), directory.join("v/d")).unwrap();
    directory.assert_rejected(
        TRAIN,
        VAL,
        &["DATASETS.VAL.V", "\"d\"", "none of the model's 3 classes"],
    );
    fs::remove_dir_all(directory.join("t")).unwrap();
    assert_eq!(
        directory
            .build_task(TRAIN, "MODEL.CLASSES=[a,b]")
            .unwrap()
            .classes(),
        ["a", "b"]
    );
}

#[test]
fn class_map_labels_merges_and_excludes_directories() {
    let directory =
        TestDirectory::with_images(&["t/a/0.png", "t/B/0.png", "t/c/0.png", "t/d/0.png"]);
    let add_class_map = |map: &str| TRAIN.replace("TYPE", &format!("CLASS_MAP: {map}, TYPE"));
    let task = directory
        .build_task(&add_class_map("{d: 0, a: 2, B: 2}"), "")
        .unwrap();
    assert_eq!(task.classes(), ["d", "1", "B+a"]);
    assert_eq!(
        load_samples(&*task, Split::Train),
        to_single_label_samples(&[(1, 2), (0, 2), (3, 0)])
    );

    directory.assert_rejected(
        &add_class_map("{a: 0, b: 1}"),
        "",
        &["CLASS_MAP names \"b\""],
    );
    directory.assert_rejected(
        &add_class_map("{a: 0, c: 2}"),
        "MODEL.CLASSES=[x,y]",
        &["has 2 classes"],
    );
    directory.assert_rejected(
        &add_class_map("{a: 1, c: 0}"),
        "MODEL.CLASSES=[a,c]",
        &["the model's class 0"],
    );
    directory.assert_rejected(
        &add_class_map("{a: 0, c: 999999}"),
        "",
        &["the limits are 50000"],
    );
}

#[test]
fn num_samples_selects_from_every_class() {
    let names = Vec::from_iter((0..40).map(|row| format!("t/{}/{row}.png", row / 10)));
    let directory = TestDirectory::with_images(&Vec::from_iter(names.iter().map(String::as_str)));
    let task = directory
        .build_task(TRAIN, "DATASETS.TRAIN.T.NUM_SAMPLES=8")
        .unwrap();
    let classes = Vec::from_iter(
        load_samples(&*task, Split::Train)
            .iter()
            .map(|(_, classes)| classes[0]),
    );
    assert_eq!(classes, [0, 0, 1, 1, 2, 2, 3, 3]);
}

#[test]
fn errors_for_empty_directories_describe_their_contents() {
    let assert_rejected = |names, expected_substrings| {
        TestDirectory::with_images(names).assert_rejected(TRAIN, "", expected_substrings)
    };
    assert_rejected(&[], &["DATASETS.TRAIN.T", "is not a directory"]);
    assert_rejected(
        &["t/0.png", "t/1.png"],
        &["contains 2 files and no directory"],
    );
    assert_rejected(&["t/all/a/0.png"], &["the only class is \"all\""]);
    assert_rejected(
        &["t/a/0.png", "t/b/0.heic"],
        &["t/b\" contains no image", "0.heic", "images end in jpg"],
    );
    let directory = TestDirectory::with_images(&["t/a/0.png", "t/b/0.png", "v/a/.0.png"]);
    directory.assert_rejected(
        TRAIN,
        VAL,
        &["DATASETS.VAL.V", "contain no image and no other file"],
    );
}
