//! The constraints on HMR's keys, and the conditions under which they are read.

use crate::keys::Violation;
use crate::requests::{KeyKind, Rule};
use crate::{HeadKind, Protocol, Settings, Size, Task};

const HAND_KEYPOINT_COUNT: usize = 21;

pub(super) const SHARD_FILTER_KEYS: &str = "DATASETS.SUPPRESS_KP_CONF_THRESH DATASETS.SUPPRESS_BETAS_THRESH \
    DATASETS.SUPPRESS_BAD_POSES DATASETS.POSE_HISTOGRAM DATASETS.POSES_BETAS_SIMULTANEOUS \
    DATASETS.FILTER_NO_POSES DATASETS.FILTER_NUM_KP DATASETS.FILTER_NUM_KP_THRESH \
    DATASETS.FILTER_REPROJ_THRESH DATASETS.FILTER_MIN_BBOX_SIZE DATASETS.BETAS_REG";
const SAMPLE_WEIGHT_KEYS: &str = "LOSS_WEIGHTS.KEYPOINTS_3D_EXP LOSS_WEIGHTS.KEYPOINTS_2D_EXP \
    LOSS_WEIGHTS.GLOBAL_ORIENT_EXP LOSS_WEIGHTS.BODY_POSE_EXP LOSS_WEIGHTS.BETAS_EXP";

#[rustfmt::skip]
pub(super) fn list_rules(settings: &Settings) -> Vec<Rule> {
    use KeyKind::{LossWeight, Other};
    const FLOW: &str = "MODEL.FLOW, and neither MODEL.SMPL_HEAD nor MODEL.MANO_HEAD";
    const HEAD_KEYS: &[&str] = &["MODEL.FLOW", "MODEL.SMPL_HEAD", "MODEL.MANO_HEAD"];
    let Settings { model, train, datasets, .. } = settings;
    let is_flow = matches!(model.head_kind(), HeadKind::Flow(_));
    let is_decoder = matches!(model.head_kind(), HeadKind::Decoder(_));
    let is_adversarial = settings.loss_weights.adversarial > 0.0;
    let mut entries = datasets.train.iter().chain(&datasets.val);
    let may_have_shards = datasets.train.is_empty() || entries.any(|entry| entry.urls.is_some());
    vec![
        Rule::new("LOSS_WEIGHTS.NLL LOSS_WEIGHTS.ORTHOGONAL", LossWeight(HEAD_KEYS), is_flow, FLOW),
        Rule::new(SAMPLE_WEIGHT_KEYS, LossWeight(HEAD_KEYS), is_flow, FLOW),
        Rule::new(SAMPLE_WEIGHT_KEYS, LossWeight(&["TRAIN.NUM_TRAIN_SAMPLES"]), train.num_train_samples > 1,
            "TRAIN.NUM_TRAIN_SAMPLES above 1"),
        Rule::new("MODEL.FLOW MODEL.FC_HEAD TRAIN.NUM_TEST_SAMPLES TRAIN.SMPL_PARAM_NOISE_RATIO EXTRA.NUM_LOG_SAMPLES_PER_IMAGE",
            Other, is_flow, FLOW),
        Rule::new("MODEL.HEAD", Other, !is_flow && !is_decoder, "the regressor, which MODEL.FLOW, SMPL_HEAD and MANO_HEAD replace"),
        Rule::new("TRAIN.SUMMED_BATCH_SIZE", Other, is_decoder, "MODEL.SMPL_HEAD or MODEL.MANO_HEAD"),
        Rule::new("TRAIN.NUM_TRAIN_SAMPLES", Other, is_flow || is_adversarial, "MODEL.FLOW, or LOSS_WEIGHTS.ADVERSARIAL above 0"),
        Rule::new("DATASETS.MOCAP", Other, is_adversarial || datasets.has_mocap_poses(),
            "LOSS_WEIGHTS.ADVERSARIAL above 0, or a Synthetic training set with MOCAP_RATE above 0"),
        Rule::new("EXTRA.FOCAL_LENGTH", Other, !settings.has_full_image_camera(), "MODEL.CAMERA: crop"),
        Rule::new("MANO", Other, settings.is_hand(), "MODEL.MANO_HEAD"),
        Rule::new("SMPL", Other, !settings.is_hand(), "a body, and MODEL.MANO_HEAD selects a hand"),
        Rule::new("SMPL.GENDER SMPL.MODEL_TYPE SMPL.NUM_BETAS SMPL.SMPLX_TO_SMPL SMPL.LABEL_MODEL_PATH", Other,
            settings.smpl.model_path.is_some(), "SMPL.MODEL_PATH"),
        Rule::new("SMPL.JOINT_REGRESSOR_H36M", Other, datasets.val.iter().any(|entry| entry.protocol == Some(Protocol::ThreeDpw)),
            "a validation set with PROTOCOL: 3dpw"),
        Rule::new(SHARD_FILTER_KEYS, Other, may_have_shards, "a dataset of tar shards (URLS)"),
        Rule::new("DATASETS.POSE_HISTOGRAM", Other, datasets.suppress_bad_poses, "DATASETS.SUPPRESS_BAD_POSES: true"),
    ]
}

pub(super) fn find_violation(settings: &Settings) -> Violation {
    find_hand_violation(settings)
        .or_else(|| find_size_violation(settings))
        .or_else(|| find_field_of_view_violation(settings))
        .or_else(|| find_protocol_violation(settings))
        .or_else(|| find_synthetic_input_violation(settings))
}

/// Evaluation must not depend on the training data, which `baton eval` does not read.
fn find_synthetic_input_violation(settings: &Settings) -> Violation {
    (settings.datasets.val.iter())
        .any(|entry| entry.mocap_rate.is_some() || entry.backgrounds.is_some())
        .then_some((
            "DATASETS.VAL",
            "an entry has MOCAP_RATE or BACKGROUNDS, which apply only in DATASETS.TRAIN",
        ))
}

fn find_protocol_violation(settings: &Settings) -> Violation {
    let datasets = &settings.datasets;
    let mut protocols = datasets.val.iter().filter_map(|entry| entry.protocol);
    if datasets.train.iter().any(|entry| entry.protocol.is_some()) {
        Some((
            "DATASETS.TRAIN",
            "an entry has a PROTOCOL, which applies only in DATASETS.VAL; set it to null here",
        ))
    } else if protocols.any(|protocol| protocol.has_smpl_labels() == settings.is_hand()) {
        Some((
            "DATASETS.VAL",
            "a PROTOCOL does not suit the model: `freihand` needs MODEL.MANO_HEAD, and the others a body",
        ))
    } else {
        None
    }
}

fn find_field_of_view_violation(settings: &Settings) -> Violation {
    let datasets = &settings.datasets;
    let splits = [
        ("DATASETS.TRAIN", &datasets.train),
        ("DATASETS.VAL", &datasets.val),
    ];
    splits.into_iter().find_map(|(key, entries)| {
        let mut ranges = entries.iter().filter_map(|entry| entry.field_of_view);
        (ranges.any(|[min, max]| min > max))
            .then_some((key, "a FIELD_OF_VIEW is descending; expected [min, max]"))
    })
}

fn find_hand_violation(settings: &Settings) -> Violation {
    let entries = settings.datasets.val.iter();
    let mut evaluated_keypoints = entries.flat_map(|entry| entry.keypoint_list.iter().flatten());
    if !settings.is_hand() {
        None
    } else if settings.model.smpl_head.is_some() {
        Some((
            "MODEL.MANO_HEAD",
            "conflicts with MODEL.SMPL_HEAD; set one of them to null",
        ))
    } else if settings.extra.pelvis_ind >= HAND_KEYPOINT_COUNT {
        Some((
            "EXTRA.PELVIS_IND",
            "a hand's keypoints are 0 to 20, and 0 is the wrist",
        ))
    } else if evaluated_keypoints.any(|&keypoint| keypoint >= HAND_KEYPOINT_COUNT) {
        Some((
            "DATASETS.VAL",
            "a KEYPOINT_LIST has an index outside a hand's keypoints, 0 to 20",
        ))
    } else if settings.datasets.config.extreme_crop_aug_rate > 0.0 {
        Some((
            "DATASETS.CONFIG.EXTREME_CROP_AUG_RATE",
            "crops to parts of a body; expected 0 for hands",
        ))
    } else {
        None
    }
}

fn find_size_violation(settings: &Settings) -> Violation {
    let (model, size) = (&settings.model, settings.model.size());
    if model.task != Task::Hmr {
        None
    } else if size != Size::square(model.image_size) {
        let key = match size.height == model.image_size {
            true => "MODEL.RESIZE_WIDTH",
            false => "MODEL.RESIZE_HEIGHT",
        };
        Some((
            key,
            "the hmr task's crops are square; set MODEL.IMAGE_SIZE alone",
        ))
    } else if settings
        .train_sizes()
        .iter()
        .any(|size| size.height != size.width)
    {
        Some((
            "TRAIN.MULTI_SCALE",
            "the hmr task's crops are square; give heights and widths the same range",
        ))
    } else {
        None
    }
}
