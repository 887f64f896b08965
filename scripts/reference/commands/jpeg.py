"""JPEG encoding with Baton's settings."""

import cv2
import numpy as np


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    no_subsampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    parameters = [cv2.IMWRITE_JPEG_QUALITY, quality, *no_subsampling]
    return cv2.imencode(".jpg", pixels, parameters)[1].tobytes()
