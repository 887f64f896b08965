//! The keys of human mesh recovery.

mod body;
mod camera;
mod defaults;
mod heads;
mod losses;
mod rules;
mod warnings;

pub use body::*;
pub use camera::CameraModel;
pub(crate) use defaults::record_summed_batch_size;
pub use heads::*;
pub(crate) use losses::LOSS_WEIGHT_ALIASES;
pub use losses::LossWeights;

use super::{DatasetKind, DatasetSchema, Settings, TaskSchema};

pub(super) const SCHEMA: TaskSchema = TaskSchema {
    key_patterns: &[
        "SMPL",
        "MANO",
        "EXTRA.FOCAL_LENGTH",
        "EXTRA.PELVIS_IND",
        "EXTRA.POSED_KEYPOINTS_3D",
        "EXTRA.NUM_LOG_SAMPLES_PER_IMAGE",
        "MODEL.BBOX_SHAPE",
        "MODEL.BBOX_PADDING",
        "MODEL.CAMERA",
        "MODEL.HEAD",
        "MODEL.SMPL_HEAD",
        "MODEL.MANO_HEAD",
        "MODEL.FLOW",
        "MODEL.FC_HEAD",
        "TRAIN.NUM_TRAIN_SAMPLES",
        "TRAIN.NUM_TEST_SAMPLES",
        "TRAIN.SMPL_PARAM_NOISE_RATIO",
        "TRAIN.SUMMED_BATCH_SIZE",
        "DATASETS.MOCAP",
        "DATASETS.BORDER_MODE",
        "DATASETS.USE_SKIMAGE_ANTIALIAS",
        "DATASETS.*.*.KEYPOINT_LIST",
        "DATASETS.*.*.PROTOCOL",
        "DATASETS.*.*.SCALE_UNIT",
        "DATASETS.*.*.FIELD_OF_VIEW",
        "DATASETS.*.*.MOCAP_RATE",
        "DATASETS.*.*.BACKGROUNDS",
        "DATASETS.CONFIG.SCALE_FACTOR",
        "DATASETS.CONFIG.ROT_FACTOR",
        "DATASETS.CONFIG.ROT_AUG_RATE",
        "DATASETS.CONFIG.TRANS_FACTOR",
        "DATASETS.CONFIG.TRANS_AUG_RATE",
        "DATASETS.CONFIG.COLOR_SCALE",
        "DATASETS.CONFIG.DO_FLIP",
        "DATASETS.CONFIG.FLIP_AUG_RATE",
        "DATASETS.CONFIG.EXTREME_CROP_AUG_RATE",
        "DATASETS.CONFIG.EXTREME_CROP_AUG_LEVEL",
        "DATASETS.CONFIG.USE_ALB",
        "DATASETS.CONFIG.ALB_PROB",
        "DATASETS.CONFIG.OCCLUDERS",
        "DATASETS.CONFIG.OCCLUSION_AUG_RATE",
        "DATASETS.CONFIG.ERASE_AUG_RATE",
        rules::SHARD_FILTER_KEYS,
    ],
    loss_weight_patterns: &[("LOSS_WEIGHTS", &["MODEL.TASK"])],
    datasets: &[
        DatasetSchema {
            exclusive_keys: &[
                "URLS",
                "KEYPOINTS_3D_UNIT",
                "USE_POSE",
                "USE_BETAS",
                "ROTATE_IMAGES",
                "FLAT_HAND_MEAN",
                "PADDED_BOXES",
            ],
            ..DatasetSchema::new(DatasetKind::ImageDataset)
        },
        DatasetSchema {
            exclusive_keys: &["HAND_SIDE", "KEYPOINT_NAMES", "PADDED_BOXES"],
            ..DatasetSchema::new(DatasetKind::CocoKeypoints)
        },
    ],
    apply_defaults: defaults::apply_defaults,
    find_violation: rules::find_violation,
    derive_values: |settings, root| {
        defaults::derive_summed_loss_keys(settings, root);
        camera::derive_camera_keys(settings);
    },
    list_rules: rules::list_rules,
    list_warnings: warnings::list_upstream_warnings,
    ..TaskSchema::EMPTY
};

impl Settings {
    /// Whether the model is a hand model, with MANO's 16 joints and 21 keypoints.
    pub fn is_hand(&self) -> bool {
        self.model.mano_head.is_some()
    }
}
