# HMR 2.0b: ViT-H and a transformer decoder, on tar shards. It was trained with GENERAL.NUM_GPUS=8.
# The paths follow 4D-Humans' directory layout. For other paths, set DATASETS.REGISTRY to a registry file.
GENERAL:
  TOTAL_STEPS: 500_000  # Lightning counts these as 1,000,000.
  LOG_STEPS: 500
  VAL_STEPS: 1000
  VAL_BATCHES: 16
  CHECKPOINT_STEPS: 5000
  NUM_WORKERS: 6
TRAIN:
  BATCH_SIZE: 48
  LR: 1e-5
MODEL:
  IMAGE_SIZE: 256
  BACKBONE:
    TYPE: vit
    PRETRAINED_WEIGHTS: hmr2_training_data/vitpose_backbone.pth
  SMPL_HEAD:
    TYPE: transformer_decoder
LOSS_WEIGHTS:
  ADVERSARIAL: 0.0005
SMPL:
  DATA_DIR: ~/.cache/4DHumans/data
  MODEL_PATH: ${SMPL.DATA_DIR}/smpl
  JOINT_REGRESSOR_EXTRA: ${SMPL.DATA_DIR}/SMPL_to_J19.pkl
  MEAN_PARAMS: ${SMPL.DATA_DIR}/smpl_mean_params.npz
DATASETS:
  EXIF_ORIENTATION: false
  TRAIN:
    H36M-TRAIN-WMASK: {WEIGHT: 0.1}
    MPII-TRAIN-WMASK: {WEIGHT: 0.1}
    COCO-TRAIN-2014-WMASK-PRUNED: {WEIGHT: 0.1}
    COCO-TRAIN-2014-VITPOSE-REPLICATE-PRUNED12: {WEIGHT: 0.1}
    MPI-INF-TRAIN-PRUNED: {WEIGHT: 0.02}
    AVA-TRAIN-MIDFRAMES-1FPS-WMASK: {WEIGHT: 0.19}
    AIC-TRAIN-WMASK: {WEIGHT: 0.19}
    INSTA-TRAIN-WMASK: {WEIGHT: 0.2}
  VAL:
    COCO-VAL:
  MOCAP: CMU-MOCAP
  SUPPRESS_KP_CONF_THRESH: 0.3
  SUPPRESS_BETAS_THRESH: 3
  SUPPRESS_BAD_POSES: true
  POSES_BETAS_SIMULTANEOUS: true
  FILTER_REPROJ_THRESH: 31_000
  BETAS_REG: true
  CONFIG:
    TRANS_AUG_RATE: 1
    EXTREME_CROP_AUG_LEVEL: 1
  REGISTRY:
    H36M-TRAIN-WMASK: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/h36m-train/{000000..000312}.tar"}
    MPII-TRAIN-WMASK: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/mpii-train/{000000..000009}.tar"}
    COCO-TRAIN-2014-WMASK-PRUNED: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/coco-train-2014-pruned/{000000..000017}.tar"}
    COCO-TRAIN-2014-VITPOSE-REPLICATE-PRUNED12: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/coco-train-2014-vitpose-pruned/{000000..000044}.tar"}
    MPI-INF-TRAIN-PRUNED: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/mpi-inf-train-pruned/{000000..000006}.tar"}
    AVA-TRAIN-MIDFRAMES-1FPS-WMASK: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/ava-train-midframes-1fps-vitpose/{000000..000092}.tar"}
    AIC-TRAIN-WMASK: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/aic-train-vitpose/{000000..000104}.tar"}
    INSTA-TRAIN-WMASK: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/insta-train-vitpose-replicate/{000000..003657}.tar"}
    COCO-VAL: {TYPE: ImageDataset, URLS: "hmr2_training_data/dataset_tars/coco-val/{000000..000000}.tar"}
    CMU-MOCAP: {DATASET_FILE: hmr2_training_data/cmu_mocap.npz}
