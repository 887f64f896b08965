"""The settings of a ViT that trains in a moment, for the tests of `predict` and `export`."""

BASE = {
    "GENERAL.TOTAL_STEPS": 2,
    "GENERAL.NUM_WORKERS": 1,
    "GENERAL.MIXED_PRECISION": False,
    "TRAIN.BATCH_SIZE": 4,
    "TRAIN.LR": 2e-3,
    "EXTRA.NUM_LOG_IMAGES": 0,
    "MODEL.IMAGE_SIZE": 32,
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.DEPTH": 1,
    "MODEL.BACKBONE.EMBED_DIM": 24,
    "MODEL.BACKBONE.NUM_HEADS": 2,
    "MODEL.BACKBONE.PATCH_SIZE": 8,
    "DATASETS.TRAIN.SYNTH.TYPE": "Synthetic",
    "DATASETS.TRAIN.SYNTH.NUM_SAMPLES": 16,
}
DECODER = {
    f"MODEL.SMPL_HEAD.TRANSFORMER_DECODER.{key}": value
    for key, value in {"DIM": 16, "DEPTH": 1, "HEADS": 2, "DIM_HEAD": 8, "MLP_DIM": 16}.items()
}
