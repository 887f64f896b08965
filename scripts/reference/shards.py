"""HMR 2.0's tar loader, without its masks and its crop buffer, and with OpenCV's faster decoder.

`python -m reference.shards URLS SECONDS AUGMENTATION` prints its speed on one thread.
"""

import json
import pickle
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import cv2
import numpy as np
from webdataset import WebDataset

from reference.augment import View, sample_view, transform_labels

IMAGE_SIZE = 256
BATCH_SIZE = 32


def iterate_crops(urls: str, augmentation: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each image is decoded once, for all of its people."""
    rng = np.random.default_rng(0)
    for record in WebDataset(urls, resampled=True, shardshuffle=False).shuffle(100):
        encoded = np.frombuffer(record["jpg"], np.uint8)
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        assert image is not None
        for person in pickle.loads(record["data.pyd"]):
            if (person["keypoints_2d"][:, 2] > 0).sum() <= 4:
                continue
            box = View(person["center"], 200 * float(person["scale"].max()))
            view = sample_view(box, person["keypoints_2d"], augmentation, rng)
            crop = cv2.warpAffine(
                image, view.get_affine_matrix(IMAGE_SIZE), (IMAGE_SIZE, IMAGE_SIZE)
            )
            labels = {name: person[name] for name in ("keypoints_2d", "keypoints_3d", "betas")}
            labels["pose"] = person["body_pose"].reshape(24, 3)
            yield transform_labels(labels, view) | {
                "image": cv2.transform(crop, np.diag(view.gains))
            }


def measure_images_per_second(samples: Iterator[dict[str, Any]], seconds: float) -> float:
    batch_count, start = 0, time.perf_counter()
    while batch_count == 0 or time.perf_counter() - start < seconds:
        batch = list(islice(samples, BATCH_SIZE))
        for name in batch[0]:
            np.stack([sample[name] for sample in batch])
        batch_count += 1
    return batch_count * BATCH_SIZE / (time.perf_counter() - start)


if __name__ == "__main__":
    cv2.setNumThreads(0)
    stream = iterate_crops(sys.argv[1], json.loads(sys.argv[3]))
    measure_images_per_second(stream, 0.3)
    print(json.dumps({"images_per_second": measure_images_per_second(stream, float(sys.argv[2]))}))
