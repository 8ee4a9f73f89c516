"""A 64-bit perceptual hash, which stays nearly the same when a picture is resized or re-encoded."""

import cv2
import numpy as np

from shardline.imaging.colour import Pixels

NONE = 0
SMALLEST = 32
"""Below this short side, different pictures too often share a hash; they get none."""


def of(pixels: Pixels) -> int:
    """One bit per low spatial frequency: is it above their median? Signed, to fit Parquet."""
    if min(pixels.shape[:2]) > 64:
        # OpenCV averages far faster by a whole factor, so first sample a multiple of 32.
        pixels = np.asarray(cv2.resize(pixels, (128, 128), interpolation=cv2.INTER_LINEAR))
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)
    low = cv2.dct(small.astype(np.float32))[:8, :8].ravel()
    return int.from_bytes(np.packbits(low > np.sort(low)[31]).tobytes(), signed=True)
