//! Convolutions, pooling, norms and resampling, whose inputs are NCHW.

use anyhow::{bail, ensure};
use burn::tensor::DType;
use burn_ir::{
    AttentionOpIr, GridSampleOptionsIr, GridSamplePaddingModeIr, InterpolateModeIr,
    InterpolateOptionsIr, ModuleOperationIr, ScalarIr,
};

use super::{OperationContext, OutputViews, reject_operation};
use crate::Attribute;
use crate::graph_builder::ValueSource;
use crate::view::create_identity_order;

type Attributes = Vec<(&'static str, Attribute)>;

/// The attributes of a sliding window. `padding` has each axis's start and end.
fn create_window_attributes(
    size: &[usize],
    stride: &[usize],
    padding: &[(usize, usize)],
) -> Attributes {
    let (starts, ends): (Vec<_>, Vec<_>) = padding.iter().copied().unzip();
    vec![
        ("kernel_shape", size.into()),
        ("strides", stride.into()),
        ("pads", [starts, ends].concat()[..].into()),
    ]
}

fn to_symmetric_padding<const N: usize>(padding: [usize; N]) -> [(usize, usize); N] {
    padding.map(|len| (len, len))
}

fn create_bool_attribute(name: &'static str, value: bool) -> (&'static str, Attribute) {
    (name, usize::from(value).into())
}

/// Burn has a separate type for each rank, all with the same fields.
macro_rules! convolution {
    ($conv:ident, $padding:expr) => {{
        let options = &$conv.options;
        let mut attributes =
            create_window_attributes(&$conv.weight.shape[2..], &options.stride, &$padding);
        attributes.push(("dilations", options.dilation[..].into()));
        attributes.push(("group", options.groups.into()));
        attributes
    }};
    (transposed $conv:ident) => {{
        let mut attributes = convolution!($conv, to_symmetric_padding($conv.options.padding));
        attributes.push(("output_padding", $conv.options.padding_out[..].into()));
        attributes
    }};
}

/// The attributes of pooling, from its size, stride and padding.
fn create_pooling_attributes<const N: usize>(
    [size, stride, padding]: [[usize; N]; 3],
    ceil_mode: bool,
    extra_attribute: (&'static str, Attribute),
) -> Attributes {
    let mut attributes = create_window_attributes(&size, &stride, &to_symmetric_padding(padding));
    attributes.extend([
        create_bool_attribute("ceil_mode", ceil_mode),
        extra_attribute,
    ]);
    attributes
}

/// `$axes` converts a field to an array.
macro_rules! pooling {
    (max $pool:ident, $axes:expr) => {
        pooling!(
            $pool,
            $axes,
            ("dilations", $axes($pool.dilation)[..].into())
        )
    };
    (mean $pool:ident, $axes:expr) => {
        pooling!(
            $pool,
            $axes,
            create_bool_attribute("count_include_pad", $pool.count_include_pad)
        )
    };
    ($pool:ident, $axes:expr, $extra_attribute:expr) => {{
        let fields = [$pool.kernel_size, $pool.stride, $pool.padding];
        create_pooling_attributes(fields.map($axes), $pool.ceil_mode, $extra_attribute)
    }};
}

impl OperationContext<'_> {
    pub(super) fn translate_layer(&self, operation: &ModuleOperationIr) -> OutputViews {
        use ModuleOperationIr::*;
        let create_epsilon_attribute =
            |value: ScalarIr| vec![("epsilon", Attribute::Float(value.elem()))];
        let (to_1d, to_2d) = (|len: usize| [len], |lengths: [usize; 2]| lengths);
        let (op_type, attributes) = match operation {
            Conv1d(conv) => ("Conv", convolution!(conv, conv.options.padding)),
            Conv2d(conv) => ("Conv", convolution!(conv, conv.options.padding)),
            Conv3d(conv) => (
                "Conv",
                convolution!(conv, to_symmetric_padding(conv.options.padding)),
            ),
            ConvTranspose1d(conv) => ("ConvTranspose", convolution!(transposed conv)),
            ConvTranspose2d(conv) => ("ConvTranspose", convolution!(transposed conv)),
            ConvTranspose3d(conv) => ("ConvTranspose", convolution!(transposed conv)),
            AvgPool1d(pool) => ("AveragePool", pooling!(mean pool, to_1d)),
            AvgPool2d(pool) => ("AveragePool", pooling!(mean pool, to_2d)),
            MaxPool1d(pool) => ("MaxPool", pooling!(max pool, to_1d)),
            MaxPool2d(pool) => ("MaxPool", pooling!(max pool, to_2d)),
            MaxPool1dWithIndices(pool) => {
                return self.translate_max_pool(pooling!(max pool, to_1d));
            }
            MaxPool2dWithIndices(pool) => {
                return self.translate_max_pool(pooling!(max pool, to_2d));
            }
            AdaptiveAvgPool1d(_) | AdaptiveAvgPool2d(_) | AdaptiveAvgPool3d(_) => {
                return self.translate_adaptive_pool();
            }
            BatchNorm(norm) => ("BatchNormalization", create_epsilon_attribute(norm.epsilon)),
            LayerNorm(norm) => ("LayerNormalization", create_epsilon_attribute(norm.epsilon)),
            Embedding(_) => return self.translate_gather("Gather", &[]),
            Linear(_) => return self.translate_linear(),
            Attention(attention) => return self.translate_attention(attention),
            Interpolate(resize) => return self.translate_resize(&resize.options),
            _ => return reject_operation(),
        };
        self.apply_nchw_op(op_type, &attributes)
    }

    fn apply_nchw_op(
        &self,
        op_type: &'static str,
        attributes: &[(&'static str, Attribute)],
    ) -> OutputViews {
        self.wrap_output(
            self.builder
                .add_node(op_type, &self.materialize_inputs(), attributes),
        )
    }

    /// ONNX's indices are into the flattened tensor, and Burn's into one channel's plane.
    fn translate_max_pool(&self, attributes: Attributes) -> OutputViews {
        let builder = self.builder;
        let values = builder.add_node("MaxPool", &[self.materialize_input(0)], &attributes);
        let mut plane_len = 1;
        for len in &self.inputs[0].shape[2..] {
            plane_len *= len.to_constant()? as i64;
        }
        let indices = builder.add_op(
            "Mod",
            &[
                builder.add_value(ValueSource::SecondOutput(values)),
                builder.add_int_vector([plane_len]),
            ],
        );
        let indices = builder.cast(indices, DType::I64, self.output_dtype(1))?;
        Ok(self.wrap_outputs(
            &[values, indices],
            create_identity_order(self.traced.shape.len()),
        ))
    }

    fn translate_adaptive_pool(&self) -> OutputViews {
        let (mut sizes, mut is_global) = (Vec::new(), true);
        for (input_size, output_size) in self.inputs[0].shape.iter().zip(&self.traced.shape).skip(2)
        {
            let (input_size, output_size) = (input_size.to_constant()?, output_size.to_constant()?);
            ensure!(
                input_size % output_size == 0,
                "adaptive pooling requires the input size {input_size} to be a multiple of the output size {output_size}"
            );
            sizes.push(input_size / output_size);
            is_global &= output_size == 1;
        }
        let padding = vec![(0, 0); sizes.len()];
        match is_global {
            true => self.apply_nchw_op("GlobalAveragePool", &[]),
            false => self.apply_nchw_op(
                "AveragePool",
                &create_window_attributes(&sizes, &sizes, &padding),
            ),
        }
    }

    fn translate_linear(&self) -> OutputViews {
        self.wrap_output(match self.inputs.get(2) {
            Some(bias) => self
                .builder
                .add_op("Add", &[self.add_matmul(), bias.materialize(self.builder)]),
            None => self.add_matmul(),
        })
    }

    fn translate_attention(&self, attention: &AttentionOpIr) -> OutputViews {
        let (builder, options) = (self.builder, &attention.options);
        ensure!(
            attention.mask.is_none() && options.softcap.is_none() && !options.is_causal,
            "attention masks and softcap are unsupported; pass the mask as a bias instead"
        );
        let default_scale = (self.inputs[0].shape[3].to_constant()? as f64)
            .sqrt()
            .recip();
        let scale = self.add_float(options.scale.map_or(default_scale, ScalarIr::elem));
        let keys = self.inputs[1].swap_axes(2, 3).materialize(builder);
        let mut scores = builder.add_op(
            "Mul",
            &[
                builder.add_op("MatMul", &[self.materialize_input(0), keys]),
                scale,
            ],
        );
        if attention.attn_bias.is_some() {
            scores = builder.add_op("Add", &[scores, self.materialize_input(3)]);
        }
        self.wrap_output(builder.add_op(
            "MatMul",
            &[
                builder.add_op("Softmax", &[scores]),
                self.materialize_input(2),
            ],
        ))
    }

    fn translate_resize(&self, options: &InterpolateOptionsIr) -> OutputViews {
        let interpolated_coordinates = match options.align_corners {
            true => "align_corners",
            false => "half_pixel",
        };
        let (mode, coordinates, rounding) = match options.mode {
            InterpolateModeIr::Nearest => ("nearest", "asymmetric", "floor"),
            InterpolateModeIr::NearestExact => ("nearest", "half_pixel", "round_prefer_ceil"),
            InterpolateModeIr::Bilinear => ("linear", interpolated_coordinates, "floor"),
            InterpolateModeIr::Bicubic => ("cubic", interpolated_coordinates, "floor"),
            InterpolateModeIr::Lanczos3 => bail!("ONNX has no Lanczos filter"),
        };
        let (builder, absent) = (self.builder, self.builder.add_value(ValueSource::Absent));
        let inputs = [
            self.materialize_input(0),
            absent,
            absent,
            builder.add_dim_vector(&self.traced.shape),
        ];
        let attributes = [
            ("mode", mode.into()),
            ("coordinate_transformation_mode", coordinates.into()),
            ("nearest_mode", rounding.into()),
        ];
        self.wrap_output(builder.add_node("Resize", &inputs, &attributes))
    }

    pub(super) fn translate_grid_sample(&self, options: &GridSampleOptionsIr) -> OutputViews {
        let mode = match options.mode {
            InterpolateModeIr::Nearest => "nearest",
            InterpolateModeIr::Bilinear => "bilinear",
            _ => bail!("unsupported grid sample mode, expected nearest or bilinear"),
        };
        let padding = match options.padding_mode {
            GridSamplePaddingModeIr::Zeros => "zeros",
            GridSamplePaddingModeIr::Border => "border",
            GridSamplePaddingModeIr::Reflection => "reflection",
        };
        let attributes = [
            ("mode", mode.into()),
            ("padding_mode", padding.into()),
            create_bool_attribute("align_corners", options.align_corners),
        ];
        self.apply_nchw_op("GridSample", &attributes)
    }
}
