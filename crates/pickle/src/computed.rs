//! Arrays that must be computed: nested lists, chumpy objects and SciPy sparse matrices.

use anyhow::{Context, Result, ensure};

use crate::array::count_elements;
use crate::graph::Node;
use crate::{Array, ElementType, MAX_DEPTH, Value};

/// Limits the elements processed for one array. With shared values, a few bytes can expand to billions.
pub(crate) struct ElementBudget {
    remaining: usize,
    limit: usize,
}

/// The cost of visiting one value, in elements.
const VALUE_COST: usize = 16;

impl ElementBudget {
    pub fn new(limit: usize) -> Self {
        Self {
            remaining: limit,
            limit,
        }
    }

    fn consume(&mut self, element_count: usize) -> Result<()> {
        self.remaining = (self.remaining.checked_sub(element_count)).with_context(|| {
            format!(
                "an array expands to more than the limit of {} numbers",
                self.limit
            )
        })?;
        Ok(())
    }

    /// Converts `value`, which is nested in `depth` lists and wrappers.
    pub fn compute_array<'p>(&mut self, value: Value<'p>, depth: usize) -> Result<Array<'p>> {
        ensure!(
            depth <= MAX_DEPTH,
            "an array is nested more than {MAX_DEPTH} levels deep"
        );
        self.consume(VALUE_COST)?;
        match *value.node() {
            Node::Int(integer) => {
                Array::new(ElementType::I64, Vec::new(), integer.to_le_bytes().to_vec())
            }
            Node::Float(float) => Array::from_f64_slice(Vec::new(), &[float]),
            Node::List(_) | Node::Tuple(_) => self.stack_items(value, None, depth),
            _ => self.convert_object(value, depth),
        }
    }

    fn convert_object<'p>(&mut self, value: Value<'p>, depth: usize) -> Result<Array<'p>> {
        if let Some((_, objects)) = value.as_object_array() {
            return self.stack_items(objects, Some(value.state().get_item(1).to_sizes()?), depth);
        }
        if value.is_tensor() {
            let tensor = value.read_tensor()?;
            self.consume(if tensor.is_broadcast() {
                tensor.len()
            } else {
                0
            })?;
            return Ok(tensor);
        }
        // An attribute lookup is linear in the number of attributes.
        self.consume(value.entries().map_or(0, Iterator::count))?;
        match (
            value.get_class_name_in("chumpy"),
            value.get_class_name_in("scipy.sparse"),
        ) {
            (Some(b"Ch"), _) => self.compute_array(value.get_required("x")?, depth + 1),
            (Some(b"Select"), _) => self.gather_selection(value, depth),
            (_, Some(class)) => self.convert_sparse_matrix(value, class, depth),
            _ => value.to_ndarray(),
        }
    }

    /// Converts an operand of another array, and charges for copying it.
    fn compute_subarray<'p>(&mut self, value: Value<'p>, depth: usize) -> Result<Array<'p>> {
        let array = self.compute_array(value, depth + 1)?;
        self.consume(array.len() + array.owned_byte_count() / 8)?;
        Ok(array)
    }

    /// Stacks the items of `list`. The leading axes are `outer_shape`, by default the list's length.
    fn stack_items<'p>(
        &mut self,
        list: Value<'p>,
        outer_shape: Option<Vec<usize>>,
        depth: usize,
    ) -> Result<Array<'p>> {
        let items = list.items()?;
        let mut shape = outer_shape.unwrap_or(vec![items.len()]);
        let (outer_rank, mut values) = (shape.len(), Vec::new());
        for (index, item) in items.enumerate() {
            let subarray = self.compute_subarray(item, depth)?;
            if index == 0 {
                shape.extend(subarray.shape());
            }
            ensure!(
                subarray.shape() == &shape[outer_rank..],
                "the rows of a list differ in length"
            );
            values.extend(subarray.to_f64_vec());
        }
        Array::from_f64_slice(shape, &values)
    }

    fn gather_selection<'p>(&mut self, select: Value<'p>, depth: usize) -> Result<Array<'p>> {
        let source = self
            .compute_subarray(select.get_required("a")?, depth)?
            .to_f64_vec();
        let indices = self
            .compute_subarray(select.get_required("idxs")?, depth)?
            .to_i64_vec()?;
        let selected = indices
            .iter()
            .map(|&index| source.get(usize::try_from(index).ok()?).copied());
        let selected: Vec<_> = selected
            .collect::<Option<_>>()
            .context("a chumpy selection has an index out of bounds")?;
        let shape = match select
            .get("preferred_shape")
            .filter(|shape| !shape.is_none())
        {
            Some(shape) => shape.to_sizes()?,
            None => vec![selected.len()],
        };
        Array::from_f64_slice(shape, &selected)
    }

    fn convert_sparse_matrix<'p>(
        &mut self,
        matrix: Value<'p>,
        class: &[u8],
        depth: usize,
    ) -> Result<Array<'p>> {
        let shape = matrix
            .get_required("_shape")
            .or_else(|_| matrix.get_required("shape"))?
            .to_sizes()?;
        let &[height, width] = &shape[..] else {
            return Err(matrix.create_type_error("a sparse matrix with two axes"));
        };
        self.consume(count_elements(&shape)?)?;
        let data = self
            .compute_subarray(matrix.get_required("data")?, depth)?
            .to_f64_vec();
        let mut indices = |value: Result<Value>| self.compute_subarray(value?, depth)?.to_i64_vec();
        let mut read_indices = |name| indices(matrix.get_required(name));
        let (rows, columns) = match (class.get(..4), matrix.get("coords")) {
            (Some(b"csr_"), _) => (
                expand_indptr(&read_indices("indptr")?, data.len())?,
                read_indices("indices")?,
            ),
            (Some(b"csc_"), _) => (
                read_indices("indices")?,
                expand_indptr(&read_indices("indptr")?, data.len())?,
            ),
            (Some(b"coo_"), None) => (read_indices("row")?, read_indices("col")?),
            (Some(b"coo_"), Some(coordinates)) => (
                indices(Ok(coordinates.get_item(0)))?,
                indices(Ok(coordinates.get_item(1)))?,
            ),
            _ => return Err(matrix.create_type_error("a sparse matrix in CSC, CSR or COO form")),
        };
        let mut dense = vec![0.0; height * width];
        for ((row, column), value) in rows.into_iter().zip(columns).zip(data) {
            let (row, column) = (row as usize, column as usize);
            ensure!(
                row < height && column < width,
                "a sparse matrix has an entry outside its shape"
            );
            dense[row * width + column] += value;
        }
        Array::from_f64_slice(shape, &dense)
    }
}

/// Expands a compressed `indptr` to the row or column index of each stored value.
fn expand_indptr(indptr: &[i64], value_count: usize) -> Result<Vec<i64>> {
    let is_in_bounds = indptr
        .last()
        .is_some_and(|&end| end as usize <= value_count);
    ensure!(
        indptr.first() == Some(&0) && indptr.is_sorted() && is_in_bounds,
        "a sparse matrix has an invalid `indptr`"
    );
    let ranges = (0..).zip(indptr.windows(2));
    Ok(ranges
        .flat_map(|(index, range)| (range[0]..range[1]).map(move |_| index))
        .collect())
}
