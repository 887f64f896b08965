"""Vision transformers in HMR 2.0's implementation (192 patches of a 256 px crop), and DINOv2."""

from dataclasses import replace

from harness.case import Case
from harness.cases.hmr import create_step_case


def _create_vit_case(variant: str, batch_size: int, drop_path: float = 0) -> Case:
    settings = {
        "MODEL.BACKBONE.TYPE": "vit",
        "MODEL.BACKBONE.VARIANT": variant,
        "MODEL.BACKBONE.DROP_PATH_RATE": drop_path,
        "MODEL.IMAGE_SIZE": 256,
        "TRAIN.BATCH_SIZE": batch_size,
    }
    summary = f"full HMR steps: {variant} ViT, 256 px, batch {batch_size}, drop path {drop_path}"
    return create_step_case(summary, settings)


def _create_dinov2_case(register_count: int) -> Case:
    settings = {
        "MODEL.BACKBONE.TYPE": "vit",
        "MODEL.BACKBONE.VARIANT": "small",
        "MODEL.BACKBONE.PATCH_SIZE": 14,
        "MODEL.BACKBONE.LAYER_SCALE": True,
        "MODEL.BACKBONE.NUM_REGISTERS": register_count,
        "MODEL.IMAGE_SIZE": 224,
        "TRAIN.BATCH_SIZE": 16,
    }
    summary = f"full HMR steps: DINOv2-S, 224 px, batch 16, {257 + register_count} tokens"
    return create_step_case(summary, settings)


STEP_CASES = {
    "vit-s": _create_vit_case("small", 16),
    "vit-b": _create_vit_case("base", 8),
    "dinov2-s": _create_dinov2_case(0),
}

CASES = {
    **STEP_CASES,
    "dinov2-s-registers": _create_dinov2_case(4),
    # At upstream's rates. On a CPU, Baton does not compute what stochastic depth drops.
    "vit-b-drop": _create_vit_case("base", 8, 0.3),
    "vit-h-drop": _create_vit_case("huge", 48, 0.55),
    **{
        f"infer-{name}": replace(case, mode="infer", summary=f"the network of {name} alone")
        for name, case in STEP_CASES.items()
    },
}
