"""Brings every bit depth, colour space and transparency to opaque 8-bit sRGB or grey."""

import functools
import io

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageCms

from shardline.imaging import samples
from shardline.records.datasets import FULL_DEPTH, Preprocessing

Pixels = npt.NDArray[np.uint8]
"""Height × width for grey, height × width × 3 for colour."""


_STRIP_PIXELS = 1 << 21


def to_pixels(image: Image.Image, preprocessing: Preprocessing) -> tuple[Pixels, bytes | None]:
    """The pixels, and the ICC profile that is still to be applied to them."""
    rows = max(1, _STRIP_PIXELS // image.width)
    if image.height <= rows:
        return _convert(image, preprocessing)
    # Converting makes several copies, so a large image goes a strip at a time.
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
    pixels = samples.to_eight_bits(values, depth)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = preprocessing.background
    return pixels


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """Returns the same array when there is nothing to convert."""
    transform = _transform(profile, "RGB") if profile and pixels.ndim == 3 else None
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or made for another mode."""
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
