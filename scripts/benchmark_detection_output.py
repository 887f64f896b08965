#!/usr/bin/env python3
"""Times DetectionOutput at SSD300's size against the same work on torchvision's NMS.

Both get the same inputs and threads, and must give the same rows.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, box_iou, nms

from harness.programs import BUILD_DIRECTORY, run_command
from reference.config import Config
from reference.ssd import create_prior_boxes
from reference.voc import encode_boxes

LABEL_COUNT, CONFIDENCE_THRESHOLD, TOP_K, NMS_THRESHOLD, KEEP_TOP_K = 21, 0.01, 400, 0.45, 200
SIZE = {"IMAGE_SIZE": 300, "RESIZE_HEIGHT": None, "RESIZE_WIDTH": None}
PRIORS = create_prior_boxes(Config({"MODEL": SIZE}))
CENTER_SIZE_PRIORS = box_convert(PRIORS, "xyxy", "cxcywh")
VARIANCE = torch.tensor([0.1, 0.1, 0.2, 0.2])


def create_dense_outputs() -> tuple[Tensor, Tensor]:
    """An untrained model's outputs: most scores pass the threshold, and no two are equal."""
    count = len(PRIORS) * LABEL_COUNT
    return torch.randn(len(PRIORS), 4), (torch.randperm(count) / (10 * count)).view(-1, LABEL_COUNT)


def create_realistic_outputs() -> tuple[Tensor, Tensor]:
    """A trained model's outputs: confident priors near five objects, and a few false positives."""
    objects = PRIORS[torch.randint(6000, len(PRIORS), (5,))]
    overlap, nearest = box_iou(PRIORS, objects).max(1)
    offsets = (
        encode_boxes("CENTER_SIZE", PRIORS, objects[nearest]) / VARIANCE * (overlap > 0.3)[:, None]
    )
    logits = 1.2 * torch.randn(len(PRIORS), LABEL_COUNT)
    logits[:, 0] += 9
    logits[torch.arange(len(PRIORS)), torch.randint(1, LABEL_COUNT, (5,))[nearest]] += 16 * overlap
    return offsets + 0.5 * torch.randn_like(offsets), logits.softmax(1)


def decode_boxes(offsets: Tensor, priors: Tensor) -> Tensor:
    deltas, sizes = offsets * VARIANCE, priors[..., 2:]
    centers = priors[..., :2] + deltas[..., :2] * sizes
    half_sizes = sizes * deltas[..., 2:].exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def apply_nms(offsets: Tensor, priors: Tensor, labels: Tensor, scores: Tensor) -> Tensor:
    boxes = decode_boxes(offsets[priors], CENTER_SIZE_PRIORS[priors])
    indices = batched_nms(boxes, scores, labels, NMS_THRESHOLD)[:KEEP_TOP_K]
    return torch.column_stack([labels[indices], scores[indices], boxes[indices]])


def select_top_k_first(offsets: Tensor, conf: Tensor) -> Tensor:
    scores, priors = conf.T[1:].topk(TOP_K)
    labels, ranks = (scores > CONFIDENCE_THRESHOLD).nonzero(as_tuple=True)
    return apply_nms(offsets, priors[labels, ranks], labels + 1, scores[labels, ranks])


def apply_threshold_first(offsets: Tensor, conf: Tensor) -> Tensor:
    priors, labels = (conf[:, 1:] > CONFIDENCE_THRESHOLD).nonzero(as_tuple=True)
    scores = conf[priors, labels + 1]
    for label in (labels.bincount() > TOP_K).nonzero()[:, 0]:
        min_score = conf[:, label + 1].topk(TOP_K).values[-1]
        scores = scores.masked_fill((labels == label) & (scores < min_score), 0)
    (remaining,) = scores.nonzero(as_tuple=True)
    return apply_nms(offsets, priors[remaining], labels[remaining] + 1, scores[remaining])


def process_each_label(offsets: Tensor, conf: Tensor) -> Tensor:
    boxes, parts = decode_boxes(offsets, CENTER_SIZE_PRIORS), []
    for label, column in enumerate(conf.T.contiguous()[1:], start=1):
        (priors,) = (column > CONFIDENCE_THRESHOLD).nonzero(as_tuple=True)
        if len(priors) > TOP_K:
            priors = column.topk(TOP_K).indices
        parts.append(
            priors[nms(boxes[priors], column[priors], NMS_THRESHOLD)] * LABEL_COUNT + label
        )
    indices = torch.cat(parts)
    scores, best = conf.flatten()[indices].topk(min(KEEP_TOP_K, len(indices)))
    return torch.column_stack(
        [indices[best] % LABEL_COUNT, scores, boxes[indices[best] // LABEL_COUNT]]
    )


# Each turns one image's offsets and scores into [label, score, box] rows, best first.
IMPLEMENTATIONS = (select_top_k_first, apply_threshold_first, process_each_label)


@torch.inference_mode()
def run_detection_output(
    implementation: Callable[[Tensor, Tensor], Tensor], loc: Tensor, conf: Tensor
) -> Tensor:
    images = []
    for image, rows in enumerate(map(implementation, loc, conf)):
        rows = rows[rows[:, 0].argsort(stable=True)]
        images.append(torch.nn.functional.pad(rows, (1, 0), value=image))
    return torch.cat(images)


def time_call(call: Callable[[], object], seconds: float) -> float:
    call_count, start = 0, time.perf_counter()
    while call_count == 0 or time.perf_counter() - start < seconds:
        call()
        call_count += 1
    return (time.perf_counter() - start) / call_count


def compare_implementations(
    loc: Tensor, conf: Tensor, arguments: argparse.Namespace, directory: Path
) -> str:
    """Returns the last three cells of a table row."""
    priors = torch.stack([PRIORS, VARIANCE.expand_as(PRIORS)])
    for name, values in {"loc": loc, "conf": conf, "priors": priors}.items():
        values.numpy().tofile(directory / name)
    calls = {
        implementation.__name__: partial(run_detection_output, implementation, loc, conf)
        for implementation in IMPLEMENTATIONS
    }
    baton_times, reference_times = [], dict[str, list[float]]()
    for _ in range(arguments.rounds):
        baton_times.append(
            float(run_command([arguments.example, directory, str(arguments.seconds)]).output)
        )
        rows = np.fromfile(directory / "rows", np.float32).reshape(-1, 7)
        for name, call in calls.items():
            np.testing.assert_allclose(rows, call().numpy(), atol=1e-5, err_msg=name)
            reference_times.setdefault(name, []).append(time_call(call, arguments.seconds))
    name = min(reference_times, key=lambda name: median(reference_times[name]))
    ratios = [
        reference_time / baton_time
        for baton_time, reference_time in zip(baton_times, reference_times[name], strict=True)
    ]
    return (
        f"{1e3 * median(baton_times):.3f} ms | "
        f"{1e3 * median(reference_times[name]):.3f} ms, {name} | "
        f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--example", type=Path, default=BUILD_DIRECTORY / "examples" / "detection_output"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.25, help="per implementation and round")
    arguments = parser.parse_args()
    print("| Scores | Candidates | Images | Threads | Baton | torchvision's fastest | Ratio |")
    print("|---" * 7 + "|")
    distributions = {"realistic": create_realistic_outputs, "dense": create_dense_outputs}
    for name, (image_count, thread_count) in product(distributions, ((1, 1), (8, 2))):
        torch.manual_seed(0)
        torch.set_num_threads(thread_count)
        os.environ["RAYON_NUM_THREADS"] = str(thread_count)
        loc, conf = map(
            torch.stack, zip(*(distributions[name]() for _ in range(image_count)), strict=True)
        )
        candidate_count = int((conf[..., 1:] > CONFIDENCE_THRESHOLD).sum()) // image_count
        with tempfile.TemporaryDirectory(prefix="baton-bench-") as directory:
            cells = compare_implementations(loc, conf, arguments, Path(directory))
        print(f"| {name} | {candidate_count} | {image_count} | {thread_count} | {cells} |")


if __name__ == "__main__":
    main()
