"""Decoding and resizing against Pillow, and person crops against OpenCV."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from external_data import require_external_data
from harness.cases.loader import create_texture, write_people
from harness.programs import run_command, write_config
from under_test import find_program

LOADERS = ["DATASETS.LOADER=pil", "DATASETS.LOADER=accimage"]
APPLY_ORIENTATION = "DATASETS.EXIF_ORIENTATION=true"
IGNORE_ORIENTATION = "DATASETS.EXIF_ORIENTATION=false"
FILTERS = ["NEAREST", "BILINEAR", "BICUBIC", "BOX", "LANCZOS"]


@pytest.fixture
def decode_images(tmp_path):
    """A function that runs the `pixels` example, and returns each request's image and result.

    The result is the labels, or the error message if the image is None.
    """

    def run_example(requests, *overrides):
        file = tmp_path / "requests.json"
        file.write_text(
            json.dumps([request | {"overrides": overrides} for request in requests], default=str)
        )
        output = run_command(
            [find_program("BATON_PIXELS", "examples/pixels"), file, tmp_path]
        ).parse_measurements()
        for index, result in enumerate(output):
            failed = isinstance(result, str)
            yield (
                (None if failed else convert_to_rgb(Image.open(tmp_path / f"{index}.ppm"))),
                result,
            )

    return lambda *arguments: list(run_example(*arguments))


def convert_to_rgb(image):
    """Returns Pillow's pixels, but with 16-bit gray scaled instead of clipped."""
    if image.mode in ("I", "I;16", "I;16B"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return np.asarray(image.convert("RGBA" if "transparency" in image.info else "RGB"))[..., :3]


def compute_errors(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected)


def create_image(width=203, height=149):
    return create_texture(np.random.default_rng(0), width, height)


def find_mismatches(decode_images, paths, loader):
    """Yields each file that Baton decodes unlike Pillow. If Pillow fails, Baton must not crash."""
    # Pillow ignores the EXIF orientation.
    results = decode_images([{"path": path} for path in paths], loader, IGNORE_ORIENTATION)
    for path, (actual, result) in zip(paths, results, strict=True):
        try:
            expected = convert_to_rgb(Image.open(path))
        except (OSError, ValueError):
            if actual is None and (path.name not in result or "crashed" in result):
                yield result
            continue
        if actual is None:
            yield result
        elif (error := compute_errors(actual, expected)).max() > 1:
            yield f"{path}: off by up to {error.max()}, {error.mean():.3f} on average"


@pytest.mark.parametrize("loader", LOADERS)
def test_each_format_decodes_as_in_pillow(decode_images, tmp_path, loader):
    opaque = create_image()
    transparent = opaque.copy()
    transparent.putalpha(Image.linear_gradient("L").resize(opaque.size))
    sixteen_bit = Image.fromarray(np.asarray(opaque)[..., 0].astype(np.uint16) * 256 + 99)
    variants = [
        (opaque, image_format, {}) for image_format in ("PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
    ]
    variants += [(opaque, "JPEG", {"subsampling": index}) for index in range(3)]
    variants += [(opaque, "JPEG", {key: 1}) for key in ("progressive", "optimize", "keep_rgb")]
    variants += [(opaque, "JPEG", {"restart_marker_blocks": 3, "quality": 100})]
    variants += [(opaque.convert(mode), "JPEG", {}) for mode in ("L", "CMYK")]
    variants += [(opaque.convert(mode), "PNG", {}) for mode in ("1", "L", "LA", "P")]
    variants += [(transparent, "PNG", {}), (sixteen_bit, "PNG", {}), (sixteen_bit, "TIFF", {})]
    variants += [
        (transparent, image_format, {"save_all": True, "append_images": [opaque]})
        for image_format in ("GIF", "WEBP")
    ]
    paths = [
        tmp_path / f"{index}-{image_format}.jpg"
        for index, (_, image_format, _) in enumerate(variants)
    ]
    for path, (image, image_format, options) in zip(paths, variants, strict=True):
        image.save(path, image_format, **options)
    assert list(find_mismatches(decode_images, paths, loader)) == []


@pytest.mark.parametrize("loader", LOADERS)
def test_edge_case_files_decode_as_in_pillow(decode_images, loader):
    files = require_external_data("image-formats").rglob("*")
    paths = sorted(path for path in files if path.suffix in Image.registered_extensions())
    assert len(paths) > 280
    assert list(find_mismatches(decode_images, paths, loader)) == []


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("image_format", ["jpg", "png"])
def test_exif_orientation_is_ignored_or_applied(decode_images, tmp_path, loader, image_format):
    paths = [tmp_path / f"rotated-{tag}.{image_format}" for tag in range(10)]
    for tag, path in enumerate(paths):
        exif = Image.Exif()
        exif[0x0112] = tag
        create_image().save(path, exif=exif)
    full_image = [{"path": path} for path in paths]
    regions = [create_resize_request(path, (30, 51, 70, 141), 0, (40, 90)) for path in paths]
    ignored = decode_images(full_image, loader, IGNORE_ORIENTATION)
    actual = (
        ignored,
        decode_images(full_image, loader, APPLY_ORIENTATION),
        decode_images(regions, loader, APPLY_ORIENTATION),
    )
    for path, (stored, _), (upright, _), (cropped, _) in zip(paths, *actual, strict=True):
        expected = convert_to_rgb(ImageOps.exif_transpose(Image.open(path)))
        assert compute_errors(stored, convert_to_rgb(Image.open(path))).max() == 0
        assert compute_errors(upright, expected).max() == 0
        assert compute_errors(cropped, expected[51:141, 30:70]).max() == 0


def create_resize_request(path, box, filter_index, size):
    region = dict(zip(("left", "top", "right", "bottom"), box, strict=True))
    return {
        "path": path,
        "region": region,
        "filter": filter_index,
        "width": size[0],
        "height": size[1],
    }


@pytest.mark.parametrize("loader", LOADERS)
def test_resizing_matches_pillow(decode_images, tmp_path, loader):
    create_image(1001, 803).save(path := tmp_path / "image.jpg", quality=95)
    image, full_image = Image.open(path), (0, 0, 1001, 803)
    views = [
        (full_image, (301, 223)),
        ((100.3, 50.25, 400, 333), (97, 131)),
        ((990, 0, 1001, 9), (37, 41)),
    ]
    # The fast loader shrinks these by 2, 4 and 8 as it decodes.
    downscaled_views = [
        (full_image, (173, 139)),
        ((201, 100, 900, 802.3), (61, 59)),
        (full_image, (47, 43)),
    ]
    cases = [
        (box, filter_index, size)
        for box, size in views + downscaled_views
        for filter_index in range(len(FILTERS))
    ]
    results = decode_images([create_resize_request(path, *case) for case in cases], loader)
    for (box, filter_index, size), (actual, _) in zip(cases, results, strict=True):
        error = compute_errors(
            actual, convert_to_rgb(image.resize(size, Image.Resampling[FILTERS[filter_index]], box))
        )
        if loader.endswith("accimage") and (box, size) in downscaled_views and filter_index > 0:
            assert error.mean() < (3 if FILTERS[filter_index] == "BOX" else 1), (
                box,
                filter_index,
                size,
            )
        else:
            assert error.max() <= 1, (box, filter_index, size)


def test_crops_from_a_file_a_pack_and_memory_match_opencv(baton, decode_images, tmp_path):
    paths = [tmp_path / f"{path_index}.jpg" for path_index in range(24)]
    source_image = create_image(640, 480)
    for path_index, path in enumerate(paths):
        source_image.save(path, quality=92, subsampling=path_index % 3)
    size, settings = 128, write_people(tmp_path, paths, (0.15, 1.0))
    settings |= {"MODEL.IMAGE_SIZE": size, "DATASETS.CONFIG.COLOR_SCALE": 0}
    settings |= {"DATASETS.CONFIG.DO_FLIP": False}
    run_command(
        baton.create_command(
            write_config(tmp_path / "c.toml", settings), "--out", tmp_path, subcommand=["pack"]
        )
    )
    arguments = [f"{key}={value}" for key, value in settings.items()]
    points = np.load(tmp_path / "people.npz")["body_keypoints_2d"]

    # The mean error of a crop in 8-bit levels, where Baton does not prefilter and where it does.
    tolerances_by_override = {
        "GENERAL.SEED=0": (0.05, 2),
        "DATASETS.TRAIN.BENCH.IN_MEMORY=true": (1, 2),
    }
    for override, tolerances in (
        tolerances_by_override | {f"DATASETS.PACKS={tmp_path}": (1, 2)}
    ).items():
        results = decode_images(
            [{"index": index} for index in range(len(paths))], *arguments, override
        )
        max_errors = np.zeros(2)
        for path, before, (actual, labels) in zip(paths, points, results, strict=True):
            assert actual is not None, labels
            # The keypoints determine the sampled crop's affine transform.
            after = (np.reshape(labels[:75], (25, 3))[:, :2] + 0.5) * size
            affine = np.linalg.lstsq(before, after)[0].T
            image, scale = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), 1 / np.hypot(*affine[0, :2])
            prefiltered = int(scale >= 1.5)
            if prefiltered:
                # OpenCV's warp aliases, so it gets a blur as wide as one pixel of the crop.
                image = cv2.GaussianBlur(
                    image, None, scale / np.sqrt(6), borderType=cv2.BORDER_CONSTANT
                )
            error = compute_errors(actual, cv2.warpAffine(image, affine, (size, size)))
            max_errors[prefiltered] = max(max_errors[prefiltered], error.mean())
            assert error.max() <= 1 or prefiltered or override != "GENERAL.SEED=0"
        assert max_errors.all() and (max_errors < tolerances).all(), (override, max_errors)
