#!/usr/bin/env python3
"""Prints the fraction of predicted knees and elbows that bend backward.

    baton predict --config keypoints.yaml --boxes photos/val.json val_images/
    python scripts/measure_backward_bends.py predictions/predictions.npz

Straight human joints may hyperextend by about 10 degrees, so it prints several thresholds.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch

from reference.geometry import convert_axis_angle_to_matrix
from reference.losses import compute_hinge_sines

THRESHOLD_DEGREES = (0, 5, 10)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("predictions", type=Path, help="the npz file of `baton predict`")
    with np.load(parser.parse_args().predictions) as file:
        parts = [torch.tensor(file[name]).flatten(1) for name in ("global_orient", "body_pose")]
    rotations = convert_axis_angle_to_matrix(torch.cat(parts, dim=1).unflatten(1, (-1, 3)))
    sines, _ = compute_hinge_sines(rotations)
    for degrees in THRESHOLD_DEGREES:
        fraction = (sines > math.sin(math.radians(degrees))).float().mean()
        print(f"by more than {degrees} degrees: {fraction:.1%} of {sines.numel()}")


if __name__ == "__main__":
    main()
