//! The crop that HMR 2.0, HaMeR and CameraHMR use for inference, which their configs do not state.

use anyhow::Result;
use baton_config::{Config, HeadKind, Task};
use baton_models::files::is_torch_file;
use serde_json::{Value, json};

use crate::conventions::Conventions;

/// The loaders of HMR 2.0 and HaMeR add this `MODEL.BBOX_SHAPE` to the config of a ViT.
const BOX_SHAPE: [usize; 2] = [192, 256];

/// The unset keys of `config` that upstream's inference sets, if the weights at `location` are
/// from upstream. `location` is not a checkpoint of Baton, which is cropped as in its validation.
pub fn list_upstream_crop_keys(
    config: &Config,
    location: &str,
) -> Result<Vec<(&'static str, Value)>> {
    let (model, mut keys) = (&config.model, Vec::new());
    let is_upstream_model = model.task == Task::Hmr
        && matches!(model.head_kind(), HeadKind::Decoder(_))
        && config.vit().is_some();
    // Each of upstream's configs has this key, and no preset does.
    let is_upstream_config = ["SMPL_HEAD", "MANO_HEAD"]
        .iter()
        .any(|head| config.is_set(&format!("MODEL.{head}.IN_CHANNELS")));
    if !is_upstream_model || !(is_upstream_config || is_torch_file(location)?) {
        return Ok(keys);
    }
    if model.bbox_shape.is_none() && !config.has_full_image_camera() {
        keys.push(("MODEL.BBOX_SHAPE", json!(BOX_SHAPE)));
    }
    if model.bbox_padding.is_none()
        && let Some(padding) = Conventions::from_config(config).upstream_box_padding
    {
        keys.push(("MODEL.BBOX_PADDING", json!(padding)));
    }
    Ok(keys)
}
