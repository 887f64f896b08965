//! The run's logs on disk, kept consistent with its checkpoints.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::codecs::png::PngEncoder;

use super::events::{self, EventFile};
use super::metrics::{self, MetricsFile, STEP_KEY};
use crate::disk;

/// Writes TensorBoard events and `metrics.jsonl`. Both stay usable after an error.
pub struct SummaryWriter {
    events: EventFile,
    metrics: MetricsFile,
}

impl SummaryWriter {
    /// Opens a launch's logs in `directory`. Entries of earlier launches after `resumed_step`, or all of
    /// them for `None`, are purged, since those steps will be repeated.
    pub fn open(directory: impl AsRef<Path>, resumed_step: Option<u64>) -> Result<Self> {
        let directory = directory.as_ref();
        std::fs::create_dir_all(directory)
            .with_context(|| format!("cannot create the directory {}", directory.display()))?;
        let metrics = MetricsFile::open(directory, resumed_step)?;
        let first_step = resumed_step.map_or(0, |step| step.saturating_add(1));
        let events = EventFile::create(directory, first_step)?;
        disk::sync_directory(directory)?;
        Ok(Self { events, metrics })
    }

    /// The names of the log files in `directory`.
    pub fn list_files(directory: &Path) -> Result<Vec<String>> {
        let mut names = disk::list_names(directory)?;
        names.retain(|name| name == metrics::FILE_NAME || name.starts_with(events::PREFIX));
        Ok(names)
    }

    /// Whether the logs in `directory` have an entry after step 0, or come from another program.
    pub fn has_training_entries(directory: &Path) -> Result<bool> {
        match std::fs::read(directory.join(metrics::FILE_NAME)) {
            Ok(bytes) => Ok(bytes
                .split_inclusive(|&byte| byte == b'\n')
                .any(|line| metrics::parse_line(line).is_none_or(|(step, _)| step > 0))),
            Err(_) => Ok(!Self::list_files(directory)?.is_empty()),
        }
    }

    /// Logs values by tag, as one line of `metrics.jsonl`.
    ///
    /// A tag that an earlier launch logged at the resumed step is skipped, since several launches can
    /// run the validation that follows that step's checkpoint.
    pub fn add_scalars(&mut self, step: u64, values: &[(String, f64)]) -> Result<()> {
        ensure!(
            values.iter().all(|(tag, _)| tag != STEP_KEY),
            "a logged value cannot be named {STEP_KEY:?}"
        );
        let new_values: Vec<_> = values
            .iter()
            .map(|(tag, value)| (tag.as_str(), *value))
            .filter(|(tag, _)| !self.metrics.is_already_logged(step, tag))
            .collect();
        if new_values.is_empty() {
            return Ok(());
        }
        self.events
            .write(events::create_scalars_event(step, &new_values))?;
        self.metrics.append(step, &new_values)
    }

    /// Logs an image to TensorBoard.
    pub fn add_image(&mut self, step: u64, tag: &str, image: &image::RgbImage) -> Result<()> {
        let mut png = Vec::new();
        image
            .write_with_encoder(PngEncoder::new(&mut png))
            .with_context(|| format!("cannot encode the image {tag}"))?;
        let event = events::create_image_event(step, tag, image.dimensions(), png);
        self.events.write(event)
    }

    /// Logs text that TensorBoard shows verbatim, as a code block.
    pub fn add_text(&mut self, step: u64, tag: &str, text: &str) -> Result<()> {
        self.events
            .write(events::create_text_event(step, tag, text))
    }

    /// Makes everything logged so far durable. Call it before each checkpoint, so that a crash
    /// leaves no gap in the curves below the step that the run resumes from.
    pub fn sync(&mut self) -> Result<()> {
        self.events.sync().and(self.metrics.sync())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use prost::Message;

    use super::super::proto::Event;
    use super::*;

    fn log_scalar(writer: &mut SummaryWriter, step: u64, tag: &str, value: f64) {
        writer.add_scalars(step, &[(tag.into(), value)]).unwrap();
    }

    fn read_events(path: &Path) -> Vec<Event> {
        let bytes = fs::read(path).unwrap();
        let (mut rest, mut events) = (&bytes[..], Vec::new());
        while let Some(length) = rest.first_chunk() {
            let end = 12 + u64::from_le_bytes(*length) as usize;
            events.push(Event::decode(&rest[12..end]).unwrap());
            rest = &rest[end + 4..];
        }
        events
    }

    #[test]
    fn no_value_appears_twice_after_a_resume() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = SummaryWriter::open(&directory, None).unwrap();
        log_scalar(&mut writer, 1, "loss", f64::NAN);
        log_scalar(&mut writer, 1, "val", 0.5);
        log_scalar(&mut writer, 2, "loss", 9.0);
        let mut writer = SummaryWriter::open(&directory, Some(1)).unwrap();
        log_scalar(&mut writer, 1, "val", 0.5);
        log_scalar(&mut writer, 1, "other", f64::INFINITY);
        log_scalar(&mut writer, 2, "loss", 0.25);
        assert!(writer.add_scalars(3, &[("step".into(), 1.0)]).is_err());
        writer.sync().unwrap();

        let metrics = fs::read_to_string(directory.path().join("metrics.jsonl")).unwrap();
        let expected = [
            r#"{"step":1,"loss":null}"#,
            r#"{"step":1,"val":0.5}"#,
            r#"{"step":1,"other":null}"#,
            r#"{"step":2,"loss":0.25}"#,
        ];
        assert_eq!(metrics.lines().collect::<Vec<_>>(), expected);
        let names = disk::list_names(directory.path()).unwrap();
        for (name, first_step, count) in [(&names[0], 0, 5), (&names[1], 2, 4)] {
            let events = read_events(&directory.path().join(name));
            assert!(events[0].file_version.is_some() && events[1].session_log.is_some());
            assert_eq!((events[1].step, events.len()), (first_step, count));
        }
    }

    #[test]
    fn image_round_trips_and_empty_image_is_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = SummaryWriter::open(&directory, None).unwrap();
        let expected = image::RgbImage::from_fn(3, 2, |x, y| [x as u8, y as u8, 7].into());
        writer.add_image(1, "crop", &expected).unwrap();
        assert!(writer.add_image(1, "none", &Default::default()).is_err());

        let path = directory
            .path()
            .join(&disk::list_names(directory.path()).unwrap()[0]);
        let values = read_events(&path).pop().unwrap().summary.unwrap().value;
        let png = &values[0].image.as_ref().unwrap().encoded_image_string;
        assert_eq!(image::load_from_memory(png).unwrap().into_rgb8(), expected);
    }
}
