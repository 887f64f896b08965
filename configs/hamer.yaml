# HaMeR: HMR 2.0's network with MANO's right hand, on tar shards.
# HaMeR's training download has no held-out set. Add one as DATASETS.VAL for validation and `best`.
# The paths follow HaMeR's directory layout. For other paths, set DATASETS.REGISTRY to a registry file.
GENERAL:
  TOTAL_STEPS: 500_000  # Lightning counts these as 1,000,000.
  LOG_STEPS: 500
  VAL_STEPS: 1000
  VAL_BATCHES: 16
  CHECKPOINT_STEPS: 5000
  NUM_WORKERS: 4
TRAIN:
  BATCH_SIZE: 8
  LR: 1e-5
MODEL:
  IMAGE_SIZE: 256
  BACKBONE:
    TYPE: vit
    PRETRAINED_WEIGHTS: hamer_training_data/vitpose_backbone.pth
  MANO_HEAD:
    TYPE: transformer_decoder
LOSS_WEIGHTS:
  ADVERSARIAL: 0.0005
MANO:
  DATA_DIR: _DATA/data
  MODEL_PATH: ${MANO.DATA_DIR}/mano
  MEAN_PARAMS: ${MANO.DATA_DIR}/mano_mean_params.npz
DATASETS:
  EXIF_ORIENTATION: false
  TRAIN:
    FREIHAND-TRAIN: {WEIGHT: 0.25}
    INTERHAND26M-TRAIN: {WEIGHT: 0.25}
    MTC-TRAIN: {WEIGHT: 0.1}
    COCOW-TRAIN: {WEIGHT: 0.1}
    RHD-TRAIN: {WEIGHT: 0.05}
    HALPE-TRAIN: {WEIGHT: 0.05}
    MPIINZSL-TRAIN: {WEIGHT: 0.05}
    HO3D-TRAIN: {WEIGHT: 0.05}
    H2O3D-TRAIN: {WEIGHT: 0.05}
    DEX-TRAIN: {WEIGHT: 0.05}
  MOCAP: FREIHAND-MOCAP
  SUPPRESS_KP_CONF_THRESH: 0.3
  SUPPRESS_BETAS_THRESH: 3
  POSES_BETAS_SIMULTANEOUS: true
  FILTER_REPROJ_THRESH: 31_000
  BETAS_REG: true
  CONFIG:
    TRANS_AUG_RATE: 1
  REGISTRY:
    FREIHAND-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/freihand-train/{000000..000130}.tar"}
    INTERHAND26M-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/interhand26m-train/{000000..001056}.tar"}
    MTC-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/mtc-train/{000000..000306}.tar"}
    COCOW-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/cocow-train/{000000..000036}.tar"}
    RHD-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/rhd-train/{000000..000041}.tar"}
    HALPE-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/halpe-train/{000000..000022}.tar"}
    MPIINZSL-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/mpiinzsl-train/{000000..000015}.tar"}
    HO3D-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/ho3d-train/{000000..000083}.tar"}
    H2O3D-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/h2o3d-train/{000000..000060}.tar"}
    DEX-TRAIN: {TYPE: ImageDataset, URLS: "hamer_training_data/dataset_tars/dex-train/{000000..000406}.tar"}
    FREIHAND-MOCAP: {DATASET_FILE: hamer_training_data/freihand_mocap.npz}
