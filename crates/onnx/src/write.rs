//! Writes a model without a copy of its weights in memory.
//!
//! Protobuf fields may be in any order, and every length follows from the shapes, so the initializers
//! are written last, and evaluated one at a time.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_models::FlatParameters;
use prost::Message;

use crate::constant::Constant;
use crate::graph_builder::ValueId;
use crate::{Model, proto};

/// The maximum message size of protobuf readers.
pub const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Smaller constants always stay in the model's file: shape inference cannot read external ones.
const MIN_EXTERNAL_BYTES: usize = 1024;

/// External tensors are page-aligned, so that a runtime can memory-map them.
const PAGE_BYTES: usize = 4096;

/// An initializer and the location of its values.
struct Initializer {
    id: ValueId,
    constant: Constant,
    /// Its encoded field in the graph, without the values.
    prefix: Vec<u8>,
    /// The offset of its values in the external file. If `None`, they follow `prefix`.
    offset: Option<usize>,
}

/// The key and length of a length-delimited field of `len` bytes.
fn encode_field_prefix(tag: u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![tag << 3 | 2];
    prost::encode_length_delimiter(len, &mut bytes).expect("a Vec has unlimited capacity");
    bytes
}

fn count_value_bytes(constant: &Constant) -> usize {
    constant.len() * constant.dtype.size()
}

/// The size of `initializers` in the model file.
fn count_inline_bytes(initializers: &[Initializer]) -> usize {
    let count_bytes = |initializer: &Initializer| match initializer.offset {
        Some(_) => initializer.prefix.len(),
        None => initializer.prefix.len() + count_value_bytes(&initializer.constant),
    };
    initializers.iter().map(count_bytes).sum()
}

fn write_file(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = BufWriter::new(File::create(path)?);
    write(&mut file)?;
    Ok(file.into_inner()?.sync_all()?)
}

impl Model {
    /// Writes the model to `path`, with `metadata` as its properties. If that would take more than
    /// `max_bytes`, the weights go to an external data file in the same directory, whose path is returned.
    pub fn write(
        &self,
        weights: &FlatParameters<Vec<f32>>,
        metadata: Vec<(&str, String)>,
        path: &Path,
        max_bytes: usize,
    ) -> Result<Option<PathBuf>> {
        let header = proto::Model {
            ir_version: proto::IR_VERSION,
            producer_name: "baton".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: None,
            opset_import: vec![proto::OperatorSet {
                version: proto::OPSET,
            }],
            metadata_props: metadata.into_iter().map(Into::into).collect(),
        };
        self.write_files(&header.encode_to_vec(), weights, path, max_bytes)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn write_files(
        &self,
        header: &[u8],
        weights: &FlatParameters<Vec<f32>>,
        path: &Path,
        max_bytes: usize,
    ) -> Result<Option<PathBuf>> {
        ensure!(!path.is_dir(), "the path is a directory");
        let graph = self.graph.encode_to_vec();
        let encode_prefix = |initializers: &[Initializer]| {
            let graph_prefix = encode_field_prefix(
                proto::GRAPH_TAG,
                graph.len() + count_inline_bytes(initializers),
            );
            [header, &graph_prefix, &graph].concat()
        };
        let write_values = |initializer: &Initializer, file: &mut BufWriter<File>| -> Result<()> {
            let bytes = self
                .builder
                .evaluate(initializer.id, &initializer.constant, weights)?;
            Ok(file.write_all(&bytes)?)
        };

        let (mut initializers, mut external) = (self.build_initializers(None)?, None);
        if encode_prefix(&initializers).len() + count_inline_bytes(&initializers) > max_bytes {
            let data_path = path.with_added_extension("data");
            let name = data_path.file_name().and_then(|name| name.to_str());
            initializers =
                self.build_initializers(Some(name.context("the file name is not UTF-8")?))?;
            write_file(&data_path, |file| {
                for initializer in &initializers {
                    if let Some(offset) = initializer.offset {
                        file.seek(SeekFrom::Start(offset as u64))?;
                        write_values(initializer, file)?;
                    }
                }
                Ok(())
            })?;
            external = Some(data_path);
        }
        write_file(path, |file| {
            file.write_all(&encode_prefix(&initializers))?;
            for initializer in &initializers {
                file.write_all(&initializer.prefix)?;
                if initializer.offset.is_none() {
                    write_values(initializer, file)?;
                }
            }
            Ok(())
        })?;
        Ok(external)
    }

    /// The initializers, with the large ones in the file `external` if there is one.
    fn build_initializers(&self, external: Option<&str>) -> Result<Vec<Initializer>> {
        let mut end = 0_usize;
        let build_initializer = |(name, id): &(String, ValueId)| {
            let constant = self
                .builder
                .get_constant(*id)
                .expect("only constants are listed");
            let len = count_value_bytes(&constant);
            let mut tensor = proto::Tensor {
                dims: constant.dims.iter().map(|&len| len as i64).collect(),
                data_type: proto::encode_data_type(constant.dtype)?,
                name: name.clone(),
                ..Default::default()
            };
            let (mut offset, mut raw_data_prefix, mut inline_len) =
                (None, encode_field_prefix(proto::RAW_DATA_TAG, len), len);
            if let Some(file) = external.filter(|_| len >= MIN_EXTERNAL_BYTES) {
                let start = end.next_multiple_of(PAGE_BYTES);
                tensor.data_location = proto::LOCATION_EXTERNAL;
                tensor.external_data = vec![
                    ("location", file.to_string()).into(),
                    ("offset", start.to_string()).into(),
                    ("length", len.to_string()).into(),
                ];
                (offset, raw_data_prefix, inline_len, end) =
                    (Some(start), Vec::new(), 0, start + len);
            }
            let body = [tensor.encode_to_vec(), raw_data_prefix].concat();
            Ok(Initializer {
                id: *id,
                constant,
                prefix: [
                    encode_field_prefix(proto::INITIALIZER_TAG, body.len() + inline_len),
                    body,
                ]
                .concat(),
                offset,
            })
        };
        self.initializers.iter().map(build_initializer).collect()
    }
}
