"""What `crops.framed` does to a stored image, without TensorFlow."""

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from shardline.imaging.colour import Pixels
from shardline.records.models import Framing


def model_input(stored: bytes, framing: Framing) -> Pixels:
    """The square that a model sees."""
    pixels, side = decode(stored), framing.side
    pixels = pixels[window(pixels, framing)]
    if pixels.shape[:2] == (side, side):
        return pixels
    # In floats, since Pillow would round bytes between its two passes.
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0).astype(np.float32))
    method = Image.Resampling.BICUBIC if framing.is_sharp else Image.Resampling.BILINEAR
    resized = [np.asarray(plane.resize((side, side), method)) for plane in planes]
    return np.asarray(np.clip(np.stack(resized, 2) + 0.5, 0, 255), np.uint8)


def window(pixels: Pixels, framing: Framing) -> tuple[slice, slice]:
    """The rows and the columns of a stored image that a model sees."""
    height, width = pixels.shape[:2]
    if framing.view == "whole":
        return slice(0, height), slice(0, width)
    kept = min(framing.side, height, width)
    top, left = (height - kept) // 2, (width - kept) // 2
    return slice(top, top + kept), slice(left, left + kept)


def decode(stored: bytes) -> Pixels:
    """A stored image as RGB."""
    if stored.startswith(b"\xff"):
        return np.asarray(simplejpeg.decode_jpeg(stored, "RGB", strict=False))
    return np.asarray(cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)
