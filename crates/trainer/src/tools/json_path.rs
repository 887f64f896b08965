//! File paths as JSON strings. A byte that is not UTF-8 is a lone surrogate from U+DC80 to U+DCFF,
//! as in Python's `os.fsdecode`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::de::{Deserialize, Deserializer, Error, Visitor};
use serde_json::Value;

/// A path that survives JSON, whatever its bytes.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct JsonPath(pub PathBuf);

impl JsonPath {
    /// The JSON string, with its quotes.
    pub(super) fn to_json(&self) -> String {
        let mut json = String::new();
        for chunk in self.0.as_os_str().as_encoded_bytes().utf8_chunks() {
            let quoted = Value::from(chunk.valid()).to_string();
            json.push_str(&quoted[1..quoted.len() - 1]);
            json.extend((chunk.invalid().iter()).map(|byte| format!("\\udc{byte:02x}")));
        }
        format!("\"{json}\"")
    }
}

impl<'de> Deserialize<'de> for JsonPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(PathVisitor)
    }
}

struct PathVisitor;

impl Visitor<'_> for PathVisitor {
    type Value = JsonPath;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a path")
    }

    /// serde_json gives a lone surrogate as three bytes of WTF-8.
    fn visit_bytes<E: Error>(self, mut remaining: &[u8]) -> Result<JsonPath, E> {
        let mut bytes = Vec::new();
        loop {
            let byte;
            (byte, remaining) = match remaining {
                [0xed, high @ (0xb2 | 0xb3), low, rest @ ..] => ((high << 6) | (low & 0x3f), rest),
                [first, rest @ ..] => (*first, rest),
                [] => return Ok(JsonPath(OsString::from_vec(bytes).into())),
            };
            bytes.push(byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arbitrary_bytes_round_trip() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let mut bytes = Vec::new();
            for _ in 0..rng.usize(..8) {
                match rng.u8(..3) {
                    0 => bytes.push(rng.u8(..)),
                    1 => bytes.extend([0xed, 0xb2, 0x80]),
                    _ => bytes.extend(rng.char(..).to_string().bytes()),
                }
            }
            let path = JsonPath(OsString::from_vec(bytes).into());
            let parsed: JsonPath = serde_json::from_str(&path.to_json()).unwrap();
            assert_eq!(parsed.0.as_os_str(), path.0.as_os_str());
        }
    }
}
