# Human mesh recovery on the built-in body and dataset: no download, and a few minutes on two cores.
GENERAL:
  TOTAL_STEPS: 1500
  LOG_STEPS: 50
  VAL_STEPS: 250
  CHECKPOINT_STEPS: 500
  NUM_WORKERS: 1
TRAIN:
  BATCH_SIZE: 64
  LR: 1e-3
  SCHEDULE: cosine
  WARMUP: true
  WARMUP_STEPS: 100
  CLIP_GRAD: true
MODEL:
  IMAGE_SIZE: 64
  BACKBONE:
    NUM_LAYERS: 18
  HEAD:
    DROPOUT: 0.1
DATASETS:
  TRAIN:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 96000}
  VAL:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 512}
  CONFIG:
    SCALE_FACTOR: 0.15
    ROT_FACTOR: 15
