# For the own_task example. DISCS is that program's own section.
GENERAL: {TOTAL_STEPS: 300, LOG_STEPS: 20, VAL_STEPS: 100, NUM_WORKERS: 1}
TRAIN: {LR: 3e-3, SCHEDULE: cosine}
MODEL: {TASK: custom, IMAGE_SIZE: 32}
DISCS: {CHANNELS: 32, MOST: 5}
DATASETS:
  TRAIN:
    DRAWN: {TYPE: Custom, NUM_SAMPLES: 10000}
  VAL:
    DRAWN: {TYPE: Custom, NUM_SAMPLES: 256}
