//! Generates the table of presets that the binary embeds. `presets` is a symlink to `configs/`, so
//! that the packaged crate contains the files too.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=presets");
    let mut rows = Vec::new();
    for file in fs::read_dir("presets")? {
        let name = file?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".yaml") && !name.starts_with('.') {
            rows.push(format!(
                r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/presets/", {name:?})))"#
            ));
        }
    }
    rows.sort();
    let output_directory = env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR");
    fs::write(
        Path::new(&output_directory).join("presets.rs"),
        format!("&[{}]", rows.join(",")),
    )
}
