# Classification of synthetic shapes: no download, and under a minute on two cores.
GENERAL:
  TOTAL_STEPS: 300
  LOG_STEPS: 25
  VAL_STEPS: 100
  CHECKPOINT_STEPS: 300
  NUM_WORKERS: 1
TRAIN:
  BATCH_SIZE: 64
  LR: 2e-3
  SCHEDULE: cosine
  WARMUP: true
  WARMUP_STEPS: 30
MODEL:
  TASK: classify
  IMAGE_SIZE: 48
  BACKBONE:
    NUM_LAYERS: 18
DATASETS:
  TRAIN:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 19200}
  VAL:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 512}
CLASSIFY:
  CROP_MODE: center
