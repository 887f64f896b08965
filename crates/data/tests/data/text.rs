use baton_data::text;

use crate::support::assert_fails;

fn read(bytes: &[u8]) -> anyhow::Result<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    text::read(file.path())
}

#[test]
fn all_encodings_and_line_endings_give_the_same_text() {
    for end in ["\n", "\r\n", "\r"] {
        let saved = format!("\u{feff}é 1{end}猫 2{end}");
        let encode_utf16 =
            |order: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(order).collect::<Vec<_>>();
        for bytes in [
            saved.as_bytes(),
            &saved.as_bytes()[3..],
            &encode_utf16(u16::to_le_bytes),
            &encode_utf16(u16::to_be_bytes),
        ] {
            assert_eq!(read(bytes).unwrap(), "é 1\n猫 2\n");
        }
    }
}

#[test]
fn other_encodings_are_rejected_with_their_line() {
    assert_fails(read(b"a\r\ncaf\xe9\r\n"), &["line 2", "UTF-8"]);
    assert_fails(read(b"a\0b\0"), &["line 1", "UTF-16"]);
}

#[test]
fn a_file_over_the_limit_is_rejected_before_it_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(text::MAX_BYTES + 1).unwrap();
    assert_fails(text::read(file.path()), &["cannot read", "limit of 4 GiB"]);
}
