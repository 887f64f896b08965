use baton_kernels::read_values;
use burn::tensor::{Distribution, Int, Tensor};

use crate::record_model;

#[track_caller]
fn assert_export_fails(expected_substring: &str, forward: fn(Tensor<4>, usize) -> Tensor<4>) {
    let model = record_model(
        |_| (),
        |(), _, images| forward(images.clone(), images.dims()[0]),
    );
    let message = format!("{:#}", model.err().expect("the export must fail"));
    assert!(message.contains(expected_substring), "{message}");
}

#[test]
fn unsupported_operation_is_named_in_the_error() {
    assert_export_fails("CumProd: unsupported", |x, _| x.cumprod(1));
    assert_export_fails("BitwiseNot: unsupported", |x, _| {
        x.int().bitwise_not().float()
    });
    // It has no input, but is no constant.
    assert_export_fails("Random: unsupported", |x, _| {
        Tensor::random([1; 4], Distribution::Default, &x.device()) + x
    });
}

#[test]
fn batch_size_dependent_graphs_are_rejected() {
    assert_export_fails("DivScalar: its arguments depend", |x, batch| {
        x / batch as f32
    });
    assert_export_fails("uploaded values depend", |x, batch| {
        let samples = Tensor::<1, Int>::arange(0..batch as i64, &x.device());
        x.select(0, samples)
    });
    assert_export_fails("RepeatDim: a dimension is [4, 9, 49]", |x, batch| {
        x.repeat_dim(0, batch)
    });
    assert_export_fails("number of operations depends", |x, batch| {
        (0..batch).fold(x, |x, _| x.exp())
    });
    assert_export_fails("one sample's results depends", |x, _| x.swap_dims(0, 1));
}

#[test]
fn tensor_readback_is_rejected() {
    assert_export_fails("reads a computed tensor back", |x, _| {
        x.clone() * read_values(x.max())[0]
    });
}
