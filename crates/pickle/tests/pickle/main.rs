//! The crate's tests, in one binary. `../fixtures` has files that the real libraries wrote.

mod formats;
mod malformed;

fn read_fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!(
        "{}/tests/fixtures/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

#[track_caller]
fn assert_fails<T>(result: anyhow::Result<T>, expected_substring: &str) {
    let message = format!("{:#}", result.err().expect("an error"));
    assert!(
        message.contains(expected_substring),
        "`{expected_substring}` is not in: {message}"
    );
}
