"""SSD on a ResNet, under the tensor names of Baton's checkpoints, and its default priors."""

import math
from itertools import product

import torch
from torch import Tensor, nn

from reference.config import Config
from reference.network import Network

STRIDES = (8, 16, 32)
Shape = tuple[int, int]


def get_input_shape(config: Config) -> Shape:
    side_length = config["MODEL.IMAGE_SIZE"]
    return config["MODEL.RESIZE_HEIGHT"] or side_length, config["MODEL.RESIZE_WIDTH"] or side_length


def compute_feature_map_shapes(config: Config) -> list[Shape]:
    height, width = get_input_shape(config)
    shapes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in STRIDES]
    while max(shapes[-1]) > 2:
        height, width = shapes[-1]
        shapes.append((1, 1) if shapes[-1] == (3, 3) else ((height + 1) // 2, (width + 1) // 2))
    return shapes


def compute_prior_shapes(config: Config) -> list[list[tuple[float, float]]]:
    """Returns, for each feature map, the widths and heights of a cell's priors in pixels."""
    map_count = len(compute_feature_map_shapes(config))
    shorter_length = min(get_input_shape(config))
    first_size = min(max(30, 0.1 * shorter_length), 0.2 * shorter_length)
    other_sizes = torch.linspace(
        2 * first_size, 1.05 * shorter_length, map_count, dtype=torch.float64
    ).tolist()
    sizes = [math.floor(size + 0.5) for size in (first_size, *other_sizes)]
    cells = []
    for index, size in enumerate(sizes[:-1]):
        ratios = (2, 1 / 2, 3, 1 / 3) if 0 < index < map_count - 2 else (2, 1 / 2)
        squares = [
            (side_length, side_length) for side_length in (size, math.sqrt(size * sizes[index + 1]))
        ]
        cells.append(squares + [(size * math.sqrt(r), size / math.sqrt(r)) for r in ratios])
    return cells


def create_prior_boxes(config: Config) -> Tensor:
    """Returns corners `[priors, 4]`, as fractions of the input size."""
    (height, width), priors = get_input_shape(config), []
    for (rows, columns), shapes in zip(
        compute_feature_map_shapes(config), compute_prior_shapes(config), strict=True
    ):
        for row, column, (w, h) in product(range(rows), range(columns), shapes):
            x, y = (column + 0.5) * (width / columns), (row + 0.5) * (height / rows)
            priors.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    return (torch.tensor(priors, dtype=torch.float64) / torch.tensor([width, height] * 2)).float()


class Ssd(Network):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.logit_count = len(config["MODEL.CLASSES"]) + 1
        label_count = self.logit_count - (config["DETECT.BACKGROUND_LABEL_ID"] < 0)
        self.box_count = 1 if config["DETECT.SHARE_LOCATION"] else label_count
        channels = [self.feature_count // 4, self.feature_count // 2, self.feature_count]
        self.extras, self.heads = nn.ModuleList(), nn.ModuleList()
        for shape in compute_feature_map_shapes(config)[len(STRIDES) - 1 : -1]:
            width, extra = 256 if self.extras else 512, nn.Sequential()
            extra.add_module("reduce", nn.Conv2d(channels[-1], width // 2, 1))
            extra.add_module("relu1", nn.ReLU(inplace=True))
            extra.add_module("conv", nn.Conv2d(width // 2, width, 3, 2, int(shape != (3, 3))))
            extra.add_module("relu2", nn.ReLU(inplace=True))
            self.extras.append(extra)
            channels.append(width)
        for channel_count, shapes in zip(channels, compute_prior_shapes(config), strict=True):
            values = {"loc": 4 * self.box_count, "conf": self.logit_count}
            head = {
                k: nn.Conv2d(channel_count, len(shapes) * v, 3, padding=1)
                for k, v in values.items()
            }
            self.heads.append(nn.ModuleDict(head))
        self.load_weights(config)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns offsets `[batch, priors, box_count, 4]` and logits `[batch, priors, n]`."""
        x, feature_maps = images, []
        for name, layer in self.backbone.named_children():
            if name not in ("avgpool", "fc"):
                x = layer(x)
            if name in ("layer2", "layer3", "layer4"):
                feature_maps.append(x)
        for extra in self.extras:
            feature_maps.append(extra(feature_maps[-1]))
        loc, conf = self._run_heads("loc", feature_maps), self._run_heads("conf", feature_maps)
        return loc.unflatten(1, (-1, self.box_count, 4)), conf.unflatten(1, (-1, self.logit_count))

    def _run_heads(self, name: str, feature_maps: list[Tensor]) -> Tensor:
        parts = [getattr(head, name)(x) for head, x in zip(self.heads, feature_maps, strict=True)]
        return torch.cat([part.permute(0, 2, 3, 1).flatten(1) for part in parts], dim=1)
