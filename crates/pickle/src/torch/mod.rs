//! PyTorch's tensors: views of storages, which are stored outside the pickle in a checkpoint.

mod container;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

pub use container::is_checkpoint;

use crate::graph::Node;
use crate::{Array, ElementType, Pickle, Value};

/// A checkpoint's storages, by their keys.
#[derive(Default)]
pub(crate) struct Storages<'a> {
    by_key: BTreeMap<Vec<u8>, Storage<'a>>,
    big_endian: bool,
}

struct Storage<'a> {
    bytes: &'a [u8],
    /// The stored CRC-32, or 0 if there is none.
    checksum: u32,
    /// Checked at the first use, so that an optimizer's state is never read from disk.
    is_valid: OnceLock<bool>,
}

impl<'a> Storage<'a> {
    fn new(bytes: &'a [u8], checksum: u32) -> Self {
        Self {
            bytes,
            checksum,
            is_valid: OnceLock::new(),
        }
    }

    fn read(&self) -> Result<&'a [u8]> {
        let verify_checksum = || self.checksum == 0 || crc32fast::hash(self.bytes) == self.checksum;
        ensure!(
            *self.is_valid.get_or_init(verify_checksum),
            "the file is corrupt: CRC-32 mismatch"
        );
        Ok(self.bytes)
    }
}

/// The element type of a storage class or a dtype.
fn parse_element_type(class: Value) -> Result<ElementType> {
    Ok(match class.as_global().unwrap_or_default().1 {
        b"FloatStorage" => ElementType::F32,
        b"DoubleStorage" => ElementType::F64,
        b"HalfStorage" => ElementType::F16,
        b"BFloat16Storage" => ElementType::Bf16,
        b"CharStorage" => ElementType::I8,
        b"ShortStorage" => ElementType::I16,
        b"IntStorage" => ElementType::I32,
        b"LongStorage" => ElementType::I64,
        b"ByteStorage" | b"BoolStorage" | b"UntypedStorage" => ElementType::U8,
        b"uint16" => ElementType::U16,
        b"uint32" => ElementType::U32,
        b"uint64" => ElementType::U64,
        other => bail!(
            "tensors of `{}` are not supported",
            other[..other.len().min(80)].escape_ascii()
        ),
    })
}

impl<'p> Value<'p> {
    /// Whether this is a PyTorch tensor or parameter, which [`to_array`](Self::to_array) converts.
    pub fn is_tensor(self) -> bool {
        self.get_class_name_in("torch")
            .is_some_and(|name| name.starts_with(b"_rebuild_"))
    }

    pub(crate) fn read_tensor(self) -> Result<Array<'p>> {
        let is_parameter = self
            .class()
            .is_some_and(|(_, name)| name.starts_with(b"_rebuild_parameter"));
        let tensor = if is_parameter {
            self.get_argument(0)
        } else {
            self
        };
        let (function, arguments) = match tensor.class() {
            // A subclass, or a tensor with attributes.
            Some((_, b"_rebuild_from_type_v2" | b"_rebuild_from_type")) => {
                (tensor.get_argument(0).as_global(), tensor.get_argument(2))
            }
            function => (function, tensor.arguments()),
        };
        let dtype = match function {
            Some((_, b"_rebuild_tensor" | b"_rebuild_tensor_v2")) => None,
            Some((_, b"_rebuild_tensor_v3")) => Some(parse_element_type(arguments.get_item(6))?),
            _ => return Err(tensor.create_type_error("a dense tensor")),
        };
        let (storage_type, bytes) = arguments.get_item(0).read_storage()?;
        let element_type = dtype.unwrap_or(storage_type);
        let bytes = skip_bytes(
            bytes,
            arguments
                .get_item(1)
                .to_usize()?
                .saturating_mul(element_type.size()),
        );
        let array = Array::from_strides(
            element_type,
            arguments.get_item(2).to_sizes()?,
            arguments.get_item(3).to_sizes()?,
            bytes,
        )?;
        Ok(array.with_byte_order(self.pickle.storages.big_endian))
    }

    fn read_storage(self) -> Result<(ElementType, Cow<'p, [u8]>)> {
        // Outside a checkpoint, a tensor embeds its storage as a nested checkpoint.
        if self.get_class_name_in("torch") == Some(b"_load_from_bytes") {
            let file = self.get_argument(0).to_bytes()?;
            let checkpoint = Pickle::parse_checkpoint(&file)?;
            let (element_type, bytes) = checkpoint.root().read_referenced_storage()?;
            ensure!(
                file.len() < bytes.len() + 1024,
                "a tensor's storage contains extra data"
            );
            return Ok((element_type, bytes.to_vec().into()));
        }
        self.read_referenced_storage()
            .map(|(element_type, bytes)| (element_type, bytes.into()))
    }

    /// The key and the class of the storage that this refers to.
    fn as_storage_reference(self) -> Option<(&'p [u8], Self)> {
        let &Node::Persistent(id) = self.node() else {
            return None;
        };
        let reference = self.with_id(id);
        // A sixth item describes a storage view, which PyTorch stopped writing in 0.4.
        let is_full_storage = reference.get_item(0).as_byte_string()? == b"storage"
            && reference.get_item(5).is_none();
        is_full_storage.then_some((
            reference.get_item(2).as_byte_string()?,
            reference.get_item(1),
        ))
    }

    fn read_referenced_storage(self) -> Result<(ElementType, &'p [u8])> {
        let (key, class) = self
            .as_storage_reference()
            .ok_or_else(|| self.create_type_error("a tensor's storage"))?;
        let storage = self
            .pickle
            .storages
            .by_key
            .get(key)
            .context("a tensor's storage is not in the file")?;
        Ok((parse_element_type(class)?, storage.read()?))
    }
}

fn skip_bytes(bytes: Cow<[u8]>, count: usize) -> Cow<[u8]> {
    match bytes {
        Cow::Borrowed(bytes) => bytes.get(count..).unwrap_or_default().into(),
        Cow::Owned(mut bytes) => {
            bytes.drain(..count.min(bytes.len()));
            bytes.into()
        }
    }
}
