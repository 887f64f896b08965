"""The data, body model and weights that Baton and the reference start a parity check from."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.programs import Baton
from reference.body import read_body_model
from reference.config import Config
from reference.model import Hmr

IMAGE_SIZE = 64
BATCH_SIZE = 4
# Three steps of two batches; and a last validation batch that is not full.
SAMPLE_COUNTS = {"TRAIN": 6 * BATCH_SIZE, "VAL": 2 * BATCH_SIZE + 3}
MOCAP_ROW_COUNT = 20
AUGMENTATIONS = (
    *("SCALE_FACTOR", "ROT_FACTOR", "TRANS_FACTOR", "COLOR_SCALE"),
    *("ROT_AUG_RATE", "TRANS_AUG_RATE", "FLIP_AUG_RATE", "EXTREME_CROP_AUG_RATE"),
)


def write_inputs(baton: Baton, directory: Path) -> dict[str, Any]:
    """Returns the settings under which every crop is its image, and nothing is random."""
    rng = np.random.default_rng(0)
    body = read_body_model(
        baton.export_dataset(directory / "exported", train=1, val=1, size=64) / "body.npz"
    )
    body["posedirs"] = rng.normal(0, 0.005, body["posedirs"].shape).astype(np.float32)
    _save_arrays(directory / "body.npz", body)
    settings = {
        "GENERAL.MIXED_PRECISION": False,
        "GENERAL.LOG_STEPS": 1,
        "GENERAL.VAL_BATCHES": 3,
        "GENERAL.NUM_WORKERS": 1,
        "TRAIN.BATCH_SIZE": BATCH_SIZE,
        "TRAIN.SHUFFLE": False,
        "MODEL.IMAGE_SIZE": IMAGE_SIZE,
        "MODEL.HEAD.HIDDEN_FEATURES": 128,
        "MODEL.HEAD.DROPOUT": 0.0,
        "SMPL.MODEL_PATH": directory / "body.npz",
        # A short focal length, and weights at which every term contributes measurably to the
        # gradient.
        "EXTRA.FOCAL_LENGTH": 150,
        "LOSS_WEIGHTS.KEYPOINTS_2D": 0.07,
        "LOSS_WEIGHTS.KEYPOINTS_3D": 0.05,
        "LOSS_WEIGHTS.GLOBAL_ORIENT": 0.2,
        "LOSS_WEIGHTS.BODY_POSE": 0.04,
        "LOSS_WEIGHTS.BETAS": 0.03,
        **{f"DATASETS.CONFIG.{key}": 0 for key in AUGMENTATIONS},
    }
    for split, sample_count in SAMPLE_COUNTS.items():
        names = [f"{split}-{row}.png" for row in range(sample_count)]
        for name in names:
            _create_image(rng).save(directory / name)
        _save_arrays(
            directory / f"{split}.npz",
            {"imgname": np.array(names), **_create_labels(sample_count, rng)},
        )
        entry = {
            "TYPE": "ImageDataset",
            "DATASET_FILE": directory / f"{split}.npz",
            "IMG_DIR": directory,
        }
        entry["USE_BETAS"] = True
        settings |= {f"DATASETS.{split}.PARITY.{key}": value for key, value in entry.items()}
    return settings


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    np.savez(path, allow_pickle=False, **arrays)


def _create_image(rng: np.random.Generator) -> Image.Image:
    """Smooth color regions, with noise so that max pooling has no ties."""
    coarse = Image.fromarray(rng.integers(0, 200, (5, 5, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 56, smooth.shape, dtype=np.uint8))


def _create_labels(sample_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each batch has a sample without a pose, one without betas and one without 3D points."""
    batch_index = np.arange(sample_count) % BATCH_SIZE
    confidence_2d = rng.choice([0, 0.3, 0.8, 1], (sample_count, 44, 1))
    confidence_3d = rng.choice([0.6, 1], (sample_count, 44, 1)) * (batch_index != 3)[:, None, None]
    points_2d = np.dstack([rng.normal(0.5, 0.1, (sample_count, 44, 2)) * IMAGE_SIZE, confidence_2d])
    points_3d = np.dstack([rng.normal(0, 0.3, (sample_count, 44, 3)), confidence_3d])
    labels = {
        "center": np.full((sample_count, 2), IMAGE_SIZE / 2),
        "scale": np.full(sample_count, IMAGE_SIZE),
        "body_keypoints_2d": points_2d[:, :25],
        "extra_keypoints_2d": points_2d[:, 25:],
        "body_keypoints_3d": points_3d[:, :25],
        "extra_keypoints_3d": points_3d[:, 25:],
        "body_pose": rng.normal(0, 0.5, (sample_count, 72)),
        "has_body_pose": batch_index != 1,
        "betas": rng.normal(0, 1, (sample_count, 10)),
        "has_betas": batch_index != 2,
    }
    return {name: values.astype(np.float32) for name, values in labels.items()}


@torch.no_grad()
def write_weights(config: Config, first_images: Tensor, path: Path) -> None:
    """Writes weights for which no gradient is zero and no batch norm is the identity."""
    torch.manual_seed(0)
    model = Hmr(config)
    model.backbone.train()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        # Small on the residual branches, as in a trained network, where errors grow slowly.
        norm.weight.uniform_(*((0.5, 1.5) if norm.weight.any() else (0.1, 0.4)))
        norm.bias.normal_(0, 0.2)
        norm.momentum = 1.0
    for name, tensor in model.backbone.named_parameters():
        # Layer scales and registers start near zero, where they barely affect the loss.
        if name.endswith((".gamma", "reg_token")):
            tensor.uniform_(-1, 1)
    _perturb_head(model)
    _shift_relu_inputs(model.backbone, norms, first_images)
    for norm in norms:
        assert norm.running_mean is not None and norm.running_var is not None
        norm.running_mean.add_(0.1 * norm.running_var.sqrt() * torch.randn_like(norm.bias))
        norm.running_var.mul_(1 + 0.5 * torch.rand_like(norm.bias))
    save_file(model.get_checkpoint_tensors(), path)


def _perturb_head(model: Hmr) -> None:
    """Perturbs the tensors that are initialized near zero or as the identity, as training would."""
    if model.head_name == "head":
        for readout in (model.head.decpose, model.head.decshape):
            readout.weight.mul_(20)
    for name, tensor in model.state_dict().items():
        if name.startswith(("backbone.", "head.")) or not tensor.is_floating_point():
            continue
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif ".dec" in name:
            tensor.mul_(0.2)
        elif name.endswith("_entries"):
            tensor.normal_(0, 0.05)
        # Includes the mean parameters: those of released checkpoints are not valid rotations.
        elif tensor.dim() == 1 or re.search(r"final_layer|linear_layers\.1|\.init_", name):
            tensor.add_(0.1 * torch.randn_like(tensor))


def _shift_relu_inputs(backbone: nn.Module, norms: list[nn.BatchNorm2d], images: Tensor) -> None:
    """Shifts the biases until no ReLU gets an input near zero from these images.

    Where an input is within rounding of zero, rounding decides whether a gradient passes, and one
    such unit changes all earlier layers' gradients by about 1e-3. Without any, the first step's
    gradients can be compared at about 1e-5.
    """
    executed_norms: list[nn.BatchNorm2d] = []

    def shift_bias(_: nn.Module, inputs: tuple[Tensor]) -> None:
        (x,) = inputs
        values = x.transpose(0, 1).flatten(1)
        nearest = values.abs().topk(min(16, values.shape[1]), largest=False).indices
        # Candidate thresholds: zero, and the midpoints between the values nearest to it.
        nearest_values = values.gather(1, nearest).sort().values
        thresholds = torch.cat(
            [
                (nearest_values[:, 1:] + nearest_values[:, :-1]) / 2,
                torch.zeros_like(nearest_values[:, :1]),
            ],
            dim=1,
        )
        margins = (thresholds[:, :, None] - values[:, None]).abs().amin(2).clamp(max=1e-3)
        shift = thresholds.gather(1, (margins - 1e-4 * thresholds.abs()).argmax(1, keepdim=True))
        x.sub_(shift[..., None])
        # The norm that ran last is a term of this input, on the branch or on the shortcut.
        executed_norms[-1].bias.sub_(shift[:, 0])

    for norm in norms:
        norm.register_forward_hook(lambda module, *_: executed_norms.append(module))
    for module in backbone.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(shift_bias)
    backbone(images)
