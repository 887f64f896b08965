"""The closest equivalent of `baton pack`, for HMR: writes a WebDataset shard.

Like a pack, it stores the image region that the augmentation can read, at the resolution that the
largest zoom needs.
"""

import math
import os
import pickle
import tarfile
from argparse import Namespace
from io import BytesIO

import cv2
import numpy as np

from reference.commands import create_thread_pool
from reference.commands.jpeg import encode_jpeg
from reference.crops import SampleRequest
from reference.loader import list_sample_requests
from reference.training_context import TrainingContext

JPEG_QUALITY = 95
MIN_DOWNSCALE_FACTOR = 1.125


def run_subcommand(context: TrainingContext, arguments: Namespace) -> None:
    dataset, options = context.create_crop_dataset("TRAIN"), context.config["DATASETS.CONFIG"]
    scale_factor = options["SCALE_FACTOR"]
    max_angle = math.radians(min(45, 2 * options["ROT_FACTOR"]))
    rotated_extent = (1 + scale_factor) * (math.cos(max_angle) + math.sin(max_angle))
    half_extent = rotated_extent / 2 + options["TRANS_FACTOR"]

    def encode_sample(request: SampleRequest) -> dict[str, bytes]:
        source = dataset.sources[request.source]
        center, side_length = source.centers[request.row], source.side_lengths[request.row]
        corners = (center + np.array([[-1], [1]]) * half_extent * side_length).clip(0).astype(int)
        (left, top), (right, bottom) = corners
        image = cv2.imread(str(source.image_dir / source.image_names[request.row]))
        assert image is not None
        region = image[top:bottom, left:right]
        downscale_factor = side_length * (1 - scale_factor) / dataset.size
        if downscale_factor >= MIN_DOWNSCALE_FACTOR:
            region = cv2.resize(
                region,
                None,
                fx=1 / downscale_factor,
                fy=1 / downscale_factor,
                interpolation=cv2.INTER_AREA,
            )
        labels = {name: column[request.row] for name, column in source.labels.items()}
        return {
            "jpg": encode_jpeg(region, JPEG_QUALITY),
            "pyd": pickle.dumps(labels | {"stored_region": corners}),
        }

    arguments.out.mkdir()
    with create_thread_pool() as pool, (arguments.out / "train.tar").open("wb") as file:
        with tarfile.open(fileobj=file, mode="w") as shard:
            for index, sample in enumerate(pool.map(encode_sample, list_sample_requests(dataset))):
                for extension, content in sample.items():
                    entry = tarfile.TarInfo(f"{index:08}.{extension}")
                    entry.size = len(content)
                    shard.addfile(entry, BytesIO(content))
        file.flush()
        os.fsync(file.fileno())
