# Fine-tunes a pretrained ResNet-18 on real images with 2D keypoints. Synthetic people, mixed in,
# supply the 3D labels. Set the four paths to your COCO keypoint files and images.
BASE: hmr.yaml
GENERAL:
  TOTAL_STEPS: 1200
  NUM_WORKERS: 2
TRAIN:
  BATCH_SIZE: 32
MODEL:
  IMAGE_SIZE: 96
  BACKBONE:
    PRETRAINED_WEIGHTS: hf://timm/resnet18.a1_in1k
LOSS_WEIGHTS:
  KEYPOINTS_2D: 0.1
DATASETS:
  TRAIN:
    PHOTOS: {TYPE: CocoKeypoints, DATASET_FILE: photos/train.json, IMG_DIR: photos/images, WEIGHT: 0.7}
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 12000, WEIGHT: 0.3}
  VAL:
    PHOTOS: {TYPE: CocoKeypoints, DATASET_FILE: photos/val.json, IMG_DIR: photos/images}
  CONFIG:
    ROT_FACTOR: 30
