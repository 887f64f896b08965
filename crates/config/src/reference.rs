//! The tables of `docs/config.md`, generated from the keys' declarations.

use crate::keys::ROOT_KEYS;
use crate::node::join_key;
use crate::schema::{KeyShape, KeySpec, ResumePolicy};

/// Every key with its default, valid values, resume policy and meaning, as Markdown tables.
pub fn format_reference() -> String {
    let mut writer = ReferenceWriter::default();
    writer.write_section("", "The top level of a file.", &ROOT_KEYS);
    writer.markdown
}

#[derive(Default)]
struct ReferenceWriter {
    markdown: String,
    /// The path and the table of each section that was written.
    tables: Vec<(String, String)>,
}

impl ReferenceWriter {
    fn write_section(&mut self, path: &str, doc: &str, keys: &[KeySpec]) {
        self.markdown += &match path {
            "" => format!("\n### Root\n\n{doc}\n\n"),
            _ => format!("\n### `{path}`\n\n{doc}\n\n"),
        };
        let table = format_table(keys);
        if let Some((first_path, _)) = self.tables.iter().find(|(_, other)| *other == table) {
            self.markdown += &format!("It has the keys and subsections of `{first_path}`.\n");
            return;
        }
        self.markdown += &table;
        self.tables.push((path.into(), table));
        if let Some(key) = keys
            .iter()
            .find(|key| matches!(key.shape, KeyShape::Named(_)))
        {
            let doc =
                "One dataset. Entries of `VAL` have the same keys, and may all change on a resume.";
            self.write_section(&format!("{path}.{}.<name>", key.name), doc, key.children());
        }
        for key in keys {
            if let KeyShape::Section(keys) = &key.shape {
                self.write_section(&join_key(path, &key.name), key.doc, keys);
            }
        }
    }
}

/// One row for each of `keys` that is not a section.
fn format_table(keys: &[KeySpec]) -> String {
    let mut table =
        String::from("| Key | Default | Valid | On resume | Meaning |\n|---|---|---|---|---|\n");
    for key in keys
        .iter()
        .filter(|key| !matches!(key.shape, KeyShape::Section(_)))
    {
        let default = match key.default {
            None => "".into(),
            Some("null") => "unset".into(),
            Some(text) => format!("`{text}`"),
        };
        let resume = match key.resume {
            ResumePolicy::Free => "",
            ResumePolicy::Fixed | ResumePolicy::Flag => "fixed",
            ResumePolicy::SameContent => "same content",
            ResumePolicy::OnOff => "stays on or off",
            ResumePolicy::GlobalBatch => "global batch",
        };
        let (name, doc, valid_values) = (&key.name, key.doc, key.describe_valid_values());
        table += &format!("| `{name}` | {default} | {valid_values} | {resume} | {doc} |\n");
    }
    table
}
