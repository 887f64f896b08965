//! Arrays in memory that replace or add to those of an archive, so that a reader of one layout can
//! read another.

use anyhow::{Context, Result, bail};
use baton_pickle::Value;

use super::npy::StoredArray;
use super::{Array, Npz, expect_shape};

/// An array that [`Npz::insert`] adds.
pub enum MemoryArray {
    /// Real numbers.
    Floats(Array),
    /// A one-dimensional array of strings.
    Strings(Vec<String>),
}

impl MemoryArray {
    /// Converts a pickled array or list of numbers or of strings.
    pub fn from_pickle(value: Value) -> Result<Self> {
        value.decode_strings().map(Self::Strings).or_else(|_| {
            let array = value.to_array()?;
            Ok(Self::Floats(Array {
                shape: array.shape().to_vec(),
                values: array.to_f32_vec(),
            }))
        })
    }

    pub(super) fn get_shape(&self) -> Vec<usize> {
        match self {
            Self::Floats(array) => array.shape.clone(),
            Self::Strings(strings) => vec![strings.len()],
        }
    }

    pub(super) fn read_floats(&self, shape: &[Option<usize>]) -> Result<Array> {
        let Self::Floats(array) = self else {
            bail!("found strings, expected numbers");
        };
        Ok(Array {
            shape: expect_shape(&array.shape, shape)?,
            values: array.values.clone(),
        })
    }

    pub(super) fn read_strings(&self, visit: impl FnMut(&str)) -> Result<()> {
        let Self::Strings(strings) = self else {
            bail!("found numbers, expected strings");
        };
        strings.iter().map(String::as_str).for_each(visit);
        Ok(())
    }
}

impl Npz {
    /// Makes `array` the content of `name` for later reads. The file and its digest do not change.
    pub fn insert(&mut self, name: &str, array: MemoryArray) {
        self.overlay.insert(name.into(), array);
    }

    /// [`insert`](Self::insert) for `values` in row-major order.
    pub fn insert_floats(&mut self, name: &str, shape: &[usize], values: Vec<f32>) {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let shape = shape.to_vec();
        self.insert(name, MemoryArray::Floats(Array { shape, values }));
    }

    /// Calls `convert` with the pickled Python object of the array `name`, such as a dict.
    pub fn read_object<T>(
        &self,
        name: &str,
        convert: impl FnOnce(Value) -> Result<T>,
    ) -> Result<T> {
        self.read(name, |array| match array {
            StoredArray::Objects(objects) => {
                objects.parse(|array| convert(array.items()?.next().context("it is empty")?))
            }
            _ => bail!("found a plain array, expected a Python object"),
        })
    }
}
