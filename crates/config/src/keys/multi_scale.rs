//! The `TRAIN.MULTI_SCALE` section.

use serde_json::Value as Json;

use super::Violation;
use crate::error::Result;
use crate::field::Field;
use crate::node::Node;
use crate::schema::{KeyShape, section};
use crate::{Size, get_scales};

section! {
    /// The sizes that training samples from. They always include the model's input size.
    pub struct MultiScaleKeys {
        /// The number of evenly spaced sizes from the minimum to the maximum; 0 disables this.
        n_scale: usize = "5", Between(0, 64), Fixed;
        /// The minimum height. Unset, 5/7 of the model's height: 160 for 224.
        min_h: Option<usize> = "null", Between(8, 4096), Fixed;
        /// The maximum height. Unset, 10/7 of the model's height: 320 for 224.
        max_h: Option<usize> = "null", Between(8, 4096), Fixed;
        /// The minimum width. Unset, 5/7 of the model's width.
        min_w: Option<usize> = "null", Between(8, 4096), Fixed;
        /// The maximum width. Unset, 10/7 of the model's width.
        max_w: Option<usize> = "null", Between(8, 4096), Fixed;
        /// Each side is rounded to a multiple of this.
        check_scale_div_factor: usize = "32", Between(1, 4096), Fixed;
    }
}

/// [`MultiScaleKeys`], for which `true` selects the defaults and `false` disables multi-scale training.
#[derive(Clone, Debug, PartialEq)]
pub struct MultiScale(pub MultiScaleKeys);

impl MultiScale {
    /// The configured minimum and maximum size.
    fn get_size_range(&self, base: Size) -> [Size; 2] {
        let MultiScaleKeys {
            min_h,
            max_h,
            min_w,
            max_w,
            ..
        } = self.0;
        [(min_h, min_w, 5), (max_h, max_w, 10)].map(|(height, width, sevenths)| Size {
            height: height.unwrap_or(base.height * sevenths / 7),
            width: width.unwrap_or(base.width * sevenths / 7),
        })
    }

    pub(super) fn find_violation(&self, base: Size) -> Violation {
        let [min, max] = self.get_size_range(base);
        let is_reversed = min.height > max.height || min.width > max.width;
        (self.0.n_scale > 0 && is_reversed).then_some((
            "TRAIN.MULTI_SCALE",
            "expected MIN_H up to MAX_H, and MIN_W up to MAX_W",
        ))
    }

    pub(super) fn list_sizes(&self, base: Size) -> Vec<Size> {
        let [min, max] = self.get_size_range(base);
        get_scales(
            self.0.n_scale,
            base,
            min,
            max,
            self.0.check_scale_div_factor,
        )
    }
}

impl Field for MultiScale {
    fn describe_type() -> String {
        "true, false or a mapping of keys".into()
    }

    fn shape() -> KeyShape {
        MultiScaleKeys::shape()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        let Some(is_enabled) = bool::read(node, key)?.or(node.is_unset().then_some(false)) else {
            return Ok(MultiScaleKeys::read(node, key)?.map(Self));
        };
        let defaults =
            MultiScaleKeys::read(&crate::node::Value::Null.into_node(&node.origin), key)?;
        Ok(defaults.map(|scales| {
            Self(MultiScaleKeys {
                n_scale: if is_enabled { scales.n_scale } else { 0 },
                ..scales
            })
        }))
    }

    fn to_json(&self) -> Json {
        self.0.to_json()
    }
}
