//! Merges the recordings at three batch sizes into one list of operations with symbolic shapes.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use burn::tensor::{Shape, Slice};
use burn_ir::{BaseOperationIr, IrVisitorMut, OperationIr, TensorId, TensorIr, TensorStatus};

use crate::dimension::Dim;
use crate::record::Recording;

/// The range of a slice along one axis. A negative `step` iterates from `end`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AxisSlice {
    pub start: Dim,
    pub end: Dim,
    pub step: i64,
}

impl AxisSlice {
    pub fn new(start: impl Into<Dim>, end: impl Into<Dim>) -> Self {
        Self {
            start: start.into(),
            end: end.into(),
            step: 1,
        }
    }

    pub fn is_full_range(self, len: Dim) -> bool {
        self == Self::new(0, len)
    }
}

/// An operation with symbolic shapes.
pub struct TracedOperation<'a> {
    /// From the first pass. Its shapes and ranges are valid only for that batch size.
    pub operation: &'a OperationIr,
    /// The shape of its outputs.
    pub shape: Vec<Dim>,
    /// Its ranges, if it is a slice or assigns to one.
    pub slices: Vec<AxisSlice>,
}

/// The operation's name in Burn's IR, such as `CumProd`.
pub fn get_operation_name(operation: &OperationIr) -> String {
    let text = format!("{operation:?}");
    let prefix = text.split(" {").next().unwrap_or_default();
    let mut components = prefix.rsplit(['(', ' ']);
    components.nth(1).unwrap_or(prefix).into()
}

/// Applies `update` to every tensor of `operation`.
pub fn update_tensors(operation: &mut OperationIr, update: impl FnMut(&mut TensorIr)) {
    struct Visitor<F>(F);
    impl<F: FnMut(&mut TensorIr)> IrVisitorMut for Visitor<F> {
        fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
            self.0(tensor);
        }
    }
    operation.visit_mut(&mut Visitor(update));
}

/// Splits an operation into a signature that must be equal in all passes, and its slice ranges.
/// `canonical_ids` numbers the pass's tensors in order of first appearance.
fn canonicalize_operation(
    operation: &OperationIr,
    canonical_ids: &mut HashMap<TensorId, u64>,
) -> (String, Vec<Slice>) {
    use OperationIr::{BaseBool, BaseFloat, BaseInt};
    let (mut operation, mut ranges) = (operation.clone(), Vec::new());
    if let BaseFloat(base) | BaseInt(base) | BaseBool(base) = &mut operation {
        match base {
            BaseOperationIr::Slice(slice) => ranges.append(&mut slice.ranges),
            BaseOperationIr::SliceAssign(slice) => ranges.append(&mut slice.ranges),
            // It follows from the shapes.
            BaseOperationIr::RepeatDim(repeat) => repeat.times = 0,
            _ => {}
        }
    }
    update_tensors(&mut operation, |tensor| {
        let next = canonical_ids.len() as u64;
        tensor.id = TensorId::new(*canonical_ids.entry(tensor.id).or_insert(next));
        tensor.shape = Shape::new([tensor.shape.num_dims()]);
        tensor.status = TensorStatus::ReadOnly;
    });
    (format!("{operation:?}"), ranges)
}

fn all_equal<T: PartialEq>([first, second, third]: [T; 3]) -> bool {
    first == second && first == third
}

fn merge_operation<'a>(
    recording: &Recording,
    versions: [&'a OperationIr; 3],
    canonical_ids: &mut [HashMap<TensorId, u64>; 3],
) -> Result<TracedOperation<'a>> {
    let parts =
        [0, 1, 2].map(|pass| canonicalize_operation(versions[pass], &mut canonical_ids[pass]));
    let outputs = versions.map(|version| {
        version
            .outputs()
            .next()
            .expect("a required operation has an output")
    });
    ensure!(
        all_equal(parts.each_ref().map(|part| &part.0)),
        "its arguments depend on the batch size"
    );
    ensure!(
        all_equal(outputs.map(|output| recording.data.get(&output.id))),
        "the uploaded values depend on the batch size; expand one sample's instead"
    );
    let merge_slice = |axis: usize| {
        let ranges = [0, 1, 2].map(|pass| {
            let input = versions[pass]
                .inputs()
                .next()
                .expect("a slice has an input");
            parts[pass].1[axis].to_range(input.shape[axis])
        });
        let steps = parts.each_ref().map(|part| part.1[axis].step);
        ensure!(all_equal(steps), "its step depends on the batch size");
        Ok(AxisSlice {
            start: Dim::from_recorded_sizes(ranges.each_ref().map(|range| range.start))?,
            end: Dim::from_recorded_sizes(ranges.map(|range| range.end))?,
            step: steps[0] as i64,
        })
    };
    let merge_dim =
        |axis: usize| Dim::from_recorded_sizes(outputs.map(|output| output.shape[axis]));
    Ok(TracedOperation {
        operation: versions[0],
        shape: (0..outputs[0].shape.num_dims())
            .map(merge_dim)
            .collect::<Result<_>>()?,
        slices: (0..parts[0].1.len())
            .map(merge_slice)
            .collect::<Result<_>>()?,
    })
}

/// The operations that the results need. Their tensors belong to the first pass.
pub fn merge_passes(recording: &Recording) -> Result<Vec<TracedOperation<'_>>> {
    let passes = recording.passes.each_ref();
    let operations_by_pass = passes.map(|pass| recording.find_required_operations(pass));
    let results = passes.map(|pass| {
        let results = pass.output.results().iter();
        Vec::from_iter(results.map(|result| (result.name, &result.shape)))
    });
    ensure!(
        all_equal(results),
        "the shape of one sample's results depends on the batch size"
    );
    ensure!(
        all_equal(operations_by_pass.each_ref().map(Vec::len)),
        "the number of operations depends on the batch size"
    );
    let mut canonical_ids =
        passes.map(|pass| recording.list_inputs(pass).into_iter().zip(0..).collect());
    let merge_at = |index: usize| {
        let versions = operations_by_pass
            .each_ref()
            .map(|operations| operations[index]);
        merge_operation(recording, versions, &mut canonical_ids)
            .with_context(|| format!("Burn's operation {}", get_operation_name(versions[0])))
    };
    (0..operations_by_pass[0].len()).map(merge_at).collect()
}
