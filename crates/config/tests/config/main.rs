//! The crate's tests, in one binary to keep linking short.

mod camerahmr;
mod defaults;
mod encodings;
mod errors;
mod exif;
mod files;
mod hydra;
mod limits;
mod properties;
mod requests;
mod resume;
mod text;
mod upstream;
mod values;

use baton_config::Config;

fn to_strings(arguments: &[&str]) -> Vec<String> {
    arguments
        .iter()
        .map(|argument| argument.to_string())
        .collect()
}

#[track_caller]
fn load_yaml(yaml: &str, overrides: &[&str]) -> Config {
    Config::from_yaml(yaml, &to_strings(overrides)).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_error(result: Result<Config, baton_config::Error>, expected_substrings: &[&str]) {
    let Err(error) = result else {
        panic!("accepted, but expected an error with {expected_substrings:?}")
    };
    for substring in expected_substrings {
        assert!(
            error.to_string().contains(substring),
            "`{substring}` is not in: {error}"
        );
    }
}

#[test]
fn reference_page_is_current() {
    const START_MARKER: &str = "<!-- Start of the generated tables. -->\n";
    const END_MARKER: &str = "\n<!-- End of the generated tables. -->";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/config.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prefix, _) = page
        .split_once(START_MARKER)
        .expect("the page has its start marker");
    let (_, suffix) = page
        .split_once(END_MARKER)
        .expect("the page has its end marker");
    let tables = baton_config::format_reference();
    let current = format!("{prefix}{START_MARKER}{tables}{END_MARKER}{suffix}");
    if std::env::var_os("BATON_UPDATE_DOCS").is_some() {
        std::fs::write(path, current).unwrap();
    } else {
        assert!(
            page == current,
            "docs/config.md is stale: run `BATON_UPDATE_DOCS=1 cargo test --workspace --test config`"
        );
    }
}
