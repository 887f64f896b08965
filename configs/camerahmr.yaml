# CameraHMR: ViT-H, a transformer decoder that is conditioned on the box, and each image's own camera.
# The paths follow CameraHMR's directory layout. For other paths, set DATASETS.REGISTRY to a registry file.
GENERAL:
  TOTAL_STEPS: 1_000_000
  LOG_STEPS: 10_000
  VAL_STEPS: 10_000
  CHECKPOINT_STEPS: 10_000
  CHECKPOINT_SAVE_TOP_K: 3
  NUM_WORKERS: 16
TRAIN:
  BATCH_SIZE: 64
  SUMMED_BATCH_SIZE: 64
  LR: 1e-5
MODEL:
  IMAGE_SIZE: 256
  CAMERA: full_image
  BACKBONE:
    TYPE: vit
    PRETRAINED_WEIGHTS: data/train-eval-utils/vitpose_backbone.pth
  SMPL_HEAD:
    TRANSFORMER_INPUT: mean_shape
LOSS_WEIGHTS:
  KEYPOINTS_2D: 0.05
  VERTICES: 0.0005
  BETAS: 0.001
SMPL:
  MODEL_PATH: data/models/SMPL
  JOINT_REGRESSOR_EXTRA: data/train-eval-utils/SMPL_to_J19.pkl
  JOINT_REGRESSOR_H36M: data/train-eval-utils/J_regressor_h36m.npy
  MEAN_PARAMS: data/smpl_mean_params.npz
DATASETS:
  EXIF_ORIENTATION: false
  CONFIG:
    SCALE_FACTOR: 0.1
    ROT_FACTOR: 0
    ROT_AUG_RATE: 0
    TRANS_FACTOR: 0
    TRANS_AUG_RATE: 0
    DO_FLIP: false
    FLIP_AUG_RATE: 0
    EXTREME_CROP_AUG_LEVEL: 1
    USE_ALB: true
  TRAIN:
    agora-body-bbox44:
    static-hdri-bbox44:
    zoom-suburbd-bbox44:
    closeup-suburba-bbox44:
    closeup-suburbb-bbox44:
    closeup-suburbc-bbox44:
    closeup-suburbd-bbox44:
    closeup-gym-bbox44:
    zoom-gym-bbox44:
    static-gym-bbox44:
    static-office-bbox44:
    orbit-office-bbox44:
    static-hdri-zoomed-bbox44:
    pitchup-stadium-bbox44:
    pitchdown-stadium-bbox44:
    static-hdri-bmi-bbox44:
    closeup-suburbb-bmi-bbox44:
    closeup-suburbc-bmi-bbox44:
    static-suburbd-bmi-bbox44:
    zoom-gym-bmi-bbox44:
    static-office-hair-bbox44:
    zoom-suburbd-hair-bbox44:
    static-gym-hair-bbox44:
    orbit-archviz-15-bbox44:
    orbit-archviz-19-bbox44:
    orbit-archviz-12-bbox44:
    orbit-archviz-10-bbox44:
    insta-1:
    insta-2:
    coco-train:
    mpii-train:
    aic:
  VAL:
    emdb-smpl:
  REGISTRY:
    agora-body-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/agora.npz, IMG_DIR: data/training-images/images}
    static-hdri-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221010_3_1000_batch01hand_6fps.npz, IMG_DIR: data/training-images/20221010_3_1000_batch01hand_6fps/png}
    zoom-suburbd-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221010_3-10_500_batch01hand_zoom_suburb_d_6fps.npz, IMG_DIR: data/training-images/20221010_3-10_500_batch01hand_zoom_suburb_d_6fps/png}
    closeup-suburba-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221011_1_250_batch01hand_closeup_suburb_a_6fps.npz, IMG_DIR: data/training-images/20221011_1_250_batch01hand_closeup_suburb_a_6fps/png, ROTATE_IMAGES: true}
    closeup-suburbb-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221011_1_250_batch01hand_closeup_suburb_b_6fps.npz, IMG_DIR: data/training-images/20221011_1_250_batch01hand_closeup_suburb_b_6fps/png, ROTATE_IMAGES: true}
    closeup-suburbc-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221011_1_250_batch01hand_closeup_suburb_c_6fps.npz, IMG_DIR: data/training-images/20221011_1_250_batch01hand_closeup_suburb_c_6fps/png, ROTATE_IMAGES: true}
    closeup-suburbd-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221011_1_250_batch01hand_closeup_suburb_d_6fps.npz, IMG_DIR: data/training-images/20221011_1_250_batch01hand_closeup_suburb_d_6fps/png, ROTATE_IMAGES: true}
    closeup-gym-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221012_1_500_batch01hand_closeup_highSchoolGym_6fps.npz, IMG_DIR: data/training-images/20221012_1_500_batch01hand_closeup_highSchoolGym_6fps/png, ROTATE_IMAGES: true}
    zoom-gym-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221012_3-10_500_batch01hand_zoom_highSchoolGym_6fps.npz, IMG_DIR: data/training-images/20221012_3-10_500_batch01hand_zoom_highSchoolGym_6fps/png}
    static-gym-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221013_3-10_500_batch01hand_static_highSchoolGym_6fps.npz, IMG_DIR: data/training-images/20221013_3-10_500_batch01hand_static_highSchoolGym_6fps/png}
    static-office-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221013_3_250_batch01hand_static_bigOffice_6fps.npz, IMG_DIR: data/training-images/20221013_3_250_batch01hand_static_bigOffice_6fps/png}
    orbit-office-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221013_3_250_batch01hand_orbit_bigOffice_6fps.npz, IMG_DIR: data/training-images/20221013_3_250_batch01hand_orbit_bigOffice_6fps/png}
    static-hdri-zoomed-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221017_3_1000_batch01hand_6fps.npz, IMG_DIR: data/training-images/20221017_3_1000_batch01hand_6fps/png}
    pitchup-stadium-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221018_3-8_250_batch01hand_pitchUp52_stadium_6fps.npz, IMG_DIR: data/training-images/20221018_3-8_250_batch01hand_pitchUp52_stadium_6fps/png}
    pitchdown-stadium-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221018_3-8_250_batch01hand_pitchDown52_stadium_6fps.npz, IMG_DIR: data/training-images/20221018_3-8_250_batch01hand_pitchDown52_stadium_6fps/png}
    static-hdri-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221019_3_250_highbmihand_6fps.npz, IMG_DIR: data/training-images/20221019_3_250_highbmihand_6fps/png}
    closeup-suburbb-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221019_1_250_highbmihand_closeup_suburb_b_6fps.npz, IMG_DIR: data/training-images/20221019_1_250_highbmihand_closeup_suburb_b_6fps/png, ROTATE_IMAGES: true}
    closeup-suburbc-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221019_1_250_highbmihand_closeup_suburb_c_6fps.npz, IMG_DIR: data/training-images/20221019_1_250_highbmihand_closeup_suburb_c_6fps/png, ROTATE_IMAGES: true}
    static-suburbd-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221019_3-8_1000_highbmihand_static_suburb_d_6fps.npz, IMG_DIR: data/training-images/20221019_3-8_1000_highbmihand_static_suburb_d_6fps/png}
    zoom-gym-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221020_3-8_250_highbmihand_zoom_highSchoolGym_a_6fps.npz, IMG_DIR: data/training-images/20221020-3-8_250_highbmihand_zoom_highSchoolGym_a_6fps/png}
    static-office-hair-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221022_3_250_batch01handhair_static_bigOffice_30fps.npz, IMG_DIR: data/training-images/20221022_3_250_batch01handhair_static_bigOffice_30fps/png}
    zoom-suburbd-hair-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221024_10_100_batch01handhair_zoom_suburb_d_30fps.npz, IMG_DIR: data/training-images/20221024_10_100_batch01handhair_zoom_suburb_d_30fps/png}
    static-gym-hair-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221024_3-10_100_batch01handhair_static_highSchoolGym_30fps.npz, IMG_DIR: data/training-images/20221024_3-10_100_batch01handhair_static_highSchoolGym_30fps/png}
    orbit-archviz-15-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221014_3_250_batch01hand_orbit_archVizUI3_time15_6fps.npz, IMG_DIR: data/training-images/20221014_3_250_batch01hand_orbit_archVizUI3_time15_6fps/png}
    orbit-archviz-19-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221015_3_250_batch01hand_orbit_archVizUI3_time19_6fps.npz, IMG_DIR: data/training-images/20221015_3_250_batch01hand_orbit_archVizUI3_time19_6fps/png}
    orbit-archviz-12-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221015_3_250_batch01hand_orbit_archVizUI3_time12_6fps.npz, IMG_DIR: data/training-images/20221015_3_250_batch01hand_orbit_archVizUI3_time12_6fps/png}
    orbit-archviz-10-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221015_3_250_batch01hand_orbit_archVizUI3_time10_6fps.npz, IMG_DIR: data/training-images/20221015_3_250_batch01hand_orbit_archVizUI3_time10_6fps/png}
    insta-1: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/insta1-release.npz, IMG_DIR: data/training-images/insta/images}
    insta-2: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/insta2-release.npz, IMG_DIR: data/training-images/insta/images}
    coco-train: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/coco-release.npz, IMG_DIR: data/training-images/COCO}
    mpii-train: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/mpii-release.npz, IMG_DIR: data/training-images/MPII-pose}
    aic: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/aic-release.npz, IMG_DIR: data/training-images/aic/images}
    orbit-stadium-bmi-bbox44: {TYPE: ImageDataset, DATASET_FILE: data/training-labels/bedlam-labels/20221019_3-8_250_highbmihand_orbit_stadium_6fps.npz, IMG_DIR: data/training-images/20221019_3-8_250_highbmihand_orbit_stadium_6fps/png}
    emdb-smpl: {TYPE: ImageDataset, DATASET_FILE: data/test-labels/emdb_test.npz, IMG_DIR: data/test-images/EMDB, PROTOCOL: emdb}
    3dpw-test-cam-smpl: {TYPE: ImageDataset, DATASET_FILE: data/test-labels/3dpw_test.npz, IMG_DIR: data/test-images/3DPW, PROTOCOL: 3dpw}
    spec-test-smpl: {TYPE: ImageDataset, DATASET_FILE: data/test-labels/spec_test.npz, IMG_DIR: data/test-images/spec-syn, PROTOCOL: emdb}
    coco-val-smpl: {TYPE: ImageDataset, DATASET_FILE: data/test-labels/coco_val.npz, IMG_DIR: data/test-images/COCO2017/images, SCALE_UNIT: pixels}
