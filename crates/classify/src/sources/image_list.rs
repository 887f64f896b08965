//! `ImageList`: MNN's text file, with a name and its labels on each line.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use baton_config::{DatasetEntry, Size};
use baton_data::walk::has_image_extension;
use baton_data::{Digester, Image, Source, text};

use super::classes::MAX_CLASS_COUNT;
use super::{Label, get_image_directory};

const FORMAT_HINT: &str =
    "expected a name, a space and class numbers joined by commas, as in `cat/1.jpg 3,7`";

/// A sample's byte offset and line number in the file, which has at most 4 GiB.
#[derive(Clone, Copy)]
struct LineLocation {
    start: u32,
    line: u32,
}

/// Keeps the file's text, and parses a line again when it is needed.
pub struct ImageList {
    file: PathBuf,
    directory: PathBuf,
    text: String,
    locations: Vec<LineLocation>,
    /// The maximum label, and the number of the first line that has it.
    max_label: (u32, u32),
    /// The number of the first line with several labels.
    first_multi_label_line: Option<u32>,
}

/// Whether `character` separates the cells of a spreadsheet row.
fn is_separator(character: char) -> bool {
    character.is_whitespace() || matches!(character, ',' | ';')
}

/// Removes the indent and any trailing empty cells.
fn trim_line(line: &str) -> &str {
    line.trim_start().trim_end_matches(is_separator)
}

fn strip_quotes(name: &str) -> &str {
    let unquoted = name
        .strip_prefix('"')
        .and_then(|name| name.strip_suffix('"'));
    unquoted.unwrap_or(name)
}

/// Splits a spreadsheet's row, whose last cell is in quotes or follows an image's name and a comma
/// or semicolon. A row of more than two cells may be a multi-hot vector, and is rejected.
fn split_cells(line: &str) -> Option<(&str, &str)> {
    if let Some(prefix) = line.strip_suffix('"') {
        let (name, labels) = prefix.rsplit_once('"')?;
        return name
            .ends_with(is_separator)
            .then(|| (trim_line(name), labels));
    }
    let (name, label) = line.rsplit_once(is_separator)?;
    let is_row = line[name.len()..].starts_with([',', ';'])
        && has_image_extension(strip_quotes(name).as_ref());
    is_row.then_some((name, label))
}

/// Splits a trimmed line at its last run of whitespace that is not adjacent to a comma of the labels.
fn split_at_whitespace(line: &str) -> Option<(&str, &str)> {
    let is_labels = |token: &str| {
        token
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b',')
    };
    let (mut name, mut labels) = line.rsplit_once(char::is_whitespace)?;
    name = name.trim_end();
    while (name.ends_with(',') || labels.starts_with(','))
        && let Some((prefix, token)) = name.rsplit_once(char::is_whitespace)
        && is_labels(token)
    {
        (name, labels) = (prefix.trim_end(), &line[name.len() - token.len()..]);
    }
    Some((name.trim_end_matches(',').trim_end(), labels))
}

/// Returns the name on a trimmed line, and puts its classes into `label`.
fn parse_line<'a>(line: &'a str, label: &mut Label) -> Result<&'a str> {
    let (name, labels) = (split_cells(line).or_else(|| split_at_whitespace(line)))
        .with_context(|| format!("`{line:.80}` has no label; {FORMAT_HINT}"))?;
    label.clear();
    for token in trim_line(labels).split(',').map(str::trim) {
        // pandas writes `3.0` in a column that had a missing value.
        match token.strip_suffix(".0").unwrap_or(token).parse() {
            Ok(class) if (class as usize) < MAX_CLASS_COUNT => label.push(class),
            Ok(class) => bail!("the label {class} exceeds the limit of {MAX_CLASS_COUNT} classes"),
            Err(_) => bail!("the label `{token:.80}` is not a non-negative integer; {FORMAT_HINT}"),
        }
    }
    label.sort_unstable();
    label.dedup();
    let before_numbers =
        name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.' || is_separator(c));
    ensure!(
        !name[before_numbers.len()..].starts_with(char::is_whitespace)
            || !has_image_extension(before_numbers.as_ref()),
        "the labels are separated by spaces; {FORMAT_HINT}"
    );
    Ok(strip_quotes(name))
}

impl ImageList {
    pub fn read(entry: &DatasetEntry) -> Result<Self> {
        let file = entry
            .dataset_file
            .clone()
            .context("DATASET_FILE is not set")?;
        let (directory, text) = (get_image_directory(entry)?.into(), text::read(&file)?);
        ensure!(
            u32::try_from(text.len()).is_ok(),
            "{file:?} exceeds the limit of 4 GiB"
        );
        let (mut locations, mut max_label, mut first_multi_label_line) = (Vec::new(), (0, 0), None);
        let (mut start, mut label) = (0, Label::new());
        for (raw_line, line) in text.split_inclusive('\n').zip(1..) {
            let trimmed = trim_line(raw_line);
            if !trimmed.is_empty() {
                parse_line(trimmed, &mut label)
                    .with_context(|| format!("{}:{line}", file.display()))?;
                if let Some(&last) = label.last().filter(|&&last| last > max_label.0) {
                    max_label = (last, line);
                }
                first_multi_label_line =
                    first_multi_label_line.or((label.len() > 1).then_some(line));
                locations.push(LineLocation { start, line });
            }
            start += raw_line.len() as u32;
        }
        ensure!(
            !locations.is_empty(),
            "{file:?} lists no image; {FORMAT_HINT}"
        );
        Ok(Self {
            file,
            directory,
            text,
            locations,
            max_label,
            first_multi_label_line,
        })
    }

    /// The number of classes that the labels require.
    pub fn class_count(&self) -> usize {
        self.max_label.0 as usize + 1
    }

    /// Fails if the labels are incompatible with the model.
    pub fn check_labels(&self, class_count: usize, multi_label: bool) -> Result<()> {
        let (file, (max_label, line)) = (self.file.display(), self.max_label);
        ensure!(
            self.class_count() <= class_count,
            "{file}:{line}: the label {max_label} is out of range, as the model's classes are 0 to {}; \
             MODEL.CLASSES can name more than the training data has",
            class_count - 1
        );
        if let Some(line) = self.first_multi_label_line.filter(|_| !multi_label) {
            bail!("{file}:{line}: the image has several labels; set CLASSIFY.MULTI_LABEL: true");
        }
        Ok(())
    }

    fn parse_sample(&self, index: usize) -> (PathBuf, Label) {
        let (rest, mut label) = (
            &self.text[self.locations[index].start as usize..],
            Label::new(),
        );
        let line = rest.split_once('\n').map_or(rest, |(line, _)| line);
        let name = parse_line(trim_line(line), &mut label).expect("`read` has parsed this line");
        let path = self.directory.join(name.replace('\\', "/"));
        // MNN appends the name to the directory, so names in its lists may start with a slash.
        match path.strip_prefix("/") {
            Ok(relative) if name.starts_with(['/', '\\']) && !path.exists() => {
                (self.directory.join(relative), label)
            }
            _ => (path, label),
        }
    }
}

impl Source<Label> for ImageList {
    fn len(&self) -> usize {
        self.locations.len()
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, Label)> {
        let (path, label) = self.parse_sample(index);
        Ok((Image::open(&path)?, label))
    }

    fn describe(&self, index: usize) -> String {
        let (file, line) = (self.file.display(), self.locations[index].line);
        format!("{file}:{line}: {:?}", self.parse_sample(index).0)
    }

    fn compute_digest(&self) -> Option<String> {
        Some(
            Digester::new("image list")
                .add_bytes(self.text.trim_end())
                .finish(),
        )
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        vec![self.file.clone()]
    }
}
