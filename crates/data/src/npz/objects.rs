//! Arrays of Python objects, which NumPy stores as a pickle. Reading one runs no code.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use baton_pickle::{Pickle, Value};

use super::{Array, expect_shape};

const MAX_PICKLE_BYTES: u64 = 4 << 30;

/// An object array whose pickle is still to be read.
pub(super) struct ObjectArray<'a> {
    pub reader: &'a mut dyn Read,
    /// The shape in the header, without the axes of the objects themselves.
    pub outer_shape: Vec<usize>,
}

impl ObjectArray<'_> {
    pub fn parse<T>(self, convert: impl FnOnce(Value) -> Result<T>) -> Result<T> {
        let mut bytes = Vec::new();
        (self
            .reader
            .take(MAX_PICKLE_BYTES + 1)
            .read_to_end(&mut bytes))
        .context("the data is corrupt")?;
        ensure!(
            bytes.len() as u64 <= MAX_PICKLE_BYTES,
            "its Python objects are over the limit of {} GiB",
            MAX_PICKLE_BYTES >> 30
        );
        let pickle = Pickle::parse(&bytes).context("cannot read its pickled Python objects")?;
        convert(pickle.root())
    }

    /// The shape of the numbers, including the axes of the objects.
    pub fn read_shape(self) -> Result<Vec<usize>> {
        self.parse(|root| Ok(root.to_array()?.shape().to_vec()))
    }

    pub fn read_floats(self, shape: &[Option<usize>]) -> Result<Array> {
        self.parse(|root| Array::from_pickle(root, shape))
    }

    pub fn read_strings(self, mut visit: impl FnMut(&str)) -> Result<()> {
        expect_shape(&self.outer_shape, &[self.outer_shape.first().copied()])?;
        self.parse(|root| {
            for (row, item) in root.items()?.enumerate() {
                visit(&item.decode_text().with_context(|| format!("row {row}"))?);
            }
            Ok(())
        })
    }
}
