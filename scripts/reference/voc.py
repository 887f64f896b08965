"""Pascal VOC samples, with the priors matched in the loader's workers."""

from pathlib import Path
from xml.etree import ElementTree

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

from reference.ssd import create_prior_boxes, get_input_shape
from reference.trainer import Batch
from reference.training_context import TrainingContext


def match_priors(priors: Tensor, boxes: Tensor, threshold: float) -> Tensor:
    """Returns the index of each prior's matched box, or -1."""
    if not len(boxes):
        return torch.full((len(priors),), -1)
    overlaps = box_iou(priors, boxes)
    max_overlaps, box_indices = overlaps.max(1)
    box_indices[max_overlaps < threshold] = -1
    for _ in boxes:
        prior, box = divmod(int(overlaps.argmax()), len(boxes))
        if overlaps[prior, box] > 1e-6:
            box_indices[prior] = box
        overlaps[prior], overlaps[:, box] = 0, 0
    return box_indices


def encode_boxes(code_type: str, priors: Tensor, boxes: Tensor) -> Tensor:
    centered, target = (box_convert(corners, "xyxy", "cxcywh") for corners in (priors, boxes))
    size = centered[:, 2:]
    if code_type == "CENTER_SIZE":
        return torch.cat([(target - centered)[:, :2] / size, (target[:, 2:] / size).log()], dim=1)
    return (boxes - priors) / (size.repeat(1, 2) if code_type == "CORNER_SIZE" else 1)


class VocDataset(Dataset[Batch]):
    """The single training entry, whose IMG_DIR is the root of a standard VOC directory."""

    def __init__(self, context: TrainingContext, augment: bool) -> None:
        self.config, self.tuned = context.config, context.execution_mode.tuned
        (entry,) = self.config["DATASETS.TRAIN"].values()
        if entry["TYPE"] != "Voc" or entry["DATASET_FILE"] or not self.config["MODEL.CLASSES"]:
            raise ValueError("the reference requires MODEL.CLASSES, TYPE Voc and no DATASET_FILE")
        self.images = sorted(Path(entry["IMG_DIR"], "JPEGImages").iterdir())
        directory = Path(entry["IMG_DIR"], "Annotations")
        self.objects = [
            self._read_annotation(directory / f"{image.stem}.xml") for image in self.images
        ]
        self.priors = create_prior_boxes(self.config)
        mean, std = self.config["MODEL.IMAGE_MEAN"], self.config["MODEL.IMAGE_STD"]
        # torchvision's SSD augmentation, which has about the strength of Baton's defaults.
        augmentations = [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut([round(255 * channel) for channel in mean]),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
        ]
        normalization = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
        transforms = [
            v2.ToImage(),
            *(augmentations if augment else []),
            v2.Resize(get_input_shape(self.config)),
        ]
        self.transform = v2.Compose(transforms if self.tuned else transforms + normalization)

    def _read_annotation(self, path: Path) -> Tensor:
        """Returns `[objects, 5]`: zero-based corners in pixels, and the class index."""
        rows = []
        for node in ElementTree.parse(path).findall("object"):
            edges = [node.findtext(f"bndbox/{e}", "") for e in ("xmin", "ymin", "xmax", "ymax")]
            left, top, right, bottom = map(float, edges)
            label = self.config["MODEL.CLASSES"].index(node.findtext("name"))
            rows.append([left - 1, top - 1, right, bottom, label])
        return torch.tensor(rows).reshape(-1, 5)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Batch:
        options, (height, width) = self.config["DETECT"], get_input_shape(self.config)
        pil_image, objects = Image.open(self.images[index]).convert("RGB"), self.objects[index]
        boxes = BoundingBoxes(objects[:, :4], format="XYXY", canvas_size=pil_image.size[::-1])
        image, target = self.transform(pil_image, {"boxes": boxes, "labels": objects[:, 4].long()})
        corners = target["boxes"].data / torch.tensor([width, height] * 2)
        box_indices = match_priors(self.priors, corners, options["OVERLAP_THRESHOLD"])
        positive = box_indices >= 0
        offsets = torch.zeros_like(self.priors)
        offsets[positive] = encode_boxes(
            options["CODE_TYPE"], self.priors[positive], corners[box_indices[positive]]
        )
        if not options["VARIANCE_ENCODED_IN_TARGET"]:
            offsets /= torch.tensor(options["PRIORS"]["VARIANCE"])
        background = options["BACKGROUND_LABEL_ID"] % (len(self.config["MODEL.CLASSES"]) + 1)
        labels = torch.full_like(box_indices, background)
        classes = target["labels"][box_indices[positive]]
        labels[positive] = classes + (classes >= background)
        pixels = image.data.permute(1, 2, 0) if self.tuned else image.data
        return {"image": pixels, "labels": labels, "offsets": offsets, "positive": positive}
