"""Photometric augmentation against OpenCV, and occluders against Pillow. `-s` shows the errors."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image

from harness.cases.loader import create_texture
from harness.programs import run_command
from reference.photometric import (
    COLOR_CHANGE_WEIGHTS,
    DEGRADATION_WEIGHTS,
    apply_operation,
    sample_operation,
)
from under_test import find_program

# The largest mean error and 99th percentile of one result, in levels. OpenCV rounds HLS, HSV and
# L*a*b* to 8 bits, and Baton does not.
TOLERANCES = {
    "downscale": (0, 0),
    "jpeg": (0, 0),
    "rain": (0.1, 1),
    "motion_blur": (0, 0),
    "box_blur": (0.01, 0),
    "snow": (1, 3),
    "clahe": (1.5, 8),
    "grayscale": (0.01, 0),
    "brightness_contrast": (0.02, 1),
    "hsv_shift": (1, 4),
    "posterize": (0, 0),
    "gamma": (0, 0),
    "equalize": (0.01, 0),
}


def create_image(width, height):
    """A texture with black padding at its left."""
    image = np.array(create_texture(np.random.default_rng(width), width, height))
    image[:, : width // 8] = 0
    return image


def run_example(image, count, directory, *occluders):
    """Returns the parameters of each result, and the results `[count, height, width, 3]`."""
    Image.fromarray(image).save(source := directory / "image.png")
    example = find_program("BATON_PHOTOMETRIC", "examples/photometric")
    command = [example, source, directory / "results", str(count), *occluders]
    records = run_command(command).parse_measurements()["records"]
    results = np.fromfile(directory / "results", np.uint8).reshape(-1, *image.shape)
    return [record["parameters"] for record in records], results


@pytest.mark.parametrize(("width", "height"), [(256, 192), (203, 150)])
def test_every_operation_matches_opencv(width, height, tmp_path):
    image = create_image(width, height)
    errors, gains = defaultdict(list), []
    for operation, actual in zip(*run_example(image, 80, tmp_path), strict=True):
        if operation["name"] == "noise":
            is_unclipped = (image > 100) & (image < 170)
            gains.append((actual[is_unclipped] + 0.5) / image[is_unclipped])
            continue
        error = np.abs(apply_operation(image, operation).astype(int) - actual)
        errors[operation["name"]].append((error.mean(), np.percentile(error, 99)))
    max_errors = {name: np.max(values, axis=0) for name, values in errors.items()}
    print(max_errors)
    for name, tolerance in TOLERANCES.items():
        assert (max_errors[name] <= tolerance).all(), (name, max_errors[name])
    fractions = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(gains, fractions), 0.5 + fractions, atol=0.01)
    assert np.abs(np.corrcoef(gains[0][1:], [gains[0][:-1], gains[1][1:]])[0, 1:]).max() < 0.06


def test_operations_and_parameters_have_the_distribution_of_the_reference(tmp_path):
    count, rng = 6000, np.random.default_rng(0)
    operations, _ = run_example(create_image(8, 8), count, tmp_path)
    for stage, weights in enumerate([DEGRADATION_WEIGHTS, COLOR_CHANGE_WEIGHTS]):
        actual = operations[stage::2]
        expected = [sample_operation(weights, 8, rng) for _ in range(count)]
        for name, name_count in Counter(operation["name"] for operation in actual).items():
            assert abs(name_count / count - weights[name] / sum(weights.values())) < 0.02, name
        for key in {key for operation in expected for key in operation} - {"name", "seed"}:
            quantiles = [
                np.quantile([each[key] for each in side if key in each], [0, 0.25, 0.75, 1])
                for side in (actual, expected)
            ]
            tolerance = (0.34 if key == "side" else 0.15) * np.ptp(quantiles[1])
            np.testing.assert_allclose(*quantiles, atol=tolerance, err_msg=key)


def assert_pasted_as_pillow(objects, directory, tmp_path):
    """`objects` are the RGBA images that Baton is expected to hold for `directory`."""
    image, indices = create_image(200, 160), set()
    for placements, actual in zip(*run_example(image, 20, tmp_path, directory), strict=True):
        expected = Image.fromarray(image)
        for placement in placements:
            source = objects[placement["object_index"]]
            size = (placement["width"], placement["height"])
            assert 0.2 * source.width - 1 < size[0] * 256 / 160 < source.width + 1
            resized = source.resize(size, Image.Resampling.BILINEAR)
            expected.paste(resized, (placement["left"], placement["top"]), resized)
            indices.add(placement["object_index"])
        assert 1 <= len(placements) <= 7
        assert np.abs(np.asarray(expected, int) - actual).max() <= 5
    assert indices == set(range(len(objects)))


def test_transparent_images_are_pasted_as_in_pillow(tmp_path):
    (directory := tmp_path / "objects").mkdir()
    rng, objects = np.random.default_rng(0), []
    for name, size in [("a.png", (90, 60)), ("b.png", (512, 300))]:
        image = create_texture(rng, *size)
        image.putalpha(Image.radial_gradient("L").resize(size).point(lambda level: 255 - level))
        image.save(directory / name)
        image.thumbnail((256, 256), Image.Resampling.BILINEAR, reducing_gap=None)
        objects.append(image)
    assert_pasted_as_pillow(objects, directory, tmp_path)


def test_pascal_voc_gives_its_complete_objects_other_than_people(tmp_path):
    cat, person, void = 8, 15, 255
    instances, classes = np.zeros((2, 200, 300), np.uint8)
    # An outlined cat, a person, a cat of under 500 pixels, and a truncated one.
    for box, instance, class_index in [
        (np.s_[8:72, 18:102], void, void),
        (np.s_[10:70, 20:100], 1, cat),
        (np.s_[40:70, 60:100], 2, person),
        (np.s_[100:120, 20:40], 3, cat),
        (np.s_[150:, 100:200], 4, cat),
    ]:
        instances[box], classes[box] = instance, class_index
    # VOC's palette spreads the bits of an index over the high bits of the channels.
    palette = [
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for index in range(256)
        for channel in range(3)
    ]
    root = tmp_path / "VOC2012"
    for name, indices in [("SegmentationObject", instances), ("SegmentationClass", classes)]:
        (root / name).mkdir(parents=True)
        mask = Image.fromarray(indices)
        mask.putpalette(palette)
        mask.save(root / name / "a.png")
    (root / "JPEGImages").mkdir()
    create_texture(np.random.default_rng(0), 300, 200).save(root / "JPEGImages/a.jpg")
    cutout = Image.open(root / "JPEGImages/a.jpg")
    cutout.putalpha(Image.fromarray(instances == 1))
    cutout = cutout.crop((20, 10, 100, 70)).resize((40, 30), Image.Resampling.BILINEAR)
    assert_pasted_as_pillow([cutout], root, tmp_path)
