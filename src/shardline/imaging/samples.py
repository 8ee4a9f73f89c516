"""Files whose samples need interpreting: 16 bits of which fewer are in use, or a fourth band."""

import io
import struct
from typing import Any

import cv2
import numpy as np
import numpy.typing as npt
from PIL import Image, TiffImagePlugin

from shardline.records.datasets import FULL_DEPTH

_ALPHA_KINDS = {1, 2, 999}
"""Of TIFF's ExtraSamples: premultiplied, plain, and Corel's."""


def is_deep(image: Image.Image, data: bytes) -> bool:
    """From the header: whether its samples are integers of more than 8 bits."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode.startswith("RGB"):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.mode.startswith("I") or (image.format == "PNG" and data[24] == 16)


def has_fourth_band(image: Image.Image) -> bool:
    """Pillow takes it for transparency, though the file does not declare that."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode == "RGBA"
        and _ALPHA_KINDS.isdisjoint(image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ()))
    )


def depth_for(bits: int) -> int:
    """Cameras have 8, 10, 12, 14 or 16."""
    return min(FULL_DEPTH, max(8, bits + bits % 2))


def to_eight_bits(values: npt.NDArray[Any], bit_depth: int) -> npt.NDArray[np.uint8]:
    """By the depth, never by the image's own range, so that brightness stays comparable."""
    scaled = values * np.float32(255 / (2**bit_depth - 1))
    return np.asarray(np.rint(np.minimum(scaled, 255)), np.uint8)


def interpreted(image: Image.Image, data: bytes, bit_depth: int | None) -> tuple[Image.Image, int]:
    """The image as `colour` should see it, and the bits that it uses; 0 if it is not deep.

    Of deep colour Pillow keeps only the upper 8 bits, which is right only if all 16 are in use.
    """
    result, bits = image, 0
    if image.mode.startswith("I"):
        bits = int(np.asarray(image).max()).bit_length()
    elif bit_depth and is_deep(image, data):
        if (values := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError("its 16-bit samples cannot be read")
        colours = values[..., 2::-1]
        bits, bands = int(colours.max()).bit_length(), [to_eight_bits(colours, bit_depth)]
        if values.shape[2] == 4 and image.mode == "RGBA":
            bands.append(to_eight_bits(values[..., 3], FULL_DEPTH))
        result = Image.fromarray(np.dstack(bands))
        result.info = {"icc_profile": image.info.get("icc_profile")}
    elif is_deep(image, data):
        bits = 8 + int(np.asarray(image.convert("RGB")).max()).bit_length()
    return (result.convert("RGB") if has_fourth_band(image) else result), bits


def bands_of_tiff(data: bytes) -> int:
    """Of a TIFF file that Pillow cannot open; 0 if it is none, or that cannot be told."""
    try:
        start = data[: 16 if b"+" in data[2:4] else 8]
        directory, file = TiffImagePlugin.ImageFileDirectory_v2(start), io.BytesIO(data)
        file.seek(directory.next)
        directory.load(file)
        return int(directory.get(TiffImagePlugin.SAMPLESPERPIXEL, 0))
    except (SyntaxError, OSError, ValueError, TypeError, OverflowError, struct.error):
        return 0
