//! Behavior that ProHMR, HMR 2.0 and HaMeR hard-code, as defaults of Baton's keys.
//!
//! Each is written into the keys while loading, so a saved config keeps the behavior that its
//! run had, and a resume lists any change.

use crate::node::{Node, Value};
use crate::{HeadKind, Settings, Task, scalar};

/// Keys that all of upstream's training configs have, and that Baton does not read.
const UPSTREAM_MARKERS: [&str; 5] = [
    "TRAIN.LOSS_REDUCTION",
    "TRAIN.POSE_2D_NOISE_RATIO",
    "MODEL.BACKBONE.OUT_CHANNELS",
    "MODEL.SMPL_HEAD.IN_CHANNELS",
    "MODEL.MANO_HEAD.IN_CHANNELS",
];

/// HaMeR's values for hands. Left hands are mirrored into right ones, so flipping is disabled.
const HAND_DEFAULTS: [(&str, &str); 4] = [
    ("EXTRA.PELVIS_IND", "0"),
    ("DATASETS.CONFIG.DO_FLIP", "false"),
    ("DATASETS.CONFIG.FLIP_AUG_RATE", "0"),
    ("DATASETS.CONFIG.EXTREME_CROP_AUG_RATE", "0"),
];

/// Removes the keys of unused heads, and adds the defaults of the selected one.
pub(super) fn apply_defaults(root: &mut Node) {
    let hand_origin = root
        .find_set("MODEL.MANO_HEAD")
        .map(|head| head.origin.clone());
    // HMR 2.0's dumped configs contain the keys of a flow that it never builds.
    if hand_origin.is_some() || root.find_set("MODEL.SMPL_HEAD").is_some() {
        root.take("MODEL.FLOW");
        root.take("MODEL.FC_HEAD");
    }
    if let Some(origin) = hand_origin {
        for (key, value) in HAND_DEFAULTS {
            root.set_default(key, Value::from_plain_scalar(value).into_node(&origin));
        }
    }
    apply_upstream_defaults(root);
}

/// Whether `root` is one of upstream's configs, and not one that a run saved.
fn is_upstream_config(root: &Node) -> bool {
    (UPSTREAM_MARKERS.iter()).any(|key| {
        root.find(key)
            .is_some_and(|node| node.origin.is_user_input())
    })
}

/// ProHMR initializes its ResNet with torchvision's ImageNet weights, and all of upstream's loaders ignore EXIF.
fn apply_upstream_defaults(root: &mut Node) {
    let is_resnet = (root.find("MODEL.BACKBONE.TYPE")).is_none_or(|kind| kind.has_text("resnet"));
    let is_hmr = (root.find("MODEL.TASK")).is_none_or(|task| task.has_text("hmr"));
    if is_upstream_config(root) && is_hmr {
        let origin = root.origin.clone().into_generated();
        root.set_default(
            "DATASETS.EXIF_ORIENTATION",
            Value::from_plain_scalar("false").into_node(&origin),
        );
    }
    if is_upstream_config(root) && is_hmr && is_resnet && root.find_set("MODEL.FLOW").is_some() {
        let layer_count = (root.find("MODEL.BACKBONE.NUM_LAYERS"))
            .and_then(|node| scalar::parse_integer(node.as_text()?))
            .unwrap_or(50);
        let location = Value::Literal(format!("hf://timm/resnet{layer_count}.tv_in1k"));
        let origin = root.origin.clone().into_generated();
        root.set_default(
            "MODEL.BACKBONE.PRETRAINED_WEIGHTS",
            location.into_node(&origin),
        );
    }
}

/// Makes the batch size in upstream's file the default of `TRAIN.SUMMED_BATCH_SIZE`. Call it before
/// the overrides, so that splitting the batch over other GPUs does not change the loss.
pub(crate) fn record_summed_batch_size(root: &mut Node) {
    let has_decoder = (root
        .find_set("MODEL.SMPL_HEAD")
        .or(root.find_set("MODEL.MANO_HEAD")))
    .is_some();
    if is_upstream_config(root)
        && has_decoder
        && let Some(Node { value, origin }) = root.find_set("TRAIN.BATCH_SIZE").cloned()
    {
        root.set_default("TRAIN.SUMMED_BATCH_SIZE", value.into_node(&origin));
    }
}

/// HMR 2.0 and HaMeR sum their losses over one GPU's batch, where Baton takes the mean. Fills in
/// `TRAIN.SUMMED_BATCH_SIZE`, and converts `TRAIN.GRAD_CLIP_VAL` into a limit on the mean's gradient.
pub(super) fn derive_summed_loss_keys(settings: &mut Settings, root: &Node) {
    if settings.model.task != Task::Hmr
        || !matches!(settings.model.head_kind(), HeadKind::Decoder(_))
    {
        return;
    }
    let upstream_batch_size = if settings.is_hand() { 8 } else { 48 };
    let train = &mut settings.train;
    train.summed_batch_size.get_or_insert(upstream_batch_size);
    let is_user_limit =
        (root.find("TRAIN.GRAD_CLIP_VAL")).is_some_and(|node| node.origin.is_user_input());
    if is_user_limit && train.grad_clip_val > 0.0 {
        let rank_batch_size = train.batch_size * train.accumulate.batch_count();
        train.clip_grad_value = std::mem::take(&mut train.grad_clip_val) / rank_batch_size as f64;
        train.clip_grad = true;
    }
}
