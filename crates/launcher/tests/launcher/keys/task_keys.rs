//! Each key of a task or a head changes the logged metrics.

use crate::test_directory::TestDirectory;

const BASE: &str = "MODEL.BACKBONE.FREEZE=true GENERAL.MIXED_PRECISION=false GENERAL.TOTAL_STEPS=1 TRAIN.BATCH_SIZE=16";

/// Base overrides, and further overrides that must each change the metrics.
pub const TASK_OVERRIDES: &[(&str, &str)] = &[
    (
        "MODEL.FLOW.NUM_LAYERS=1 MODEL.FLOW.LAYER_HIDDEN_FEATURES=8 TRAIN.NUM_TEST_SAMPLES=2",
        "TRAIN.NUM_TRAIN_SAMPLES=3 TRAIN.NUM_TEST_SAMPLES=9 TRAIN.SMPL_PARAM_NOISE_RATIO=0.1 MODEL.FC_HEAD.NUM_FEATURES=8 \
         LOSS_WEIGHTS.KEYPOINTS_3D_EXP=1 LOSS_WEIGHTS.KEYPOINTS_2D_EXP=1 LOSS_WEIGHTS.GLOBAL_ORIENT_EXP=1 \
         LOSS_WEIGHTS.BODY_POSE_EXP=1 LOSS_WEIGHTS.BETAS_EXP=1 LOSS_WEIGHTS.ORTHOGONAL=1 LOSS_WEIGHTS.NLL=1",
    ),
    (
        "MODEL.TASK=classify",
        "MODEL.RESIZE_HEIGHT=24 MODEL.RESIZE_WIDTH=24 MODEL.COLOR_FORMAT=bgr MODEL.PIXEL_MEAN=9 MODEL.PIXEL_SCALE=0.1 \
         CLASSIFY.MULTI_LABEL=true CLASSIFY.LABEL_SMOOTHING=0.5 CLASSIFY.CROP_MODE=padded CLASSIFY.CROP_SCALE=[0.5,1] \
         CLASSIFY.CROP_RATIO=[1,2] CLASSIFY.CENTER_FRACTION=0.5 CLASSIFY.RESIZE_FILTER=nearest CLASSIFY.FLIP_RATE=0 \
         CLASSIFY.AUTO_AUGMENT=svhn",
    ),
    (
        "MODEL.TASK=classify CLASSIFY.AUTO_AUGMENT=svhn",
        "CLASSIFY.AUGMENT_INTERPOLATION=bicubic CLASSIFY.AUGMENT_FILL=99",
    ),
    (
        "MODEL.TASK=classify CLASSIFY.CROP_MODE=padded",
        "CLASSIFY.CROP_PADDING=9",
    ),
    (
        "MODEL.TASK=classify CLASSIFY.CROP_MODE=mnn CLASSIFY.CROP_FRACTION=[0.5,0.5]",
        "CLASSIFY.CROP_FRACTION=[1,1] CLASSIFY.RANDOM_CROP=true",
    ),
    (
        "MODEL.TASK=detect",
        "DETECT.LOC_WEIGHT=2 DETECT.OVERLAP_THRESHOLD=0.3 DETECT.NEG_POS_RATIO=1 DETECT.SHARE_LOCATION=false \
         DETECT.BACKGROUND_LABEL_ID=1 DETECT.CODE_TYPE=CORNER DETECT.VARIANCE_ENCODED_IN_TARGET=true \
         DETECT.AUGMENT.BRIGHTNESS=0 DETECT.AUGMENT.CONTRAST=0 DETECT.AUGMENT.SATURATION=0 DETECT.AUGMENT.HUE=0 \
         DETECT.AUGMENT.MAX_ZOOM_OUT=1 DETECT.AUGMENT.MIN_CROP=0.9",
    ),
    (
        // These values are for the feature maps of a ResNet.
        "MODEL.TASK=detect MODEL.BACKBONE.TYPE=resnet MODEL.BACKBONE.NUM_LAYERS=18",
        "DETECT.PRIORS.EXTRA_MAPS=1 DETECT.PRIORS.MIN_SIZES=[3,6,9] DETECT.PRIORS.MAX_SIZES=[97,98,99] \
         DETECT.PRIORS.ASPECT_RATIOS=[1.2] DETECT.PRIORS.STEPS=[7,15,30] DETECT.PRIORS.FLIP=false DETECT.PRIORS.CLIP=true \
         DETECT.PRIORS.OFFSET=0.2 DETECT.PRIORS.VARIANCE=[1,1,1,1]",
    ),
];

#[test]
fn each_task_key_changes_the_metrics() {
    let collect_metrics = |arguments: String| {
        TestDirectory::new()
            .run_training("tiny", &format!("{BASE} {arguments}"))
            .read_metrics()
    };
    for (base_overrides, changes) in TASK_OVERRIDES {
        let baseline = collect_metrics(base_overrides.to_string());
        for change in changes.split_whitespace() {
            assert_ne!(
                collect_metrics(format!("{base_overrides} {change}")),
                baseline,
                "{change}"
            );
        }
    }
}
