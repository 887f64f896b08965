"""The ViT against the reference and against timm."""

import re

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from harness.programs import run_command, write_config
from parity import (
    ERROR_MULTIPLE,
    MIN_TOLERANCE,
    TRAINING_SETTINGS,
    check_parity,
    create_file_batches,
    format_summary,
    read_run,
    write_run_config,
)
from parity_drop_path import DROP_PATH_DINOV2, DROP_PATH_VIT, add_drop_path_masks
from reference.backbone import resolve_weights_path
from reference.config import Config
from reference.vit import Vit
from under_test import find_program

PRETRAINED = "vit_small_patch16_224.augreg_in21k_ft_in1k"
TINY = {"TYPE": "vit", "DEPTH": 2, "EMBED_DIM": 48, "NUM_HEADS": 3, "DROP_PATH_RATE": 0}


def create_backbone_settings(**options):
    return {f"MODEL.BACKBONE.{key}": value for key, value in options.items()}


def compute_baton_features(images, settings, directory):
    files = directory / "images.safetensors", directory / "features.safetensors"
    save_file({"images": images}, files[0])
    arguments = [f"{key}={value}" for key, value in settings.items()]
    run_command([find_program("BATON_FEATURES", "examples/features"), *files, *arguments])
    return load_file(files[1])


def compute_relative_error(value, expected):
    assert value.shape == expected.shape
    return float((value - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "options",
    [{"FORM": "hmr2"}, {"FORM": "timm"}, {"FORM": "timm", "PATCH_SIZE": 8}],
    ids=str,
)
def test_losses_and_gradients_match_the_reference(baton, inputs, options):
    comparisons = check_parity(
        baton, inputs | TRAINING_SETTINGS["gradients"] | create_backbone_settings(**TINY, **options)
    )
    print(f"\n{format_summary(comparisons)}")
    assert any("blocks.0.attn.qkv" in c.name for c in comparisons if c.group == "optimizer")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


@pytest.mark.parametrize(
    ("implementation", "settings_name", "step_count"),
    # The sgd settings have TRAIN.ACCUMULATE=2.
    [("hmr2", "gradients", 1), ("timm", "gradients", 1), ("hmr2", "sgd", 3)],
)
def test_drop_path_matches_the_reference(baton, inputs, implementation, settings_name, step_count):
    settings = (
        inputs
        | DROP_PATH_VIT
        | create_backbone_settings(FORM=implementation)
        | TRAINING_SETTINGS[settings_name]
    )
    settings["GENERAL.TOTAL_STEPS"] = step_count
    comparisons = check_parity(
        baton, settings, create_batches=add_drop_path_masks(create_file_batches)
    )
    print(f"\n{format_summary(comparisons)}")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


def test_layer_scale_and_register_gradients_match_the_reference(baton, inputs):
    settings = inputs | DROP_PATH_DINOV2 | TRAINING_SETTINGS["gradients"]
    comparisons = check_parity(
        baton, settings, create_batches=add_drop_path_masks(create_file_batches)
    )
    print(f"\n{format_summary(comparisons)}")
    for name in ("blocks.0.ls1.gamma", "blocks.2.ls2.gamma", "reg_token"):
        assert any(name in c.name for c in comparisons if c.group == "optimizer")
    assert all(c.passed for c in comparisons), format_summary(comparisons)


def test_a_saved_backbone_loads_into_timm(baton, inputs, tmp_path):
    settings = (
        inputs | TRAINING_SETTINGS["gradients"] | create_backbone_settings(**TINY, FORM="timm")
    )
    baton.train(write_run_config(baton, settings, tmp_path))
    saved = read_run(tmp_path)["model"].items()
    tensors = {k.removeprefix("backbone."): v for k, v in saved if k.startswith("backbone.")}
    model = timm.models.VisionTransformer(64, embed_dim=48, depth=2, num_heads=3, num_classes=0)
    model.load_state_dict(tensors, strict=True)
    assert torch.equal(model.pos_embed, tensors["pos_embed"])


@pytest.mark.parametrize(("implementation", "grid"), [("timm", (6, 6)), ("hmr2", (16, 12))])
def test_weights_of_any_implementation_and_size_load_into_the_hmr2_vit(
    baton, implementation, grid, tmp_path
):
    def create_reference_model(name, settings):
        return Vit(
            Config(baton.resolve_config(write_config(tmp_path / f"{name}.toml", settings)))
        ).eval()

    torch.manual_seed(0)
    saved = create_backbone_settings(**TINY, FORM=implementation) | {
        "MODEL.IMAGE_SIZE": 16 * grid[0]
    }
    tensors = {
        k: v + 0.1 * torch.randn_like(v)
        for k, v in create_reference_model("saved", saved).state_dict().items()
    }
    torch.save({"state_dict": tensors}, tmp_path / "weights.pth")
    settings = create_backbone_settings(**TINY) | {
        "MODEL.IMAGE_SIZE": 128,
        "GENERAL.MIXED_PRECISION": False,
    }
    model, images = create_reference_model("used", settings), torch.randn(2, 3, 128, 128)
    weights = create_backbone_settings(PRETRAINED_WEIGHTS=tmp_path / "weights.pth")
    actual = compute_baton_features(images, settings | weights, tmp_path)

    tensors["pos_embed"] = timm.layers.resample_abs_pos_embed(tensors["pos_embed"], [8, 6], grid)
    if implementation == "timm":
        del tensors["cls_token"]
        tensors["pos_embed"][:, 0] = 0
    model.load_state_dict({re.sub("^norm", "last_norm", k): v for k, v in tensors.items()})
    with torch.no_grad():
        assert (
            compute_relative_error(actual["tokens"], model.forward_tokens(images)) <= MIN_TOLERANCE
        )


@pytest.mark.download
@pytest.mark.parametrize(
    ("size", "mixed_precision"),
    [((224, 224), False), ((224, 224), True), ((96, 320), False), ((112, 448), False)],
    ids=str,
)
def test_pretrained_vit_features_match_timm(size, mixed_precision, tmp_path):
    location = f"hf://timm/{PRETRAINED}"
    model = timm.create_model(
        PRETRAINED,
        pretrained=True,
        pretrained_cfg_overlay={"file": resolve_weights_path(location)},
        img_size=size,
    ).eval()
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 28, 28), size, mode="bilinear")
    settings = create_backbone_settings(
        TYPE="vit", VARIANT="small", PRETRAINED_WEIGHTS=location
    ) | {
        "MODEL.TASK": "classify",
        "MODEL.RESIZE_HEIGHT": size[0],
        "MODEL.RESIZE_WIDTH": size[1],
        "GENERAL.MIXED_PRECISION": mixed_precision,
    }
    actual = compute_baton_features(images, settings, tmp_path)
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16, mixed_precision):
            timm_features = model.forward_features(images)
        expected = model.double().forward_features(images.double())

    for name, token_index in (("pooled", 0), ("tokens", slice(1, None))):
        baton_error, timm_error = (
            compute_relative_error(x, expected[:, token_index])
            for x in (actual[name], timm_features[:, token_index])
        )
        print(f"\n{name} against fp64: Baton {baton_error:.1e}, timm {timm_error:.1e}")
        assert baton_error <= max(ERROR_MULTIPLE * timm_error, MIN_TOLERANCE)
