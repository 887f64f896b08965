"""CameraHMR's photometric augmentation of an RGB crop, with the OpenCV calls of albumentations.

An operation is a dict of its `name` and the keyword arguments of the function of that name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

Operation = dict[str, Any]

# The `p` of each transform in upstream's two `OneOf` lists.
DEGRADATION_WEIGHTS = {
    "downscale": 0.1,
    "jpeg": 0.1,
    "rain": 0.1,
    "motion_blur": 0.2,
    "box_blur": 0.1,
    "snow": 0.5,
}
COLOR_CHANGE_WEIGHTS = {
    "clahe": 0.2,
    "grayscale": 0.2,
    "brightness_contrast": 0.2,
    "noise": 0.2,
    "hsv_shift": 0.2,
    "posterize": 0.1,
    "gamma": 0.1,
    "equalize": 0.1,
}
LEVELS = np.arange(256)
STREAK_HEIGHT = 20
RAIN_MARGIN = 20


def _map_levels(image: np.ndarray, *tables: np.ndarray) -> np.ndarray:
    """Applies one table to all channels, or one to each."""
    return cv2.LUT(image, np.dstack(tables).clip(0, 255).astype(np.uint8))


def downscale(image: np.ndarray, factor: float) -> np.ndarray:
    small = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)
    return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def add_jpeg_artifacts(image: np.ndarray, quality: int) -> np.ndarray:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, file = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, quality))
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB))


def add_rain(image: np.ndarray, slant: int, starts: Sequence[Sequence[int]]) -> np.ndarray:
    # With the margin, no line is clipped, which would change its slope.
    margin = RAIN_MARGIN
    padded = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    for x, y in starts:
        start = (x + margin, y + margin)
        cv2.line(padded, start, (start[0] + slant, start[1] + STREAK_HEIGHT), (200, 200, 200))
    return _map_levels(cv2.blur(padded[margin:-margin, margin:-margin], (4, 4)), 0.7 * LEVELS)


def apply_motion_blur(image: np.ndarray, end: Sequence[int]) -> np.ndarray:
    (x, y), radius = end, max(map(abs, end))
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), (1,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def apply_box_blur(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.blur(image, (side, side))


def add_snow(image: np.ndarray, threshold: int) -> np.ndarray:
    lightness = np.where(threshold > LEVELS, 1.5 * LEVELS, LEVELS)
    hls = _map_levels(cv2.cvtColor(image, cv2.COLOR_RGB2HLS), LEVELS, lightness, LEVELS)
    return cv2.cvtColor(hls, cv2.COLOR_HLS2RGB)


def apply_clahe(image: np.ndarray, clip_limit: float) -> np.ndarray:
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(clip_limit, (4, 4)).apply(lab[..., 0])
    return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def scale_levels(image: np.ndarray, gain: float, offset: float) -> np.ndarray:
    return _map_levels(image, gain * LEVELS + offset)


def multiply_by_noise(image: np.ndarray, seed: int) -> np.ndarray:
    gains = 0.5 + np.random.default_rng(seed).random(image.shape, np.float32)
    return cv2.multiply(image, gains, dtype=cv2.CV_8U)


def shift_hsv(image: np.ndarray, shifts: Sequence[float]) -> np.ndarray:
    hue, saturation, value = (LEVELS + shift for shift in shifts)
    hsv = _map_levels(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), hue % 180, saturation, value)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def posterize(image: np.ndarray) -> np.ndarray:
    return image & 0xF0


def adjust_gamma(image: np.ndarray, exponent: float) -> np.ndarray:
    return _map_levels(image, 255 * (LEVELS / 255) ** exponent)


def equalize(image: np.ndarray) -> np.ndarray:
    return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "downscale": downscale,
    "jpeg": add_jpeg_artifacts,
    "rain": add_rain,
    "motion_blur": apply_motion_blur,
    "box_blur": apply_box_blur,
    "snow": add_snow,
    "clahe": apply_clahe,
    "grayscale": convert_to_gray,
    "brightness_contrast": scale_levels,
    "noise": multiply_by_noise,
    "hsv_shift": shift_hsv,
    "posterize": posterize,
    "gamma": adjust_gamma,
    "equalize": equalize,
}


def apply_operation(image: np.ndarray, operation: Operation) -> np.ndarray:
    arguments = dict(operation)
    return FUNCTIONS[arguments.pop("name")](image, **arguments)


def _sample_arguments(name: str, size: int, rng: np.random.Generator) -> dict[str, Any]:
    match name:
        case "downscale":
            return {"factor": rng.uniform(0.5, 0.9)}
        case "jpeg":
            return {"quality": int(rng.integers(20, 101))}
        case "rain":
            drop_count = (size + STREAK_HEIGHT) ** 2 // 600
            starts = rng.integers((-10, -STREAK_HEIGHT), (size + 10, size), (drop_count, 2))
            return {"slant": int(rng.integers(-9, 10)), "starts": starts.tolist()}
        case "motion_blur":
            first, last = rng.integers(0, 3 + 2 * rng.integers(7), (2, 2))
            delta = last - first if (last != first).any() else np.array([0, 1])
            return {"end": (np.sign(delta) * ((abs(delta) + 1) // 2)).tolist()}
        case "box_blur":
            return {"side": 3 + 2 * int(rng.integers(4))}
        case "snow":
            return {"threshold": math.ceil(85 + 127.5 * rng.uniform(0.2, 0.4))}
        case "clahe":
            return {"clip_limit": rng.uniform(1, 11)}
        case "brightness_contrast":
            return {"gain": rng.uniform(0.8, 1.2), "offset": rng.uniform(-51, 51)}
        case "noise":
            return {"seed": int(rng.integers(1 << 62))}
        case "hsv_shift":
            return {"shifts": (rng.uniform(-1, 1, 3) * (20, 30, 20)).round().tolist()}
        case "gamma":
            return {"exponent": rng.uniform(0.8, 2)}
    return {}


def sample_operation(weights: dict[str, float], size: int, rng: np.random.Generator) -> Operation:
    """Samples one stage's operation for a square crop of `size` pixels."""
    limits = np.cumsum(list(weights.values()))
    name = list(weights)[limits.searchsorted(rng.random() * limits[-1])]
    return {"name": name} | _sample_arguments(name, size, rng)


def augment_crop(crop: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    for weights in (DEGRADATION_WEIGHTS, COLOR_CHANGE_WEIGHTS):
        if rng.random() < probability:
            crop = apply_operation(crop, sample_operation(weights, len(crop), rng))
    return crop
