# HMR's iterative regressor on an ImageNet ResNet-50, with a discriminator, on ProHMR's npz files.
# The paths follow ProHMR's directory layout. For other paths, set DATASETS.REGISTRY to a registry file.
GENERAL:
  TOTAL_STEPS: 500_000
  LOG_STEPS: 100
  VAL_STEPS: 1000
  VAL_BATCHES: 16
  CHECKPOINT_STEPS: 10_000
  NUM_WORKERS: 8
TRAIN:
  BATCH_SIZE: 64
  LR: 1e-4
MODEL:
  IMAGE_SIZE: 224
  BACKBONE:
    NUM_LAYERS: 50
    PRETRAINED_WEIGHTS: hf://timm/resnet50.tv_in1k
SMPL:
  DATA_DIR: data
  MODEL_PATH: ${SMPL.DATA_DIR}/smpl
  JOINT_REGRESSOR_EXTRA: ${SMPL.DATA_DIR}/SMPL_to_J19.pkl
  MEAN_PARAMS: ${SMPL.DATA_DIR}/smpl_mean_params.npz
LOSS_WEIGHTS:
  ADVERSARIAL: 0.0005
DATASETS:
  EXIF_ORIENTATION: false
  TRAIN:
    H36M-TRAIN: {WEIGHT: 0.3}
    MPII-TRAIN: {WEIGHT: 0.1}
    COCO-TRAIN-2014: {WEIGHT: 0.4}
    MPI-INF-TRAIN: {WEIGHT: 0.2}
  VAL:
    H36M-VAL-P2:
    COCO-VAL:
  MOCAP: CMU-MOCAP
  CONFIG:
    TRANS_AUG_RATE: 1
  REGISTRY:
    H36M-TRAIN: {TYPE: ImageDataset, DATASET_FILE: data/datasets/h36m_train.npz, IMG_DIR: data/datasets/h36m/images}
    MPII-TRAIN: {TYPE: ImageDataset, DATASET_FILE: data/datasets/mpii_train_spin.npz, IMG_DIR: data/datasets/mpii_human_pose_v1_u12_2/images}
    COCO-TRAIN-2014: {TYPE: ImageDataset, DATASET_FILE: data/datasets/coco_2014_train_spin.npz, IMG_DIR: data/datasets/coco}
    MPI-INF-TRAIN: {TYPE: ImageDataset, DATASET_FILE: data/datasets/mpi_inf_3dhp_train.npz, IMG_DIR: data/datasets/mpi_inf_3dhp}
    COCO-VAL: {TYPE: ImageDataset, DATASET_FILE: data/datasets/coco_val.npz, IMG_DIR: data/datasets/coco}
    H36M-VAL-P2:
      TYPE: ImageDataset
      DATASET_FILE: data/datasets/h36m_val_p2.npz
      IMG_DIR: data/datasets/h36m/images
      KEYPOINT_LIST: [25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 43]
    CMU-MOCAP: {DATASET_FILE: data/datasets/cmu_mocap.npz}
