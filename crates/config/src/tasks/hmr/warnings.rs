//! Where a config of ProHMR, HMR 2.0 or HaMeR behaves differently in Baton than upstream.

use crate::{DatasetKind, HeadKind, Settings, Task};

/// A warning for each such difference that applies to `settings`.
pub(super) fn list_upstream_warnings(settings: &Settings) -> Vec<String> {
    let Settings {
        general,
        model,
        datasets,
        ..
    } = settings;
    // A config with another head, or without upstream's only dataset format, is not upstream's.
    let has_upstream_data =
        (datasets.train.iter()).any(|entry| entry.kind == DatasetKind::ImageDataset);
    if model.task != Task::Hmr || model.head_kind() == HeadKind::Regressor || !has_upstream_data {
        return Vec::new();
    }
    let is_decoder = matches!(model.head_kind(), HeadKind::Decoder(_));
    let is_adversarial = is_decoder && settings.loss_weights.adversarial > 0.0;
    let total_steps = general.total_steps.unwrap_or(0);
    let warnings = [
        (
            is_adversarial && total_steps > 1,
            format!(
                "A step is one batch here. Lightning also counts the discriminator's optimizer step, so \
                 upstream's TOTAL_STEPS of {total_steps} is {} batches; LOG_STEPS and CHECKPOINT_STEPS likewise.",
                total_steps / 2
            ),
        ),
        (
            is_decoder,
            "Losses are means over the batch, where upstream sums over each GPU's batch: logged losses and \
             the logged gradient norm are smaller by that batch size."
                .into(),
        ),
        (
            settings.has_full_image_camera() && !datasets.val.is_empty(),
            "Validation uses each sample's labeled intrinsics. CameraHMR estimates them with a second network."
                .into(),
        ),
        (
            !settings.has_full_image_camera() && !datasets.val.is_empty(),
            format!(
                "Validation measures errors on {}, and on all samples at the end. Upstream logs one \
                 batch's losses.",
                general.val_batches.map_or("all of DATASETS.VAL (see GENERAL.VAL_BATCHES)".into(), |count| format!("{count} batch(es) of DATASETS.VAL"))
            ),
        ),
        (
            datasets.config.trans_aug_rate < 1.0 && datasets.config.trans_factor > 0.0,
            format!(
                "DATASETS.CONFIG.TRANS_AUG_RATE of {} takes effect. Upstream translates every box, equivalent to a rate of 1.",
                datasets.config.trans_aug_rate
            ),
        ),
        (
            general.time_to_run > 0.0,
            format!(
                "GENERAL.TIME_TO_RUN takes effect: after {} s the run saves and stops, and the same \
                 command resumes it. Upstream has no limit, equivalent to TIME_TO_RUN=0.",
                general.time_to_run
            ),
        ),
        (
            model.weights.is_none() && model.backbone.pretrained_weights.is_none(),
            "The backbone starts from random weights, where upstream loads ImageNet or ViTPose weights; \
             see MODEL.BACKBONE.PRETRAINED_WEIGHTS."
                .into(),
        ),
        (
            model.backbone.freeze,
            "MODEL.BACKBONE.FREEZE takes effect. Upstream's public code ignores it.".into(),
        ),
    ];
    warnings
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
}
