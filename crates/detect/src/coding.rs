//! The encoding of the network's outputs: boxes as offsets from priors, and classes as columns.

use anyhow::{Result, bail};
use baton_config::{CodeType, Config};
use burn::tensor::{Device, Tensor};
use glam::{Vec2, Vec4, Vec4Swizzles};

use crate::{Corners, Parameters};

fn to_center_and_size(corners: Corners) -> (Vec2, Vec2) {
    let corners = Vec4::from(corners);
    (
        (corners.xy() + corners.zw()) / 2.0,
        corners.zw() - corners.xy(),
    )
}

/// Every code type is `origin + offsets * scale`, which holds either the corners or the center
/// and the logarithm of the size divided by the prior's size.
fn compute_origin_and_scale(code_type: CodeType, prior: Corners, variance: [f32; 4]) -> [Vec4; 2] {
    let (center, size) = to_center_and_size(prior);
    let (origin, scale) = match code_type {
        CodeType::Corner => (prior.into(), Vec4::ONE),
        CodeType::CornerSize => (prior.into(), (size, size).into()),
        CodeType::CenterSize => ((center, Vec2::ZERO).into(), Vec4::from((size, Vec2::ONE))),
    };
    [origin, scale * Vec4::from(variance)]
}

/// Converts between a box and its four offsets from a prior. Each offset is multiplied by its variance.
pub trait BoxCoder {
    /// The box that `offsets` encode. It is not clipped.
    fn decode(self, prior: Corners, variance: [f32; 4], offsets: [f32; 4]) -> Corners;

    /// The inverse of [`decode`](Self::decode).
    fn encode(self, prior: Corners, variance: [f32; 4], corners: Corners) -> [f32; 4];
}

impl BoxCoder for CodeType {
    fn decode(self, prior: Corners, variance: [f32; 4], offsets: [f32; 4]) -> Corners {
        let [origin, scale] = compute_origin_and_scale(self, prior, variance);
        let decoded = origin + Vec4::from(offsets) * scale;
        if self != Self::CenterSize {
            return decoded.into();
        }
        let half_extent = to_center_and_size(prior).1 * decoded.zw().exp() / 2.0;
        Vec4::from((decoded.xy() - half_extent, decoded.xy() + half_extent)).into()
    }

    fn encode(self, prior: Corners, variance: [f32; 4], corners: Corners) -> [f32; 4] {
        let [origin, scale] = compute_origin_and_scale(self, prior, variance);
        let decoded = match self {
            Self::CenterSize => {
                let (center, size) = to_center_and_size(corners);
                (center, (size / to_center_and_size(prior).1).map(f32::ln)).into()
            }
            _ => Vec4::from(corners),
        };
        ((decoded - origin) / scale).into()
    }
}

/// How the network's outputs encode classes and boxes.
#[derive(Clone, Copy)]
pub(crate) struct OutputEncoding {
    /// The number of scores per prior: one for each class, and one for the background.
    pub column_count: usize,
    /// The background's column. If it has no label, it is the last one, which is never output.
    pub background_column: usize,
    pub code_type: CodeType,
    /// The multipliers of the offsets: all 1 with `VARIANCE_ENCODED_IN_TARGET`.
    pub variance: [f32; 4],
}

impl OutputEncoding {
    pub fn new(config: &Config, parameters: &Parameters, class_count: usize) -> Result<Self> {
        let variance = match config.detect.priors.variance[..] {
            [shared] => [shared; 4],
            [x, y, width, height] => [x, y, width, height],
            ref other => bail!("DETECT.PRIORS.VARIANCE is {other:?}; expected 1 number or 4"),
        };
        Ok(Self {
            column_count: class_count + 1,
            background_column: usize::try_from(parameters.background_label_id)
                .unwrap_or(class_count),
            code_type: parameters.code_type,
            variance: match parameters.variance_encoded_in_target {
                true => [1.0; 4],
                false => variance.map(|factor| factor as f32),
            },
        })
    }

    pub fn class_to_label(&self, class: usize) -> usize {
        class + usize::from(class >= self.background_column)
    }

    pub fn label_to_class(&self, label: usize) -> usize {
        label - usize::from(label > self.background_column)
    }
}

/// [`BoxCoder::decode`] for all priors, on a device. Each tensor is `[1, boxes, 4 or 2]`.
pub(crate) struct BoxDecoder {
    origin: Tensor<3>,
    scale: Tensor<3>,
    half_size: Option<Tensor<3>>,
}

impl BoxDecoder {
    pub fn new(
        code_type: CodeType,
        priors: &[Corners],
        variance: [f32; 4],
        device: &Device,
    ) -> Self {
        let upload_values = |values: Vec<f32>| {
            let dims = [1, priors.len(), values.len() / priors.len()];
            baton_kernels::create_tensor(values, dims, device)
        };
        let [origin, scale] = [0, 1].map(|index| {
            let get_values =
                |&prior| compute_origin_and_scale(code_type, prior, variance)[index].to_array();
            upload_values(priors.iter().flat_map(get_values).collect())
        });
        let get_half_size = |&prior| (to_center_and_size(prior).1 / 2.0).to_array();
        Self {
            origin,
            scale,
            half_size: (code_type == CodeType::CenterSize)
                .then(|| upload_values(priors.iter().flat_map(get_half_size).collect())),
        }
    }

    /// From offsets to corners, both `[batch, boxes, 4]`.
    pub fn decode(&self, offsets: Tensor<3>) -> Tensor<3> {
        let decoded = offsets * self.scale.clone() + self.origin.clone();
        let Some(half_size) = &self.half_size else {
            return decoded;
        };
        let center = decoded.clone().narrow(2, 0, 2);
        let half_extent = decoded.narrow(2, 2, 2).exp() * half_size.clone();
        Tensor::cat(
            vec![center.clone() - half_extent.clone(), center + half_extent],
            2,
        )
    }
}
