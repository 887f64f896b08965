//! BEDLAM's camera arrays, which an npz file in any layout may have.

use anyhow::{Context, Result};

use crate::Intrinsics;
use crate::table::Table;

/// Each column is empty if the file lacks its array.
pub(crate) struct CameraColumns {
    intrinsics: Vec<Option<Intrinsics>>,
    translations: Vec<[f32; 3]>,
}

impl CameraColumns {
    pub fn read(table: &Table) -> Result<Self> {
        let read_optional = |name, row_shape: &[usize]| match table.npz.contains(name) {
            true => table.read_column(name, row_shape),
            false => Ok(Vec::new()),
        };
        let matrices = read_optional("cam_int", &[3, 3])?;
        let convert_matrix = |(row, matrix)| {
            Intrinsics::from_matrix(matrix).with_context(|| format!("row {row} of `cam_int`"))
        };
        let intrinsics = matrices
            .as_chunks()
            .0
            .iter()
            .enumerate()
            .map(convert_matrix);
        let mut translations = read_optional("trans_cam", &[3])?.as_chunks().0.to_vec();
        if !translations.is_empty() {
            let extrinsics = read_optional("cam_ext", &[4, 4])?;
            for (translation, matrix) in translations.iter_mut().zip(extrinsics.as_chunks::<16>().0)
            {
                *translation = [0, 1, 2].map(|axis| translation[axis] + matrix[4 * axis + 3]);
            }
        }
        Ok(Self {
            intrinsics: intrinsics.collect::<Result<_>>()?,
            translations,
        })
    }

    pub fn get_intrinsics(&self, row: usize) -> Option<Intrinsics> {
        *self.intrinsics.get(row)?
    }

    /// Zeros are a converter's placeholder, since no subject is at the camera's origin.
    pub fn get_translation(&self, row: usize) -> Option<[f32; 3]> {
        (self.translations.get(row).copied()).filter(|&translation| translation != [0.0; 3])
    }
}
