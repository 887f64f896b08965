//! A network with one output for each operation that has a translation, named by its source text.

use anyhow::Result;
use baton_models::{Builder, Init, Param, ParameterKind};
use baton_onnx::{GraphOutput, Named, Network};
use burn::tensor::IndexingUpdateOp::Add;
use burn::tensor::activation::*;
use burn::tensor::module::*;
use burn::tensor::ops::{InterpolateMode::*, *};
use burn::tensor::{Device, Int, IntDType, Tensor, s};

pub const SIZE: [usize; 2] = [6, 8];

/// Each expression as an output; after `as floats:`, converted.
macro_rules! outputs {
    (as floats: $($value:expr),+ $(,)?) => { vec![$(Named::new(stringify!($value), $value.float())),+] };
    ($($value:expr),+ $(,)?) => { vec![$(Named::new(stringify!($value), $value)),+] };
}

pub fn build(mut builder: Builder, _: &Device) -> Result<Network<'static>> {
    let init = Init::Normal(0.3);
    let weight: Param<1> = builder.declare_tensor("weight", [600], ParameterKind::Trainable, init);
    Ok(Box::new(move |pass, images| {
        // `images` has a deferred transpose, as all channels-last tensors do.
        let x = || images.clone();
        let chains = (0..150).map(|seed| {
            let name = format!("chain {seed}").leak();
            Named::new(name, crate::chains::apply_random_chain(x(), seed))
        });
        let weight = pass.get_parameter(weight);
        let groups = [
            list_elementwise_outputs(&x),
            list_integer_outputs(&x),
            list_axis_outputs(&x),
            list_batch_dependent_outputs(&x, &weight),
            list_layer_outputs(&|| x().permute([0, 3, 1, 2]), &weight),
            chains.collect(),
        ];
        Ok(GraphOutput::Outputs(groups.concat()))
    }))
}

type TensorFactory<'a> = &'a dyn Fn() -> Tensor<4>;

#[rustfmt::skip]
fn list_elementwise_outputs(x: TensorFactory) -> Vec<Named> {
    let (y, unit, big) = (|| x().flip([2]), || x() * 0.45, || x().abs() + 1.1);
    outputs![
        x(), x() + y(), x() - y(), x() * y(), x() / big(), x() + 1, x() - 2, x() * 3, x() / 4, -x(),
        x().remainder(big()), x().remainder_scalar(-0.7), x().abs(), x().sign(), x().exp(),
        big().log(), big().log1p(), big().sqrt(), big().recip(), x().erf(), x().square(),
        big().powf(y()), big().powf_scalar(0.3), x().powi_scalar(3), x().hypot(y()),
        x().sin(), x().cos(), unit().tan(), x().sinh(), x().cosh(), x().tanh(), unit().asin(),
        unit().acos(), x().atan(), x().asinh(), big().acosh(), unit().atanh(), x().atan2(y()),
        relu(x()).atan2(y()), x().atan2(relu(y())), relu(x()).atan2(relu(y())),
        ((x() * 2).floor() / 2).round(), x().ceil(), x().trunc(), x().clamp(-0.5, 1.0),
        x().clamp_min(0.1), x().clamp_max(0.2), x().max_pair(y()), x().min_pair(y()),
        x().mask_where(y().greater_elem(0), y()), x().mask_fill(y().lower_elem(0), 7),
        x().cross(y(), 3), x().matmul(y().t()), x().ones_like(), x().zeros_like(), x().full_like(2.5),
        relu(x()), gelu(x()), gelu_approximate(x()), sigmoid(x()), log_sigmoid(x()), silu(x()),
        leaky_relu(x(), 0.1), hard_sigmoid(x(), 0.4, 0.5), softplus(x(), 1.0), mish(x()),
        softmax(x(), 1), softmin(x(), 2), log_softmax(x(), 3),
    ]
}

#[rustfmt::skip]
fn list_integer_outputs(x: TensorFactory) -> Vec<Named> {
    let y = || x().flip([2]);
    let (n, m) = (|| (x() * 3).int(), || (y() * 3).int());
    let (p, q) = (|| x().greater_elem(-1.5), || y().lower_elem(0));
    let create_small_integers = || n().abs().clamp(0, 2);
    let integer_outputs = outputs![as floats:
        n() + m(), n() - 1, n() * m(), n() / 2, n().remainder_scalar(4), -n(), n().abs(), n().sign(),
        n().clamp(-1, 2), n().clamp_min(0), n().powi_scalar(3), n().matmul(m().t()), n().sum_dim(1),
        n().max_dim(2), n().cumsum(1), n().cast(IntDType::I32) + 1, n().mask_fill(q(), 9),
        n().gather(3, create_small_integers()), p().int(), x().argmax(1), x().argmin(3), x().argsort(2),
        x().max_dim_with_indices(2).1, x().min_dim_with_indices(1).1, x().topk_with_indices(2, 1).1,
        x().sort_descending_with_indices(1).1, x().argtopk(3, 2),
    ];
    let bool_outputs = outputs![as floats:
        x().greater(y()), n().greater_equal(m()), x().lower(y()), n().lower_equal(m()), n().equal(m()),
        n().not_equal(m()), n().greater_equal_elem(1), n().lower_equal_elem(1), n().equal_elem(0),
        x().floor().not_equal_elem(1), x().sqrt().is_nan(), relu(x()).recip().is_inf(), n().bool(),
        p().bool_not(), p().bool_and(q()), p().bool_or(q()), p().bool_xor(q()), p().equal(q()),
        p().all_dim(1), q().any_dim(3), n().all_dim(3), relu(x()).any_dim(3), q().flip([1]),
        p().mask_where(q(), q().flip([1])), p().mask_fill(q(), false), q().gather(3, create_small_integers()),
        Tensor::cat(vec![p(), q()], 3), q().repeat_dim(1, 2),
    ];
    let gathered_outputs = outputs![x().gather(3, create_small_integers()), x().scatter(3, create_small_integers(), y(), Add)];
    [integer_outputs, bool_outputs, gathered_outputs].concat()
}

#[rustfmt::skip]
fn list_axis_outputs(x: TensorFactory) -> Vec<Named> {
    let create_indices = || Tensor::<1, Int>::from_data([4, 0, 4], &x().device());
    outputs![
        x().sum_dim(1), x().sum_dims(&[1, 3]), x().mean_dim(2), x().prod_dim(3), x().max_dim(1),
        x().min_dim(2), x().max_abs_dim(3), x().var(1), x().cumsum(2), x().topk(2, 2), x().sort(1),
        x().max_dim_with_indices(2).0, x().sort_descending_with_indices(1).0,
        x().slice(s![.., 1..5, 1..;3]), x().slice(s![.., ..;-2, 2..7;-1]), x().flip([1, 3]),
        x().slice_assign(s![.., 1..3, 4..], x().slice(s![.., 4.., ..4])), x().slice_fill(s![.., .., ..2], 3.0),
        x().select(1, create_indices()), x().select_assign(2, create_indices(), x().narrow(2, 1, 3), Add),
        x().repeat_dim(3, 2), x().unfold::<5, _>(2, 3, 2), x().roll(&[2], &[1]), x().tril(0),
        x().pad([(0, 0), (1, 2), (2, 0), (0, 0)], PadMode::Reflect), x().pad([(0, 1), (1, 0)], PadMode::Edge),
        Tensor::stack::<5>(vec![x(), -x()], 2),
    ]
}

/// Operations that take the batch size as an argument, or that mix samples.
#[rustfmt::skip]
fn list_batch_dependent_outputs(x: TensorFactory, weight: &Tensor<1>) -> Vec<Named> {
    let (batch, device) = (x().dims()[0], x().device());
    let (row, one) = (|| weight.clone().narrow(0, 5, 4), |x: Tensor<1>| x.expand([batch, 1]));
    let flatten_rows = || x().reshape([batch * 6, 24]);
    let nd_indices = || Tensor::<2, Int>::from_data([[0, 1], [0, 4]], &device);
    outputs![
        row().expand([batch, 2, 4]), row().unsqueeze::<2>().repeat_dim(0, 2 * batch + 1),
        Tensor::<2>::full([batch, 2], 1.5, &device), flatten_rows().t().reshape([batch, 144]),
        x().repeat_dim(0, 3).narrow(0, batch + 1, 2 * batch - 1), x().flip([0]), x().sum_dim(0),
        x().slice(s![-1..]), Tensor::cat(vec![x(), -x()], 0).slice_fill(s![..batch, 1], 2.0),
        flatten_rows().t().matmul(flatten_rows()), x().sort(0), x().gather_nd::<2, 3>(nd_indices()),
        x().scatter_nd(nd_indices(), x().gather_nd::<2, 3>(nd_indices()), Add),
        one(x().sum()), one(x().mean()), one(x().max()), one(x().min()), one(x().max_abs()),
        one((x() * 0.01 + 1).prod()), one(x().lower_elem(3).all().float()), one(x().greater_elem(3).any().float()),
    ]
}

#[rustfmt::skip]
fn list_layer_outputs(x: TensorFactory, weight: &Tensor<1>) -> Vec<Named> {
    let w = |len: usize| weight.clone().narrow(0, 600 - len, len);
    let (line, volume) = (|| x().flatten::<3>(2, 3), || x().unsqueeze_dim::<5>(1));
    let resize_images = |mode, corners| {
        interpolate(x(), InterpolateOptions::new(mode).with_align_corners(corners).with_output_size([11, 5]))
    };
    let create_max_pool_options = || MaxPoolOptions::new([3, 2]).with_stride([2, 2]).with_padding([1, 0]);
    let create_avg_pool_options = || AvgPoolOptions::new([3, 3]).with_stride([2, 1]).with_padding([1, 1]);
    let create_square_matrix = || w(64).reshape([8, 8]);
    outputs![
        conv1d(line(), w(30).reshape([2, 3, 5]), None, ConvOptions::new([2], [1], [2], 1)),
        conv2d(x(), w(36).reshape([6, 1, 3, 2]), Some(w(6)), ConvOptions::new([2, 1], [1, 2], [1, 2], 3)),
        conv2d(x(), w(540).reshape([20, 3, 3, 3]), None, ConvOptions::new([1, 1], [1, 1], [1, 1], 1)) + w(20).reshape([1, 20, 1, 1]),
        conv3d(volume(), w(24).reshape([2, 1, 2, 3, 2]), None, ConvOptions::new([1; 3], [1, 0, 1], [1; 3], 1)),
        conv_transpose1d(line(), w(18).reshape([3, 2, 3]), None, ConvTransposeOptions::new([2], [0], [0], [1], 1)),
        conv_transpose2d(x(), w(54).reshape([3, 2, 3, 3]), Some(w(2)), ConvTransposeOptions::new([2, 2], [1, 1], [1, 0], [1, 1], 1)),
        max_pool1d(line(), MaxPoolOptions::new([3]).with_dilation([2])), avg_pool1d(line(), AvgPoolOptions::new([4])),
        max_pool2d(x(), create_max_pool_options().with_ceil_mode(true)), max_pool2d_with_indices(x(), create_max_pool_options()).1.float(),
        avg_pool2d(x(), create_avg_pool_options().with_count_include_pad(true)), avg_pool2d(x(), create_avg_pool_options().with_count_include_pad(false)),
        adaptive_avg_pool2d(x(), [1, 1]), adaptive_avg_pool2d(x(), [3, 2]), adaptive_avg_pool1d(line(), 4),
        resize_images(Nearest, false), resize_images(Bilinear, false), resize_images(Bilinear, true), resize_images(Bicubic, false), resize_images(Bicubic, true),
        x().grid_sample_2d(x().narrow(3, 0, 2) * 0.6, GridSampleOptions::new(Bilinear)),
        batch_norm(x(), w(3), -w(3), w(3) * 2, w(3).exp(), 1e-3), layer_norm(x(), w(8), Some(-w(8)), 1e-6),
        layer_norm(x(), w(8), None, 1e-6), linear(x(), w(40).reshape([8, 5]), Some(w(5))), prelu(x(), w(3)),
        linear(x().flatten::<2>(0, 2), create_square_matrix(), Some(w(8))), embedding(create_square_matrix(), line().argmax(1).squeeze_dim(1)),
        attention(x(), x().flip([3]), -x(), None, Some(x().narrow(3, 0, 6)), Default::default()),
        x().flatten::<2>(0, 2).matmul((create_square_matrix().tril(-1) + Tensor::eye(8, &x().device())).matmul(create_square_matrix().triu(0))),
        x() + w(8).sort_with_indices(0).1.float().unsqueeze(), x().mask_fill(w(8).greater_elem(0).unsqueeze::<4>().expand(x().dims()), 1),
    ]
}
