//! Encodings, line endings and paste artifacts in configs and registries.

use std::fs;

use crate::assert_error;
use crate::files::{create_directory, load_from_directory};

const FILES: [(&str, &str); 4] = [
    (
        "run.yaml",
        "BASE: base.toml\ndefaults:\n  - rates: low\nDATASETS:\n  VAL:\n    CAFÉ:\n",
    ),
    ("base.toml", "# Café\n[GENERAL]\nRUN_NAME = '猫'\n"),
    ("rates/low.yaml", "# Slow\n# @package TRAIN\nLR: 0.5\n"),
    (
        "datasets.yaml",
        "CAFÉ:\n  TYPE: ImageFolder\n  IMG_DIR: été\n",
    ),
];

#[test]
fn encodings_and_line_endings_do_not_change_the_config() {
    let directory = create_directory(&FILES);
    let expected = load_from_directory(&directory, "run.yaml", &[]).unwrap();
    assert_eq!(
        (expected.train.lr, expected.general.run_name.as_str()),
        (0.5, "猫")
    );
    assert_eq!(expected.datasets.val[0].img_dir, Some("été".into()));

    let encodings: [fn(String) -> Vec<u8>; 3] = [
        String::into_bytes,
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        for line_ending in ["\n", "\r\n", "\r"] {
            for (name, text) in FILES {
                let saved = encode(format!("\u{feff}{}", text.replace('\n', line_ending)));
                fs::write(directory.path().join(name), saved).unwrap();
            }
            assert_eq!(
                load_from_directory(&directory, "run.yaml", &[]).unwrap(),
                expected
            );
        }
    }
}

#[test]
fn invalid_text_is_reported_with_its_line() {
    let directory = create_directory(&[("valid.yaml", "A: 'a:\u{a0}b'  # c:\u{a0}d")]);
    assert!(load_from_directory(&directory, "valid.yaml", &[]).is_ok());
    for (name, bytes, cause) in [
        (
            "latin.yaml",
            &b"A: 1\r\nB: caf\xe9"[..],
            "save the file as UTF-8",
        ),
        (
            "indent.yaml",
            "TRAIN:\n\u{a0} LR: 1".as_bytes(),
            "no-break space",
        ),
        (
            "colon.yaml",
            "TRAIN:\n  LR:\u{a0}1\n  EMA: 0".as_bytes(),
            "no-break space",
        ),
        (
            "equals.toml",
            "[TRAIN]\nLR =\u{a0}1".as_bytes(),
            "no-break space",
        ),
        ("fence.toml", b"A = 1\n```", "Markdown"),
        ("tab.yaml", b"TRAIN:\n\tLR: 1", "tab"),
    ] {
        fs::write(directory.path().join(name), bytes).unwrap();
        assert_error(
            load_from_directory(&directory, name, &[]),
            &[&format!("{name}:2: "), cause],
        );
    }
}
