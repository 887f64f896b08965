use std::fs;

use baton_config::Split;

use crate::{TestDirectory, load_samples};

const TRAIN: &str =
    "DATASETS: {TRAIN: {T: {TYPE: ImageList, DATASET_FILE: '@/list.txt', IMG_DIR: '@'}}}";
const MULTI_LABEL: &str = "CLASSIFY.MULTI_LABEL=true";
const NAMES: [&str; 4] = ["a.jpg", "my cat/b 2.png", "é, 1.png", "scan 7"];

fn create_list_directory(text: impl AsRef<[u8]>) -> TestDirectory {
    let directory = TestDirectory::with_images(&NAMES);
    fs::write(directory.join("list.txt"), text).unwrap();
    directory
}

#[test]
fn list_parsing_ignores_formatting_variations() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for _ in 0..60 {
        let (mut text, mut expected) = (String::from(["", "\u{feff}"][rng.usize(..2)]), Vec::new());
        let line_ending = ["\n", "\r\n", "\r", " \n\n", "\t\r\n \r\n"][rng.usize(..5)];
        for _ in 0..6 {
            let row = rng.usize(..NAMES.len());
            let mut classes = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..12)));
            let mut choose = |choices: &[&'static str]| choices[rng.usize(..choices.len())];
            let (quote, name) = (
                choose(&["", "", "\""]),
                NAMES[row].replace('/', choose(&["/", "\\"])),
            );
            let labels = Vec::from_iter(classes.iter().map(usize::to_string))
                .join(choose(&[",", ", ", " , "]));
            let (indent, slash, separator) = (
                choose(&["", " "]),
                choose(&["", "./", "/"]),
                choose(&[" ", "\t", "  "]),
            );
            text += &format!(
                "{indent}{quote}{slash}{name}{quote}{separator}{labels}{}{line_ending}",
                choose(&["", ","])
            );
            classes.sort_unstable();
            classes.dedup();
            expected.push((row as u8, classes));
        }
        let directory = create_list_directory(text.trim_end());
        let task = directory.build_task(TRAIN, MULTI_LABEL).unwrap();
        assert_eq!(load_samples(&*task, Split::Train), expected, "{text}");
        let max_label = expected
            .iter()
            .flat_map(|(_, classes)| classes)
            .max()
            .unwrap();
        assert_eq!(
            task.classes(),
            Vec::from_iter((0..=*max_label).map(|class| class.to_string()))
        );
    }
}

#[test]
fn spreadsheet_exports_are_parsed() {
    let rows = "a.jpg|1||\r\n||\r\nmy cat/b 2.png|2.0\r\n\"é, 1.png\"|0\r\n\"scan 7\"|\"1, 3\"\r\n";
    for separator in ["\t", ",", ";"] {
        let directory = create_list_directory(rows.replace('|', separator));
        assert_eq!(
            load_samples(
                &*directory.build_task(TRAIN, MULTI_LABEL).unwrap(),
                Split::Train
            ),
            [(0, vec![1]), (1, vec![2]), (2, vec![0]), (3, vec![1, 3])]
        );
    }
}

#[test]
fn invalid_lines_report_the_line_number_and_the_cause() {
    for (line, overrides, cause) in [
        ("a.jpg", "", "has no label"),
        ("a.jpg,0,1,0", MULTI_LABEL, "has no label"),
        ("file,label", "", "has no label"),
        ("a.jpg;cat", "", "`cat` is not a non-negative integer"),
        ("a.jpg 1.000", "", "`1.000` is not a non-negative integer"),
        ("a.jpg 1.0 0.0", MULTI_LABEL, "separated by spaces"),
        ("a.jpg cat", "", "`cat` is not a non-negative integer"),
        ("a.jpg -1", "", "`-1` is not a non-negative integer"),
        ("a.jpg 3.7", "", "`3.7` is not a non-negative integer"),
        (
            "a.jpg 1,,2",
            MULTI_LABEL,
            "`` is not a non-negative integer",
        ),
        ("a.jpg 3 7", MULTI_LABEL, "separated by spaces"),
        ("a.jpg 20240101", "", "the limit of 50000 classes"),
        ("a.jpg 3,7", "", "CLASSIFY.MULTI_LABEL: true"),
        (
            "a.jpg 2",
            "MODEL.CLASSES=[x,y]",
            "the label 2 is out of range",
        ),
    ] {
        let directory = create_list_directory(format!("a.jpg 1\r\n\r\n{line}\r\na.jpg 0\r\n"));
        directory.assert_rejected(
            TRAIN,
            overrides,
            &["DATASETS.TRAIN.T", "list.txt:3: ", cause],
        );
    }
    create_list_directory("\n \n").assert_rejected(TRAIN, "", &["lists no image"]);
    create_list_directory("x/a.jpg 1").assert_rejected(TRAIN, "", &["list.txt:1: ", "x/a.jpg"]);
}

#[test]
fn random_text_yields_samples_or_an_error() {
    let (directory, rng) = (create_list_directory(""), &mut fastrand::Rng::with_seed(1));
    let tokens = [
        "a.jpg",
        " ",
        " ",
        ",",
        "1",
        ";",
        "é",
        "\u{a0}",
        "\u{3000}",
        "\"",
        "\\",
        "\n",
        "99999999999",
    ];
    let mut opened_count = 0;
    for _ in 0..400 {
        let line: String = (0..rng.usize(..6))
            .map(|_| tokens[rng.usize(..tokens.len())])
            .collect();
        fs::write(directory.join("list.txt"), format!("a.jpg 1\n{line}1")).unwrap();
        if let Ok(task) = directory.build_task(TRAIN, MULTI_LABEL) {
            opened_count += crate::open_dataset(&*task, Split::Train).parts()[0]
                .len
                .min(1);
        }
    }
    assert!((20..380).contains(&opened_count), "{opened_count}");
}
