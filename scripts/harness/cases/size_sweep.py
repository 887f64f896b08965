"""Sizes, depths and precisions that Baton was not tuned for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.case import Case
from harness.cases import classify, detect
from harness.cases.heads import create_adversarial_case
from harness.cases.hmr import create_step_case
from harness.programs import BUILD_DIRECTORY, Baton, write_config

FP32 = {"GENERAL.MIXED_PRECISION": False}
AVX2 = {
    "BATON_CPU_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # The compiler's cache is not keyed by instruction set.
    "TORCHINDUCTOR_CACHE_DIR": str(BUILD_DIRECTORY / "torchinductor-avx2"),
}


def _create_size_settings(depth: int, batch_size: int, size: int) -> dict[str, Any]:
    return {
        "MODEL.BACKBONE.NUM_LAYERS": depth,
        "TRAIN.BATCH_SIZE": batch_size,
        "MODEL.IMAGE_SIZE": size,
    }


def _create_resnet_case(
    depth: int, batch_size: int, size: int, overrides: dict[str, Any] | None = None
) -> Case:
    settings = _create_size_settings(depth, batch_size, size) | (overrides or {})
    return create_step_case(f"ResNet-{depth}, batch {batch_size}, {size} px", settings)


def _resize_case(case: Case, batch_size: int, size: int) -> Case:
    """Another task's case on ResNet-34."""

    def write_case(baton: Baton, directory: Path) -> Path:
        settings = {
            "BASE": case.write(baton, directory),
            **_create_size_settings(34, batch_size, size),
        }
        return write_config(directory / "resized.toml", settings)

    return replace(case, summary=f"ResNet-34, batch {batch_size}, {size} px", write=write_case)


def _create_vit_case(
    variant: str, batch_size: int, size: int, overrides: dict[str, Any] | None = None
) -> Case:
    options = {"TYPE": "vit", "VARIANT": variant, "DROP_PATH_RATE": 0}
    vit = {f"MODEL.BACKBONE.{key}": value for key, value in options.items()}
    settings = _create_size_settings(50, batch_size, size) | vit | (overrides or {})
    return create_step_case(f"{variant} ViT, batch {batch_size}, {size} px", settings)


MODELS = {
    "r34-b1-160": _create_resnet_case(34, 1, 160),
    "r34-b7-320": _create_resnet_case(34, 7, 320),
    "r34-b128-96": _create_resnet_case(34, 128, 96),
    "r101-b1-320": _create_resnet_case(101, 1, 320),
    "r101-b7-96": _create_resnet_case(101, 7, 96),
    "r34-b128-96-fp32": _create_resnet_case(34, 128, 96, FP32),
    "r101-b7-160-fp32": _create_resnet_case(101, 7, 160, FP32),
    "r34-b7-160-avx2": replace(_create_resnet_case(34, 7, 160, FP32), environment=AVX2),
    "r101-b1-320-avx2": replace(_create_resnet_case(101, 1, 320, FP32), environment=AVX2),
    "vit-s-b1-320": _create_vit_case("small", 1, 320),
    "vit-b-b7-96": _create_vit_case("base", 7, 96),
    "vit-s-b7-160-avx2": replace(_create_vit_case("small", 7, 160, FP32), environment=AVX2),
    "decoder-b7-96": create_adversarial_case(
        "HMR 2.0's head",
        _create_size_settings(34, 7, 96) | {"MODEL.SMPL_HEAD.TYPE": "transformer_decoder"},
    ),
    "flow-b7-96": create_adversarial_case(
        "ProHMR's head", _create_size_settings(34, 7, 96) | {"MODEL.FLOW.DIM": 144}
    ),
    "classify-b7-96": _resize_case(classify.CASES["classify-step"], 7, 96),
    "ssd-b7-160": _resize_case(detect.CASES["ssd-resnet18"], 7, 160),
}

CASES = {
    f"{mode}-{name}": replace(case, mode=mode)
    for mode in ("step", "infer")
    for name, case in MODELS.items()
} | {
    mode: replace(
        _create_resnet_case(50, 2, 224),
        mode=mode,
        summary=f"from a {mode} to the end of a tiny step",
    )
    for mode in ("launch", "resume")
}
