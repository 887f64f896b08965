#!/usr/bin/env python3
"""Times `baton export`'s files in ONNX Runtime against torch.onnx's export of the same timm model.

Both files hold the same weights, and must give the same logits.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
import onnxruntime
import timm
import torch
from safetensors.torch import save_file

from harness.programs import BUILD_DIRECTORY, run_command, write_config
from reference.commands.export import write_onnx

# Each timm model's `MODEL.BACKBONE`.
BACKBONES: dict[str, dict[str, int | str]] = {
    "resnet50": {"NUM_LAYERS": 50},
    "vit_small_patch16_224": {"TYPE": "vit", "VARIANT": "small"},
}


def export_models(name: str, baton: Path, directory: Path) -> list[Path]:
    """Returns the paths of Baton's and PyTorch's exports."""
    model = timm.create_model(name).eval()
    with torch.no_grad():
        # timm zero-initializes each ResNet block's last batch norm, which would hide the block.
        for weight in (weight for weight in model.parameters() if not weight.any()):
            weight.uniform_(0, 0.2)
    weights = {
        key if key.startswith(("fc.", "head.")) else f"backbone.{key}": value
        for key, value in model.state_dict().items()
    }
    save_file(weights, directory / "weights.safetensors")
    settings = {
        "MODEL.TASK": "classify",
        "MODEL.CLASSES": [f"class {index}" for index in range(1000)],
        "MODEL.WEIGHTS": directory / "weights.safetensors",
        **{f"MODEL.BACKBONE.{key}": value for key, value in BACKBONES[name].items()},
    }
    baton_path, torch_path = directory / "baton.onnx", directory / "torch.onnx"
    config = write_config(directory / "model.toml", settings)
    run_command([baton, "export", "--config", config, "--out", baton_path])
    write_onnx(model, 224, ["logits"], torch_path)
    return [baton_path, torch_path]


def compare_models(files: list[Path], batch_size: int, arguments: argparse.Namespace) -> str:
    """Returns the last four cells of a table row."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    # Otherwise the idle session's threads would take cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    feed = {"images": torch.randn(batch_size, 3, 224, 224).numpy()}
    sessions = (onnxruntime.InferenceSession(file, options) for file in files)
    calls = [partial(session.run, ["logits"], feed) for session in sessions]
    difference = np.abs(calls[0]()[0] - calls[1]()[0]).max()
    if not difference <= 1e-4:
        raise ValueError(f"the logits differ by {difference}")
    rounds = [[timeit(call, number=1) for call in calls] for _ in range(arguments.rounds)]
    baton_ms, torch_ms = (1e3 * median(times) for times in zip(*rounds, strict=True))
    ratios = [torch_time / baton_time for baton_time, torch_time in rounds]
    return (
        f"{baton_ms:.1f} ms | {torch_ms:.1f} ms | "
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) | {difference:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baton", type=Path, default=BUILD_DIRECTORY / "baton")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print("| Model | Batch | Baton's file | torch.onnx's | Ratio | Largest difference |")
    print("|---" * 6 + "|")
    for name in BACKBONES:
        with tempfile.TemporaryDirectory(prefix="baton-bench-") as directory:
            files = export_models(name, arguments.baton, Path(directory))
            for batch_size in (1, 8):
                print(f"| {name} | {batch_size} | {compare_models(files, batch_size, arguments)} |")


if __name__ == "__main__":
    main()
