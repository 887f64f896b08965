//! Content digests, which identify data independently of its location.
//!
//! A dataset's digest covers its labels and relative names, never its location: for npz files each
//! array's name, size and CRC; for shards each record's key and `data.pyd`; for COCO and VOC the names,
//! boxes, classes and keypoints in use; for image lists the text; for image directories the relative
//! paths and classes.

use twox_hash::XxHash3_128;

/// Computes the XXH3-128 digest of a sequence of values.
///
/// Checkpoints and packs store digests. A change to this encoding, or to the values that a format
/// adds, makes every stored digest a mismatch.
pub struct Digester(XxHash3_128);

impl Digester {
    /// `format_name` separates the digests of different formats.
    pub fn new(format_name: &str) -> Self {
        let mut digester = Self(XxHash3_128::new());
        digester.add_bytes(format_name);
        digester
    }

    /// Adds `value` as 8 little-endian bytes.
    pub fn add_integer(&mut self, value: u64) -> &mut Self {
        self.0.write(&value.to_le_bytes());
        self
    }

    /// Adds the length of `bytes`, and then `bytes`.
    pub fn add_bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.add_integer(bytes.len() as u64).0.write(bytes);
        self
    }

    /// Adds the bytes of `values`, which are little-endian on all supported targets.
    pub fn add_slice(&mut self, values: &[impl bytemuck::NoUninit]) -> &mut Self {
        self.add_bytes(bytemuck::cast_slice::<_, u8>(values))
    }

    /// The digest, as 32 hexadecimal digits.
    pub fn finish(&self) -> String {
        format!("{:032x}", self.0.finish_128())
    }
}
