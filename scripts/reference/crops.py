"""The HMR dataset: one decoded, augmented crop with its labels for each sample request."""

from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from reference.augment import View, sample_view, transform_labels
from reference.config import Config
from reference.execution_modes import ExecutionMode
from reference.sources import Labels, SampleSource

PER_IMAGE_EPSILON = 1e-6


class SampleRequest(NamedTuple):
    source: int
    row: int
    # The index in the stream of training samples, which seeds the augmentation. None disables it.
    position: int | None = None


class CropDataset(Dataset[Labels]):
    """`image` is uint8 `[size, size, 3]` if tuned, otherwise normalized `[3, size, size]`."""

    def __init__(
        self, sources: list[SampleSource], config: Config, execution_mode: ExecutionMode
    ) -> None:
        self.sources = sources
        self.config = config
        self.execution_mode = execution_mode
        self.size = config["MODEL.IMAGE_SIZE"]
        self.image_mean = 255 * np.array(config["MODEL.IMAGE_MEAN"], np.float32)[:, None, None]
        self.image_std = 255 * np.array(config["MODEL.IMAGE_STD"], np.float32)[:, None, None]

    def __getitem__(self, request: SampleRequest) -> Labels:
        # Imported here, so that the parity check and the step benchmark run without OpenCV.
        import cv2

        from reference.photometric import augment_crop

        # The workers already use every core.
        cv2.setNumThreads(0)
        view, labels = self.get_view_and_labels(request)
        source = self.sources[request.source]
        path = source.image_dir / source.image_names[request.row]
        image = cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if image is None:
            raise OSError(f"cannot read the image {path}")
        crop = cv2.warpAffine(image, view.get_affine_matrix(self.size), (self.size, self.size))
        crop = cv2.cvtColor(crop, cv2.COLOR_BGR2RGB)
        if self.execution_mode.tuned:
            crop = cv2.transform(crop, np.diag(view.gains))
        if request.position is not None and self.config["DATASETS.CONFIG.USE_ALB"]:
            rng = np.random.default_rng([self.config["GENERAL.SEED"], 2, request.position])
            crop = augment_crop(crop, self.config["DATASETS.CONFIG.ALB_PROB"], rng)
        return labels | {"image": self.convert_crop(crop, view)}

    def get_view_and_labels(self, request: SampleRequest) -> tuple[View, Labels]:
        """Returns the parts of a sample that need no image decoding."""
        source = self.sources[request.source]
        labels = {name: column[request.row] for name, column in source.labels.items()}
        view = View(source.centers[request.row], float(source.side_lengths[request.row]))
        if request.position is not None:
            rng = np.random.default_rng([self.config["GENERAL.SEED"], 1, request.position])
            view = sample_view(view, labels["keypoints_2d"], self.config["DATASETS.CONFIG"], rng)
        labels = transform_labels(labels, view)
        return view, labels | {"evaluated_keypoints": source.evaluated_keypoints}

    def convert_crop(self, crop: np.ndarray, view: View) -> np.ndarray:
        """Converts uint8 RGB `[size, size, 3]` to what this execution mode's workers return."""
        if self.execution_mode.tuned:
            return crop
        planes = crop.transpose(2, 0, 1).astype(np.float32, order="C")
        planes = (planes * np.array(view.gains, np.float32)[:, None, None]).clip(0, 255)
        if not self.config["TRAIN.NORMALIZE_PER_IMAGE"]:
            return (planes - self.image_mean) / self.image_std
        std = planes.std(axis=(1, 2), keepdims=True) + 255 * PER_IMAGE_EPSILON
        return (planes - planes.mean(axis=(1, 2), keepdims=True)) / std
