"""Converts the forms in which programs pass images to the bytes of an image file."""

import base64
import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from shardline import storage
from shardline.base import limits, machine
from shardline.base.errors import InputError
from shardline.imaging.decoding import UnreadableImage
from shardline.serving import video
from shardline.serving.video import Frame
from shardline.table import filenames

Buffer = bytes | bytearray | memoryview
ImageLike = str | os.PathLike[str] | Buffer | IO[bytes] | Image.Image | npt.NDArray[Any] | Frame

_KEPT_BY_PNG = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_CHANNELS = (1, 3, 4)
_ROUNDING, _DARKEST = 1e-3, 16
"""An image whose brightest float is between 1 and `_DARKEST` was probably normalised."""
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,")
_LONGEST_PATH, _LONGEST_NAME = 4096, 255


def each_image(
    images: ImageLike | Iterable[ImageLike], fps: float = video.USUAL_FPS
) -> Iterator[ImageLike]:
    """Yields the single images of an input, which may be one image or many.

    A folder stands for the images below it, a 4-D array for its rows, and a video for `fps`
    frames of each second.
    """
    many: Any = [images] if _is_one(images) else images
    for image in many:
        if _is_path(image) and video.is_video(os.fspath(image)):
            yield from video.frames(os.fspath(image), fps)
        elif _is_path(image):
            yield from image_files(os.fspath(image))
        elif _is_open_file(image):  # Read it now, because threads cannot share an open file.
            yield _Opened(image)
        else:
            yield image.as_py() if hasattr(image, "as_py") else image  # Unwraps an Arrow scalar.


def _is_one(images: Any) -> bool:
    if isinstance(images, np.ndarray) and images.dtype.kind in "OSU":
        return images.ndim != 1
    if isinstance(images, np.ndarray) and images.ndim == 1:
        return bool(images.size)
    is_single = isinstance(images, str | os.PathLike | Buffer | Image.Image | Mapping)
    is_listed_pixels = isinstance(images, list) and any(isinstance(r, list) for r in images[:1])
    if is_single or is_listed_pixels or _is_open_file(images):
        return True
    return getattr(images, "ndim", 4) in (2, 3) or not isinstance(images, Iterable)


def _is_open_file(image: object) -> bool:
    return callable(getattr(image, "read", None)) and not isinstance(image, Image.Image)


def _is_path(image: object) -> bool:
    if not isinstance(image, str):
        return isinstance(image, os.PathLike)
    text = image.encode(errors="replace")
    is_too_long = len(text) > _LONGEST_PATH or any(len(p) > _LONGEST_NAME for p in text.split(b"/"))
    if is_too_long and not storage.is_remote(image):
        return False
    return not image.startswith(("http://", "https://", "data:")) and from_base64(text) is None


class _Opened(io.BytesIO):
    """An in-memory copy of the unread rest of an open file."""

    def __init__(self, file: Any) -> None:
        self.name, self.problem = getattr(file, "name", None), ""
        if isinstance(file, io.TextIOBase):
            self.problem = 'a file that is open as text; open it with "rb"'
            return
        try:
            super().__init__(file.read(limits.FILE_BYTES))
        except (OSError, ValueError, TypeError) as error:
            self.problem = f"cannot be read: {error}"


def image_files(path: str) -> Iterator[str]:
    """Yields the path of a file, or the images below a folder, spelled as the user gave it.

    A missing file is yielded too, so that it gets its own error later.
    """
    return (name for name, _ in versioned_image_files(path))


def versioned_image_files(path: str) -> Iterator[tuple[str, str]]:
    """Yields each path of `image_files`, with a version that changes when the file does."""
    whole, count = storage.absolute(path), 0
    if not storage.is_folder(whole):
        yield path, file.version if (file := storage.stat(whole)) else ""
        return
    for file in storage.walk(whole):
        if _may_be_image(whole, file):
            count += 1
            yield storage.join(path, file.name), file.version
    if not count:
        raise InputError(f"There are no images in {path}.")


def _may_be_image(folder: str, file: storage.FileInfo) -> bool:
    if filenames.is_hidden(file.name):
        return False
    if (named := filenames.named_as_image(file.name)) is not None:
        return named
    return not file.problem and filenames.starts_as_image(
        storage.read(storage.join(folder, file.name), 0, filenames.SIGNATURE_BYTES)
    )


def name_of(image: ImageLike, number: int) -> str:
    """Returns an image's name for the output: its path as given, or else `#` and its position."""
    name = image.name if isinstance(image, _Opened | Frame) else image
    return filenames.printable(name) if isinstance(name, str) and _is_path(name) else f"#{number}"


def bytes_or_problem(image: ImageLike) -> bytes | str:
    """Returns an image as the bytes of a file, or a string that says why it is unreadable."""
    try:
        return _as_file(image)
    except ConnectionError:  # An outage says nothing about the file.
        raise
    except (OSError, UnreadableImage) as error:
        return getattr(error, "strerror", None) or str(error)


def from_base64(text: bytes) -> bytes | None:
    """Decodes an image file from base64 or a data URL. Returns None if the text is neither."""
    url = _DATA_URL.match(text)
    start = url.end() if url else 0
    with contextlib.suppress(ValueError):
        # This takes the standard alphabet too, and skips line breaks.
        if url or filenames.starts_as_image(base64.urlsafe_b64decode(text[:24])):
            return base64.urlsafe_b64decode(text[start:] + b"==")
    return None


def _as_file(image: ImageLike) -> bytes:
    if isinstance(image, _Opened | Frame) and image.problem:
        raise UnreadableImage(image.problem)
    if isinstance(image, Frame):
        return image.data
    if isinstance(image, bytes | bytearray | _Opened):
        given = image.getvalue() if isinstance(image, _Opened) else bytes(image)
        return from_base64(given) or given
    if isinstance(image, str) and not _is_path(image):
        if data := from_base64(image.encode(errors="replace")):
            return data
        if image.startswith("http"):
            raise UnreadableImage("a web address, which is never fetched; pass its bytes")
        raise UnreadableImage(f"{len(image):,} characters that are no path, and no image in base64")
    if isinstance(image, str | os.PathLike):
        data = storage.read(storage.absolute(image), 0, limits.FILE_BYTES + 1)
        if len(data) > limits.FILE_BYTES:
            raise UnreadableImage(f"over the limit of {limits.FILE_BYTES:,} bytes")
        return data
    if isinstance(image, Image.Image):
        return _encode(image)
    try:
        values = np.asarray(image)
    except ValueError:
        raise UnreadableImage("a list whose rows differ in length") from None
    # One row or column of bytes is a file, as from `np.fromfile` or `cv2.imencode`.
    if values.dtype == np.uint8 and values.size and values.size == max(values.shape, default=0):
        data = values.tobytes()
        if values.ndim == 1 or filenames.starts_as_image(data):
            return data
    return _encode(_from_array(values))


def _encode(picture: Image.Image) -> bytes:
    kept = {key: picture.info[key] for key in ("exif", "icc_profile") if picture.info.get(key)}
    is_png = picture.mode in _KEPT_BY_PNG
    try:
        picture.save(file := io.BytesIO(), "PNG" if is_png else "TIFF", compress_level=1, **kept)
    except (ValueError, SystemError) as error:
        raise UnreadableImage(f"cannot be read: {error}") from error
    return file.getvalue()


def _from_array(pixels: npt.NDArray[Any]) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNELS and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)  # As PyTorch holds them.
    if pixels.dtype.kind == "f" and pixels.size:
        pixels = _in_eight_bits(pixels)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_grey = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16)
    if not pixels.size or not (
        is_grey or (pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8)
    ):
        raise UnreadableImage(
            "expected a path, a file, bytes, a Pillow image, or uint8 or float pixels of height "
            f"× width × 1, 3 or 4; got {pixels.dtype} of shape {pixels.shape}"
        )
    return Image.fromarray(pixels)


def _in_eight_bits(values: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    """Converts floats from 0 to 1, or from 0 to 255. Any other range has no one meaning."""
    low, high = float(values.min()), float(values.max())
    if not (low >= -_ROUNDING and (high <= 1 + _ROUNDING or _DARKEST <= high <= 255 + _ROUNDING)):
        raise UnreadableImage(
            f"float pixels from {low:.3g} to {high:.3g}. Give them from 0 to 1, or as uint8, and "
            "do not normalise them"
        )
    return np.asarray(np.rint(values * (255 if high < _DARKEST else 1)).clip(0, 255), np.uint8)


def threads_for(paths: Iterable[str]) -> int:
    """Returns the number of threads to read these paths with: more for a bucket's latency."""
    return machine.REMOTE_THREADS if any(map(storage.is_remote, paths)) else machine.cores()
