# Meshes from your own 2D keypoints, with nothing licensed: see docs/own-data.md.
# Synthetic people in motion-capture poses supply the 3D labels. The sizes suit two cores.
GENERAL:
  TOTAL_STEPS: 3600
  LOG_STEPS: 50
  VAL_STEPS: 1200
  CHECKPOINT_STEPS: 1200
  NUM_WORKERS: 1
SMPL:
  MODEL_PATH: body.npz
MODEL:
  IMAGE_SIZE: 112
  BACKBONE:
    PRETRAINED_WEIGHTS: hf://timm/vit_small_patch14_dinov2.lvd142m
    FREEZE_BLOCKS: 9
  SMPL_HEAD:
    INIT_DECODER_XAVIER: true
    COORDINATE_SCALE: 3
    TRANSFORMER_DECODER: {DIM: 256, DEPTH: 2, HEADS: 8, DIM_HEAD: 32, MLP_DIM: 1024}
TRAIN:
  BATCH_SIZE: 8
  LR: 5e-4
  BACKBONE_LR_MULTIPLIER: 0.2
  SCHEDULE: cosine
  WARMUP: true
  WARMUP_STEPS: 50
  CLIP_GRAD: true
  ADAM_BETAS: [0.9, 0.99]
LOSS_WEIGHTS:
  KEYPOINTS_2D: 0.1
  KEYPOINTS_3D: 0.02
  BODY_POSE: 0.01
  JOINT_LIMITS: 0.1
  ADVERSARIAL: 0.005
DATASETS:
  MOCAP: mocap
  TRAIN:
    PHOTOS: {TYPE: CocoKeypoints, DATASET_FILE: photos/train.json, IMG_DIR: photos/images, WEIGHT: 0.9}
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 12000, WEIGHT: 0.1, BACKGROUNDS: PHOTOS}
  VAL:
    PHOTOS: {TYPE: CocoKeypoints, DATASET_FILE: photos/val.json, IMG_DIR: photos/images}
  CONFIG:
    SCALE_FACTOR: 0.15
    ROT_FACTOR: 20
    EXTREME_CROP_AUG_RATE: 0
