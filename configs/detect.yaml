# An SSD person detector on the built-in rendered people: no download, and a minute or two on two cores.
GENERAL:
  TOTAL_STEPS: 1000
  LOG_STEPS: 50
  VAL_STEPS: 250
  CHECKPOINT_STEPS: 500
  NUM_WORKERS: 1
TRAIN:
  BATCH_SIZE: 24
  LR: 1e-3
  SCHEDULE: cosine
  WARMUP: true
  WARMUP_STEPS: 50
  CLIP_GRAD: true
MODEL:
  TASK: detect
  IMAGE_SIZE: 96
  BACKBONE:
    NUM_LAYERS: 18
DETECT:
  # After so few steps, few scores reach the default threshold.
  VISUALIZE_THRESHOLD: 0.4
  # The scenes are rendered at the input's size, and their people already vary in size.
  AUGMENT: {MAX_ZOOM_OUT: 1.3, MIN_CROP: 0.7}
DATASETS:
  TRAIN:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 24000}
  VAL:
    SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 256}
