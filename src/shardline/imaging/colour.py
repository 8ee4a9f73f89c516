"""Converts every bit depth, colour space and transparency to opaque 8-bit sRGB or grey."""

import functools
import io
import struct
from typing import Any

import cv2
import numpy as np
import numpy.typing as npt
from PIL import Image, ImageCms, TiffImagePlugin

from shardline.records.datasets import FULL_DEPTH, Preprocessing

_ALPHA_KINDS = {1, 2, 999}
"""The values of TIFF's ExtraSamples tag that mean alpha: premultiplied, plain, and Corel's."""

Pixels = npt.NDArray[np.uint8]
"""Height × width for grey, height × width × 3 for colour."""


_STRIP_PIXELS = 1 << 21


def is_deep(image: Image.Image, data: bytes) -> bool:
    """Returns whether the header declares integer samples of more than 8 bits."""
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode.startswith("RGB"):
        return 16 in image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    return image.mode.startswith("I") or (image.format == "PNG" and data[24] == 16)


def has_fourth_band(image: Image.Image) -> bool:
    """Returns whether a TIFF has a fourth band that Pillow wrongly reads as alpha."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode == "RGBA"
        and _ALPHA_KINDS.isdisjoint(image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ()))
    )


def depth_for(bits: int) -> int:
    """Rounds a number of bits up to a depth that cameras use: 8, 10, 12, 14 or 16."""
    return min(FULL_DEPTH, max(8, bits + bits % 2))


def to_eight_bits(values: npt.NDArray[Any], bit_depth: int) -> npt.NDArray[np.uint8]:
    """Scales values of `bit_depth` bits to 8 bits.

    The scale never depends on the image's own range, so brightness stays comparable across images.
    """
    scaled = values * np.float32(255 / (2**bit_depth - 1))
    return np.asarray(np.rint(np.minimum(scaled, 255)), np.uint8)


def interpret(image: Image.Image, data: bytes, bit_depth: int | None) -> tuple[Image.Image, int]:
    """Returns the image ready for `to_pixels`, and the bits in use (0 for an 8-bit file).

    Pillow keeps only the upper 8 bits of 16-bit colour, which is right only if all 16 are in use.
    So when `bit_depth` is given, such an image is decoded again with OpenCV.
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
    """Returns the number of bands of a TIFF that Pillow cannot open, or 0 if unknown or no TIFF."""
    try:
        start = data[: 16 if b"+" in data[2:4] else 8]
        directory, file = TiffImagePlugin.ImageFileDirectory_v2(start), io.BytesIO(data)
        file.seek(directory.next)
        directory.load(file)
        return int(directory.get(TiffImagePlugin.SAMPLESPERPIXEL, 0))
    except (SyntaxError, OSError, ValueError, TypeError, OverflowError, struct.error):
        return 0


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> tuple[Pixels, bytes | None]:
    """Returns an image's opaque 8-bit pixels, and any ICC profile that is still to be applied."""
    rows = max(1, _STRIP_PIXELS // image.width)
    if image.height <= rows:
        return _convert(image, preprocessing)
    # Converting makes several copies, so a large image is converted one strip at a time.
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(image.height, top + rows)))
        pixels, profile = _convert(strip, preprocessing)
        if not top:
            whole = np.empty((image.height, *pixels.shape[1:]), np.uint8)
        whole[top : top + rows] = pixels
    return whole, profile


def _convert(image: Image.Image, preprocessing: Preprocessing) -> tuple[Pixels, bytes | None]:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        return _from_deep_grey(image, preprocessing), None
    if image.mode == "CMYK":
        transform = _transform(profile, "CMYK") if profile else None
        return np.asarray(transform.apply(image) if transform else image.convert("RGB")), None
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, (preprocessing.background,) * 3)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)), profile


def _from_deep_grey(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= white):
        raise ValueError(f"values run from {low} to {high}; rescale them to 0 to {white:.0f}")
    depth = 1 if image.mode == "F" else preprocessing.bit_depth or FULL_DEPTH
    pixels = to_eight_bits(values, depth)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = preprocessing.background
    return pixels


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """Converts pixels from an ICC profile to sRGB. Returns the same array if nothing changes."""
    transform = _transform(profile, "RGB") if profile and pixels.ndim == 3 else None
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB, or None for an sRGB, damaged or mismatched profile."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (source.profile.profile_description or "").lower():
            return None
        # NOCACHE makes a transform safe to share between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
