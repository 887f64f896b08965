"""Baton loads timm's weights, and timm loads Baton's."""

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from harness.programs import run_command
from parity import CASES, ERROR_MULTIPLE, MIN_TOLERANCE, read_run, write_run_config
from reference.backbone import resolve_weights_path
from under_test import find_program


def assert_same_logits(weights, depth, images, directory):
    model = timm.create_model(f"resnet{depth}").eval()
    model.load_state_dict(load_file(resolve_weights_path(weights)))
    files = directory / "images.safetensors", directory / "logits.safetensors"
    save_file({"images": images}, files[0])
    run_command([find_program("BATON_LOGITS", "examples/logits"), weights, str(depth), *files])
    actual = load_file(files[1])["logits"]
    with torch.no_grad():
        timm_logits = model(images)
        expected = model.double()(images.double())

    assert actual.shape == expected.shape
    error, timm_error = (
        float((x - expected).norm() / expected.norm()) for x in (actual, timm_logits)
    )
    print(f"\nresnet{depth} logits against fp64: Baton {error:.1e}, timm {timm_error:.1e}")
    assert error <= max(ERROR_MULTIPLE * timm_error, MIN_TOLERANCE)


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_logits_match_timm_with_random_weights(depth, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(f"resnet{depth}")
    with torch.no_grad():
        for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(*((0.5, 1.5) if norm.weight.any() else (0.1, 0.4)))
            norm.bias.normal_(0, 0.2)
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 1.5)
    weights = tmp_path / "weights.safetensors"
    save_file(model.state_dict(), weights)
    assert_same_logits(str(weights), depth, torch.randn(2, 3, 67, 45), tmp_path)


@pytest.mark.download
def test_pretrained_resnet50_logits_match_timm(tmp_path):
    torch.manual_seed(0)
    assert_same_logits("hf://timm/resnet50.a1_in1k", 50, torch.randn(2, 3, 224, 224), tmp_path)


@pytest.mark.parametrize("depth", [18, 50])
def test_a_saved_backbone_loads_into_timm(baton, inputs, depth, tmp_path):
    baton.train(write_run_config(baton, inputs | CASES[f"gradients-{depth}"], tmp_path))
    saved = read_run(tmp_path)["model"].items()
    backbone = {k.removeprefix("backbone."): v for k, v in saved if k.startswith("backbone.")}
    model = timm.create_model(f"resnet{depth}", num_classes=0)
    report = model.load_state_dict(backbone, strict=True)
    assert not report.missing_keys and not report.unexpected_keys
    assert torch.equal(model.layer4[1].conv2.weight, backbone["layer4.1.conv2.weight"])
