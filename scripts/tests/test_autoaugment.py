"""AutoAugment against torchvision's on Pillow images. `-s` shows the largest differences."""

from itertools import product

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import AutoAugment, AutoAugmentPolicy, InterpolationMode
from torchvision.transforms.autoaugment import _apply_op

from harness.programs import run_command
from under_test import find_program

BIN_COUNT = 10
# Pillow's warps have no area filter. Where the scale stays 1, it is the bilinear one.
MODES = {name: InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic")}
MODES["area"] = InterpolationMode.BILINEAR
INTERPOLATED_OPERATIONS = ("ShearX", "ShearY", "Rotate")


def create_image(kind, width, height):
    rng = np.random.default_rng(width)
    if kind == "noise":
        return Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))
    # Smooth and low in contrast, with a constant patch and a constant channel.
    coarse = Image.fromarray(rng.integers(40, 190, (4, 5, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    pixels[: height // 3, : width // 3], pixels[..., 2] = 170, 85
    return Image.fromarray(pixels)


def run_example(image, interpolation, fill, directory):
    """Returns the example's report and its images `[operation, bin, negated, height, width, 3]`."""
    image.save(source := directory / "image.png")
    example = find_program("BATON_AUTOAUGMENT", "examples/autoaugment")
    results = directory / "results"
    report = run_command(
        [example, source, results, interpolation, *map(str, fill)]
    ).parse_measurements()
    shape = (-1, BIN_COUNT, 2, image.height, image.width, 3)
    return report, np.fromfile(results, np.uint8).reshape(shape)


@pytest.mark.parametrize("interpolation", MODES)
@pytest.mark.parametrize(
    ("kind", "width", "height", "fill"),
    [
        ("noise", 224, 160, [20]),
        ("smooth", 331, 67, [255, 128, 3]),
        ("noise", 31, 45, [0, 7, 250]),
        ("smooth", 2, 9, [0]),
    ],
)
def test_every_operation_at_every_magnitude(kind, width, height, fill, interpolation, tmp_path):
    image = create_image(kind, width, height)
    report, results = run_example(image, interpolation, fill, tmp_path)
    space = AutoAugment()._augmentation_space(BIN_COUNT, (height, width))
    assert list(report["microseconds"]) == list(space)

    max_differences, differing_fractions = dict.fromkeys(space, 0), dict.fromkeys(space, 0.0)
    for (index, name), level, negated in product(enumerate(space), range(BIN_COUNT), (0, 1)):
        magnitudes, signed = space[name]
        magnitude = float(magnitudes[level]) if magnitudes.ndim else 0.0
        magnitude *= -1 if signed and negated else 1
        expected = _apply_op(image, name, magnitude, MODES[interpolation], (fill * 3)[:3])
        difference = np.abs(np.asarray(expected, np.int16) - results[index, level, negated])
        max_differences[name] = max(max_differences[name], int(difference.max()))
        differing_fractions[name] += float((difference > 0).mean()) / (2 * BIN_COUNT)
    print(
        {
            name: f"{max_differences[name]} in {differing_fractions[name]:.2%}"
            for name in space
            if max_differences[name]
        }
    )
    for name in space:
        assert max_differences[name] <= (
            name in INTERPOLATED_OPERATIONS and interpolation != "nearest"
        ), max_differences


@pytest.mark.parametrize("policy", AutoAugmentPolicy)
def test_policies_match_torchvision(policy, tmp_path):
    report, _ = run_example(create_image("noise", 4, 4), "nearest", [0], tmp_path)
    actual = [
        (name, round(probability, 6), k)
        for name, probability, k in report["policies"][policy.value]
    ]
    pairs = AutoAugment(policy).policies
    assert actual == [
        (name, probability, k or 0) for pair in pairs for name, probability, k in pair
    ]
