"""Baton gives the features of a model that timm or `transformers` saved, with no other key."""

import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from harness.programs import ProgramError
from test_vit import compute_baton_features, compute_relative_error

TOLERANCE = 1e-5
# It makes each image's grid of patches smaller than the saved one along one axis, and larger along
# the other.
SAVED_GRID, IMAGE_GRID = 5, (3, 7)
TIMM_VIT = {"depth": 2, "embed_dim": 24, "num_heads": 4}
TRANSFORMERS_VIT = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4}
TRANSFORMERS_MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**TRANSFORMERS_VIT, intermediate_size=96, image_size=16 * SAVED_GRID)
    ),
    "vit-with-pooler": lambda: transformers.ViTModel(
        transformers.ViTConfig(
            **TRANSFORMERS_VIT,
            intermediate_size=96,
            patch_size=8,
            image_size=8 * SAVED_GRID,
            layer_norm_eps=0.01,
        )
    ),
    "dinov2": lambda: transformers.Dinov2Model(
        transformers.Dinov2Config(**TRANSFORMERS_VIT, image_size=14 * SAVED_GRID)
    ),
    "dinov2-registers": lambda: transformers.Dinov2WithRegistersForImageClassification(
        transformers.Dinov2WithRegistersConfig(
            **TRANSFORMERS_VIT, patch_size=14, image_size=14 * SAVED_GRID, num_register_tokens=3
        )
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
        )
    ),
}


def randomize_weights(model):
    """Perturbs the tensors that start as constants, so that a swap of two changes the result."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim != 4:
            is_factor = name.endswith(("gamma", "lambda1", "running_var"))
            tensor += torch.rand_like(tensor) if is_factor else 0.2 * torch.randn_like(tensor)
    return model.eval()


def create_images(size):
    torch.manual_seed(0)
    return torch.nn.functional.interpolate(torch.randn(2, 3, 28, 28), size, mode="bilinear")


def compute_named_model_features(location, images, directory):
    settings = {
        "MODEL.TASK": "classify",
        "MODEL.RESIZE_HEIGHT": images.shape[2],
        "MODEL.RESIZE_WIDTH": images.shape[3],
        "GENERAL.MIXED_PRECISION": False,
        "MODEL.BACKBONE.PRETRAINED_WEIGHTS": location,
    }
    return compute_baton_features(images, settings, directory)


def split_features(features, prefix_count):
    """The pooled features and the tokens, from a ResNet's feature map or a ViT's tokens."""
    if features.ndim == 4:
        return {"pooled": features.mean((2, 3)), "tokens": features.flatten(2).transpose(1, 2)}
    return {"pooled": features[:, 0], "tokens": features[:, prefix_count:]}


@torch.no_grad()
def compute_timm_features(model, images):
    return split_features(model.forward_features(images), getattr(model, "num_prefix_tokens", 0))


@torch.no_grad()
def compute_transformers_features(model, images):
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    features = model.base_model(images, **options).last_hidden_state
    return split_features(features, 1 + getattr(model.config, "num_register_tokens", 0))


def assert_features_match(actual, expected, mean, std):
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    print(f"\nrelative errors: {errors}")
    assert max(errors.values()) <= TOLERANCE
    assert torch.equal(actual["normalization"], torch.tensor([mean, std]))


@pytest.mark.parametrize(
    ("architecture", "patch_size"),
    [
        ("vit_small_patch16_224", 16),
        ("vit_small_patch14_dinov2", 14),
        ("vit_small_patch14_reg4_dinov2", 14),
        ("resnet18", None),
    ],
)
def test_a_timm_model_needs_no_key(architecture, patch_size, tmp_path):
    arguments = TIMM_VIT | {"img_size": patch_size * SAVED_GRID} if patch_size else {}
    model = randomize_weights(timm.create_model(architecture, **arguments))
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    size = [(patch_size or 16) * count for count in IMAGE_GRID]
    arguments = {"img_size": size} if patch_size else {}
    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True, **arguments)
    images, config = create_images(size), model.pretrained_cfg
    assert_features_match(
        compute_named_model_features(tmp_path / "model", images, tmp_path),
        compute_timm_features(model.eval(), images),
        config["mean"],
        config["std"],
    )


@pytest.mark.parametrize("name", TRANSFORMERS_MODELS)
def test_a_transformers_model_needs_no_key(name, tmp_path):
    model, directory = randomize_weights(TRANSFORMERS_MODELS[name]()), tmp_path / "model"
    mean, std = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
    model.save_pretrained(directory)
    transformers.ViTImageProcessor(image_mean=mean, image_std=std).save_pretrained(directory)
    # A state dict has other tensor names than the files of `save_pretrained`.
    save_file(model.state_dict(), directory / "state.safetensors")
    patch_size = getattr(model.config, "patch_size", 16)
    images = create_images([patch_size * count for count in IMAGE_GRID])
    expected = compute_transformers_features(model, images)
    for location in (directory, directory / "state.safetensors"):
        actual = compute_named_model_features(location, images, tmp_path)
        assert_features_match(actual, expected, mean, std)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.SwinConfig(), "model_type is swin"),
        (transformers.Dinov2Config(use_swiglu_ffn=True), "use_swiglu_ffn is true"),
        (transformers.ViTConfig(hidden_act="relu"), 'hidden_act is "relu"'),
        (transformers.ResNetConfig(downsample_in_bottleneck=True), "downsample_in_bottleneck"),
        (transformers.ResNetConfig(depths=[1, 2, 3, 4]), json.dumps([1, 2, 3, 4])),
    ],
    ids=["swin", "swiglu", "relu", "stride", "depths"],
)
def test_an_unsupported_transformers_model_is_an_error(config, cause, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(ProgramError) as error:
        compute_named_model_features(tmp_path, create_images([32, 32]), tmp_path)
    assert "is not a supported" in str(error.value) and cause in str(error.value)
