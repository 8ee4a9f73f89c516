"""Turns any ordinary image file into a small, upright, 8-bit sRGB JPEG or PNG, without metadata."""

import contextlib
import io
import math
import resource
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from shardline.base import limits, machine
from shardline.base.errors import first_line
from shardline.imaging import colour, dicom, libraries, likeness, plain_files
from shardline.imaging.colour import Pixels
from shardline.records.datasets import Preprocessing
from shardline.table import filenames

# A fixed list keeps out formats such as EPS, which Pillow would hand to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "ICO")
_SIGNATURE_BYTES = 16

libraries.set_up_if_ours()

JPEG_QUALITY, JPEG_MAX_SIDE = 90, 65_500
ALWAYS_PNG_UP_TO = 64
"""Images up to this short side are stored as PNG: JPEG blocks would show, and PNG costs little."""
METADATA_BYTES = 4096
"""A small JPEG is re-encoded only if its file exceeds its raw pixel size by this many bytes."""
AREA_ABOVE = 2
"""Shrinking by more than this ratio uses area averaging; by less, a blur and bilinear sampling."""
_LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
"""The libjpeg warnings that mean lost pixels. Pillow would silently fill those with grey."""
_PLAIN_BYTES_PER_PIXEL = 8
"""Peak decoding memory per pixel: 4 bytes in Pillow, 3 in our array, and 1 for the strips."""
_BYTES_PER_PIXEL = {"WEBP": 17, "AVIF": 14, "HEIF": 12, "JPEG2000": 21}
"""Peak decoding memory per pixel for the codecs that hold extra copies of their own."""
_DEEP_COLOUR_BYTES_PER_PIXEL = 48


def _automatic_bytes() -> int:
    """Returns the default budget: a quarter of the memory available, up to a fixed limit."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    shares = [machine.memory_bytes() // 4, *([address_space // 8] if address_space > 0 else [])]
    return min(limits.DECODE_BYTES, *shares)


def budget_in_bytes(megabytes: object) -> int:
    """Returns the decoding memory budget in bytes for a value of `data.decode_memory_mb`."""
    return megabytes * 10**6 if isinstance(megabytes, int) else _automatic_bytes()


class _Budget:
    """Limits the total memory that the threads of one process use for decoding."""

    def __init__(self) -> None:
        self._held = 0
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, needed: int, most: int) -> Iterator[None]:
        """Reserves `needed` bytes, waiting until they fit within `most` or nothing else is held."""
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + needed <= most)
            self._held += needed
        try:
            yield
        finally:
            with self._freed:
                self._held -= needed
                self._freed.notify_all()


class _WholeHeif(pillow_heif.HeifImageFile):  # type: ignore[misc]
    def draft(self, mode: str | None, size: tuple[int, int] | None) -> None:
        """Does nothing. The plugin's version would decode an embedded thumbnail, not the image."""


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Opens an image like `Image.open`, but needs no registered HEIF plugin.

    It does not check the image's size: the caller must.
    """
    Image.preinit()
    for format in _FORMATS:
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # As Pillow.
            if image := _open_as(format, data):
                return image
    raise UnidentifiedImageError


def _open_as(format: str, data: bytes) -> ImageFile.ImageFile | None:
    start = data[:_SIGNATURE_BYTES]
    if format == "HEIF":
        is_heif = pillow_heif.get_file_mimetype(start).startswith("image/hei")
        return _WholeHeif(io.BytesIO(data)) if is_heif else None
    if format not in Image.OPEN:
        Image.init()
    factory, accepts = Image.OPEN[format]
    accepted = not accepts or accepts(start)  # A string means that Pillow lacks the codec.
    return factory(io.BytesIO(data), "") if accepted and not isinstance(accepted, str) else None


_BUDGET, _AUTOMATIC_BYTES = _Budget(), _automatic_bytes()


class UnreadableImage(Exception):
    """The bytes are not a whole image. The message is the reason shown to the user."""


class OverBudget(UnreadableImage):
    """The image may be whole, but decoding it would take more memory than is allowed."""

    def __init__(self, size: tuple[int, int], needed: int) -> None:
        super().__init__(
            f"{size[0]:,} × {size[1]:,} pixels are over the memory budget for decoding; shrink it, "
            f"or shard with data.decode_memory_mb={math.ceil(needed / 10**6)}"
        )
        self.needed = needed


class Prepared(NamedTuple):
    """An image encoded for storage, with its size and the size of the original."""

    encoded: bytes
    format: str
    width: int
    height: int
    original_width: int
    original_height: int
    pixels: Pixels
    """The pixels before encoding. They are grey for a colour JPEG that was not re-encoded."""
    bits: int = 0
    """The number of bits in use if the original is a 16-bit file, and otherwise 0."""

    @property
    def phash(self) -> int:
        """The image's perceptual hash. Computed on demand, because prediction does not need it."""
        if min(self.original_width, self.original_height) < likeness.SMALLEST_HASHED:
            return likeness.NO_HASH
        return likeness.perceptual_hash(self.pixels)


def prepare(data: bytes, preprocessing: Preprocessing, budget_bytes: int = 0) -> Prepared:
    """Returns an image made upright, sRGB and small, ready to store, or raises UnreadableImage.

    The whole image is decoded, so whatever is returned is safe to train on. `budget_bytes` limits
    the decoding memory of all threads together, and 0 selects the default. An image that needs more
    raises OverBudget.
    """
    data = without_patient_tags(data)
    if (small := plain_files.png_pixels(data, preprocessing)) is not None:
        size = (small.shape[1], small.shape[0])
        return Prepared(data, "png", *size, *size, small)
    budget_bytes = budget_bytes or _AUTOMATIC_BYTES
    try:
        with open_image(data) as image:
            if image.width * image.height > limits.PIXELS:
                raise UnreadableImage(f"claims more than the limit of {limits.PIXELS:,} pixels")
            if max(preprocessing.stored_size(*image.size)) > limits.STORED_SIDE:
                raise UnreadableImage(
                    f"{image.width:,} × {image.height:,} pixels is too long and thin: a stored "
                    f"side can be at most {limits.STORED_SIDE:,}"
                )
            if (needed := _bytes_to_decode(image, data, preprocessing)) > budget_bytes:
                raise OverBudget(image.size, needed)
            with _BUDGET.holding(needed, budget_bytes):
                try:
                    return _prepare(image, data, preprocessing)
                finally:
                    image.close()  # Frees its pixels before the next image may start.
    except UnidentifiedImageError:
        raise UnreadableImage(_unreadable_reason(data)) from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"claims more than the limit of {_most_pixels():,} pixels") from None
    except (MemoryError, UnreadableImage):
        raise
    except Exception as error:  # Codecs raise every kind of exception on damaged input.
        raise UnreadableImage(f"cannot be decoded: {str(error).strip()}") from error


def without_patient_tags(data: bytes) -> bytes:
    """Returns a DICOM file's picture as a PNG file, and any other file as it is."""
    if not filenames.is_dicom(data):
        return data
    try:
        return dicom.as_png(data)
    except MemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - pydicom raises every kind on damaged input.
        raise UnreadableImage(f"a DICOM file that cannot be read: {first_line(error)}") from None


def _most_pixels() -> int:
    """Returns the effective pixel limit.

    A few of Pillow's decoders refuse images above twice `Image.MAX_IMAGE_PIXELS`, which a program
    that imports Shardline may have left lower than our limit.
    """
    return min(limits.PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or limits.PIXELS))


def _bytes_to_decode(image: Image.Image, data: bytes, preprocessing: Preprocessing) -> int:
    """Estimates the peak memory needed to decode an image, from its header alone."""
    pixels = image.width * image.height
    if preprocessing.bit_depth and image.mode.startswith("RGB") and colour.is_deep(image, data):
        return pixels * _DEEP_COLOUR_BYTES_PER_PIXEL
    if image.format not in ("JPEG", "MPO"):
        return pixels * _BYTES_PER_PIXEL.get(image.format or "", _PLAIN_BYTES_PER_PIXEL)
    # A progressive JPEG holds all its coefficients, at whatever scale it is decoded.
    coefficients = 2 * len(image.getbands()) * pixels if image.info.get("progressive") else 0
    return coefficients + _PLAIN_BYTES_PER_PIXEL * pixels // _jpeg_ratio(image, preprocessing) ** 2


def _jpeg_ratio(image: Image.Image, preprocessing: Preprocessing) -> int:
    """Returns the factor by which a JPEG is shrunk while it is decoded: 1, 2, 4 or 8.

    Only these have vectorised code. Other scales are slower than decoding at full size.
    """
    largest = min(image.size) // preprocessing.short_side
    return max(ratio for ratio in (1, 2, 4, 8) if ratio <= max(1, largest))


def _unreadable_reason(data: bytes) -> str:
    """Returns the reason to show the user for bytes that no decoder recognises."""
    if not data:
        return "empty file"
    if data.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, not an image"
    if data.startswith(b"\x1f\x8b"):
        return "compressed with gzip; unpack it first"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image; run git lfs pull"
    if (bands := colour.bands_of_tiff(data)) > 1:
        return (
            f"a TIFF file of {bands} bands that are not marked as colours. Choose three, as with "
            "`gdal_translate -b 3 -b 2 -b 1 -co PHOTOMETRIC=RGB IN.tif OUT.tif`"
        )
    return "not an image in a known format, or its header is damaged"


def _prepare(image: Image.Image, data: bytes, preprocessing: Preprocessing) -> Prepared:
    is_jpeg = image.format in ("JPEG", "MPO")
    if is_jpeg and _needs_no_change(image, data, preprocessing):
        # Decoding to grey still reads the colour data, so damage there is detected.
        grey = _decode_jpeg(image, data, preprocessing, "GRAY")
        if grey is not None:
            kept = plain_files.without_metadata(data)
            return Prepared(kept, "jpeg", *image.size, *image.size, grey)
    pixels = _decode_jpeg(image, data, preprocessing) if is_jpeg else None
    if not is_jpeg:
        image.load()  # Some decoders rotate the image themselves, which changes its size.
    original = image.size
    size = preprocessing.stored_size(*original)
    bits = 0
    if pixels is None:
        image.draft(None, size)
        plain, bits = colour.interpret(image, data, preprocessing.bit_depth)
        pixels, profile = colour.to_pixels(plain, preprocessing)
    else:
        profile = image.info.get("icc_profile")

    pixels = colour.to_srgb(_resize(pixels, size), profile)
    turned = orientation(image)
    pixels = _upright(pixels, turned)
    height, width = pixels.shape[:2]

    if (
        (size == original and not _is_lossy(image, data))
        or min(size) <= ALWAYS_PNG_UP_TO
        or max(size) > JPEG_MAX_SIDE
    ):
        encoded, format = _encode_png(pixels), "png"
    else:
        encoded, format = encode_jpeg(pixels), "jpeg"
    upright = original[::-1] if turned >= 5 else original
    return Prepared(encoded, format, width, height, *upright, pixels, bits)


def _needs_no_change(jpeg: Image.Image, data: bytes, preprocessing: Preprocessing) -> bool:
    """Returns whether a JPEG can be stored without re-encoding: small, upright, sRGB, not bloated.

    That saves time and avoids another round of compression loss.
    """
    one_pixel = np.zeros((1, 1, 3) if jpeg.mode == "RGB" else (1, 1), np.uint8)
    return (
        preprocessing.stored_size(*jpeg.size) == jpeg.size
        and len(data) < jpeg.width * jpeg.height * one_pixel.size + METADATA_BYTES
        and not jpeg.info.get("progressive")
        and orientation(jpeg) == 1
        and colour.to_srgb(one_pixel, jpeg.info.get("icc_profile")) is one_pixel
    )


def _decode_jpeg(
    image: Image.Image, data: bytes, preprocessing: Preprocessing, space: str = ""
) -> Pixels | None:
    """Decodes at the smallest scale that is large enough. Returns None if Pillow must decode it."""
    if image.mode not in ("RGB", "L"):
        return None
    width, height = (side // _jpeg_ratio(image, preprocessing) for side in image.size)
    space = space or ("RGB" if image.mode == "RGB" else "GRAY")
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(data, space, min_width=width, min_height=height)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise UnreadableImage(f"truncated or damaged JPEG: {error}") from None
        return None
    return pixels if space == "RGB" else pixels[:, :, 0]


def _is_lossy(image: Image.Image, data: bytes) -> bool:
    return image.format in _LOSSY or (image.format == "WEBP" and b"VP8 " in data[:4096])


def blur_weight(ratio: float) -> float:
    """Returns the outer weight of the three-tap blur that precedes shrinking by `ratio`.

    The blur widens bilinear sampling to a triangle filter, at a third of the cost of INTER_AREA.
    """
    return (ratio**2 - 1) / 12


def _resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    if pixels.shape[1::-1] == size:
        return pixels
    ratio = pixels.shape[1] / size[0]
    if ratio > AREA_ABOVE:
        return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    side = max(0.0, blur_weight(ratio))
    taps = np.array([side, 1 - 2 * side, side], np.float32)
    return np.asarray(cv2.resize(cv2.sepFilter2D(pixels, -1, taps, taps), size))


def orientation(image: Image.Image) -> int:
    """Returns an image's EXIF orientation, from 1 (upright) to 8."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # noqa: BLE001 - Junk EXIF fails in many ways, and the pixels are fine.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _encode_png(pixels: Pixels) -> bytes:
    ordered = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", ordered)[1].tobytes()


def encode_jpeg(pixels: Pixels) -> bytes:
    """Encodes pixels as JPEG, with the settings used for photos in shards."""
    planes, *layout = (
        (pixels[:, :, None], "GRAY", "Gray") if pixels.ndim == 2 else (pixels, "RGB", "420")
    )
    return bytes(simplejpeg.encode_jpeg(planes, JPEG_QUALITY, *layout, fastdct=True))
