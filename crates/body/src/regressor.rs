//! Linear maps from the vertices of a mesh to joints, or to the vertices of another mesh.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use baton_data::Digester;
use glam::Vec3;

use crate::array_file::with_file;
use crate::body::SparseRow;
use crate::digest::add_sparse_rows;
use crate::model_arrays::to_sparse_rows;

/// A sparse matrix with one column for each vertex.
#[derive(Clone, Debug, PartialEq)]
pub struct Regressor {
    /// Each output point as (vertex, weight) pairs.
    pub rows: Vec<Vec<(usize, f32)>>,
}

impl Regressor {
    /// Reads a `[row_count, vertex_count]` matrix: the array `name` of the file, or its only array.
    pub fn load(
        path: &Path,
        name: &str,
        row_count: Option<usize>,
        vertex_count: usize,
    ) -> Result<Self> {
        with_file(path, |file| {
            let matrix = file.read_named_or_only_array(name, &[row_count, Some(vertex_count)])?;
            Ok(Self {
                rows: to_sparse_rows(&matrix),
            })
        })
    }

    /// The weighted sums of `vertices`.
    pub fn apply(&self, vertices: &[Vec3]) -> Vec<Vec3> {
        let sum_row = |row: &SparseRow| {
            row.iter()
                .map(|&(vertex, weight)| vertices[vertex] * weight)
                .sum()
        };
        self.rows.iter().map(sum_row).collect()
    }

    /// Adds the matrix to `digester`.
    pub fn add_to_digest(&self, digester: &mut Digester) {
        add_sparse_rows(digester, &self.rows);
    }

    /// Converts `row`, a weighted sum of this regressor's outputs, to a weighted sum of its inputs.
    pub(crate) fn compose(&self, row: &SparseRow) -> SparseRow {
        let mut weights = BTreeMap::new();
        for &(output, output_weight) in row {
            for &(vertex, weight) in &self.rows[output] {
                *weights.entry(vertex).or_default() += output_weight * weight;
            }
        }
        weights.into_iter().collect()
    }
}
