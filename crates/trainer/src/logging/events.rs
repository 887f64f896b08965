//! TensorBoard events, and the event file of one launch.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use prost::Message;

use super::append::AppendFile;
use super::proto::{self, Event, Value};
use crate::disk;

pub(super) const PREFIX: &str = "events.out.tfevents.";

/// Each launch has its own file, since readers stop at the truncated record of a crashed launch.
pub(super) struct EventFile(AppendFile);

impl EventFile {
    /// Creates a file that purges the values of earlier files from `first_step` on.
    pub fn create(directory: &Path, first_step: u64) -> Result<Self> {
        let name = format_file_name(&disk::list_names(directory)?, get_unix_time().as_secs());
        let mut file = Self(AppendFile::open(directory.join(name))?);
        file.write(create_version_event())?;
        // The Python loader purges on a START, but ignores a run's first, so every launch writes
        // one. The Rust loader needs none: a point replaces its tag's points from that step on.
        file.write(create_start_event(first_step))?;
        Ok(file)
    }

    pub fn write(&mut self, event: Event) -> Result<()> {
        self.0
            .append(&encode_record(event, get_unix_time().as_secs_f64()))
    }

    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Readers sort by name, so this sorts last even if the previous node's clock was ahead.
fn format_file_name(existing: &[String], now_seconds: u64) -> String {
    let seconds = existing
        .iter()
        .filter_map(|name| name.strip_prefix(PREFIX)?.split('.').next()?.parse().ok())
        .map(|seconds: u64| seconds.saturating_add(1))
        .fold(now_seconds, u64::max);
    let (host, pid) = (gethostname::gethostname(), std::process::id());
    format!("{PREFIX}{seconds:010}.{}.{pid}.0", host.display())
}

/// Frames an event as a TFRecord: the length and the payload, each followed by a masked CRC.
fn encode_record(event: Event, wall_time: f64) -> Vec<u8> {
    let payload = Event { wall_time, ..event }.encode_to_vec();
    let length = (payload.len() as u64).to_le_bytes();
    let masked_crc = |bytes: &[u8]| {
        let crc = crc32c::crc32c(bytes);
        crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let (length_crc, payload_crc) = (masked_crc(&length), masked_crc(&payload));
    [&length[..], &length_crc, &payload, &payload_crc].concat()
}

fn create_version_event() -> Event {
    Event {
        file_version: Some("brain.Event:2".into()),
        ..Event::default()
    }
}

fn create_start_event(step: u64) -> Event {
    let status = proto::SESSION_START;
    Event {
        step,
        session_log: Some(proto::SessionLog { status }),
        ..Event::default()
    }
}

fn create_summary_event(step: u64, value: Vec<Value>) -> Event {
    Event {
        step,
        summary: Some(proto::Summary { value }),
        ..Event::default()
    }
}

pub(super) fn create_scalars_event(step: u64, values: &[(&str, f64)]) -> Event {
    let values = values.iter().map(|&(tag, value)| Value {
        tag: tag.into(),
        simple_value: Some(value as f32),
        ..Value::default()
    });
    create_summary_event(step, values.collect())
}

pub(super) fn create_image_event(
    step: u64,
    tag: &str,
    (width, height): (u32, u32),
    png: Vec<u8>,
) -> Event {
    let value = Value {
        tag: tag.into(),
        image: Some(proto::Image {
            height,
            width,
            colorspace: proto::COLORSPACE_RGB,
            encoded_image_string: png,
        }),
        ..Value::default()
    };
    create_summary_event(step, vec![value])
}

pub(super) fn create_text_event(step: u64, tag: &str, text: &str) -> Event {
    let plugin_name = "text".into();
    let dim = vec![proto::Dim { size: 1 }];
    let value = Value {
        tag: tag.into(),
        tensor: Some(proto::Tensor {
            dtype: proto::DTYPE_STRING,
            tensor_shape: Some(proto::Shape { dim }),
            string_val: vec![format_code_block(text)],
        }),
        metadata: Some(proto::Metadata {
            plugin_data: Some(proto::PluginData { plugin_name }),
        }),
        ..Value::default()
    };
    create_summary_event(step, vec![value])
}

/// TensorBoard renders text as Markdown. Nothing in the text can close a fence that is longer than
/// all its runs of backticks.
fn format_code_block(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).fold(2, usize::max);
    let fence = "`".repeat(longest_run + 1);
    let text = text.strip_suffix('\n').unwrap_or(text);
    format!("{fence}\n{text}\n{fence}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes come from TensorBoard 2.22, with the same fields in each event:
    /// `RecordWriter(file).write(event_pb2.Event(wall_time=1.5, ...).SerializeToString())`
    #[test]
    fn records_match_tensorboards_own_writer() {
        let cases = [
            (
                create_version_event(),
                "1800000000000000a37f4b2209000000000000f83f1a0d627261696e2e4576656e743a322a28646c",
            ),
            (
                create_start_event(7),
                "0f000000000000006d532b0909000000000000f83f10073a020801774771c7",
            ),
            (
                create_scalars_event(7, &[("a", 0.25), ("b", 0.0)]),
                "2100000000000000017becf609000000000000f83f10072a140a080a0161150000803e0a080a0162\
                 15000000009af9b7de",
            ),
            (
                create_image_event(7, "i", (3, 2), b"png".to_vec()),
                "1f00000000000000514b441809000000000000f83f10072a120a100a0169220b0802100318032203\
                 706e676651dff9",
            ),
            (
                create_text_event(7, "t", "hi\n"),
                "3200000000000000241956ec09000000000000f83f10072a250a230a017442140807120412020801\
                 420a6060600a68690a6060604a080a060a04746578744cb9806a",
            ),
        ];
        for (event, expected) in cases {
            let bytes = encode_record(event, 1.5);
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(hex, expected);
        }
    }

    #[test]
    fn new_file_sorts_last_despite_clock_skew() {
        let existing = [format!("{PREFIX}1800000000.zz.9.0")];
        for now_seconds in [5, 1_800_000_000, 1_900_000_000] {
            assert!(format_file_name(&existing, now_seconds) > existing[0]);
        }
    }

    #[test]
    fn text_cannot_close_its_code_block() {
        assert_eq!(format_code_block("a\n````\nb"), "`````\na\n````\nb\n`````");
    }
}
