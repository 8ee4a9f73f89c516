"""Crops and resizes a stored image as `crops.model_input` does, but without TensorFlow."""

import functools
import math
from typing import Any

import cv2
import numpy as np
import simplejpeg

from shardline.imaging.colour import Pixels
from shardline.records.models import ResizeMode


def model_input(stored: bytes, resize_mode: ResizeMode) -> Pixels:
    """Returns the square that a model sees of a stored image: side × side × 3, uint8."""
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
def _taps(input_size: int, side: int, is_cubic: bool) -> tuple[Any, Any]:
    """Returns the input indices and weights for each output row or column, matching TensorFlow.

    Both arrays are `side` × taps. OpenCV has no such filter, and Pillow takes three times as long
    in floats.
    """
    centres, width = (np.arange(side)[:, None] + 0.5) * input_size / side, max(1, input_size / side)
    reach = 2 * width if is_cubic else width
    indices = np.floor(centres - reach + 0.5).astype(int) + np.arange(math.ceil(2 * reach))
    distance = np.abs(indices + 0.5 - centres) / width
    if is_cubic:
        inner, outer = (
            (1.5 * distance - 2.5) * distance**2 + 1,
            -0.5 * (distance - 1) * (distance - 2) ** 2,
        )
        weights = np.select([distance < 1, distance < 2], [inner, outer])
    else:
        weights = np.maximum(0, 1 - distance)
    weights *= (indices >= 0) & (indices < input_size)
    return indices.clip(0, input_size - 1), np.float32(weights / weights.sum(1, keepdims=True))


def window(pixels: Pixels, resize_mode: ResizeMode) -> tuple[slice, slice]:
    """Returns the row and column slices that a model sees: the whole image or a centre crop."""
    height, width = pixels.shape[:2]
    if resize_mode.view == "whole":
        return slice(0, height), slice(0, width)
    kept = min(resize_mode.side, height, width)
    top, left = (height - kept) // 2, (width - kept) // 2
    return slice(top, top + kept), slice(left, left + kept)


def decode(stored: bytes) -> Pixels:
    """Decodes a stored JPEG or PNG to RGB, height × width × 3."""
    if stored.startswith(b"\xff"):
        return np.asarray(simplejpeg.decode_jpeg(stored, "RGB", strict=False))
    return np.asarray(cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)
