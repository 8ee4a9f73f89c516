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
    if framing.view == "centre":
        kept = min(side, *pixels.shape[:2])
        top, left = ((length - kept) // 2 for length in pixels.shape[:2])
        pixels = pixels[top : top + kept, left : left + kept]
    if pixels.shape[:2] == (side, side):
        return pixels
    # In floats, since Pillow would round bytes between its two passes.
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0).astype(np.float32))
    resized = [
        np.asarray(plane.resize((side, side), Image.Resampling.BILINEAR)) for plane in planes
    ]
    return np.asarray(np.stack(resized, 2) + 0.5, np.uint8)


def decode(stored: bytes) -> Pixels:
    """A stored image as RGB."""
    if stored.startswith(b"\xff"):
        return np.asarray(simplejpeg.decode_jpeg(stored, "RGB", strict=False))
    return np.asarray(cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)
