"""What `crops.framed` does to a stored image, without TensorFlow."""

import functools
import math
from typing import Any

import cv2
import numpy as np
import simplejpeg

from shardline.imaging.colour import Pixels
from shardline.records.models import ResizeMode


def model_input(stored: bytes, resize_mode: ResizeMode) -> Pixels:
    """The square that a model sees."""
    pixels, side = decode(stored), resize_mode.side
    pixels = pixels[window(pixels, resize_mode)]
    if pixels.shape[:2] == (side, side):
        return pixels
    resized: Any = pixels.astype(np.float32)
    for _ in ("rows", "columns"):
        places, weights = _taps(len(resized), side, bool(resize_mode.is_sharp))
        lines = np.einsum("st,stv->sv", weights, resized.reshape(len(resized), -1)[places])
        resized = cv2.transpose(lines.reshape(side, -1, 3))
    return np.asarray(np.clip(resized + 0.5, 0, 255), np.uint8)


@functools.lru_cache(256)
def _taps(given: int, side: int, is_cubic: bool) -> tuple[Any, Any]:
    """For each new line, the old ones that make it and their weights, as TensorFlow has them.

    OpenCV has no such filter, and Pillow takes three times as long in floats.
    """
    centres, width = (np.arange(side)[:, None] + 0.5) * given / side, max(1, given / side)
    reach = 2 * width if is_cubic else width
    places = np.floor(centres - reach + 0.5).astype(int) + np.arange(math.ceil(2 * reach))
    far = np.abs(places + 0.5 - centres) / width
    if is_cubic:
        inner, outer = (1.5 * far - 2.5) * far**2 + 1, -0.5 * (far - 1) * (far - 2) ** 2
        weights = np.select([far < 1, far < 2], [inner, outer])
    else:
        weights = np.maximum(0, 1 - far)
    weights *= (places >= 0) & (places < given)
    return places.clip(0, given - 1), np.float32(weights / weights.sum(1, keepdims=True))


def window(pixels: Pixels, resize_mode: ResizeMode) -> tuple[slice, slice]:
    """The rows and the columns of a stored image that a model sees."""
    height, width = pixels.shape[:2]
    if resize_mode.view == "whole":
        return slice(0, height), slice(0, width)
    kept = min(resize_mode.side, height, width)
    top, left = (height - kept) // 2, (width - kept) // 2
    return slice(top, top + kept), slice(left, left + kept)


def decode(stored: bytes) -> Pixels:
    """A stored image as RGB."""
    if stored.startswith(b"\xff"):
        return np.asarray(simplejpeg.decode_jpeg(stored, "RGB", strict=False))
    return np.asarray(cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)
